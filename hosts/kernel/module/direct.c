// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Direct I/O to a mapped file.
 *
 * Only writes of whole blocks, and overwrites in place, go straight to the device. Any other write
 * of part of a block needs the rest of that block, so -ENOTBLK sends it through the page cache. All
 * I/O to a copy-on-write file goes that way too, because there only a folio keeps a block from
 * being freed.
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

static ssize_t read_locked(struct inode *inode, struct kiocb *iocb, struct iov_iter *to)
{
	ssize_t result;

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
	return 0;
}

/* An overwrite that succeeded may end in an interrupt, and needs nothing done. */
static int write_ended(struct kiocb *iocb, ssize_t size, int err, unsigned int flags)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	loff_t end = iocb->ki_pos + size;
	bool grows = end > i_size_read(inode);

	if (!size || (!err && !grows && !(flags & IOMAP_DIO_UNWRITTEN)))
		return err;
	err = wappa_written(inode, iocb->ki_pos, size, err);
	if (err)
		end = READ_ONCE(wappa_i(inode)->stored_size);
	if (grows && end > inode->i_size) {
		loff_t old_size = inode->i_size;

		i_size_write(inode, end);
		pagecache_isize_extended(inode, old_size, iocb->ki_pos);
	}
	return err;
}

static ssize_t write_locked(struct inode *inode, struct kiocb *iocb, struct iov_iter *from)
{
	static const struct iomap_ops ops = { .iomap_begin = write_begin };
	static const struct iomap_dio_ops dio_ops = { .end_io = write_ended };
	u64 edges = iocb->ki_pos | iov_iter_count(from);
	bool partial = !IS_ALIGNED(edges, i_blocksize(inode));
	bool grows = iocb->ki_pos + iov_iter_count(from) > inode->i_size;
	ssize_t result;

	if (!IS_ALIGNED(edges, bdev_logical_block_size(inode->i_sb->s_bdev)))
		return -EINVAL;
	if (wappa_has(inode->i_sb, WAPPA_FEATURE_COPY_ON_WRITE) ||
	    (grows && (partial || (iocb->ki_flags & IOCB_NOWAIT))))
		return -ENOTBLK;
	result = kiocb_modified(iocb) ?: (grows ? wappa_prepare_growth(inode) : 0);
	if (result)
		return result;
	/* A write that grows the file ends under the lock, which guards the size. */
	result = iomap_dio_rw(iocb, from, &ops, &dio_ops,
			      partial ? IOMAP_DIO_OVERWRITE_ONLY : grows ? IOMAP_DIO_FORCE_WAIT : 0,
			      NULL, 0);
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
