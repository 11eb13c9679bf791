// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Instances: one version of a file system's code on one mount, with its memory, workers and
 * sockets.
 *
 * An unmount asks the instance to shut down. A panic or an upgrade ends it without asking: its
 * threads escape from wherever they sleep, no destructor runs, and the host frees all that it held.
 */

#include <linux/blkdev.h>
#include <linux/sizes.h>

#include "wappa.h"

#define REAP_TIMEOUT (30 * HZ)
#define MIN_CACHE_BYTES SZ_16M
#define CACHE_SHARE_OF_RAM 16

/* This takes over the reference to @provider, even if it fails. */
struct wappa_instance *wappa_instance_new(struct wappa_mount *mount, struct wappa_provider *provider)
{
	struct wappa_instance *instance = kzalloc(sizeof(*instance), GFP_KERNEL);

	if (instance)
		instance->heap = wappa_heap_new();
	if (!instance || !instance->heap) {
		kfree(instance);
		wappa_provider_put(provider);
		return NULL;
	}
	instance->mount = mount;
	instance->provider = provider;
	INIT_LIST_HEAD(&instance->workers);
	INIT_LIST_HEAD(&instance->sockets);
	return instance;
}

/* The instance has ended or the gate is sealed, and no call is inside it. */
static void empty(struct wappa_instance *instance)
{
	wappa_wake_everyone(instance->mount);
	wappa_join_all(instance);
	wappa_close_sockets(instance);
	wappa_heap_empty(instance->heap);
}

void wappa_instance_free(struct wappa_instance *instance)
{
	if (!instance)
		return;
	empty(instance);
	free_percpu(instance->heap);
	wappa_provider_put(instance->provider);
	kfree(instance);
}

/* Fills in what a new instance needs to know about its mount, except the options. */
void wappa_describe_mount(struct wappa_mount *mount, struct wappa_start *start)
{
	struct block_device *bdev = mount->sb->s_bdev;
	u64 ram_bytes = (u64)totalram_pages() << PAGE_SHIFT;

	start->settings.read_only = mount->read_only;
	start->source = wappa_string(mount->source);
	start->key = mount->key;
	start->cache_bytes = max_t(u64, ram_bytes / CACHE_SHARE_OF_RAM, MIN_CACHE_BYTES);
	start->device_bytes = bdev ? wappa_device_bytes(mount) : 0;
	start->sector_bytes = bdev ? bdev_logical_block_size(bdev) : 0;
	start->config.features = WAPPA_HOST_CHECKSUMS;
}

long wappa_mount_bytes(struct wappa_mount *mount)
{
	return wappa_heap_bytes(mount->instance->heap) + wappa_heap_bytes(mount->lasting_heap);
}

/* Waits until the stages before @end are empty, after a panic. Device I/O ends before its call. */
void wappa_drain(struct wappa_mount *mount, enum wappa_stage end)
{
	for (int stage = 0; stage < end; stage++)
		while (wappa_gate_close(&mount->gate, stage, REAP_TIMEOUT))
			wappa_printk(mount, KERN_WARNING, "waiting for a thread to leave its code");
}

/* Frees what a failed mount holds, without waiting for the unmount. */
void wappa_reap(struct work_struct *work)
{
	struct wappa_mount *mount = container_of(work, struct wappa_mount, reaper);

	wappa_drain(mount, WAPPA_STAGES);
	guard(mutex)(&mount->control);
	empty(mount->instance);
	wappa_heap_empty(mount->lasting_heap);
}

/* Ends the mount's Rust side, in whatever state it is. */
void wappa_end_instance(struct wappa_mount *mount)
{
	bool failed;

	wappa_disable_recovery(mount);
	if (mount->instance->rust) {
		long err = wappa_call_mount(mount, WAPPA_DESTROY, NULL);

		if (err && !wappa_is_down(mount->sb))
			wappa_complain(mount, "error %ld while unmounting; run fsck", -err);
		wappa_call_mount(mount, WAPPA_DROP, NULL);
	}
	failed = wappa_has_failed(mount);

	/* Safe code can leak a worker, a socket or memory, and none may outlive the mount. */
	wappa_gate_seal(&mount->gate);
	wappa_wake_everyone(mount);
	wappa_drain(mount, WAPPA_STAGES);
	cancel_work_sync(&mount->reaper);
	if (!failed && wappa_mount_bytes(mount))
		wappa_printk(mount, KERN_NOTICE, "freeing %ld bytes that the file system leaked",
			     wappa_mount_bytes(mount));
	empty(mount->instance);
	wappa_heap_empty(mount->lasting_heap);
}
