// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Sharing blocks between mapped files: one range at a time, or a whole subvolume.
 *
 * A write to data that is not shared needs neither a reservation nor a call. So before blocks become
 * shared, their cached data is written and no write may begin; and afterwards their cached extents
 * are revoked.
 */

#include <linux/mount.h>
#include <linux/uaccess.h>

#include "wappa.h"

/* The caller holds the locks of both inodes, and has shut their faults out. */
static int share_locked(struct inode *from, struct inode *to, struct wappa_copy *copy)
{
	loff_t start = copy->offset, end = start + copy->len;
	loff_t last = round_up(end, i_blocksize(to)) - 1;
	/* The file system judges the range by its own sizes. */
	int err = (end > to->i_size ? wappa_prepare_growth(to) : 0) ?:
		  wappa_store_appends(to, to->i_size) ?: wappa_store_appends(from, from->i_size);

	if (err)
		return err;
	err = wappa_call(to, WAPPA_SHARE_RANGE, copy);
	if (err == -ENOSPC) {
		wappa_make_room(to->i_sb);
		err = wappa_call(to, WAPPA_SHARE_RANGE, copy);
	}
	wappa_revoke_mappings(from);
	wappa_revoke_mappings(to);
	wappa_learn_stored_size(to);
	if (end >= to->i_size)
		clear_bit(WAPPA_TAIL_ZEROED, &wappa_i(to)->state);
	/* This drops whole folios, where a truncation would zero their parts. */
	invalidate_inode_pages2_range(to->i_mapping, start >> PAGE_SHIFT, last >> PAGE_SHIFT);
	if (READ_ONCE(wappa_i(to)->stored_size) > to->i_size)
		truncate_setsize(to, READ_ONCE(wappa_i(to)->stored_size));
	return err;
}

loff_t wappa_remap_file_range(struct file *in, loff_t pos_in, struct file *out, loff_t pos_out,
			      loff_t len, unsigned int flags)
{
	struct inode *from = file_inode(in), *to = file_inode(out);
	struct wappa_copy copy = { from->i_ino, pos_in, 0, pos_out };
	int err;

	if (flags & ~(REMAP_FILE_DEDUP | REMAP_FILE_ADVISORY))
		return -EINVAL;
	if (wappa_is_down(to->i_sb))
		return -EIO;
	/* An empty range tells whether the volume can share, before anything is written back. */
	err = wappa_is_mapped(to) ? wappa_call(to, WAPPA_SHARE_RANGE, &copy) : -EOPNOTSUPP;
	if (err)
		return err == -ENOSYS ? -EOPNOTSUPP : err;

	lock_two_nondirectories(from, to);
	filemap_invalidate_lock_two(from->i_mapping, to->i_mapping);
	err = generic_remap_file_range_prep(in, pos_in, out, pos_out, &len, flags);
	copy.len = len;
	if (!err && len)
		err = share_locked(from, to, &copy);
	filemap_invalidate_unlock_two(from->i_mapping, to->i_mapping);
	unlock_two_nondirectories(from, to);

	if (!err && ((out->f_flags & O_DSYNC) || IS_SYNC(to)))
		err = wappa_commit(to);
	return err ?: len;
}

/* The mount is frozen for us, and its lock keeps anyone else from freezing or remounting it. */
static long change_frozen(struct file *file, struct wappa_ioctl *ioctl)
{
	struct super_block *sb = file_inode(file)->i_sb;
	long result;

	guard(rwsem_read)(&sb->s_umount);
	if (sb->s_writers.freeze_ucount)
		return -EBUSY;
	ioctl->may_change = !sb_rdonly(sb);
	result = wappa_call(file_inode(file), WAPPA_IOCTL, ioctl);
	atomic_inc(&wappa_sb(sb)->revocations);
	return result;
}

long wappa_change_subvolume(struct file *file, void __user *arg)
{
	struct super_block *sb = file_inode(file)->i_sb;
	size_t size = _IOC_SIZE(WAPPA_IOC_CHANGE_SUBVOLUME);
	void *data __free(kfree) = memdup_user(arg, size);
	struct wappa_ioctl ioctl = { .data = { data, size }, .command = WAPPA_IOC_CHANGE_SUBVOLUME };
	long result;

	if (IS_ERR(data))
		return PTR_ERR(data);
	/* The request compares the caller with owners as the volume has them. */
	if (file_mnt_idmap(file) != &nop_mnt_idmap)
		return -EPERM;
	/* Without write access, the call only checks the caller's rights. */
	result = wappa_call(file_inode(file), WAPPA_IOCTL, &ioctl);
	if (!ioctl.wants_change)
		return result;
	/* Write access cannot be held across a freeze. */
	result = mnt_want_write_file(file);
	if (result)
		return result;
	mnt_drop_write_file(file);
	/* Writers stand still during the freeze's three grace periods, which would take 35 ms. */
	rcu_expedite_gp();
	result = freeze_super(sb, FREEZE_HOLDER_KERNEL | FREEZE_MAY_NEST COMPAT_NO_FREEZE_OWNER);
	rcu_unexpedite_gp();
	if (result)
		return result;
	atomic_inc(&wappa_sb(sb)->subvolume_changes);
	result = change_frozen(file, &ioctl);
	thaw_super(sb, FREEZE_HOLDER_KERNEL | FREEZE_MAY_NEST COMPAT_NO_FREEZE_OWNER);
	/* The caller is about to look at the name. */
	flush_work(&wappa_sb(sb)->invalidator);
	atomic_dec(&wappa_sb(sb)->subvolume_changes);
	return result;
}
