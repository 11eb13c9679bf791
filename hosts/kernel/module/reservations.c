// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Which blocks of a mapped file need space, so that a successor can reserve it again after a panic.
 *
 * Reservations are not in the journal, and the page cache does not show them: a large folio is dirty
 * if any of its blocks is. So each inode has two bits for a block:
 *
 *   reserved   from the reservation until the block's writeback starts
 *   writing    from then until the write is reported, if it goes to a new place
 *
 * A writer sets its bits before it checks its mapping under the folio's lock. So either a recovery
 * finds the bits, or the writer finds its mapping revoked and reserves for itself.
 *
 * The holders of folios and inodes may be waiting at the gate, so a recovery takes none of their
 * locks. Nor does it take references: an inode cannot be freed before its forget has passed the gate.
 */

#include "wappa.h"

/* The values of wappa_inode.reservations have both bits for so many blocks. */
#define GROUP_BLOCKS (BITS_PER_XA_VALUE / 2)
#define RESERVED 1UL
#define WRITING BIT(GROUP_BLOCKS)

static u64 block_of(struct inode *inode, u64 pos)
{
	return pos >> inode->i_blkbits;
}

/* Gives the blocks from @first up to @end the states in @set, and takes those in @clear away. */
static void change(struct inode *inode, u64 first, u64 end, unsigned long set, unsigned long clear)
{
	struct xarray *groups = &wappa_i(inode)->reservations;
	/* Its entry stays even when empty, or each append would allocate a node and free it. */
	unsigned long end_of_file = block_of(inode, i_size_read(inode)) / GROUP_BLOCKS;

	if (first >= end || !wappa_recovers(inode))
		return;
	for (unsigned long index = first / GROUP_BLOCKS, last = (end - 1) / GROUP_BLOCKS;
	     index <= last; index++) {
		void *old = set ? xa_load(groups, index) : xa_find(groups, &index, last, XA_PRESENT);
		u64 base = index * GROUP_BLOCKS;
		unsigned long blocks;

		if (!set && !old)
			return;
		blocks = BIT(min_t(u64, end - base, GROUP_BLOCKS)) - BIT(max(first, base) - base);
		for (;;) {
			unsigned long bits = (xa_to_value(old) & ~(blocks * clear)) | blocks * set;
			void *new = bits || (index && index == end_of_file) ? xa_mk_value(bits) : NULL;
			void *found = old;

			if (new != old)
				found = xa_cmpxchg(groups, index, old, new, GFP_NOFS | __GFP_NOFAIL);
			if (found == old || xa_is_err(found))
				break;
			old = found;
		}
	}
}

static u64 blocks_up_to(struct inode *inode, u64 end)
{
	return block_of(inode, end + i_blocksize(inode) - 1);
}

void wappa_note_reserved(struct inode *inode, loff_t start, loff_t end)
{
	change(inode, block_of(inode, start), blocks_up_to(inode, end), RESERVED, 0);
	smp_mb(); /* either a recovery sees this, or the writer sees its mapping revoked */
}

/* Like the file system, this leaves alone a block that is only partly in the range. */
void wappa_note_unreserved(struct inode *inode, loff_t start, loff_t end)
{
	change(inode, blocks_up_to(inode, start), block_of(inode, end), 0, RESERVED);
}

void wappa_note_writeback(struct inode *inode, loff_t start, loff_t end, bool is_in_place)
{
	change(inode, block_of(inode, start), blocks_up_to(inode, end), is_in_place ? 0 : WRITING,
	       RESERVED);
}

void wappa_note_written(struct inode *inode, loff_t start, loff_t end)
{
	change(inode, block_of(inode, start), blocks_up_to(inode, end), 0, WRITING);
}

/* Collects neighbouring blocks into one call. */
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

static void add(struct run *run, u64 block)
{
	loff_t start = block << run->inode->i_blkbits;

	if (start != run->end) {
		reserve(run);
		run->start = start;
	}
	run->end = start + i_blocksize(run->inode);
}

static int restore(struct wappa_instance *instance, struct inode *inode)
{
	struct run run = { .instance = instance, .inode = inode };
	unsigned long index, block;
	void *group;

	xa_for_each(&wappa_i(inode)->reservations, index, group) {
		unsigned long blocks = xa_to_value(group) | xa_to_value(group) >> GROUP_BLOCKS;

		for_each_set_bit(block, &blocks, GROUP_BLOCKS)
			add(&run, index * GROUP_BLOCKS + block);
		cond_resched();
	}
	reserve(&run);
	return run.err;
}

/* Revokes all mappings, and returns a list of the inodes that need space. */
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
		smp_mb__after_atomic(); /* pairs with wappa_note_reserved() */
		if (!xa_empty(&wi->reservations)) {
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
