// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Changing a file's size, and giving and taking its space.
 *
 * i_size runs ahead of the file system's size while appended data is cached, and that data is
 * written before any call that would move the file system's size past it.
 *
 * On the mapped path, the last block may hold stale bytes past the end of the file. They are zeroed
 * on the device before the file system's size can pass over them. WAPPA_TAIL_ZEROED says that this
 * has been done: every write of the host's keeps it true, and only shrinking undoes it.
 */

#include <linux/fs.h>
#include <linux/falloc.h>

#include "wappa.h"

/* Zeroes the rest of the page in which the file ends, if the locked @folio holds that page. */
void wappa_zero_past_end(struct inode *inode, struct folio *folio)
{
	loff_t size = i_size_read(inode);

	if (offset_in_page(size) && folio_contains(folio, size >> PAGE_SHIFT))
		folio_zero_range(folio, offset_in_folio(folio, size),
				 PAGE_SIZE - offset_in_page(size));
}

/* A mapping can scribble past the end of the file, and growing must not reveal that. */
static void zero_cached_tail(struct inode *inode)
{
	struct folio *folio;

	if (!offset_in_page(inode->i_size))
		return;
	folio = filemap_lock_folio(inode->i_mapping, inode->i_size >> PAGE_SHIFT);
	if (IS_ERR(folio))
		return;
	folio_wait_stable(folio);
	wappa_zero_past_end(inode, folio);
	folio_unlock(folio);
	folio_put(folio);
}

/* Notes that the file system's size is at least @size. */
void wappa_stored_up_to(struct inode *inode, loff_t size)
{
	loff_t *stored = &wappa_i(inode)->stored_size;
	loff_t old = READ_ONCE(*stored);

	while (old < size && !try_cmpxchg(stored, &old, size))
		;
}

/* Comes after a call that has failed, but may have grown the file part of the way. */
void wappa_learn_stored_size(struct inode *inode)
{
	struct wappa_attr attr;

	if (!wappa_call(inode, WAPPA_GETATTR, &attr) && !wappa_check_attr(inode->i_sb, &attr))
		wappa_stored_up_to(inode, attr.size);
}

static int zero_range(struct inode *inode, loff_t start, loff_t end)
{
	return start < end ? compat_zero_range(inode, start, end - start, &wappa_zero_ops) : 0;
}

/* Where the block that may have a stale tail ends, or zero if there is none. */
static loff_t stale_tail_end(struct inode *inode)
{
	struct wappa_inode *wi = wappa_i(inode);
	loff_t stored = READ_ONCE(wi->stored_size);

	if (!wappa_is_mapped(inode) || test_bit(WAPPA_TAIL_ZEROED, &wi->state))
		return 0;
	if (!IS_ALIGNED(stored, i_blocksize(inode)))
		return round_up(stored, i_blocksize(inode));
	set_bit(WAPPA_TAIL_ZEROED, &wi->state);
	return 0;
}

static int zero_stale_tail(struct inode *inode, loff_t end)
{
	int err = zero_range(inode, inode->i_size, end) ?:
		  filemap_write_and_wait_range(inode->i_mapping, end - i_blocksize(inode), end - 1);

	if (!err)
		set_bit(WAPPA_TAIL_ZEROED, &wappa_i(inode)->state);
	return err;
}

int wappa_store_appends(struct inode *inode, loff_t end)
{
	loff_t stored = READ_ONCE(wappa_i(inode)->stored_size);

	return stored < end ? filemap_write_and_wait_range(inode->i_mapping, stored, end - 1) : 0;
}

/* The caller of this and of everything below holds the inode's lock exclusively. */
int wappa_prepare_cached_write(struct inode *inode, loff_t start, loff_t end)
{
	loff_t tail_end;

	if (end <= inode->i_size)
		return 0;
	if (start > inode->i_size)
		zero_cached_tail(inode);
	/* What is appended within the block reaches the device with it, before the size moves. */
	tail_end = stale_tail_end(inode);
	if (!tail_end || (start <= inode->i_size && end <= tail_end))
		return 0;
	return zero_stale_tail(inode, tail_end);
}

/* Comes before a call that makes the file system's size greater than i_size. */
int wappa_prepare_growth(struct inode *inode)
{
	loff_t tail_end = stale_tail_end(inode);

	zero_cached_tail(inode);
	return (tail_end ? zero_stale_tail(inode, tail_end) : 0) ?:
	       wappa_store_appends(inode, inode->i_size);
}

static int store_size(struct inode *inode, struct wappa_changes *changes)
{
	int err = wappa_store_attr(inode, changes);

	wappa_revoke_mappings(inode);
	if (!err)
		WRITE_ONCE(wappa_i(inode)->stored_size, changes->size);
	return err;
}

static int grow(struct inode *inode, struct wappa_changes *changes)
{
	int err = wappa_prepare_growth(inode) ?: store_size(inode, changes);

	if (!err)
		truncate_setsize(inode, changes->size);
	return err;
}

/*
 * The cache goes last, so that a failure loses none of it. Until then writeback is held off, since
 * it would put data past the new end. i_size goes first, so that nobody is shown a freed block.
 */
