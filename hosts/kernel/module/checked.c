// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * I/O to a file whose blocks have checksums.
 *
 * The page cache and direct I/O both bring a bio of whole blocks, and its place in the file. The
 * range is locked, and only then mapped, so the blocks and their checksums agree until the I/O has
 * ended. A write has ended when the file system has its checksums.
 *
 * If a panic comes between the mapping of a write and its end, the write is made again from the
 * start. Writes to new blocks come here for that even if they have no checksums.
 */

#include <linux/blkdev.h>
#include <linux/crc32c.h>
#include <linux/sizes.h>

#include "wappa.h"

/* A longer read is not verified in an interrupt. */
#define MAX_INTERRUPT_BYTES SZ_32K

static struct bio_set splits;

int wappa_checked_init(void)
{
	return bioset_init(&splits, BIO_POOL_SIZE, 0, 0);
}

void wappa_checked_exit(void)
{
	bioset_exit(&splits);
}

/* The checksum of the @len bytes at @iter. */
static struct wappa_checksum checksum_of(struct bio *bio, struct bvec_iter iter, u32 len)
{
	u32 crc = ~0;

	for (u32 left = len, part; left; left -= part) {
		struct bio_vec vec = bio_iter_iovec(bio, iter);
		void *data = bvec_kmap_local(&vec);

		part = min(left, vec.bv_len);
		crc = crc32c(crc, data, part);
		kunmap_local(data);
		bio_advance_iter_single(bio, &iter, part);
	}
	return (struct wappa_checksum){ ~crc, len };
}

/* Sets the @len bytes at @iter to @from, or to zeros if that is NULL, and moves past them. */
static void fill(struct bio *bio, struct bvec_iter *iter, const char *from, u32 len)
{
	for (u32 done = 0, part; done < len; done += part) {
		struct bio_vec vec = bio_iter_iovec(bio, *iter);

		part = min(len - done, vec.bv_len);
		if (from)
			memcpy_to_page(vec.bv_page, vec.bv_offset, from + done, part);
		else
			memzero_page(vec.bv_page, vec.bv_offset, part);
		bio_advance_iter_single(bio, iter, part);
	}
}

static int get_checksums(struct inode *inode, loff_t pos, struct wappa_checksum *out, u32 count)
{
	struct wappa_transfer transfer = { pos, out, count };

	return wappa_call(inode, WAPPA_CHECKSUMS, &transfer);
}

/*
 * Reads a block again, into memory that no program can change, and has the file system judge a
 * mismatch. If all is well, the block goes to @iter.
 */
static int read_again(struct wappa_io *io, struct bvec_iter iter, loff_t pos,
		      struct wappa_checksum stored)
{
	struct inode *inode = io->inode;
	struct wappa_checksum found;
	struct iomap iomap;
	struct bio_vec vec;
	struct page *page;
	struct bio bio;
	int err = wappa_map(inode, WAPPA_MAP, pos, 1, 0, &iomap);

	/* A truncation does not wait for reads into the page cache. */
	if (err || iomap.type != IOMAP_MAPPED)
		return err;
	page = alloc_page(GFP_NOFS | __GFP_NOFAIL);
	bio_init(&bio, iomap.bdev, &vec, 1, REQ_OP_READ);
	bio.bi_iter.bi_sector = iomap_sector(&iomap, pos);
	__bio_add_page(&bio, page, i_blocksize(inode), 0);
	err = submit_bio_wait(&bio);
	bio_uninit(&bio);
	found = (struct wappa_checksum){ ~crc32c(~0, page_address(page), stored.len), stored.len };
	if (!err && found.crc != stored.crc)
		err = wappa_call(inode, WAPPA_MISMATCH, &(struct wappa_range){ pos, found.len, found.crc });
	if (!err)
		fill(io->bio, &iter, page_address(page), stored.len);
	__free_page(page);
	return err;
}

/* Unless it @may_sleep, a mismatch gives -EAGAIN. */
static int verify(struct wappa_io *io, bool may_sleep)
{
	u32 block_bytes = i_blocksize(io->inode);
	struct wappa_checksum *stored = io->checksums;
	struct bvec_iter iter = io->iter;

	for (loff_t pos = io->pos; iter.bi_size && pos < i_size_read(io->inode); pos += block_bytes) {
		struct wappa_checksum checksum = { stored->crc, min(stored->len, block_bytes) };

		if (checksum.len && checksum_of(io->bio, iter, checksum.len).crc != checksum.crc) {
			int err = may_sleep ? read_again(io, iter, pos, checksum) : -EAGAIN;

			if (err)
				return err;
		}
		bio_advance_iter(io->bio, &iter, checksum.len ?: block_bytes);
		fill(io->bio, &iter, NULL, checksum.len ? block_bytes - checksum.len : 0);
		stored++;
	}
	return 0;
}

static void release(struct wappa_io *io, int err)
{
	wappa_unlock_range(io->inode, &io->range);
	io->done(io, err);
	kvfree(io);
}

static int outcome(struct wappa_io *io)
{
	return io->err ?: blk_status_to_errno(io->bio->bi_status);
}

