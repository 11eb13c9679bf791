// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The report of a recovery, which is a trace that `wappa replay` runs.
 *
 * A mount that does not panic logs no calls. So a report shows the successor instead: what it has read
 * from the device, the changes that it has redone, and the call that had panicked, as it is made again.
 * If the call panics a second time, that ends the same report. Other calls stay out of it, since one
 * trace cannot hold calls that overlap.
 *
 * The panic's message is added here, and the rest by the successor's Rust code. A finished report
 * becomes a file in the mount's directory in sysfs. A work item makes that, because sysfs's locks may
 * be held by a thread that waits at the gate.
 */

#include <linux/crc32c.h>
#include <linux/sizes.h>
#include <linux/sysfs.h>

#include "wappa.h"

#define KEPT_REPORTS 4
#define MAX_REPORT_BYTES SZ_32M

struct wappa_report {
	struct list_head link;
	struct bin_attribute file;
	char name[32];
	u8 *bytes;
	size_t len, capacity;
	size_t head_len;		/* of the part that comes before the successor's */
	bool is_cut;			/* for want of memory */
};

static void free_report(struct wappa_report *report)
{
	kvfree(report->bytes);
	kfree(report);
}

/* A recovery must not wait for memory that only its report needs. */
static bool make_room(struct wappa_report *report, size_t len)
{
	size_t capacity = max_t(size_t, roundup_pow_of_two(report->len + len), SZ_64K);
	u8 *bytes = NULL;

	if (report->is_cut || capacity <= report->capacity)
		return !report->is_cut;
	/* The gate has made this a scope with no reclaim from file systems. */
	if (capacity <= MAX_REPORT_BYTES)
		bytes = kvmalloc(capacity, GFP_KERNEL | __GFP_NOWARN | __GFP_NOMEMALLOC);
	report->is_cut = !bytes;
	if (!bytes)
		return false;
	if (report->len)
		memcpy(bytes, report->bytes, report->len);
	kvfree(report->bytes);
	report->bytes = bytes;
	report->capacity = capacity;
	return true;
}

static void add(struct wappa_report *report, const void *bytes, size_t len)
{
	if (!make_room(report, len))
		return;
	memcpy(report->bytes + report->len, bytes, len);
	report->len += len;
}

/* Adds an Entry::Note of api/wappa/src/op/trace.rs. Its length has seven bits in each byte. */
static void add_note(struct wappa_report *report, const char *text, size_t len)
{
	u8 start[] = { 0, len < 128 ? len : len | 128, len >> 7 };
	size_t start_len = len < 128 ? 2 : 3;
	__le32 frame[] = {
		cpu_to_le32(start_len + len),
		cpu_to_le32(~crc32c(crc32c(~0, start, start_len), text, len)),
	};

	add(report, frame, sizeof(frame));
	add(report, start, start_len);
	add(report, text, len);
}

static void finish(struct wappa_mount *mount)
{
	struct wappa_reports *reports = &mount->reports;

	if (!reports->open)
		return;
	if (reports->open->is_cut)
		wappa_complain(mount, "%s is cut short, for want of memory", reports->open->name);
	list_add_tail(&reports->open->link, &reports->finished);
	reports->open = NULL;
	WRITE_ONCE(reports->writer, NULL);
	queue_work(system_long_wq, &reports->publisher);
}

static struct wappa_report *new_report(struct wappa_mount *mount, const char *reason, size_t len)
{
	static const char magic[] = "WAPPA\0TRACE\1";
	struct wappa_report *report = kzalloc(sizeof(*report), GFP_NOFS | __GFP_NOWARN);

	if (!report)
		return NULL;
	snprintf(report->name, sizeof(report->name), "recovery-%u.trace", wappa_recoveries(mount) + 1);
	add(report, magic, sizeof(magic) - 1);
	add_note(report, reason, len);
	report->head_len = report->len;
	return report;
}

/* Whether the current call belongs in the report. The host's own calls during a recovery do. */
static bool wants_call(void)
{
	struct wappa_frame *frame = wappa_current_frame();
	struct wappa_reports *reports = &frame->mount->reports;

	if (likely(READ_ONCE(reports->writer) != frame->instance))
		return false;
	return frame->instance->is_recovering ||
	       (frame->attempts && frame->attempts == READ_ONCE(reports->culprit));
}

