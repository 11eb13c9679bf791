// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Direct I/O to a file whose blocks have checksums.
 *
 * A program may change its buffer at any time. So a write goes from a copy, and a read that does not
 * match is made again before it counts as damage.
 */

#include <linux/blkdev.h>

#include "wappa.h"

/* The page of an earlier copy. With init_on_alloc, a new one costs more than the copying. */
static DEFINE_PER_CPU(struct page *, spare);

static void keep_spare(struct page *page)
{
	page = this_cpu_xchg(spare, page);
	if (page)
		__free_page(page);
}

void wappa_checked_direct_exit(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		if (per_cpu(spare, cpu))
			__free_page(per_cpu(spare, cpu));
}

/* Whether iomap will cut the I/O into bios of whole blocks. */
bool wappa_suits_checksums(struct kiocb *iocb, struct iov_iter *iter)
{
	u32 block_bytes = i_blocksize(file_inode(iocb->ki_filp));

	return IS_ALIGNED(iocb->ki_pos | iov_iter_count(iter), block_bytes) &&
	       (IS_ALIGNED(iov_iter_alignment(iter), block_bytes) ||
		iov_iter_npages(iter, BIO_MAX_VECS) < BIO_MAX_VECS);
}

static void end_for_iomap(struct bio *bio, int err)
{
	bio->bi_status = errno_to_blk_status(err);
	iomap_dio_bio_end_io(bio);
}

static void end_read(struct wappa_io *io, int err)
{
	io->bio->bi_private = io->owner;
	end_for_iomap(io->bio, err);
}

static void end_write(struct wappa_io *io, int err)
{
	struct bvec_iter_all iter;
	struct bio_vec *vec;

	bio_for_each_segment_all(vec, io->bio, iter)
		keep_spare(vec->bv_page);
	bio_put(io->bio);
	end_for_iomap(io->owner, err);
}

static struct bio *copy_of(struct bio *bio)
{
	u32 len = bio->bi_iter.bi_size;
	struct bio *copy = bio_alloc(bio->bi_bdev, DIV_ROUND_UP(len, PAGE_SIZE), bio->bi_opf, GFP_NOFS);

	copy->bi_ioprio = bio->bi_ioprio;
	copy->bi_write_hint = bio->bi_write_hint;
	for (u32 done = 0; done < len; done += PAGE_SIZE)
		__bio_add_page(copy, this_cpu_xchg(spare, NULL) ?: alloc_page(GFP_NOFS | __GFP_NOFAIL),
			       min_t(u32, len - done, PAGE_SIZE), 0);
	bio_copy_data(copy, bio);
	return copy;
}

/* iomap's submit_io. The iter's private is set if the caller waits for the I/O. */
void wappa_checked_submit(const struct iomap_iter *iter, struct bio *bio, loff_t pos)
{
	u32 len = bio->bi_iter.bi_size;
	void *dio = bio->bi_private;
	struct wappa_io *io;

	/* A bad address has cut it short. */
	if (!IS_ALIGNED(pos | len, i_blocksize(iter->inode))) {
		end_for_iomap(bio, -EIO);
		return;
	}
	if (!op_is_write(bio_op(bio))) {
		io = wappa_io_new(iter->inode, bio, pos, len, end_read);
		io->owner = dio;
		wappa_io_submit(io);
		return;
	}
	io = wappa_io_new(iter->inode, copy_of(bio), pos, len, end_write);
	io->owner = bio;
	if (iter->private && pos + len == iter->pos + iter->len)
		wappa_io_run(io);
	else
		wappa_io_submit(io);
}
