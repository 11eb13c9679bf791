// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Direct I/O to a mapped file.
 *
 * Only writes of whole blocks, and overwrites in place, go straight to the device. Any other write
 * of part of a block needs the rest of that block, so -ENOTBLK sends it through the page cache. With
 * checksums, so does any I/O to part of a block. Without them, so does all I/O to a copy-on-write
 * file, because there only a folio keeps a block from being freed.
 */

#include <linux/blkdev.h>

#include "wappa.h"

static bool lock_inode(struct kiocb *iocb, bool exclusive)
{
	struct inode *inode = file_inode(iocb->ki_filp);

	if (iocb->ki_flags & IOCB_NOWAIT)
		return exclusive ? inode_trylock(inode) : inode_trylock_shared(inode);
	if (exclusive)
		inode_lock(inode);
	else
		inode_lock_shared(inode);
	return true;
}

static void unlock_inode(struct inode *inode, bool exclusive)
{
	if (exclusive)
		inode_unlock(inode);
	else
		inode_unlock_shared(inode);
}

static bool is_in_sectors(struct inode *inode, struct kiocb *iocb, struct iov_iter *iter)
{
	return IS_ALIGNED(iocb->ki_pos | iov_iter_count(iter),
			  bdev_logical_block_size(inode->i_sb->s_bdev));
}

static ssize_t read_checked(struct inode *inode, struct kiocb *iocb, struct iov_iter *to)
{
	static const struct iomap_dio_ops dio_ops = { .submit_io = wappa_checked_submit };

	if (iocb->ki_pos >= i_size_read(inode))
		return 0;
	if (!wappa_suits_checksums(iocb, to))
		return is_in_sectors(inode, iocb, to) ? -ENOTBLK : -EINVAL;
	iocb->ki_flags &= ~IOCB_HIPRI;
	return iomap_dio_rw(iocb, to, &wappa_read_ops, &dio_ops, 0, NULL, 0);
}

static ssize_t read_locked(struct inode *inode, struct kiocb *iocb, struct iov_iter *to)
{
	ssize_t result;

	if (wappa_has_checksums(inode))
		return read_checked(inode, iocb, to);
	if (wappa_has(inode->i_sb, WAPPA_FEATURE_COPY_ON_WRITE))
		return -ENOTBLK;
	if (unlikely(READ_ONCE(wappa_i(inode)->stored_size) <= i_blocksize(inode))) {
		if (iocb->ki_flags & IOCB_NOWAIT)
			return -EAGAIN;
		if (wappa_is_inline(inode))
			return -ENOTBLK;
	}
	result = iomap_dio_read_simple(iocb, to, wappa_read_begin);
	if (result == -ENOTBLK)
		result = iomap_dio_rw(iocb, to, &wappa_read_ops, NULL, 0, NULL, 0);
	return result;
}

ssize_t wappa_mapped_direct_read(struct kiocb *iocb, struct iov_iter *to)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	ssize_t result;

	file_accessed(iocb->ki_filp);
	if (!lock_inode(iocb, false))
		return -EAGAIN;
	result = read_locked(inode, iocb, to);
	inode_unlock_shared(inode);
	return result;
}

static int write_begin(struct inode *inode, loff_t pos, loff_t len, unsigned int flags,
		       struct iomap *iomap, struct iomap *srcmap)
{
	int err = wappa_map(inode, WAPPA_ALLOCATE, pos, len, flags, iomap);

	if (err)
		return err;
	if ((flags & IOMAP_OVERWRITE_ONLY) && iomap->type != IOMAP_MAPPED)
		return -EAGAIN;
	/* The mapping itself may not be durable yet, so O_DSYNC needs more than FUA. */
	iomap->flags |= IOMAP_F_DIRTY;
	/* A write that passes checked.c is copied, to one bio's worth of pages at a time. */
	if (wappa_has_checksums(inode) || (iomap->type == IOMAP_UNWRITTEN && wappa_recovers(inode)))
		iomap->length = min_t(u64, iomap->length,
				      pos - iomap->offset + BIO_MAX_VECS * PAGE_SIZE);
	return 0;
}

