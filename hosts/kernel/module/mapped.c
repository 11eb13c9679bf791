// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The page cache of a mapped file, over iomap.
 *
 * A folio stays under writeback until its write has been reported to the file system. So a thread
 * that has waited for the data can ask for a commit, and knows that the commit exposes the data.
 */

#include <linux/migrate.h>
#include <linux/writeback.h>

#include "wappa.h"

/* Returns whether that has filled the folio. */
static bool read_inline(struct inode *inode, struct folio *folio)
{
	if (folio->index || !wappa_is_inline(inode) || !iomap_release_folio(folio, GFP_NOFS))
		return false;
	/* A write elsewhere in the file may move the data out at any time. */
	return !wappa_stream_in(inode, NULL, 0, folio_address(folio), folio_size(folio)) &&
	       wappa_is_inline(inode);
}

static int wappa_read_folio(struct file *file, struct folio *folio)
{
	if (wappa_has_checksums(folio->mapping->host))
		return wappa_checked_read_folio(folio);
	if (read_inline(folio->mapping->host, folio))
		folio_end_read(folio, true);
	else
		iomap_bio_read_folio(folio, &wappa_read_ops);
	return 0;
}

static void wappa_readahead(struct readahead_control *control)
{
	if (wappa_has_checksums(control->mapping->host))
		wappa_checked_readahead(control);
	else if (!wappa_is_inline(control->mapping->host))
		iomap_bio_readahead(control, &wappa_read_ops);
}

int wappa_writeback_map(struct inode *inode, struct iomap *iomap, loff_t pos, unsigned int len)
{
	int err = 0;

	/* The folio is still locked, so nobody has begun to change it under this writeback. */
	if (wappa_has_checksums(inode) && !mapping_stable_writes(inode->i_mapping))
		mapping_set_stable_writes(inode->i_mapping);
	if ((u64)(pos - iomap->offset) >= iomap->length || !wappa_iomap_valid(inode, iomap) ||
	    wappa_is_down(inode->i_sb))
		err = wappa_map(inode, WAPPA_ALLOCATE, pos, len, 0, iomap);
	if (err) {
		iomap->length = 0;
		/* The folio becomes clean, and fsync reports the loss. */
		wappa_unreserve(inode, pos, len, NULL);
		return err;
	}
	wappa_note_writeback(inode, pos, min_t(loff_t, pos + len, iomap->offset + iomap->length),
			     iomap->type == IOMAP_MAPPED);
	return 0;
}

static int wappa_writepages(struct address_space *mapping, struct writeback_control *wbc)
{
	guard(rwsem_read)(&wappa_i(mapping->host)->writeback_lock);
	if (wappa_has_checksums(mapping->host))
		return wappa_checked_writepages(mapping, wbc);
	return compat_writepages(mapping, wbc);
}

static void end_io(struct bio *bio)
{
	struct iomap_ioend *ioend = iomap_ioend_from_bio(bio);
	struct wappa_inode *wi = wappa_i(ioend->io_inode);

	if (!bio->bi_status && !compat_ioend_is_unwritten(ioend) &&
	    ioend->io_offset + ioend->io_size <= READ_ONCE(wi->stored_size)) {
		compat_finish_ioend_now(ioend);
		return;
	}
	guard(spinlock_irqsave)(&wi->io_lock);
	if (list_empty(&wi->ioends))
		queue_work(wappa_sb(wi->vfs.i_sb)->completions, &wi->ioend_work);
	list_add_tail(&ioend->io_list, &wi->ioends);
}

/* Comes just before iomap submits the ioend, or fails it with the result. */
int wappa_prepare_ioend(struct iomap_ioend *ioend, int err)
{
	struct inode *inode = ioend->io_inode;
	bool is_checked = wappa_has_checksums(inode) && mapping_stable_writes(inode->i_mapping);

	ioend->io_bio.bi_end_io = end_io;
	if (err || !(is_checked || (compat_ioend_is_unwritten(ioend) && wappa_recovers(inode))))
		return err;
	return wappa_checked_writeback(ioend, is_checked);
}

/* Only its folios under writeback keep the inode alive, so it may be freed after the last ioend. */
void wappa_finish_ioends(struct work_struct *work)
{
	struct wappa_inode *wi = container_of(work, struct wappa_inode, ioend_work);
	struct iomap_ioend *ioend;
	LIST_HEAD(ended);

	scoped_guard(spinlock_irqsave, &wi->io_lock)
		list_splice_init(&wi->ioends, &ended);
	iomap_sort_ioends(&ended);
	while ((ioend = list_first_entry_or_null(&ended, struct iomap_ioend, io_list))) {
		int err = blk_status_to_errno(ioend->io_bio.bi_status);

		list_del_init(&ioend->io_list);
		iomap_ioend_try_merge(ioend, &ended);
		/* iomap has cut io_size off at the end of the file. */
		err = wappa_written(ioend->io_inode, ioend->io_offset, ioend->io_size, err, NULL,
				    true, &(struct wappa_attempts){});
		iomap_finish_ioends(ioend, err);
		cond_resched();
	}
}

static sector_t wappa_bmap(struct address_space *mapping, sector_t block)
{
	return iomap_bmap(mapping, block, &wappa_read_ops);
}

const struct address_space_operations wappa_mapped_operations = {
	.read_folio = wappa_read_folio,
	.readahead = wappa_readahead,
	.writepages = wappa_writepages,
	.dirty_folio = iomap_dirty_folio,
	.release_folio = iomap_release_folio,
	.invalidate_folio = iomap_invalidate_folio,
	.is_partially_uptodate = iomap_is_partially_uptodate,
	.migrate_folio = filemap_migrate_folio,
	.error_remove_folio = generic_error_remove_folio,
	.bmap = wappa_bmap,
	.swap_activate = wappa_swap_activate,
};