static int report(struct wappa_io *io, int err)
{
	struct wappa_buffer checksums = { io->checksums, io->iter.bi_size >> io->inode->i_blkbits };

	/* A write that has failed is not made again. */
	io->report.is_bound &= !err;
	return wappa_written(io->inode, io->pos, io->len, err, io->is_checked ? &checksums : NULL,
			     io->remaps, &io->report);
}

static void end_io(struct bio *bio);

/* The bio has ended, so another one is made of its pages. */
static noinline int write_again(struct wappa_io *io)
{
	DECLARE_COMPLETION_ONSTACK(ended);
	struct bio *first = io->bio, again;
	int err;

	bio_init(&again, io->inode->i_sb->s_bdev, first->bi_io_vec, first->bi_vcnt,
		 REQ_OP_WRITE | REQ_SYNC);
	again.bi_vcnt = first->bi_vcnt;
	again.bi_iter = io->iter;
	again.bi_private = io;
	again.bi_end_io = end_io;
	io->bio = &again;
	io->waiter = &ended;
	io->err = 0;
	io->report = (struct wappa_attempts){ .panics = io->report.panics };
	wappa_io_submit(io);
	wait_for_completion_io(&ended);
	err = outcome(io);
	bio_uninit(&again);
	io->bio = first;
	return err;
}

/* Repeats a write whose report a recovery has made void. */
static noinline int write_until_reported(struct wappa_io *io)
{
	struct wappa_mount *mount = wappa_sb(io->inode->i_sb);
	int err = report(io, write_again(io));

	if (!io->report.is_void)
		return err;
	wappa_begin_starved_write(mount);
	do
		err = report(io, write_again(io));
	while (io->report.is_void);
	wappa_end_starved_write(mount);
	return err;
}

/* Does what is left once the device is done. */
static void finish(struct wappa_io *io)
{
	int err = outcome(io);

	if (!op_is_write(bio_op(io->bio)))
		return release(io, err ?: verify(io, true));
	err = report(io, err);
	release(io, unlikely(io->report.is_void) ? write_until_reported(io) : err);
}

static void finish_work(struct work_struct *work)
{
	finish(container_of(work, struct wappa_io, work));
}

static void end_io(struct bio *bio)
{
	struct wappa_io *io = bio->bi_private;
	bool is_quick = !op_is_write(bio_op(bio)) && !io->err && !bio->bi_status &&
			(io->iter.bi_size <= MAX_INTERRUPT_BYTES || in_task());

	if (io->is_counted)
		wappa_end_data_write(wappa_sb(io->inode->i_sb));
	io->is_counted = false;
	if (io->waiter) {
		complete(io->waiter);
	} else if (is_quick && !verify(io, false)) {
		release(io, 0);
	} else {
		INIT_WORK(&io->work, finish_work);
		queue_work(wappa_sb(io->inode->i_sb)->completions, &io->work);
	}
}

/*
 * Takes over @bio, which holds the blocks from @pos. @done gets the outcome, perhaps in an
 * interrupt. Of a write, the first @len bytes are part of the file.
 */
struct wappa_io *wappa_io_new(struct inode *inode, struct bio *bio, loff_t pos, u32 len,
			      void (*done)(struct wappa_io *io, int err))
{
	u32 count = bio->bi_iter.bi_size >> inode->i_blkbits;
	struct wappa_io *io = kvmalloc(struct_size(io, checksums, count), GFP_NOFS | __GFP_NOFAIL);

	io->inode = inode;
	io->bio = bio;
	io->iter = bio->bi_iter;
	io->pos = pos;
	io->len = len;
	io->err = 0;
	io->remaps = false;
	io->is_checked = wappa_has_checksums(inode);
	io->is_counted = false;
	io->report = (struct wappa_attempts){};
	io->waiter = NULL;
	io->done = done;
	bio->bi_private = io;
	bio->bi_end_io = end_io;
	wappa_lock_range(inode, &io->range, pos, bio->bi_iter.bi_size, op_is_write(bio_op(bio)));
	return io;
}

/* A page that is pinned for DMA may change even under writeback, and so gets no checksum. */
static void compute_checksums(struct wappa_io *io)
{
	u32 block_bytes = i_blocksize(io->inode), left = io->len;
	struct wappa_checksum *checksum = io->checksums;
	struct bvec_iter iter = io->iter;

	for (; iter.bi_size; bio_advance_iter(io->bio, &iter, block_bytes)) {
		bool is_pinned = folio_maybe_dma_pinned(page_folio(bio_iter_page(io->bio, iter)));
		u32 len = min(left, block_bytes);

		*checksum++ = checksum_of(io->bio, iter, is_pinned ? 0 : len);
		left -= len;
	}
}

