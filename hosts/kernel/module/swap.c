// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Swap files, to whose blocks the kernel writes without the file system.
 *
 * Those writes would contradict any checksum. So all but the header becomes unwritten, which also
 * keeps the swapped pages from whoever reads the file or a copy of it.
 */

#include <linux/blkdev.h>
#include <linux/falloc.h>
#include <linux/swap.h>

#include "wappa.h"

/* Subvolume::LOCAL_BITS in the crate wappa. */
#define LOCAL_INODE_BITS 36

static int refuse(struct inode *inode, const char *reason)
{
	wappa_complain(wappa_sb(inode->i_sb), "cannot swap to inode %llu: %s", (u64)inode->i_ino,
		       reason);
	return -EINVAL;
}

/* iomap checks this too, but by then the zeroing would have filled the holes and lost the data. */
static int check_blocks(struct inode *inode, loff_t size)
{
	struct iomap iomap;

	for (loff_t pos = 0; pos < size; pos = iomap.offset + iomap.length) {
		int err = wappa_map(inode, WAPPA_MAP, pos, size - pos, IOMAP_REPORT, &iomap);

		if (err)
			return err;
		if (iomap.type != IOMAP_MAPPED && iomap.type != IOMAP_UNWRITTEN)
			return refuse(inode, "it has holes; make it with fallocate");
		if (iomap.flags & IOMAP_F_SHARED)
			return refuse(inode, "it shares blocks with a copy; make it anew");
	}
	return 0;
}

/* Hibernation writes to the header. */
static int drop_header_checksum(struct inode *inode)
{
	struct wappa_checksum unknown = {};
	struct wappa_range_lock range;
	int err;

	if (!wappa_has_checksums(inode))
		return 0;
	wappa_lock_range(inode, &range, 0, PAGE_SIZE, true);
	err = wappa_call(inode, WAPPA_OVERWRITE, &(struct wappa_range){ 0, PAGE_SIZE }) ?:
	      wappa_written(inode, 0, PAGE_SIZE, 0, &(struct wappa_buffer){ &unknown, 1 }, false,
			    &(struct wappa_attempts){});
	wappa_unlock_range(inode, &range);
	return err;
}

/* The caller holds the inode's lock. From its return on, the VFS refuses every change to the file. */
int wappa_swap_activate(struct swap_info_struct *swap, struct file *file, sector_t *span)
{
	struct inode *inode = file_inode(file);
	loff_t size = round_down(inode->i_size, PAGE_SIZE);
	int err;

	if (wappa_has(inode->i_sb, WAPPA_FEATURE_COPY_ON_WRITE) || wappa_attrs_expire(inode->i_sb))
		return refuse(inode, "this mount may move its blocks");
	if (inode->i_ino >> LOCAL_INODE_BITS)
		return refuse(inode, "it lies in a subvolume, which could be deleted meanwhile");
	if (size <= PAGE_SIZE)
		return refuse(inode, "it is too small");
	/* Waiting for a thaw is not allowed under the inode's lock. */
	if (!sb_start_write_trylock(inode->i_sb))
		return -EBUSY;
	/* A block counts as shared until the loss of its other owners is durable. */
	err = vfs_fsync(file, 0) ?: check_blocks(inode, size) ?:
	      wappa_fallocate_locked(file, FALLOC_FL_ZERO_RANGE, PAGE_SIZE, size - PAGE_SIZE) ?:
	      drop_header_checksum(inode) ?:
	      iomap_swapfile_activate(swap, file, span, &wappa_read_ops);
	sb_end_write(inode->i_sb);
	return err;
}