static int shrink(struct inode *inode, struct wappa_changes *changes)
{
	struct wappa_inode *wi = wappa_i(inode);
	loff_t size = changes->size, old_size = inode->i_size;
	bool ends_in_hole;
	int err;

	/* A failure here is for fsync to report. */
	wappa_store_appends(inode, size);
	guard(rwsem_write)(&wi->writeback_lock);
	filemap_fdatawait_range_keep_errors(inode->i_mapping, size, LLONG_MAX);
	ends_in_hole = size > READ_ONCE(wi->stored_size);
	i_size_write(inode, size);
	err = store_size(inode, changes);
	if (err) {
		i_size_write(inode, old_size);
		return err;
	}
	wappa_note_unreserved(inode, size, LLONG_MAX);
	/* The file system has seen the file grow, which frees nothing. A failure costs only space. */
	if (ends_in_hole)
		store_size(inode, changes);
	truncate_pagecache(inode, size);
	if (size < old_size)
		clear_bit(WAPPA_TAIL_ZEROED, &wi->state);
	return 0;
}

int wappa_truncate(struct inode *inode, struct wappa_changes *changes)
{
	int err;

	if (wappa_is_down(inode->i_sb))
		return -EIO;
	inode_dio_wait(inode);
	filemap_invalidate_lock(inode->i_mapping);
	err = changes->size > inode->i_size ? grow(inode, changes) : shrink(inode, changes);
	filemap_invalidate_unlock(inode->i_mapping);
	return err;
}

/* A mapped file system clears only whole blocks. */
static int zero_partial_blocks(struct inode *inode, loff_t start, loff_t end)
{
	loff_t head_end = min_t(loff_t, round_up(start, i_blocksize(inode)), end);
	loff_t tail_start = max_t(loff_t, round_down(end, i_blocksize(inode)), head_end);

	return zero_range(inode, start, min(head_end, inode->i_size)) ?:
	       zero_range(inode, tail_start, min(end, inode->i_size));
}

static int change_space(struct file *file, struct wappa_range *range)
{
	struct inode *inode = file_inode(file);
	loff_t start = range->offset, end = start + range->len;
	bool clears = range->detail & (WAPPA_FALLOC_PUNCH | WAPPA_FALLOC_ZERO);
	int err = range->detail & WAPPA_FALLOC_KEEP_SIZE ? 0 : wappa_prepare_growth(inode);

	if (!err && clears && wappa_is_mapped(inode))
		err = zero_partial_blocks(inode, start, end);
	err = err ?: filemap_write_and_wait_range(inode->i_mapping, start, end - 1);
	if (err)
		return err;
	if (clears) {
		truncate_pagecache_range(inode, start, end - 1);
		wappa_note_unreserved(inode, start, end);
	}
	err = wappa_call_file(file, WAPPA_FALLOCATE, range);
	if (err == -ENOSPC) {
		wappa_make_room(inode->i_sb);
		err = wappa_call_file(file, WAPPA_FALLOCATE, range);
	}
	wappa_revoke_mappings(inode);
	if (!err && !(range->detail & WAPPA_FALLOC_KEEP_SIZE)) {
		wappa_stored_up_to(inode, end);
		truncate_setsize(inode, end);
	}
	return err;
}

int wappa_fallocate_locked(struct file *file, int mode, loff_t offset, loff_t len)
{
	struct inode *inode = file_inode(file);
	bool grows = !(mode & FALLOC_FL_KEEP_SIZE) && offset + len > inode->i_size;
	struct wappa_range range = {
		.offset = offset,
		.len = len,
		.detail = (grows ? 0 : WAPPA_FALLOC_KEEP_SIZE) |
			  (mode & FALLOC_FL_PUNCH_HOLE ? WAPPA_FALLOC_PUNCH : 0) |
			  (mode & FALLOC_FL_ZERO_RANGE ? WAPPA_FALLOC_ZERO : 0),
	};
	int err = (grows ? inode_newsize_ok(inode, offset + len) : 0) ?: file_modified(file);

	if (err)
		return err;
	inode_dio_wait(inode);
	filemap_invalidate_lock(inode->i_mapping);
	err = change_space(file, &range);
	wappa_doubt_times(inode);
	filemap_invalidate_unlock(inode->i_mapping);
	/* The file may have grown part of the way. */
	if (err && grows)
		wappa_reload(inode, true);
	return err;
}

long wappa_fallocate(struct file *file, int mode, loff_t offset, loff_t len)
{
	struct inode *inode = file_inode(file);
	int err;

	if (mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
		return -EOPNOTSUPP;
	if (wappa_is_down(inode->i_sb))
		return -EIO;
	inode_lock(inode);
	/* The VFS has checked this without the lock. */
	err = IS_SWAPFILE(inode) ? -ETXTBSY : wappa_fallocate_locked(file, mode, offset, len);
	inode_unlock(inode);
	return !err && ((file->f_flags & O_DSYNC) || IS_SYNC(inode)) ? wappa_commit(inode) : err;
}
