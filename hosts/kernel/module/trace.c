// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Writing a recorded mount's trace to a file.
 *
 * A thread inside the gate must not wait for another file system. So entries are buffered here,
 * where a panic cannot lose them, and a work item writes them.
 */

#include <linux/file.h>
#include <linux/module.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include "wappa.h"

#define CHUNK_BYTES SZ_64K
#define MAX_WAITING_BYTES SZ_64M

struct chunk {
	struct list_head link;
	size_t len, capacity;
	u8 bytes[];
};

struct wappa_trace {
	struct wappa_mount *mount;
	struct file *file;
	struct delayed_work writer;
	struct mutex lock;		/* guards the rest */
	struct list_head chunks;
	size_t waiting_bytes;
	bool has_ended;
};

static void end(struct wappa_trace *trace, int err)
{
	if (!trace->has_ended)
		wappa_printk(trace->mount, KERN_ERR, "the trace ends here, with error %d", -err);
	WRITE_ONCE(trace->has_ended, true);
}

static struct chunk *take_oldest(struct wappa_trace *trace)
{
	struct chunk *chunk;

	guard(mutex)(&trace->lock);
	chunk = list_first_entry_or_null(&trace->chunks, struct chunk, link);
	if (chunk) {
		list_del(&chunk->link);
		trace->waiting_bytes -= chunk->capacity;
	}
	return chunk;
}

static void write_chunks(struct work_struct *work)
{
	struct wappa_trace *trace = container_of(work, struct wappa_trace, writer.work);
	struct chunk *chunk;
	int err = 0;

	while ((chunk = take_oldest(trace))) {
		loff_t position = 0;	/* the file appends */
		ssize_t done = err ?: kernel_write(trace->file, chunk->bytes, chunk->len, &position);

		if (done != chunk->len) {
			err = done < 0 ? done : -ENOSPC;
			guard(mutex)(&trace->lock);
			end(trace, err);
		}
		kvfree(chunk);
	}
}

int wappa_trace_start(struct wappa_mount *mount, struct file *file)
{
	struct wappa_trace *trace = kzalloc(sizeof(*trace), GFP_KERNEL);

	if (!trace)
		return -ENOMEM;
	trace->mount = mount;
	trace->file = get_file(file);
	INIT_DELAYED_WORK(&trace->writer, write_chunks);
	mutex_init(&trace->lock);
	INIT_LIST_HEAD(&trace->chunks);
	mount->trace = trace;
	return 0;
}

/* For a panic, which a replay is to end with. */
void wappa_trace_end(struct wappa_trace *trace)
{
	if (!trace)
		return;
	guard(mutex)(&trace->lock);
	if (!trace->has_ended)
		wappa_printk(trace->mount, KERN_NOTICE, "the trace ends here, with the panic");
	WRITE_ONCE(trace->has_ended, true);
}

/* No Rust code runs any more. */
void wappa_trace_finish(struct wappa_trace *trace)
{
	if (!trace)
		return;
	cancel_delayed_work_sync(&trace->writer);
	write_chunks(&trace->writer.work);
	fput(trace->file);
	kfree(trace);
}

bool wappa_trace_is_open(void)
{
	struct wappa_trace *trace = wappa_current_frame()->mount->trace;

	return trace && !READ_ONCE(trace->has_ended);
}
EXPORT_SYMBOL_GPL(wappa_trace_is_open);

static void *allocate_chunk(size_t size, gfp_t gfp)
{
	return kvmalloc(size, gfp);
}

static struct chunk *chunk_with_room(struct wappa_trace *trace, size_t len)
{
	size_t capacity = max_t(size_t, len, CHUNK_BYTES - sizeof(struct chunk));
	struct chunk *chunk = list_last_entry(&trace->chunks, struct chunk, link);

	if (!list_empty(&trace->chunks) && chunk->capacity - chunk->len >= len)
		return chunk;
	if (trace->waiting_bytes + capacity > MAX_WAITING_BYTES)
		return NULL;
	/* The gate has made this a scope with no reclaim from file systems. */
	chunk = wappa_alloc_retry(allocate_chunk, struct_size(chunk, bytes, capacity), GFP_KERNEL);
	chunk->len = 0;
	chunk->capacity = capacity;
	trace->waiting_bytes += capacity;
	list_add_tail(&chunk->link, &trace->chunks);
	return chunk;
}

/* With no @bytes, this ends the trace. */
void wappa_trace_append(const u8 *bytes, size_t len)
{
	struct wappa_trace *trace = wappa_current_frame()->mount->trace;
	struct chunk *chunk;

	guard(mutex)(&trace->lock);
	chunk = bytes && !trace->has_ended ? chunk_with_room(trace, len) : NULL;
	if (!chunk)
		return end(trace, -ENOMEM);
	memcpy(chunk->bytes + chunk->len, bytes, len);
	chunk->len += len;
	queue_delayed_work(system_long_wq, &trace->writer, HZ / 50);
}
EXPORT_SYMBOL_GPL(wappa_trace_append);
