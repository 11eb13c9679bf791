// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The page cache and direct I/O of a streamed file, whose bytes pass through read and write.
 *
 * Its folios are single pages, so that a small write dirties little. Neighbours are mapped side by
 * side for one call. Direct I/O is copied through a buffer, as Rust must not touch user memory.
 */

#include <linux/migrate.h>
#include <linux/sched/mm.h>
#include <linux/vmalloc.h>
#include <linux/writeback.h>

#include "wappa.h"

#define RUN_PAGES 32
#define RUN_BYTES (RUN_PAGES * PAGE_SIZE)

/* Consecutive bytes of a file, from the start of a page. */
struct run {
	loff_t pos;
	size_t len;
	unsigned int count;
	struct page *pages[RUN_PAGES];
};

/* @file is the one that the transfer comes through, or NULL. */
typedef int (*transfer_fn)(struct inode *inode, struct file *file, loff_t pos, void *data, size_t len);

static long call(struct inode *inode, struct file *file, enum wappa_op op, struct wappa_transfer *args)
{
	return file ? wappa_call_file(file, op, args) : wappa_call(inode, op, args);
}

/* Fills @data, with zeros where the file system's file has ended. */
int wappa_stream_in(struct inode *inode, struct file *file, loff_t pos, void *data, size_t len)
{
	struct wappa_transfer transfer = { pos, data, len };
	long got = 0;

	if (pos < READ_ONCE(wappa_i(inode)->stored_size))
		got = call(inode, file, WAPPA_READ, &transfer);
	if (got < 0)
		return got;
	memset(data + got, 0, len - got);
	return 0;
}

static int stream_out(struct inode *inode, struct file *file, loff_t pos, void *data, size_t len)
{
	struct wappa_transfer transfer = { pos, data, len };
	int err = call(inode, file, WAPPA_WRITE, &transfer);

	atomic_inc(&wappa_i(inode)->sequence);
	wappa_doubt_times(inode);
	if (!err)
		wappa_stored_up_to(inode, pos + len);
	return err;
}

static void extend(struct run *run, struct folio *folio, size_t len)
{
	if (!run->count) {
		run->pos = folio_pos(folio);
		run->len = 0;
	}
	run->pages[run->count++] = folio_page(folio, 0);
	run->len += len;
}

static int transfer_run(struct inode *inode, struct file *file, struct run *run, transfer_fn transfer)
{
	unsigned int allocation_scope = memalloc_nofs_save();
	void *all = run->count > 1 ? vm_map_ram(run->pages, run->count, NUMA_NO_NODE) : NULL;
	int err = 0;

	if (all) {
		err = transfer(inode, file, run->pos, all, run->len);
		vm_unmap_ram(all, run->count);
	} else {
		for (size_t at = 0; at < run->len && !err; at += PAGE_SIZE)
			err = transfer(inode, file, run->pos + at,
				       page_address(run->pages[at / PAGE_SIZE]), min(run->len - at, PAGE_SIZE));
	}
	memalloc_nofs_restore(allocation_scope);
	return err;
}

static int fill_folio(struct file *file, struct folio *folio)
{
	return wappa_stream_in(folio->mapping->host, file, folio_pos(folio), folio_address(folio),
			       PAGE_SIZE);
}

static int wappa_read_folio(struct file *file, struct folio *folio)
{
	int err = fill_folio(file, folio);

	folio_end_read(folio, !err);
	return err;
}

static void wappa_readahead(struct readahead_control *control)
{
	struct folio *folio;
	struct run run;
	int err;

	do {
		run.count = 0;
		while (run.count < RUN_PAGES && (folio = readahead_folio(control)))
			extend(&run, folio, PAGE_SIZE);
		if (!run.count)
			return;
		err = transfer_run(control->mapping->host, control->file, &run, wappa_stream_in);
		for (unsigned int i = 0; i < run.count; i++)
			folio_end_read(page_folio(run.pages[i]), !err);
	} while (!err && folio);
}

static int write_run(struct address_space *mapping, struct run *run)
{
	int err = run->count ? transfer_run(mapping->host, NULL, run, stream_out) : 0;

	mapping_set_error(mapping, err);
	for (unsigned int i = 0; i < run->count; i++)
		folio_end_writeback(page_folio(run->pages[i]));
	run->count = 0;
	return err;
}

static int wappa_writepages(struct address_space *mapping, struct writeback_control *wbc)
{
	struct folio *folio = NULL;
	int err = 0, last_err;
	struct run run;

	guard(rwsem_read)(&wappa_i(mapping->host)->writeback_lock);
	run.count = 0;
	while ((folio = writeback_iter(mapping, wbc, folio, &err))) {
		loff_t pos = folio_pos(folio), size = i_size_read(mapping->host);

		if (pos >= size) {
			folio_unlock(folio);
			continue;
		}
		wappa_zero_past_end(mapping->host, folio);
		folio_start_writeback(folio);
		folio_unlock(folio);
		if (run.count && (run.count == RUN_PAGES || run.pos + run.len != pos))
			err = write_run(mapping, &run);
		extend(&run, folio, min_t(loff_t, size - pos, PAGE_SIZE));
	}
	last_err = write_run(mapping, &run);
	return err ?: last_err;
}