/* Moves i_size after a write whose every part has been reported. */
static int update_size(struct kiocb *iocb, ssize_t size, int err, unsigned int flags)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	loff_t end = iocb->ki_pos + size, old_size = i_size_read(inode);

	if (err)
		end = min(end, READ_ONCE(wappa_i(inode)->stored_size));
	if (size && end > old_size) {
		i_size_write(inode, end);
		pagecache_isize_extended(inode, old_size, iocb->ki_pos);
	}
	return err;
}

/* An overwrite that succeeded may end in an interrupt, and needs nothing done. */
static int write_ended(struct kiocb *iocb, ssize_t size, int err, unsigned int flags)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	bool grows = iocb->ki_pos + size > i_size_read(inode);

	if (!size || (!err && !grows && !(flags & IOMAP_DIO_UNWRITTEN)))
		return err;
	err = wappa_written(inode, iocb->ki_pos, size, err, NULL, true, &(struct wappa_attempts){});
	return update_size(iocb, size, err, flags);
}

/* After a panic, a write to new blocks has to be made again, which checked.c sees to. */
static void submit_unchecked(const struct iomap_iter *iter, struct bio *bio, loff_t pos)
{
	if (iter->iomap.type == IOMAP_UNWRITTEN)
		wappa_checked_submit(iter, bio, pos);
	else
		submit_bio(bio);
}

static ssize_t write_locked(struct inode *inode, struct kiocb *iocb, struct iov_iter *from)
{
	static const struct iomap_ops ops = { .iomap_begin = write_begin };
	static const struct iomap_dio_ops dio_ops = { .end_io = write_ended };
	static const struct iomap_dio_ops recoverable_ops = {
		.end_io = write_ended, .submit_io = submit_unchecked,
	};
	static const struct iomap_dio_ops checked_ops = {
		.end_io = update_size, .submit_io = wappa_checked_submit,
	};
	bool checked = wappa_has_checksums(inode);
	bool partial = !IS_ALIGNED(iocb->ki_pos | iov_iter_count(from), i_blocksize(inode));
	bool grows = iocb->ki_pos + iov_iter_count(from) > inode->i_size;
	bool recovers = !partial && wappa_recovers(inode);
	ssize_t result;

	if (!is_in_sectors(inode, iocb, from))
		return -EINVAL;
	if (checked ? !wappa_suits_checksums(iocb, from) :
		      wappa_has(inode->i_sb, WAPPA_FEATURE_COPY_ON_WRITE))
		return -ENOTBLK;
	if (!checked && recovers && !wappa_suits_checksums(iocb, from))
		return -ENOTBLK;
	if (grows && (partial || (iocb->ki_flags & IOCB_NOWAIT)))
		return -ENOTBLK;
	if (checked || recovers)
		iocb->ki_flags &= ~IOCB_HIPRI;
	result = kiocb_modified(iocb) ?: (grows ? wappa_prepare_growth(inode) : 0);
	if (result)
		return result;
	/* A write that grows the file ends under the lock, which guards the size. */
	result = iomap_dio_rw(iocb, from, &ops,
			      checked ? &checked_ops : recovers ? &recoverable_ops : &dio_ops,
			      partial ? IOMAP_DIO_OVERWRITE_ONLY : grows ? IOMAP_DIO_FORCE_WAIT : 0,
			      is_sync_kiocb(iocb) ? iocb : NULL, 0);
	return partial && result == -EAGAIN ? -ENOTBLK : result;
}

static bool needs_exclusive_lock(struct inode *inode, struct kiocb *iocb, struct iov_iter *from)
{
	return !IS_NOSEC(inode) || (iocb->ki_flags & IOCB_APPEND) ||
	       iocb->ki_pos + iov_iter_count(from) > i_size_read(inode);
}

ssize_t wappa_mapped_direct_write(struct kiocb *iocb, struct iov_iter *from)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	bool exclusive = needs_exclusive_lock(inode, iocb, from);
	ssize_t result;

	if (!lock_inode(iocb, exclusive))
		return -EAGAIN;
	if (!exclusive && needs_exclusive_lock(inode, iocb, from)) {
		inode_unlock_shared(inode);
		exclusive = true;
		if (!lock_inode(iocb, exclusive))
			return -EAGAIN;
	}
	result = generic_write_checks(iocb, from);
	if (result > 0)
		result = write_locked(inode, iocb, from);
	unlock_inode(inode, exclusive);
	return result;
}