/* Tells the file system of an overwrite at the bio's start, unless that only appends to a block. */
static int announce(struct wappa_io *io, loff_t pos, u32 len)
{
	struct inode *inode = io->inode;
	struct wappa_checksum stored = {};

	if (len == i_blocksize(inode) && pos + len > READ_ONCE(wappa_i(inode)->stored_size) &&
	    !get_checksums(inode, pos, &stored, 1) && stored.len &&
	    stored.len <= io->checksums[(pos - io->pos) >> inode->i_blkbits].len &&
	    checksum_of(io->bio, io->bio->bi_iter, stored.len).crc == stored.crc)
		return 0;
	return wappa_call(inode, WAPPA_OVERWRITE, &(struct wappa_range){ pos, len });
}

/* Fills the start of the bio from a part of the file that is not on the device. */
static int fill_without_device(struct wappa_io *io, const struct iomap *iomap, u32 len)
{
	char *data __free(kfree) = NULL;
	long got = 0;

	if (iomap->type == IOMAP_INLINE) {
		data = kmalloc(len, GFP_NOFS | __GFP_NOFAIL);
		got = wappa_call(io->inode, WAPPA_READ, &(struct wappa_transfer){ 0, data, len });
		if (got < 0)
			return got;
	}
	fill(io->bio, &io->bio->bi_iter, data, got);
	fill(io->bio, &io->bio->bi_iter, NULL, len - got);
	return 0;
}

/* Maps the start of what is left of a write, and counts a write to there as begun. */
static int map_write(struct wappa_io *io, loff_t pos, u32 left, struct iomap *iomap)
{
	struct wappa_mount *mount = wappa_sb(io->inode->i_sb);
	u32 recoveries;
	int err;

	do {
		recoveries = wappa_recoveries(mount);
		err = wappa_map(io->inode, WAPPA_ALLOCATE, pos, left, 0, iomap);
		if (!err && io->is_checked && iomap->type == IOMAP_MAPPED)
			err = announce(io, pos, min_t(u64, left, iomap->offset + iomap->length - pos));
		if (err)
			return err;
	} while (!wappa_begin_data_write(mount, recoveries));
	if (!io->report.is_bound) {
		io->report.is_bound = true;
		io->report.recoveries = recoveries;
	}
	return 0;
}

static void end_written_part(struct bio *part)
{
	struct bio *bio = part->bi_private;
	struct wappa_io *io = bio->bi_private;

	wappa_end_data_write(wappa_sb(io->inode->i_sb));
	if (part->bi_status)
		WRITE_ONCE(io->err, blk_status_to_errno(part->bi_status));
	bio_put(part);
	bio_endio(bio);
}

static int dispatch(struct wappa_io *io)
{
	struct bio *bio = io->bio;
	bool writes = op_is_write(bio_op(bio)), has_checksums = writes;
	u32 count = io->iter.bi_size >> io->inode->i_blkbits;

	if (!writes)
		memset(io->checksums, 0, count * sizeof(*io->checksums));
	else if (io->is_checked)
		compute_checksums(io);
	while (bio->bi_iter.bi_size) {
		u32 left = bio->bi_iter.bi_size, len;
		loff_t pos = io->pos + io->iter.bi_size - left;
		struct iomap iomap;
		struct bio *part;
		int err = writes ? map_write(io, pos, left, &iomap) :
				   wappa_map(io->inode, WAPPA_MAP, pos, left, 0, &iomap);

		if (err)
			return err;
		len = min_t(u64, left, iomap.offset + iomap.length - pos);
		if (!writes && iomap.type != IOMAP_MAPPED) {
			err = fill_without_device(io, &iomap, len);
			if (err)
				return err;
			continue;
		}
		if (!has_checksums)
			err = get_checksums(io->inode, io->pos, io->checksums, count);
		if (err)
			return err;
		has_checksums = true;
		io->remaps |= iomap.type != IOMAP_MAPPED;
		bio->bi_iter.bi_sector = iomap_sector(&iomap, pos);
		if (len == left) {
			io->is_counted = writes;
			break;
		}
		part = bio_split(bio, len >> SECTOR_SHIFT, GFP_NOFS, &splits);
		bio_chain(part, bio);
		if (writes)
			part->bi_end_io = end_written_part;
		submit_bio(part);
	}
	return 0;
}

/*
 * Starts all of the I/O but for the last extent, at which it points the bio. The caller then submits
 * the bio, or ends it if this has failed or has left nothing in it.
 */
int wappa_io_prepare(struct wappa_io *io)
{
	/* No part can end the bio before the caller has let go of it. */
	int err = dispatch(io);

	if (err)
		WRITE_ONCE(io->err, err);
	return err;
}

void wappa_io_submit(struct wappa_io *io)
{
	if (wappa_io_prepare(io) || !io->bio->bi_iter.bi_size)
		bio_endio(io->bio);
	else
		submit_bio(io->bio);
}

/* Ends an I/O that has a waiter, on this thread. That saves waking a worker. */
void wappa_io_wait(struct wappa_io *io)
{
	wait_for_completion_io(io->waiter);
	finish(io);
}

void wappa_io_run(struct wappa_io *io)
{
	DECLARE_COMPLETION_ONSTACK(ended);

	io->waiter = &ended;
	wappa_io_submit(io);
	wappa_io_wait(io);
}
