// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Showing Rust's locks to lockdep.
 *
 * Those locks are single words, with no room for a lockdep_map. So each class has one map, which
 * is made when a file system type first names the class. A call's frame lists what the thread
 * holds, because Rust releases a lock by its address, and a panic releases nothing.
 */

#include <linux/module.h>
#include <linux/stringhash.h>
#include <linux/xarray.h>

#include "wappa.h"

struct rust_class {
	struct lock_class_key key;
	struct lockdep_map map;
	char name[];
};

/* By the hash of their names. Two that collide only share a map. */
static DEFINE_XARRAY(classes);

static void free_class(struct rust_class *class)
{
	lockdep_unregister_key(&class->key);
	kfree(class);
}

static struct rust_class *find_class(struct file_system_type *type, const char *name, size_t len)
{
	unsigned long hash = full_name_hash(type, name, len);
	size_t size = strlen(type->name) + len + sizeof(" ");
	struct rust_class *class = xa_load(&classes, hash), *other;

	if (class)
		return class;
	class = kzalloc(struct_size(class, name, size), GFP_NOFS | __GFP_NOWARN);
	if (!class)
		return NULL;
	snprintf(class->name, size, "%s %.*s", type->name, (int)len, name);
	lockdep_register_key(&class->key);
	lockdep_init_map(&class->map, class->name, &class->key, 0);
	other = xa_cmpxchg(&classes, hash, NULL, class, GFP_NOFS | __GFP_NOWARN);
	if (!other)
		return class;
	free_class(class);
	return xa_is_err(other) ? NULL : other;
}

static struct wappa_held_lock *find_held(struct wappa_frame *frame, size_t lock)
{
	for (int i = 0; i < frame->locks; i++)
		if (frame->held[i].lock == lock)
			return &frame->held[i];
	return NULL;
}

static bool holds_class(struct wappa_frame *frame, struct lockdep_map *map)
{
	for (int i = 0; i < frame->locks; i++)
		if (frame->held[i].map == map)
			return true;
	return false;
}

void wappa_lock_acquire(size_t lock, const char *name, size_t len, bool shared, bool tried)
{
	struct wappa_frame *frame = wappa_current_frame();
	struct rust_class *class = find_class(frame->mount->sb->s_type, name, len);

	if (!class || frame->locks == ARRAY_SIZE(frame->held))
		return;
	/* Different locks of one class count as one, since only the file system knows their order. */
	if (!holds_class(frame, &class->map) || (find_held(frame, lock) && !tried))
		lock_acquire(&class->map, 0, tried, shared, 1, NULL, _RET_IP_);
	frame->held[frame->locks++] = (struct wappa_held_lock){ lock, &class->map };
}
EXPORT_SYMBOL_GPL(wappa_lock_acquire);

static void release(struct wappa_frame *frame, struct wappa_held_lock *held)
{
	struct lockdep_map *map = held->map;

	*held = frame->held[--frame->locks];
	if (!holds_class(frame, map))
		lock_release(map, _RET_IP_);
}

void wappa_lock_release(size_t lock)
{
	struct wappa_frame *frame = wappa_current_frame();
	struct wappa_held_lock *held = find_held(frame, lock);

	if (held)
		release(frame, held);
}
EXPORT_SYMBOL_GPL(wappa_lock_release);

/* What a call has left locked stays so, but is no longer this thread's. */
void wappa_disown_locks(struct wappa_frame *frame)
{
	while (frame->locks)
		release(frame, frame->held);
}

void wappa_lockdep_exit(void)
{
	struct rust_class *class;
	unsigned long hash;

	xa_for_each(&classes, hash, class)
		free_class(class);
	xa_destroy(&classes);
}
