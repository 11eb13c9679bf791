// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Open files: what the two data paths have in common, and the choice between them. */

#include <linux/blkdev.h>
#include <linux/filelock.h>
#include <linux/mm.h>
#include <linux/pipe_fs_i.h>
#include <linux/poll.h>
#include <linux/splice.h>

#include "wappa.h"

u64 wappa_access_mode(struct file *file)
{
	return (file->f_mode & FMODE_READ ? WAPPA_OPEN_READ : 0) |
	       (file->f_mode & FMODE_WRITE ? WAPPA_OPEN_WRITE : 0);
}

/* This goes for every program, since one can become setuid between its open and its start. */
static int check_nosuid(struct file *file)
{
	struct wappa_mount *mount = wappa_sb(file_inode(file)->i_sb);

	if (!(file->f_flags & __FMODE_EXEC) || !mount->needs_nosuid ||
	    (READ_ONCE(file->f_path.mnt->mnt_flags) & MNT_NOSUID))
		return 0;
	wappa_complain(mount, "its programs are not trusted; to run them, mount with nosuid");
	return -EACCES;
}

/* Asks a file system that wants a say how to treat a file that it has opened. */
static int choose_caching(struct inode *inode, struct file *file)
{
	struct wappa_backing_file backing = { .handle = wappa_handle(file) };
	long answer = 0;

	if (wappa_has(inode->i_sb, WAPPA_FEATURE_BACKING_FILES))
		answer = wappa_call(inode, WAPPA_BACKING_FILE, &backing);
	if (answer)
		return answer < 0 ? answer : wappa_uncached_open(file, &backing);
	if (wappa_has(inode->i_sb, WAPPA_FEATURE_OPEN_FILES))
		answer = wappa_call(inode, WAPPA_CACHING, &backing.handle);
	switch (answer) {
	case WAPPA_CACHE_AS_CONFIGURED:
		return wappa_attrs_expire(inode->i_sb) ? wappa_refresh(inode) : 0;
	case WAPPA_CACHE_KEEP:
		return 0;
	case WAPPA_CACHE_REFRESH:
		return wappa_refresh(inode);
	case WAPPA_CACHE_NONSEEKABLE:
		nonseekable_open(inode, file);
		fallthrough;
	case WAPPA_CACHE_NONE:
		return wappa_is_mapped(inode) ? 0 : wappa_uncached_open(file, NULL);
	default:
		return answer;
	}
}

static int wappa_open(struct inode *inode, struct file *file)
{
	u64 handle = wappa_access_mode(file) |
		     (file->f_flags & O_APPEND ? WAPPA_OPEN_APPEND : 0) |
		     (file->f_flags & O_DIRECT ? WAPPA_OPEN_DIRECT : 0) |
		     (file->f_flags & __FMODE_EXEC ? WAPPA_OPEN_EXECUTE : 0);
	bool chooses = wappa_has(inode->i_sb, WAPPA_FEATURE_OPEN_FILES | WAPPA_FEATURE_BACKING_FILES);
	int err = check_nosuid(file);

	if (!err && !chooses && wappa_attrs_expire(inode->i_sb))
		err = wappa_refresh(inode);
	if (!err && wappa_is_mapped(inode))
		err = wappa_learn_checksums(inode);
	err = err ?: generic_file_open(inode, file) ?: wappa_call(inode, WAPPA_OPEN, &handle);
	file->private_data = (void *)handle;
	file->f_mode |= FMODE_CAN_ODIRECT;
	if (wappa_is_mapped(inode) && (file->f_flags & O_DIRECT))
		wappa_remember_more(inode);
	if (wappa_is_mapped(inode) && !wappa_attrs_expire(inode->i_sb))
		file->f_mode |= FMODE_NOWAIT;
	if (err || likely(!chooses))
		return err;
	err = choose_caching(inode, file);
	if (err)
		wappa_release(inode, file);
	return err;
}

int wappa_flush(struct file *file, fl_owner_t owner)
{
	struct inode *inode = file_inode(file);
	u64 handle = wappa_handle(file);
	int err = 0;

	if (wappa_has(inode->i_sb, WAPPA_FEATURE_FLUSH)) {
		int unwritten = 0;

		if (file->f_mode & FMODE_WRITE)
			unwritten = file_write_and_wait(file) ?: wappa_store_times(inode);
		err = wappa_call(inode, WAPPA_FLUSH, &handle) ?: unwritten;
	}
	if (wappa_has(inode->i_sb, WAPPA_FEATURE_LOCKS))
		wappa_unlock_all(inode, owner);
	return err;
}