static int wappa_write_begin(compat_writer_t writer, struct address_space *mapping, loff_t pos,
			     unsigned int len, struct folio **result, void **unused)
{
	struct folio *folio = __filemap_get_folio(mapping, pos >> PAGE_SHIFT, FGP_WRITEBEGIN,
						  mapping_gfp_mask(mapping));

	if (IS_ERR(folio))
		return PTR_ERR(folio);
	if (!folio_test_uptodate(folio) && len < PAGE_SIZE) {
		int err = fill_folio(NULL, folio);

		if (err) {
			folio_unlock(folio);
			folio_put(folio);
			return err;
		}
		folio_mark_uptodate(folio);
	}
	*result = folio;
	return 0;
}

static int wappa_write_end(compat_writer_t writer, struct address_space *mapping, loff_t pos,
			   unsigned int len, unsigned int copied, struct folio *folio, void *unused)
{
	/* A folio that was to be overwritten whole has not been read. The caller tries again. */
	if (copied < len && !folio_test_uptodate(folio))
		copied = 0;
	if (copied) {
		folio_mark_uptodate(folio);
		folio_mark_dirty(folio);
		if (pos + copied > mapping->host->i_size)
			i_size_write(mapping->host, pos + copied);
	}
	folio_unlock(folio);
	folio_put(folio);
	return copied;
}

const struct address_space_operations wappa_streamed_operations = {
	.read_folio = wappa_read_folio,
	.readahead = wappa_readahead,
	.writepages = wappa_writepages,
	.write_begin = wappa_write_begin,
	.write_end = wappa_write_end,
	.dirty_folio = filemap_dirty_folio,
	.migrate_folio = filemap_migrate_folio,
	.error_remove_folio = generic_error_remove_folio,
};

static ssize_t read_locked(struct inode *inode, struct kiocb *iocb, struct iov_iter *to)
{
	loff_t start = iocb->ki_pos;
	loff_t end = min_t(loff_t, start + iov_iter_count(to), i_size_read(inode));
	void *buffer __free(kvfree) = NULL;
	int err;

	if (start >= end)
		return 0;
	buffer = kvmalloc(min_t(loff_t, end - start, RUN_BYTES), GFP_KERNEL);
	err = buffer ? kiocb_write_and_wait(iocb, end - start) : -ENOMEM;
	while (!err && iocb->ki_pos < end) {
		size_t len = min_t(loff_t, end - iocb->ki_pos, RUN_BYTES), copied;

		err = fatal_signal_pending(current) ? -EINTR :
		      wappa_stream_in(inode, iocb->ki_filp, iocb->ki_pos, buffer, len);
		if (err)
			break;
		copied = copy_to_iter(buffer, len, to);
		iocb->ki_pos += copied;
		if (copied < len)
			err = -EFAULT;
		cond_resched();
	}
	return iocb->ki_pos - start ?: err;
}

ssize_t wappa_streamed_direct_read(struct kiocb *iocb, struct iov_iter *to)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	ssize_t result;

	if (iocb->ki_flags & IOCB_NOWAIT)
		return -EAGAIN;
	file_accessed(iocb->ki_filp);
	inode_lock_shared(inode);
	result = read_locked(inode, iocb, to);
	inode_unlock_shared(inode);
	return result;
}

/* The caller holds the inode's lock, and has checked the write. */
ssize_t wappa_streamed_direct_write(struct kiocb *iocb, struct iov_iter *from)
{
	void *buffer __free(kvfree) = kvmalloc(min(iov_iter_count(from), RUN_BYTES), GFP_KERNEL);
	struct inode *inode = file_inode(iocb->ki_filp);
	loff_t start = iocb->ki_pos;
	int err = buffer ? kiocb_invalidate_pages(iocb, iov_iter_count(from)) : -ENOMEM;

	/* Somebody keeps dirtying these pages through a mapping. */
	if (err == -EBUSY)
		return generic_perform_write(iocb, from);
	while (!err && iov_iter_count(from)) {
		size_t len = copy_from_iter(buffer, min(iov_iter_count(from), RUN_BYTES), from);

		err = !len ? -EFAULT : fatal_signal_pending(current) ? -EINTR :
		      stream_out(inode, iocb->ki_filp, iocb->ki_pos, buffer, len);
		if (err) {
			iov_iter_revert(from, len);
			break;
		}
		iocb->ki_pos += len;
		if (iocb->ki_pos > inode->i_size)
			i_size_write(inode, iocb->ki_pos);
		cond_resched();
	}
	if (iocb->ki_pos == start)
		return err;
	/* A reader may have cached the old bytes meanwhile. */
	invalidate_inode_pages2_range(inode->i_mapping, start >> PAGE_SHIFT,
				      (iocb->ki_pos - 1) >> PAGE_SHIFT);
	return iocb->ki_pos - start;
}
