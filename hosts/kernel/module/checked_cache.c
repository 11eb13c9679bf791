// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The page cache of a file whose blocks have checksums.
 *
 * iomap would mark a folio up to date before it could be verified, so the host reads for itself, in
 * whole folios. That includes the reads for writes of part of a block. iomap does the rest.
 */

#include <linux/blkdev.h>
#include <linux/writeback.h>

#include "wappa.h"

static void end_readahead(struct wappa_io *io, int err)
{
	struct folio_iter fi;

	bio_for_each_folio_all(fi, io->bio)
		folio_end_read(fi.folio, !err);
	bio_put(io->bio);
}

/* The VFS then reads single pages, so that damage spoils no more than its own. */
static void cancel_readahead(struct readahead_control *control)
{
	struct folio *folio;

	while ((folio = readahead_folio(control))) {
		folio_get(folio);
		generic_error_remove_folio(control->mapping, folio);
		folio_unlock(folio);
		folio_put(folio);
	}
}

void wappa_checked_readahead(struct readahead_control *control)
{
	struct inode *inode = control->mapping->host;
	struct folio *folio;

	if (test_bit(WAPPA_DAMAGED, &wappa_i(inode)->state))
		return cancel_readahead(control);
	for (folio = readahead_folio(control); folio;) {
		struct bio *bio = bio_alloc(inode->i_sb->s_bdev, bio_max_segs(readahead_count(control)),
					    REQ_OP_READ, GFP_NOFS);
		loff_t pos = folio_pos(folio);

		while (folio && bio_add_folio(bio, folio, folio_size(folio), 0))
			folio = readahead_folio(control);
		wappa_io_submit(wappa_io_new(inode, bio, pos, 0, end_readahead));
	}
}

static void note_outcome(struct wappa_io *io, int err)
{
	*(int *)io->owner = err;
}

/*
 * Brings a locked folio up to date. AOP_TRUNCATED_PAGE says that it has been unlocked, and has to be
 * looked up again.
 */
static int fill_folio(struct folio *folio)
{
	struct address_space *mapping = folio->mapping;
	struct inode *inode = mapping->host;
	struct wappa_io *io;
	struct bio_vec vec;
	struct bio bio;
	int err;

	/* Some of its blocks are newer than the device's, and only iomap knows which. */
	if (folio_test_dirty(folio) || folio_test_writeback(folio)) {
		folio_unlock(folio);
		filemap_fdatawrite_range(mapping, folio_pos(folio),
					 folio_pos(folio) + folio_size(folio) - 1);
		folio_wait_writeback(folio);
		return AOP_TRUNCATED_PAGE;
	}
	iomap_release_folio(folio, GFP_NOFS);
	bio_init(&bio, inode->i_sb->s_bdev, &vec, 1, REQ_OP_READ);
	bio_add_folio_nofail(&bio, folio, folio_size(folio), 0);
	io = wappa_io_new(inode, &bio, folio_pos(folio), 0, note_outcome);
	io->owner = &err;
	wappa_io_run(io);
	bio_uninit(&bio);
	if (!err)
		folio_mark_uptodate(folio);
	if (err != -EIO || !folio_test_large(folio))
		return err;
	set_bit(WAPPA_DAMAGED, &wappa_i(inode)->state);
	generic_error_remove_folio(mapping, folio);
	folio_unlock(folio);
	return AOP_TRUNCATED_PAGE;
}

int wappa_checked_read_folio(struct folio *folio)
{
	int err = fill_folio(folio);

	if (err != AOP_TRUNCATED_PAGE)
		folio_unlock(folio);
	return err;
}

/* Whether a write into @folio keeps some bytes that iomap would have to fetch. */
static bool keeps_old_bytes(const struct iomap_iter *iter, struct folio *folio, loff_t pos, size_t len)
{
	struct inode *inode = iter->inode;
	loff_t end = min_t(loff_t, pos + len, folio_pos(folio) + folio_size(folio));

	return !folio_test_uptodate(folio) && wappa_has_checksums(inode) &&
	       (iter->iomap.type == IOMAP_MAPPED || iter->iomap.private == WAPPA_OVER_INLINE) &&
	       !IS_ALIGNED(pos | end, i_blocksize(inode)) &&
	       round_down(pos, i_blocksize(inode)) < i_size_read(inode);
}

/* Gives iomap the locked folio for a write. */
struct folio *wappa_get_folio(struct iomap_iter *iter, loff_t pos, unsigned int len)
{
	for (;;) {
		bool is_damaged = test_bit(WAPPA_DAMAGED, &wappa_i(iter->inode)->state);
		struct folio *folio = iomap_get_folio(iter, pos, is_damaged ? 1 : len);
		int err;

		if (IS_ERR(folio) || !keeps_old_bytes(iter, folio, pos, len))
			return folio;
		err = fill_folio(folio);
		if (!err)
			return folio;
		if (err != AOP_TRUNCATED_PAGE)
			folio_unlock(folio);
		folio_put(folio);
		if (err != AOP_TRUNCATED_PAGE)
			return ERR_PTR(err);
	}
}

/* A thread that is about to wait for the file's data, and so can end the last write itself. */
struct wappa_syncer {
	struct task_struct *task;
	struct wappa_io *last;
	struct completion ended;
};

static void end_writeback(struct wappa_io *io, int err)
{
	iomap_finish_ioends(iomap_ioend_from_bio(io->bio), err);
}

/* Comes just before iomap submits the ioend. */
int wappa_checked_writeback(struct iomap_ioend *ioend, bool is_checked)
{
	struct inode *inode = ioend->io_inode;
	struct wappa_inode *wi = wappa_i(inode);
	struct wappa_io *io = wappa_io_new(inode, &ioend->io_bio, ioend->io_offset, ioend->io_size,
					   end_writeback);

	io->is_checked = is_checked;
	/* Nothing follows the file's end, so the syncer cannot block before it has ended this. */
	if (READ_ONCE(wi->syncer) && io->pos + io->len >= i_size_read(inode)) {
		guard(spinlock_irqsave)(&wi->io_lock);
		if (wi->syncer && wi->syncer->task == current && !wi->syncer->last) {
			wi->syncer->last = io;
			io->waiter = &wi->syncer->ended;
		}
	}
	return wappa_io_prepare(io);
}

static bool replace_syncer(struct wappa_inode *wi, struct wappa_syncer *old, struct wappa_syncer *new)
{
	guard(spinlock_irqsave)(&wi->io_lock);
	if (wi->syncer != old)
		return false;
	wi->syncer = new;
	return true;
}

int wappa_checked_writepages(struct address_space *mapping, struct writeback_control *wbc)
{
	struct wappa_syncer syncer = { .task = current };
	struct wappa_inode *wi = wappa_i(mapping->host);
	int err;

	if (wappa_write_back_inline(mapping, wbc))
		return 0;
	init_completion(&syncer.ended);
	/* sync(2) starts the writes of all files before it waits for any. */
	if (wbc->sync_mode != WB_SYNC_ALL || wbc->for_sync || !replace_syncer(wi, NULL, &syncer))
		return compat_writepages(mapping, wbc);
	err = compat_writepages(mapping, wbc);
	replace_syncer(wi, &syncer, NULL);
	if (syncer.last)
		wappa_io_wait(syncer.last);
	return err;
}