int wappa_release(struct inode *inode, struct file *file)
{
	struct wappa_closing closing = { wappa_handle(file), wappa_access_mode(file) };

	/* The locks of an open file description are owned by the file. */
	if (wappa_has(inode->i_sb, WAPPA_FEATURE_LOCKS))
		wappa_unlock_all(inode, file);
	return wappa_call(inode, WAPPA_RELEASE, &closing);
}

__poll_t wappa_poll(struct file *file, struct poll_table_struct *table)
{
	struct inode *inode = file_inode(file);
	u64 handle = wappa_handle(file);
	long ready;

	if (!wappa_has(inode->i_sb, WAPPA_FEATURE_OPEN_FILES))
		return DEFAULT_POLLMASK;
	poll_wait(file, &wappa_sb(inode->i_sb)->pollers, table);
	ready = wappa_call(inode, WAPPA_POLL, &handle);
	return ready < 0 ? EPOLLERR : (__force __poll_t)ready;
}

/* @file may be NULL. */
static int commit(struct inode *inode, struct file *file, u64 data_only)
{
	enum wappa_op op = S_ISDIR(inode->i_mode) ? WAPPA_FSYNCDIR : WAPPA_FSYNC;

	if (READ_ONCE(wappa_sb(inode->i_sb)->read_only))
		return wappa_is_down(inode->i_sb) ? -EIO : 0;
	return (data_only ? 0 : wappa_store_times(inode)) ?:
	       (file ? wappa_call_file(file, op, &data_only) : wappa_call(inode, op, &data_only));
}

/* Makes the inode durable, but not its cached data. */
int wappa_commit(struct inode *inode)
{
	return commit(inode, NULL, false);
}

int wappa_fsync(struct file *file, loff_t start, loff_t end, int data_only)
{
	return file_write_and_wait_range(file, start, end) ?: commit(file_inode(file), file, data_only);
}

static int check_current(struct inode *inode)
{
	if (wappa_is_down(inode->i_sb))
		return -EIO;
	return wappa_attrs_expire(inode->i_sb) ? wappa_revalidate(inode) : 0;
}

static ssize_t wappa_read_iter(struct kiocb *iocb, struct iov_iter *to)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	ssize_t result = check_current(inode);

	if (result || !iov_iter_count(to))
		return result;
	if (iocb->ki_flags & IOCB_DIRECT) {
		result = wappa_is_mapped(inode) ? wappa_mapped_direct_read(iocb, to) :
						  wappa_streamed_direct_read(iocb, to);
		if (result != -ENOTBLK)
			return result;
	}
	return filemap_read(iocb, to, 0);
}

static ssize_t wappa_splice_read(struct file *file, loff_t *pos, struct pipe_inode_info *pipe,
				 size_t len, unsigned int flags)
{
	return check_current(file_inode(file)) ?: filemap_splice_read(file, pos, pipe, len, flags);
}

/*
 * The VFS holds off freezes for the whole call. A snapshot freezes, and may be taken by the very
 * program that is to fill the pipe. So this lets go while it waits for data.
 */
static ssize_t wappa_splice_write(struct pipe_inode_info *pipe, struct file *file, loff_t *pos,
				  size_t len, unsigned int flags)
{
	for (;;) {
		ssize_t result = iter_file_splice_write(pipe, file, pos, len, flags | SPLICE_F_NONBLOCK);

		if (result != -EAGAIN || (flags & SPLICE_F_NONBLOCK))
			return result;
		file_end_write(file);
		result = wait_event_interruptible(pipe->rd_wait,
						  READ_ONCE(pipe->head) != READ_ONCE(pipe->tail) ||
						  !READ_ONCE(pipe->writers));
		file_start_write(file);
		if (result)
			return result;
	}
}

