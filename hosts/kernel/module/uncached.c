// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Open files that have no use for the inode's page cache.
 *
 * With a backing file, data moves between that and the program, and Rust is not called. Without
 * one, each read and write is a call, whatever the file's size is said to be.
 */

#include <linux/backing-file.h>
#include <linux/cred.h>
#include <linux/file.h>
#include <linux/filelock.h>
#include <linux/mm.h>
#include <linux/splice.h>

#include "backing.h"

#define MAX_READ_BYTES SZ_128K

static struct file *backing_of(struct file *file)
{
	return ((struct wappa_uncached_file *)file->private_data)->backing;
}

static const struct cred *mounter_of(struct file *file)
{
	return wappa_sb(file_inode(file)->i_sb)->backing->cred;
}

/* The VFS goes by i_size where it copies, and the times have to be fetched again. */
void wappa_copy_size(struct file *file)
{
	struct inode *inode = file_inode(file);
	loff_t size = i_size_read(file_inode(backing_of(file)));

	WRITE_ONCE(wappa_i(inode)->stored_size, size);
	i_size_write(inode, size);
	wappa_doubt_times(inode);
}

/* Reads, and stores to a mapping, stamp the backing file alone. */
static void notice_times(struct file *file)
{
	struct inode *inode = file_inode(file), *backing = file_inode(backing_of(file));

	if (wappa_get_time(backing, WAPPA_ATIME) != wappa_get_time(inode, WAPPA_ATIME) ||
	    wappa_get_time(backing, WAPPA_CTIME) != wappa_get_time(inode, WAPPA_CTIME))
		wappa_doubt_times(inode);
}

static struct file *open_backing(struct file *file, const struct wappa_backing_file *which)
{
	struct wappa_backing *backing = wappa_sb(file_inode(file)->i_sb)->backing;
	const struct cred *caller;
	struct file *opened;
	struct path path;
	int err;

	if (!backing || which->directory >= backing->count ||
	    wappa_backing_find(&backing->directories[which->directory], which->ino, &path))
		return ERR_PTR(-ESTALE);
	caller = override_creds(backing->cred);
	err = d_is_reg(path.dentry) ? wappa_backing_may_open(&path, file->f_flags) : -EINVAL;
	opened = err ? ERR_PTR(err) :
		 backing_file_open(file, file->f_flags & ~(O_CREAT | O_EXCL | O_TRUNC | __O_TMPFILE),
				   &path, backing->cred);
	revert_creds(caller);
	dput(path.dentry);
	return opened;
}

/* Gives a file that has just been opened these operations. @which is its backing file, or NULL. */
int wappa_uncached_open(struct file *file, const struct wappa_backing_file *which)
{
	struct wappa_uncached_file *state = kmalloc(sizeof(*state), GFP_KERNEL);
	struct file *backing = state && which ? open_backing(file, which) : NULL;

	if (!state || IS_ERR(backing)) {
		kfree(state);
		return state ? PTR_ERR(backing) : -ENOMEM;
	}
	*state = (struct wappa_uncached_file){ wappa_handle(file), backing };
	file->private_data = state;
	file->f_op = &wappa_uncached_file_operations;
	if (backing && i_size_read(file_inode(backing)) != i_size_read(file_inode(file))) {
		inode_lock(file_inode(file));
		wappa_copy_size(file);
		inode_unlock(file_inode(file));
	}
	return 0;
}

static int release(struct inode *inode, struct file *file)
{
	int err = wappa_release(inode, file);

	if (backing_of(file))
		fput(backing_of(file));
	kfree(file->private_data);
	return err;
}

/* Some file systems report a failed write only here. */
static int flush(struct file *file, fl_owner_t owner)
{
	struct file *backing = backing_of(file);
	int err = 0;

	if (backing)
		notice_times(file);
	if (backing && backing->f_op->flush) {
		const struct cred *caller = override_creds(mounter_of(file));

		err = backing->f_op->flush(backing, owner);
		revert_creds(caller);
	}
	return wappa_flush(file, owner) ?: err;
}

/* Passes on what fcntl has changed since the file was opened. */
static int update_flags(struct file *file, struct file *backing)
{
	unsigned int changed = (file->f_flags ^ backing->f_flags) & (O_APPEND | O_DIRECT);

	if (!changed)
		return 0;
	if ((changed & O_APPEND) && IS_APPEND(file_inode(backing)))
		return -EPERM;
	if ((changed & file->f_flags & O_DIRECT) && !(backing->f_mode & FMODE_CAN_ODIRECT))
		return -EINVAL;
	guard(spinlock)(&backing->f_lock);
	backing->f_flags &= ~(O_APPEND | O_DIRECT);
	backing->f_flags |= file->f_flags & (O_APPEND | O_DIRECT);
	backing->f_iocb_flags = iocb_flags(backing);
	return 0;
}

