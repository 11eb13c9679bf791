// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The ioctls that the host implements, and the forwarding of all others to the file system. */

#include <linux/blkdev.h>
#include <linux/mount.h>
#include <linux/uaccess.h>

#include "wappa.h"

/* The command and its arguments that XFS, ext4 and F2FS share. */
#define IOC_SHUTDOWN _IOR('X', 125, __u32)
enum { SHUTDOWN_AFTER_SYNC, SHUTDOWN_AFTER_COMMIT, SHUTDOWN_AT_ONCE };

/* It can read any block of the volume, and lengthen it. See maintenance.rs in the crate wappa. */
#define IOC_MAINTAIN _IOWR(0xb9, 0x5c, char[4096])
/* See subvolume/requests.rs there. */
#define IOC_HAS_WRITER _IOWR(0xb9, 0x5e, char[4096])

static int shut_down(struct super_block *sb, u32 __user *arg)
{
	int err = 0;
	u32 how;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (get_user(how, arg))
		return -EFAULT;
	if (how > SHUTDOWN_AT_ONCE)
		return -EINVAL;
	if (how != SHUTDOWN_AT_ONCE && !wappa_is_down(sb)) {
		guard(rwsem_read)(&sb->s_umount);
		if (how == SHUTDOWN_AFTER_SYNC)
			err = sync_filesystem(sb);
		else if (!sb_rdonly(sb))
			err = wappa_call_mount(wappa_sb(sb), WAPPA_SYNC, NULL);
	}
	wappa_shut_down(sb);
	return err;
}

static int trim(struct super_block *sb, struct fstrim_range __user *arg)
{
	struct fstrim_range asked;
	struct wappa_range range;
	long trimmed;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!sb->s_bdev || !bdev_max_discard_sectors(sb->s_bdev))
		return -EOPNOTSUPP;
	if (copy_from_user(&asked, arg, sizeof(asked)))
		return -EFAULT;
	if (asked.start >= bdev_nr_bytes(sb->s_bdev) || asked.len < sb->s_blocksize)
		return -EINVAL;
	range = (struct wappa_range){
		.offset = asked.start,
		.len = min_t(u64, asked.len, bdev_nr_bytes(sb->s_bdev) - asked.start),
		.detail = max_t(u64, asked.minlen, bdev_discard_granularity(sb->s_bdev)),
	};
	sb_start_write(sb);
	trimmed = sb_rdonly(sb) ? -EROFS : wappa_call_mount(wappa_sb(sb), WAPPA_TRIM, &range);
	sb_end_write(sb);
	if (trimmed < 0)
		return trimmed;
	asked.len = trimmed;
	asked.minlen = range.detail;
	return copy_to_user(arg, &asked, sizeof(asked)) ? -EFAULT : 0;
}

static long call(struct file *file, struct wappa_ioctl *ioctl, void __user *arg)
{
	long result;

	if ((_IOC_DIR(ioctl->command) & _IOC_WRITE) &&
	    copy_from_user(ioctl->data.data, arg, ioctl->data.len))
		return -EFAULT;
	result = ioctl->may_change ? mnt_want_write_file(file) : 0;
	if (result)
		return result;
	result = wappa_call(file_inode(file), WAPPA_IOCTL, ioctl);
	if (ioctl->may_change)
		mnt_drop_write_file(file);
	return result;
}

/*
 * No thread may wait for a thaw inside the gate. So a call that turns out to need write access is
 * made a second time, after the host has got that access.
 */
static long forward(struct file *file, unsigned int command, void __user *arg)
{
	size_t size = _IOC_DIR(command) == _IOC_NONE ? 0 : _IOC_SIZE(command);
	void *data __free(kvfree) = kvzalloc(size, GFP_KERNEL);
	bool administers = command == IOC_MAINTAIN && capable(CAP_SYS_ADMIN);
	struct wappa_ioctl ioctl = {
		.data = { data, size }, .command = command,
		.open_flags = wappa_access_mode(file) | (administers ? WAPPA_OPEN_ADMINISTERS : 0),
	};
	long result = data ? call(file, &ioctl, arg) : -ENOMEM;

	if (result == -EROFS && ioctl.wants_change) {
		memset(data, 0, size);
		ioctl.may_change = true;
		result = call(file, &ioctl, arg);
	}
	if (result >= 0 && (_IOC_DIR(command) & _IOC_READ) && copy_to_user(arg, data, size))
		return -EFAULT;
	return result;
}

/*
 * A new format may have checksums. A freeze then waits for the writes that began without them, so
 * that a scrub can add the checksums that are missing.
 */
static long tune(struct file *file, void __user *arg)
{
	struct super_block *sb = file_inode(file)->i_sb;
	long result = forward(file, WAPPA_IOC_TUNE, arg);

	if (result <= 0 || !wappa_sb(sb)->config.mapped)
		return result;
	WRITE_ONCE(wappa_sb(sb)->has_checksums, true);
	if (!freeze_super(sb, FREEZE_HOLDER_KERNEL | FREEZE_MAY_NEST COMPAT_NO_FREEZE_OWNER))
		thaw_super(sb, FREEZE_HOLDER_KERNEL | FREEZE_MAY_NEST COMPAT_NO_FREEZE_OWNER);
	return result;
}

static long maintain(struct file *file, unsigned int command, void __user *arg)
{
	struct mutex *lock = &wappa_sb(file_inode(file)->i_sb)->maintenance;
	long result = mutex_lock_killable(lock);

	if (result)
		return result;
	if (command == WAPPA_IOC_CHANGE_SUBVOLUME)
		result = wappa_change_subvolume(file, arg);
	else
		result = command == WAPPA_IOC_TUNE ? tune(file, arg) : forward(file, command, arg);
	mutex_unlock(lock);
	return result;
}

static int has_writer(struct super_block *sb, u64 __user *arg)
{
	struct inode *inode;
	bool result;
	u64 ino;

	if (get_user(ino, arg))
		return -EFAULT;
	inode = ilookup(sb, ino);
	result = inode && inode_is_open_for_write(inode);
	iput(inode);
	return result;
}

long wappa_ioctl(struct file *file, unsigned int command, unsigned long arg)
{
	struct inode *inode = file_inode(file);

	switch (command) {
	case IOC_SHUTDOWN:
		return shut_down(inode->i_sb, (u32 __user *)arg);
	case WAPPA_IOC_UPGRADE:
		return wappa_upgrade(inode->i_sb, (struct wappa_upgrade __user *)arg);
	case WAPPA_IOC_TUNE:
	case WAPPA_IOC_SCRUB:
	case WAPPA_IOC_CHANGE_SUBVOLUME:
		return maintain(file, command, (void __user *)arg);
	case IOC_HAS_WRITER:
		return has_writer(inode->i_sb, (u64 __user *)arg);
	case FITRIM:
		return trim(inode->i_sb, (struct fstrim_range __user *)arg);
	case FS_IOC_GETVERSION:
		return put_user(inode->i_generation, (u32 __user *)arg);
	default:
		return forward(file, command, (void __user *)arg);
	}
}