/* A direct write that has to go through the cache still ends on the device, and leaves no copy. */
static ssize_t write_through_cache(struct kiocb *iocb, struct iov_iter *from)
{
	struct address_space *mapping = iocb->ki_filp->f_mapping;
	loff_t start = iocb->ki_pos;
	ssize_t written = compat_buffered_write(iocb, from, &wappa_write_ops);
	int err;

	if (written <= 0)
		return written;
	err = filemap_write_and_wait_range(mapping, start, iocb->ki_pos - 1);
	if (err) {
		iocb->ki_pos = start;
		return err;
	}
	invalidate_mapping_pages(mapping, start >> PAGE_SHIFT, (iocb->ki_pos - 1) >> PAGE_SHIFT);
	return written;
}

static ssize_t write_locked(struct kiocb *iocb, struct iov_iter *from)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	bool direct = iocb->ki_flags & IOCB_DIRECT;
	ssize_t count = generic_write_checks(iocb, from);
	int err;

	if (count <= 0)
		return count;
	/* The cache reads and writes whole blocks, in which other direct writes may be under way. */
	if (direct)
		inode_dio_wait(inode);
	err = kiocb_modified(iocb) ?:
	      wappa_prepare_cached_write(inode, iocb->ki_pos, iocb->ki_pos + count);
	if (err)
		return err;
	/*
	 * Writing back a whole page would undo what others write under locks on its other bytes. And a
	 * file system that keeps its own times would stamp the file long after the write.
	 */
	if (!wappa_is_mapped(inode))
		return direct || test_bit(WAPPA_SHARED_LOCKS, &wappa_i(inode)->state) ||
		       wappa_has(inode->i_sb, WAPPA_FEATURE_OWN_TIMES) ?
		       wappa_streamed_direct_write(iocb, from) : generic_perform_write(iocb, from);
	if (direct)
		return write_through_cache(iocb, from);
	return wappa_write_inline(iocb, from) ? count :
	       compat_buffered_write(iocb, from, &wappa_write_ops);
}

static ssize_t wappa_write_iter(struct kiocb *iocb, struct iov_iter *from)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	ssize_t result = check_current(inode);

	if (result)
		return result;
	if (unlikely(IS_IMMUTABLE(inode)))
		return -EPERM;
	if (unlikely(wappa_lacks(inode->i_sb, WAPPA_LACKS_DATA_WRITES)))
		return -EROFS;
	if ((iocb->ki_flags & IOCB_DIRECT) && wappa_is_mapped(inode)) {
		result = wappa_mapped_direct_write(iocb, from);
		if (result != -ENOTBLK)
			return result;
	}
	if (iocb->ki_flags & IOCB_NOWAIT)
		return iocb->ki_flags & IOCB_DIRECT ? -EAGAIN : -EOPNOTSUPP;
	inode_lock(inode);
	result = write_locked(iocb, from);
	inode_unlock(inode);
	return result > 0 ? generic_write_sync(iocb, result) : result;
}

static loff_t seek_data_or_hole(struct inode *inode, loff_t offset, int whence)
{
	u64 from = offset;

	if (wappa_is_mapped(inode))
		return whence == SEEK_DATA ? iomap_seek_data(inode, offset, &wappa_read_ops) :
					     iomap_seek_hole(inode, offset, &wappa_read_ops);
	if (offset < 0 || offset >= i_size_read(inode))
		return -ENXIO;
	return filemap_write_and_wait(inode->i_mapping) ?:
	       wappa_call(inode, whence == SEEK_DATA ? WAPPA_SEEK_DATA : WAPPA_SEEK_HOLE, &from);
}

loff_t wappa_llseek(struct file *file, loff_t offset, int whence)
{
	struct inode *inode = file_inode(file);
	int err = whence == SEEK_SET || whence == SEEK_CUR ? 0 : wappa_revalidate(inode);

	if (err)
		return err;
	if (whence != SEEK_DATA && whence != SEEK_HOLE)
		return generic_file_llseek(file, offset, whence);
	inode_lock_shared(inode);
	offset = seek_data_or_hole(inode, offset, whence);
	inode_unlock_shared(inode);
	return offset < 0 ? offset : vfs_setpos(file, offset, inode->i_sb->s_maxbytes);
}

