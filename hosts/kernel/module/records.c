// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The records from which a successor finds a stateless file system's inodes and open files again.
 * api/wappa/src/restart says what they mean, and makes these calls one at a time.
 */

#include <linux/rbtree.h>

#include "wappa.h"

struct record {
	struct rb_node node;
	struct wappa_record record;
	u8 bytes[];
};

static struct record *record_of(const struct rb_node *node)
{
	return rb_entry_safe(node, struct record, node);
}

static struct rb_root *own_records(void)
{
	return &wappa_current_frame()->mount->records;
}

static int compare_key(const void *key, const struct rb_node *node)
{
	u64 sought = *(const u64 *)key, found = record_of(node)->record.key;

	return sought < found ? -1 : sought > found;
}

static int compare(struct rb_node *new, const struct rb_node *node)
{
	return compare_key(&record_of(new)->record.key, node);
}

static void *allocate_record(size_t size, gfp_t gfp)
{
	return kmalloc(size, gfp);
}

void wappa_record_put(const struct wappa_record *given)
{
	struct record *new =
		wappa_alloc_retry(allocate_record, struct_size(new, bytes, given->bytes.len), GFP_NOFS);
	struct rb_node *old;

	new->record = *given;
	new->record.bytes.data = memcpy(new->bytes, given->bytes.data, given->bytes.len);
	old = rb_find_add(&new->node, own_records(), compare);
	if (!old)
		return;
	rb_replace_node(old, &new->node, own_records());
	kfree(record_of(old));
}

void wappa_record_remove(u64 key)
{
	struct rb_node *node = rb_find(&key, own_records(), compare_key);

	if (!node)
		return;
	rb_erase(node, own_records());
	kfree(record_of(node));
}

const struct wappa_record *wappa_record_next(const struct wappa_record *last)
{
	struct rb_node *node = last ? rb_next(&container_of(last, struct record, record)->node) :
				      rb_first(own_records());

	return node ? &record_of(node)->record : NULL;
}

void wappa_records_free(struct rb_root *records)
{
	struct record *record, *next;

	rbtree_postorder_for_each_entry_safe(record, next, records, node) {
		kfree(record);
		cond_resched();
	}
	*records = RB_ROOT;
}