/*
 * A write takes the setuid bit that this inode shows, since the backing file is written with the
 * mounter's rights. Someone may have set the bit there meanwhile. The inode is locked.
 */
static int notice_privileges(struct file *file)
{
	struct inode *inode = file_inode(file);
	umode_t mode = file_inode(backing_of(file))->i_mode;

	return is_sxid(mode) && mode != inode->i_mode ? wappa_reload(inode, true) : 0;
}

static ssize_t read_by_call(struct kiocb *iocb, struct iov_iter *to)
{
	size_t len = min_t(size_t, iov_iter_count(to), MAX_READ_BYTES);
	void *buffer __free(kvfree) = kvmalloc(len, GFP_KERNEL);
	struct wappa_transfer transfer = { iocb->ki_pos, buffer, len };
	long got = buffer ? wappa_call_file(iocb->ki_filp, WAPPA_READ, &transfer) : -ENOMEM;

	if (got <= 0)
		return got;
	got = copy_to_iter(buffer, got, to);
	iocb->ki_pos += got;
	return got ?: -EFAULT;
}

static ssize_t read_iter(struct kiocb *iocb, struct iov_iter *to)
{
	struct file *file = iocb->ki_filp, *backing = backing_of(file);
	struct backing_file_ctx ctx;

	if (wappa_is_down(file_inode(file)->i_sb))
		return -EIO;
	if (!iov_iter_count(to))
		return 0;
	if (!backing)
		return read_by_call(iocb, to);
	ctx = compat_backing_ctx(file, mounter_of(file));
	ctx.accessed = notice_times;
	return update_flags(file, backing) ?:
	       backing_file_read_iter(backing, to, iocb, iocb->ki_flags, &ctx);
}

static ssize_t write_iter(struct kiocb *iocb, struct iov_iter *from)
{
	struct file *file = iocb->ki_filp, *backing = backing_of(file);
	struct inode *inode = file_inode(file);
	struct backing_file_ctx ctx;
	ssize_t result;

	if (wappa_is_down(inode->i_sb))
		return -EIO;
	inode_lock(inode);
	if (backing) {
		int sync = IS_SYNC(inode) ? IOCB_DSYNC : 0;

		ctx = compat_backing_ctx(file, mounter_of(file));
		result = update_flags(file, backing) ?: notice_privileges(file) ?:
			 backing_file_write_iter(backing, from, iocb, iocb->ki_flags | sync, &ctx);
	} else {
		result = generic_write_checks(iocb, from);
		if (result > 0)
			result = kiocb_modified(iocb) ?: wappa_streamed_direct_write(iocb, from);
	}
	inode_unlock(inode);
	return result > 0 && !backing ? generic_write_sync(iocb, result) : result;
}

static int mmap(struct file *file, struct vm_area_struct *vma)
{
	struct backing_file_ctx ctx;

	if (!backing_of(file))
		return vma->vm_flags & VM_MAYSHARE ? -ENODEV : wappa_mmap(file, vma);
	if ((vma->vm_flags & VM_SHARED) && IS_APPEND(file_inode(backing_of(file))))
		return -EACCES;
	ctx = compat_backing_ctx(file, mounter_of(file));
	return backing_file_mmap(backing_of(file), vma, &ctx);
}

/* The backing file hears of lost writes, and the file system of the wish. */
static int fsync(struct file *file, loff_t start, loff_t end, int data_only)
{
	return (backing_of(file) ? vfs_fsync_range(backing_of(file), start, end, data_only) : 0) ?:
	       wappa_fsync(file, start, end, data_only);
}

static ssize_t copy_file_range(struct file *in, loff_t pos_in, struct file *out, loff_t pos_out,
			       size_t len, unsigned int flags)
{
	const struct cred *caller;
	ssize_t copied;

	if (!backing_of(in) || !backing_of(out) || file_inode(in)->i_sb != file_inode(out)->i_sb)
		return splice_copy_file_range(in, pos_in, out, pos_out, len);
	inode_lock(file_inode(out));
	copied = notice_privileges(out) ?: file_remove_privs(out);
	caller = override_creds(mounter_of(out));
	copied = copied ?: vfs_copy_file_range(backing_of(in), pos_in, backing_of(out), pos_out, len, 0);
	revert_creds(caller);
	wappa_copy_size(out);
	inode_unlock(file_inode(out));
	return copied;
}

const struct file_operations wappa_uncached_file_operations = {
	.flush = flush,
	.release = release,
	.llseek = wappa_llseek,
	.read_iter = read_iter,
	.write_iter = write_iter,
	.splice_read = copy_splice_read,
	.splice_write = iter_file_splice_write,
	.copy_file_range = copy_file_range,
	.mmap = mmap,
	.fsync = fsync,
	.fallocate = wappa_fallocate,
	.poll = wappa_poll,
	.lock = wappa_lock,
	.flock = wappa_flock,
	.unlocked_ioctl = wappa_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.setlease = generic_setlease,
};