/* For a panic that a recovery follows. That cannot begin before this thread has left the gate. */
void wappa_report_panic(const char *reason, size_t len)
{
	struct wappa_frame *frame = wappa_current_frame();
	struct wappa_reports *reports = &frame->mount->reports;
	bool is_first;

	guard(mutex)(&reports->lock);
	is_first = !frame->instance->has_panicked && !frame->instance->is_recovering;
	frame->instance->has_panicked = true;
	if (is_first && !wants_call()) {
		finish(frame->mount);
		reports->open = new_report(frame->mount, reason, len);
		WRITE_ONCE(reports->culprit, frame->attempts);
	} else if (reports->open) {
		add_note(reports->open, reason, len);
		if (is_first)
			finish(frame->mount);
	}
}

static bool is_open(void)
{
	struct wappa_frame *frame = wappa_current_frame();

	return READ_ONCE(frame->mount->reports.writer) == frame->instance;
}

static void append(const u8 *bytes, size_t len)
{
	struct wappa_reports *reports = &wappa_current_frame()->mount->reports;

	guard(mutex)(&reports->lock);
	if (is_open() && bytes)
		add(reports->open, bytes, len);
	else if (is_open())
		reports->open->is_cut = true;
}

/* Lets a successor that is about to start write the report, in place of any that has failed to. */
void wappa_offer_report(struct wappa_instance *successor, struct wappa_reported_start *start)
{
	static const struct wappa_report_services services = {
		.is_open = is_open, .wants_call = wants_call, .append = append,
	};
	struct wappa_reports *reports = &successor->mount->reports;

	guard(mutex)(&reports->lock);
	if (!reports->open)
		return;
	reports->open->len = reports->open->head_len;
	WRITE_ONCE(reports->writer, successor);
	start->start.start.config.features |= WAPPA_HOST_REPORTS;
	start->services = &services;
}

/* Says that a call has ended, or with NULL, that a recovery has. That may be the report's end. */
void wappa_end_report(struct wappa_mount *mount, const struct wappa_attempts *attempts)
{
	guard(mutex)(&mount->reports.lock);
	if (mount->reports.culprit == attempts)
		finish(mount);
}

static struct wappa_report *take_finished(struct wappa_reports *reports)
{
	struct wappa_report *report;

	guard(mutex)(&reports->lock);
	report = list_first_entry_or_null(&reports->finished, struct wappa_report, link);
	if (report)
		list_del(&report->link);
	return report;
}

static void publish(struct work_struct *work)
{
	struct wappa_mount *mount = container_of(work, struct wappa_mount, reports.publisher);
	struct wappa_reports *reports = &mount->reports;
	struct wappa_report *report;

	while ((report = take_finished(reports))) {
		/* It holds the names of files. */
		report->file = (struct bin_attribute){
			.attr = { .name = report->name, .mode = 0400 },
			.size = report->len, .private = report->bytes, .read = sysfs_bin_attr_simple_read,
		};
		sysfs_bin_attr_init(&report->file);
		if (!report->len || sysfs_create_bin_file(mount->status_dir, &report->file)) {
			free_report(report);
			continue;
		}
		scoped_guard(mutex, &reports->lock)
			list_add(&report->link, &reports->published);
		if (list_count_nodes(&reports->published) <= KEPT_REPORTS)
			continue;
		report = list_last_entry(&reports->published, struct wappa_report, link);
		scoped_guard(mutex, &reports->lock)
			list_del(&report->link);
		sysfs_remove_bin_file(mount->status_dir, &report->file);
		free_report(report);
	}
}

/* Adds the newest report's line to the status in @page, which has @len bytes, and returns its length. */
int wappa_show_last_report(struct wappa_mount *mount, char *page, int len)
{
	struct wappa_reports *reports = &mount->reports;
	struct wappa_report *report;

	flush_work(&reports->publisher);
	guard(mutex)(&reports->lock);
	report = list_first_entry_or_null(&reports->published, struct wappa_report, link);
	if (!report)
		return 0;
	return sysfs_emit_at(page, len, "last_report=/sys/fs/wappa/%s/%s\n",
			     kobject_name(mount->status_dir), report->name);
}

/* The publisher may run only while the mount has its directory, so status.c enables it. */
void wappa_reports_init(struct wappa_reports *reports)
{
	mutex_init(&reports->lock);
	INIT_LIST_HEAD(&reports->finished);
	INIT_LIST_HEAD(&reports->published);
	INIT_WORK(&reports->publisher, publish);
	disable_work(&reports->publisher);
}

void wappa_reports_free(struct wappa_reports *reports)
{
	struct wappa_report *report, *next;

	if (reports->open)
		free_report(reports->open);
	list_splice(&reports->finished, &reports->published);
	list_for_each_entry_safe(report, next, &reports->published, link)
		free_report(report);
}
