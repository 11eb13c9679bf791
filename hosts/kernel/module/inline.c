// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Offering a small file to the file system, which may keep it in its metadata. */

#include <linux/writeback.h>

#include "wappa.h"

/* Offers all of the file's contents, and returns whether they are kept. */
static bool offer(struct inode *inode, void *data, size_t len)
{
	struct wappa_range_lock range;
	bool is_kept;

	wappa_lock_range(inode, &range, 0, i_blocksize(inode), true);
	is_kept = wappa_call(inode, WAPPA_WRITE_INLINE, &(struct wappa_transfer){ 0, data, len }) > 0;
	if (is_kept) {
		wappa_note_unreserved(inode, 0, i_blocksize(inode));
		wappa_revoke_mappings(inode);
		wappa_stored_up_to(inode, len);
	}
	wappa_unlock_range(inode, &range);
	return is_kept;
}

/*
 * Serves a small write to an empty file, which so needs no folio, reservation or writeback. Returns
 * false if the write has to go through the cache. The caller holds the inode's lock.
 */
bool wappa_write_inline(struct kiocb *iocb, struct iov_iter *from)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	size_t len = iov_iter_count(from);
	void *data __free(kfree) = NULL;
	bool is_kept;

	if (iocb->ki_pos || inode->i_size || len > WAPPA_MAX_INLINE_BYTES || !wappa_has_checksums(inode))
		return false;
	data = kmalloc(len, GFP_KERNEL);
	if (!data || !copy_from_iter_full(data, len, from))
		return false;
	/* A read that began before a truncation may still add a folio of zeros. */
	filemap_invalidate_lock(inode->i_mapping);
	is_kept = !inode->i_mapping->nrpages && offer(inode, data, len);
	if (is_kept)
		i_size_write(inode, len);
	filemap_invalidate_unlock(inode->i_mapping);
	if (is_kept)
		iocb->ki_pos = len;
	else
		iov_iter_revert(from, len);
	return is_kept;
}

/* Offers a file's locked first folio, and returns whether it is kept. */
static bool offer_folio(struct inode *inode, struct folio *folio)
{
	loff_t size = i_size_read(inode);

	if (!size || size > WAPPA_MAX_INLINE_BYTES || folio_test_private(folio) ||
	    !folio_test_uptodate(folio) || folio_test_writeback(folio) ||
	    !folio_clear_dirty_for_io(folio))
		return false;
	if (offer(inode, folio_address(folio), size))
		return true;
	folio_mark_dirty(folio);
	return false;
}

/* Offers a cached file, and returns whether that has left nothing to write. */
bool wappa_write_back_inline(struct address_space *mapping, struct writeback_control *wbc)
{
	struct folio *folio;
	bool is_kept;

	if (i_size_read(mapping->host) > WAPPA_MAX_INLINE_BYTES)
		return false;
	folio = filemap_lock_folio(mapping, 0);
	if (IS_ERR(folio))
		return false;
	is_kept = offer_folio(mapping->host, folio);
	/* Only a writeback takes the folio's dirty tag off. */
	if (is_kept)
		folio_start_writeback(folio);
	folio_unlock(folio);
	if (is_kept) {
		folio_end_writeback(folio);
		wbc->nr_to_write--;
	}
	folio_put(folio);
	return !mapping_tagged(mapping, PAGECACHE_TAG_DIRTY);
}
