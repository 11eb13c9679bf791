// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Locks on ranges of a file, which an I/O holds while it is with the device.
 *
 * They are granted in the order in which they were asked for, and can be released in an interrupt.
 * A holder waits for no folio and no other range, so these locks cannot deadlock.
 */

#include <linux/interval_tree_generic.h>
#include <linux/wait_bit.h>

#include "wappa.h"

#define FIRST(range) ((range)->first)
#define LAST(range) ((range)->last)
INTERVAL_TREE_DEFINE(struct wappa_range_lock, node, u64, subtree_last, FIRST, LAST, static, ranges)

static bool is_blocked(struct wappa_inode *wi, const struct wappa_range_lock *range)
{
	struct wappa_range_lock *other = ranges_iter_first(&wi->ranges, range->first, range->last);

	for (; other; other = ranges_iter_next(other, range->first, range->last)) {
		if ((s32)(other->ticket - range->ticket) < 0 && (other->exclusive || range->exclusive)) {
			other->has_waiters = true;
			return true;
		}
	}
	return false;
}

static bool is_granted(struct wappa_inode *wi, const struct wappa_range_lock *range)
{
	guard(spinlock_irqsave)(&wi->io_lock);
	return !is_blocked(wi, range);
}

void wappa_lock_range(struct inode *inode, struct wappa_range_lock *range, loff_t pos, u64 len,
		      bool exclusive)
{
	struct wappa_inode *wi = wappa_i(inode);
	bool must_wait = false;

	range->first = pos;
	range->last = pos + len - 1;
	range->exclusive = exclusive;
	range->has_waiters = false;
	scoped_guard(spinlock_irqsave, &wi->io_lock) {
		range->ticket = wi->tickets++;
		must_wait = is_blocked(wi, range);
		ranges_insert(range, &wi->ranges);
	}
	if (must_wait)
		wait_var_event(&wi->ranges, is_granted(wi, range));
}

void wappa_unlock_range(struct inode *inode, struct wappa_range_lock *range)
{
	struct wappa_inode *wi = wappa_i(inode);

	guard(spinlock_irqsave)(&wi->io_lock);
	ranges_remove(range, &wi->ranges);
	if (range->has_waiters)
		wake_up_var(&wi->ranges);
}
