// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Byte-range locks, for a file system that keeps them itself.
 *
 * The file system never waits for a lock. The host waits, outside the gate. It tries again when a
 * lock changes on this mount, and also periodically, since the holder may be on another machine.
 *
 * If attributes expire, that holder may also write the file. So cached data is written back before
 * a lock changes, and is read anew once a lock is taken.
 */

#include <linux/filelock.h>

#include "wappa.h"

#define RETRY_INTERVAL (HZ / 10)

/*
 * Owners are kernel addresses, which must not leak to a file system that might send them anywhere.
 */
static u64 hash_owner(struct inode *inode, fl_owner_t owner)
{
	return siphash_1u64((u64)owner, &wappa_sb(inode->i_sb)->lock_owner_key);
}

static int set_lock(struct inode *inode, struct wappa_lock *lock)
{
	int err;

	/* A failure must not keep a lock. It is reported by fsync and close. */
	if (test_bit(WAPPA_SHARED_LOCKS, &wappa_i(inode)->state)) {
		filemap_write_and_wait(inode->i_mapping);
		wappa_store_times(inode);
	}
	err = wappa_call(inode, WAPPA_SETLK, lock);
	if (!err)
		wake_up_all(&wappa_sb(inode->i_sb)->lock_waiters);
	return err;
}

static int wait_for_lock(struct inode *inode, struct wappa_lock *lock)
{
	wait_queue_head_t *waiters = &wappa_sb(inode->i_sb)->lock_waiters;
	DEFINE_WAIT_FUNC(wait, woken_wake_function);
	int err;

	add_wait_queue(waiters, &wait);
	while ((err = set_lock(inode, lock)) == -EAGAIN && !signal_pending(current))
		wait_woken(&wait, TASK_INTERRUPTIBLE, RETRY_INTERVAL);
	remove_wait_queue(waiters, &wait);
	return err == -EAGAIN ? -ERESTARTSYS : err;
}

static int test_lock(struct inode *inode, struct wappa_lock *lock, struct file_lock *answer)
{
	int err = wappa_call(inode, WAPPA_GETLK, lock);

	if (err)
		return err;
	answer->c.flc_type = lock->kind == WAPPA_LOCK_READ ? F_RDLCK :
			     lock->kind == WAPPA_LOCK_WRITE ? F_WRLCK : F_UNLCK;
	answer->c.flc_pid = lock->pid;
	answer->fl_start = min_t(u64, lock->first, OFFSET_MAX);
	answer->fl_end = min_t(u64, lock->last, OFFSET_MAX);
	return 0;
}

/* What the VFS does for a file with no .lock. */
static int lock_in_vfs(struct file *file, int command, struct file_lock *request)
{
	if (!IS_GETLK(command))
		return posix_lock_file(file, request, NULL);
	posix_test_lock(file, request);
	return 0;
}

int wappa_lock(struct file *file, int command, struct file_lock *request)
{
	struct inode *inode = file_inode(file);
	struct wappa_lock lock = {
		.first = request->fl_start,
		.last = request->fl_end,
		.owner = hash_owner(inode, request->c.flc_owner),
		.kind = lock_is_read(request) ? WAPPA_LOCK_READ :
			lock_is_write(request) ? WAPPA_LOCK_WRITE : WAPPA_LOCK_NONE,
		.pid = request->c.flc_pid,
	};
	bool refreshes = wappa_attrs_expire(inode->i_sb) && lock.kind != WAPPA_LOCK_NONE;
	int err;

	if (command == F_CANCELLK)
		return 0;
	if (!wappa_has(inode->i_sb, WAPPA_FEATURE_LOCKS))
		return lock_in_vfs(file, command, request);
	if (IS_GETLK(command))
		return test_lock(inode, &lock, request);
	if (refreshes)
		set_bit(WAPPA_SHARED_LOCKS, &wappa_i(inode)->state);
	err = IS_SETLKW(command) ? wait_for_lock(inode, &lock) : set_lock(inode, &lock);
	return err ?: (refreshes ? wappa_refresh(inode) : 0);
}

/* The request covers the whole file, and its owner is the open file. */
int wappa_flock(struct file *file, int command, struct file_lock *request)
{
	struct super_block *sb = file_inode(file)->i_sb;

	if (wappa_has(sb, WAPPA_FEATURE_LOCKS) && wappa_has(sb, WAPPA_FEATURE_FLOCK))
		return wappa_lock(file, command, request);
	return locks_lock_file_wait(file, request);
}

void wappa_unlock_all(struct inode *inode, fl_owner_t owner)
{
	struct wappa_lock lock = {
		.last = OFFSET_MAX,
		.owner = hash_owner(inode, owner),
		.kind = WAPPA_LOCK_NONE,
		.pid = current->tgid,
	};

	set_lock(inode, &lock);
}
