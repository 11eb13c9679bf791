// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Reserving space again for a mapped file system's cached data, after a panic.
 *
 * Reservations are not in the journal, since the page cache shows what needs one: the folios that
 * are dirty or under writeback, and those that a writer has locked and is about to make dirty. Any
 * later writer finds its mapping revoked, and reserves for itself.
 *
 * The holders of folios and inodes may be waiting at the gate, so this takes none of their locks.
 * Nor does it take references: an inode cannot be freed before its forget has passed the gate.
 */

#include <linux/writeback.h>

#include "wappa.h"

/* Collects neighbouring folios into one call. */
struct run {
	struct wappa_instance *instance;
	struct inode *inode;
	loff_t start, end;
	int err;
};

static void reserve(struct run *run)
{
	while (run->start < run->end && !run->err) {
		struct wappa_extent extent = { .offset = run->start, .len = run->end - run->start };

		run->err = wappa_call_instance(run->instance, WAPPA_RESERVE, run->inode->i_ino, &extent);
		if (!run->err && (extent.offset > run->start || run->start - extent.offset >= extent.len))
			run->err = -EUCLEAN;
		run->start += min_t(u64, extent.len - (run->start - extent.offset), run->end - run->start);
	}
}

static void add(struct run *run, loff_t start, loff_t end)
{
	if (start != run->end) {
		reserve(run);
		run->start = start;
	}
	run->end = round_up(end, i_blocksize(run->inode));
}

static void add_locked(struct run *run)
{
	struct folio_batch batch;
	pgoff_t index = 0;

	folio_batch_init(&batch);
	while (filemap_get_folios(run->inode->i_mapping, &index, ULONG_MAX, &batch)) {
		for (int i = 0; i < folio_batch_count(&batch); i++) {
			struct folio *folio = batch.folios[i];

			if (folio_test_locked(folio))
				add(run, folio_pos(folio), folio_pos(folio) + folio_size(folio));
		}
		folio_batch_release(&batch);
		cond_resched();
	}
}

static void add_tagged(struct run *run, xa_mark_t tag)
{
	struct folio_batch batch;
	pgoff_t index = 0;

	folio_batch_init(&batch);
	while (filemap_get_folios_tag(run->inode->i_mapping, &index, ULONG_MAX, tag, &batch)) {
		for (int i = 0; i < folio_batch_count(&batch); i++) {
			struct folio *folio = batch.folios[i];
			loff_t start = folio_pos(folio);

			add(run, start, clamp_t(loff_t, i_size_read(run->inode), start,
						start + folio_size(folio)));
		}
		folio_batch_release(&batch);
		cond_resched();
	}
}

static bool may_have_writer(struct inode *inode)
{
	return inode_is_locked(inode) || mapping_writably_mapped(inode->i_mapping);
}

/* A folio goes from locked to dirty to under writeback, so in that order none is missed. */
static int restore(struct wappa_instance *instance, struct inode *inode)
{
	struct run run = { .instance = instance, .inode = inode };

	if (may_have_writer(inode))
		add_locked(&run);
	add_tagged(&run, PAGECACHE_TAG_DIRTY);
	add_tagged(&run, PAGECACHE_TAG_WRITEBACK);
	reserve(&run);
	return run.err;
}

/* Revokes all mappings, and returns a list of the inodes that may need space. */
static struct wappa_inode *revoke_all(struct super_block *sb)
{
	struct wappa_inode *first = NULL;
	struct inode *inode;

	guard(spinlock)(&sb->s_inode_list_lock);
	list_for_each_entry(inode, &sb->s_inodes, i_sb_list) {
		struct wappa_inode *wi = wappa_i(inode);

		if (!test_bit(WAPPA_REFERENCED, &wi->state) || !S_ISREG(inode->i_mode))
			continue;
		wappa_revoke_mappings(inode);
		smp_mb__after_atomic(); /* pairs with a writer's locking of its folio */
		if (may_have_writer(inode) || mapping_tagged(inode->i_mapping, PAGECACHE_TAG_DIRTY) ||
		    mapping_tagged(inode->i_mapping, PAGECACHE_TAG_WRITEBACK)) {
			wi->next_to_restore = first;
			first = wi;
		}
	}
	return first;
}

/* The gate is held and drained. Data that gets no space here asks for it again at its writeback. */
void wappa_restore_reservations(struct wappa_instance *instance)
{
	struct wappa_inode *wi = revoke_all(instance->mount->sb);

	for (; wi && !instance->ended; wi = wi->next_to_restore) {
		int err = wi->restore_panics < WAPPA_MAX_PANICS ? restore(instance, &wi->vfs) : -EIO;

		wi->restore_panics = instance->ended ? wi->restore_panics + 1 : 0;
		if (err && err != -EROFS && !instance->ended)
			wappa_complain(instance->mount,
				       "error %d while reserving space again for inode %llu", -err,
				       (u64)wi->vfs.i_ino);
	}
}
