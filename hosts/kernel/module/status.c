// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* /sys/fs/wappa/MAJOR:MINOR/status, which describes a mount in lines of key=value. */

#include <linux/module.h>
#include <linux/sysfs.h>

#include "wappa.h"

/* The rest of the page is for the host's own lines. */
#define COUNTERS_BYTES (PAGE_SIZE - 816)

static struct kobject *all_mounts;

int wappa_status_init(void)
{
	all_mounts = kobject_create_and_add("wappa", fs_kobj);
	return all_mounts ? 0 : -ENOMEM;
}

void wappa_status_exit(void)
{
	kobject_put(all_mounts);
}

/* Only the file system knows that it has given up writing, and it says so by a counter. */
static bool has_failed(struct wappa_mount *mount, const char *counters)
{
	return wappa_is_down(mount->sb) || READ_ONCE(mount->lost_a_write) ||
	       strstr(counters, "counter.failed=1\n");
}

static int describe(struct wappa_mount *mount, char *page)
{
	char *counters __free(kfree) = kzalloc(COUNTERS_BYTES + 1, GFP_KERNEL);
	struct wappa_buffer buffer = { counters, COUNTERS_BYTES };
	struct wappa_provider *provider;
	struct wappa_bytes version;

	if (!counters)
		return -ENOMEM;
	wappa_gate_wait_while_held(&mount->gate);
	guard(mutex)(&mount->control);
	wappa_call_mount(mount, WAPPA_COUNTERS, &buffer);
	provider = mount->instance->provider;
	version = provider->description.version;
	return sysfs_emit(page,
			  "fs=%s\nversion=%.*s\nmodule=%s\nstate=%s\n"
			  "upgrades=%lu\nlast_pause_us=%llu\n"
			  "recoverable=%d\nrecoveries=%u\nshadow_recoveries=%u\nlast_recovery_us=%llu\n"
			  "counter.host_calls=%lu\ncounter.host_heap_bytes=%ld\n"
			  "counter.host_device_reads=%ld\ncounter.host_device_writes=%ld\n"
			  "counter.host_device_flushes=%ld\n%s",
			  provider->type->name, (int)version.len, (const char *)version.data,
			  module_name(provider->owner),
			  has_failed(mount, counters) ? "failed" : "running",
			  mount->upgrades, mount->last_pause_ns / NSEC_PER_USEC, mount->recovers,
			  mount->recoveries, mount->shadow_recoveries,
			  mount->last_recovery_ns / NSEC_PER_USEC,
			  wappa_gate_passes(&mount->gate), wappa_mount_bytes(mount),
			  atomic_long_read(&mount->device_reads),
			  atomic_long_read(&mount->device_writes),
			  atomic_long_read(&mount->device_flushes), counters);
}

static ssize_t show(struct kobject *dir, struct kobj_attribute *attribute, char *page)
{
	struct wappa_mount *mount = container_of(attribute, struct wappa_mount, status);
	int len = describe(mount, page);

	return len < 0 ? len : len + wappa_show_last_report(mount, page, len);
}

int wappa_status_add(struct wappa_mount *mount)
{
	dev_t dev = mount->sb->s_dev;
	char name[24];

	snprintf(name, sizeof(name), "%u:%u", MAJOR(dev), MINOR(dev));
	mount->status_dir = kobject_create_and_add(name, all_mounts);
	if (!mount->status_dir)
		return -ENOMEM;
	enable_and_queue_work(system_long_wq, &mount->reports.publisher);
	mount->status = (struct kobj_attribute)__ATTR(status, 0444, show, NULL);
	sysfs_attr_init(&mount->status.attr);
	return sysfs_create_file(mount->status_dir, &mount->status.attr) ?:
	       wappa_latencies_add(&mount->latencies, mount->status_dir);
}

/* Returns once nobody is reading the files. */
void wappa_status_remove(struct wappa_mount *mount)
{
	if (!mount->status_dir)
		return;
	disable_work_sync(&mount->reports.publisher);
	kobject_del(mount->status_dir);
	kobject_put(mount->status_dir);
}
