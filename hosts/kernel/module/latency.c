// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * How many calls of each kind a mount has had, and how long they took.
 *
 * Everything is per CPU. Reading the clock twice would show in the cheapest calls, so of those only
 * a sample is timed. /sys/fs/wappa/MAJOR:MINOR/calls/NAME has the number of calls, then the
 * nanoseconds of the timed ones, and then their number in each bucket.
 */

#include <linux/percpu.h>
#include <linux/sched/clock.h>
#include <linux/slab.h>
#include <linux/sysfs.h>

#include "wappa.h"

/* Bucket n is for less than 1024 * 4^n ns, and the last for the rest, as on FUSE. */
#define BUCKETS 12
/* A prime, so that it keeps no step with a program's batches. */
#define SAMPLE_EVERY 31

#define OWN(op)
#define SAMPLED(op, text) [WAPPA_##op] = { text, SAMPLE_EVERY },
#define TIMED(op, text) [WAPPA_##op] = { text, 1 },

static const struct {
	const char *name;
	u8 period;
} kinds[WAPPA_OPS] = { WAPPA_CALLS(OWN, TIMED, SAMPLED) };

struct wappa_histogram {
	u64 sum_ns;
	u64 buckets[BUCKETS];
};

struct wappa_latency_file {
	struct kobj_attribute attribute;
	struct wappa_latencies *latencies;
};

/* Each array has an element for each op. */
int wappa_latencies_init(struct wappa_latencies *latencies)
{
	latencies->tallies = __alloc_percpu(WAPPA_OPS * sizeof(struct wappa_tally), sizeof(u64));
	latencies->histograms = __alloc_percpu(WAPPA_OPS * sizeof(struct wappa_histogram), sizeof(u64));
	latencies->files = kcalloc(WAPPA_OPS, sizeof(*latencies->files), GFP_KERNEL);
	return latencies->tallies && latencies->histograms && latencies->files ? 0 : -ENOMEM;
}

void wappa_latencies_free(struct wappa_latencies *latencies)
{
	free_percpu(latencies->tallies);
	free_percpu(latencies->histograms);
	kfree(latencies->files);
}

u64 wappa_sample_begin(struct wappa_latencies *latencies, enum wappa_op op)
{
	struct wappa_tally *tally = get_cpu_ptr(&latencies->tallies[op]);

	tally->next_sample = tally->calls + kinds[op].period;
	put_cpu_ptr(tally);
	return local_clock() ?: 1;
}

void wappa_sample_end(struct wappa_latencies *latencies, enum wappa_op op, u64 began_ns)
{
	/* The clock of another CPU may be a little behind. */
	u64 ns = max_t(s64, local_clock() - began_ns, 0);
	int bucket = (fls64(ns >> 10) + 1) / 2;

	bucket = min(bucket, BUCKETS - 1);
	this_cpu_add(latencies->histograms[op].sum_ns, ns);
	this_cpu_inc(latencies->histograms[op].buckets[bucket]);
}

static ssize_t show(struct kobject *dir, struct kobj_attribute *attribute, char *page)
{
	struct wappa_latency_file *file = container_of(attribute, typeof(*file), attribute);
	struct wappa_latencies *latencies = file->latencies;
	enum wappa_op op = file - latencies->files;
	struct wappa_histogram all = {};
	u64 calls = 0;
	int cpu, len;

	for_each_possible_cpu(cpu) {
		struct wappa_histogram *own = per_cpu_ptr(&latencies->histograms[op], cpu);

		calls += READ_ONCE(per_cpu_ptr(&latencies->tallies[op], cpu)->calls);
		all.sum_ns += READ_ONCE(own->sum_ns);
		for (int i = 0; i < BUCKETS; i++)
			all.buckets[i] += READ_ONCE(own->buckets[i]);
	}
	len = sysfs_emit(page, "%llu %llu", calls, all.sum_ns);
	for (int i = 0; i < BUCKETS; i++)
		len += sysfs_emit_at(page, len, " %llu", all.buckets[i]);
	return len + sysfs_emit_at(page, len, "\n");
}

/* The files go when `dir` does. */
int wappa_latencies_add(struct wappa_latencies *latencies, struct kobject *dir)
{
	struct attribute *none[] = { NULL };
	const struct attribute_group group = { .name = "calls", .attrs = none };
	int err = sysfs_create_group(dir, &group);

	for (int op = 0; op < WAPPA_OPS && !err; op++) {
		struct wappa_latency_file *file = &latencies->files[op];

		if (!kinds[op].name)
			continue;
		file->attribute = (struct kobj_attribute){
			.attr = { .name = kinds[op].name, .mode = 0444 }, .show = show,
		};
		file->latencies = latencies;
		sysfs_attr_init(&file->attribute.attr);
		err = sysfs_add_file_to_group(dir, &file->attribute.attr, group.name);
	}
	return err;
}