/* The caller holds the locks of both inodes, and has shut faults on the target out. */
static ssize_t copy_locked(struct inode *from, struct inode *to, struct wappa_copy *copy)
{
	loff_t start = copy->offset, last = start + copy->len - 1;
	ssize_t copied = filemap_write_and_wait_range(from->i_mapping, copy->from_offset,
						      copy->from_offset + copy->len - 1) ?:
			 (last >= to->i_size ? wappa_prepare_growth(to) : 0) ?:
			 filemap_write_and_wait_range(to->i_mapping, start, last);

	if (copied)
		return copied;
	copied = wappa_call(to, WAPPA_COPY_FILE_RANGE, copy);
	if (copied == -ENOSPC) {
		wappa_make_room(to->i_sb);
		copied = wappa_call(to, WAPPA_COPY_FILE_RANGE, copy);
	}
	wappa_revoke_mappings(to);
	wappa_doubt_times(to);
	invalidate_inode_pages2_range(to->i_mapping, start >> PAGE_SHIFT, last >> PAGE_SHIFT);
	if (copied <= 0)
		return copied;
	wappa_stored_up_to(to, start + copied);
	if (start + copied > to->i_size)
		truncate_setsize(to, start + copied);
	return copied;
}

static ssize_t wappa_copy_file_range(struct file *in, loff_t pos_in, struct file *out,
				     loff_t pos_out, size_t len, unsigned int flags)
{
	struct inode *from = file_inode(in), *to = file_inode(out);
	struct wappa_copy copy = { from->i_ino, pos_in, 0, pos_out };
	ssize_t copied;

	if (from->i_sb != to->i_sb)
		return -EXDEV;
	copied = check_current(from) ?: check_current(to);
	if (copied)
		return copied;
	if (wappa_is_mapped(to)) {
		copied = wappa_remap_file_range(in, pos_in, out, pos_out,
						min_t(size_t, len, MAX_RW_COUNT), REMAP_FILE_CAN_SHORTEN);
		return copied > 0 ? copied : splice_copy_file_range(in, pos_in, out, pos_out, len);
	}
	/* An empty copy tells whether the file system has the call, before anything is written back. */
	if (wappa_call(to, WAPPA_COPY_FILE_RANGE, &copy))
		return splice_copy_file_range(in, pos_in, out, pos_out, len);

	copy.len = min_t(size_t, len, MAX_RW_COUNT);
	lock_two_nondirectories(from, to);
	copied = file_modified(out);
	filemap_invalidate_lock(to->i_mapping);
	copied = copied ?: copy_locked(from, to, &copy);
	filemap_invalidate_unlock(to->i_mapping);
	/* The file may have grown part of the way. */
	if (copied < 0 && pos_out + copy.len > to->i_size)
		wappa_reload(to, true);
	unlock_two_nondirectories(from, to);

	/* Zero need not be the end of the file, which a cached write may have moved. */
	if (!copied || copied == -EOPNOTSUPP)
		return splice_copy_file_range(in, pos_in, out, pos_out, len);
	file_accessed(in);
	if (copied > 0 && ((out->f_flags & O_DSYNC) || IS_SYNC(to)))
		return wappa_commit(to) ?: copied;
	return copied;
}

/* The VFS keeps the locks if there is no .lock. */
#define FILE_OPERATIONS \
	.fop_flags = FOP_BUFFER_RASYNC | FOP_DIO_PARALLEL_WRITE, \
	.open = wappa_open, \
	.flush = wappa_flush, \
	.release = wappa_release, \
	.llseek = wappa_llseek, \
	.read_iter = wappa_read_iter, \
	.write_iter = wappa_write_iter, \
	.iopoll = iocb_bio_iopoll, \
	.splice_read = wappa_splice_read, \
	.splice_write = wappa_splice_write, \
	.copy_file_range = wappa_copy_file_range, \
	.remap_file_range = wappa_remap_file_range, \
	.mmap = wappa_mmap, \
	.get_unmapped_area = thp_get_unmapped_area, \
	.fsync = wappa_fsync, \
	.fallocate = wappa_fallocate, \
	.unlocked_ioctl = wappa_ioctl, \
	.compat_ioctl = compat_ptr_ioctl, \
	.setlease = generic_setlease

const struct file_operations wappa_file_operations = { FILE_OPERATIONS };
const struct file_operations wappa_locking_file_operations = {
	FILE_OPERATIONS, .lock = wappa_lock, .flock = wappa_flock,
};
const struct file_operations wappa_polling_file_operations = {
	FILE_OPERATIONS, .lock = wappa_lock, .flock = wappa_flock, .poll = wappa_poll,
};
