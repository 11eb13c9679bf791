// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A mount's journal: the changes that are not yet durable, for a successor to redo.
 *
 * Each CPU appends to chunks of its own, so changes lie in no order but have their numbers. No
 * number is missing once the gate has drained, because a thread leaves a failed instance only where
 * it panics or sleeps, and it does neither between numbering a change and keeping it. An endless
 * loop is ended anywhere, and if that leaves a gap, the successor refuses to start.
 */

#include <linux/sizes.h>

#include "wappa.h"

#define CHUNK_BYTES SZ_16K
/* Beyond this, the file system is asked to commit. */
#define CROWDED_BYTES SZ_4M

struct entry {
	u64 sequence;
	size_t len;
	u8 bytes[];
};

struct chunk {
	struct list_head link;
	u64 newest;			/* the highest number in it */
	size_t len, capacity;
	u8 entries[];
};

struct lane {
	spinlock_t lock;
	struct chunk *open;		/* or NULL */
};

struct wappa_journal {
	struct wappa_mount *mount;
	struct lane __percpu *lanes;
	atomic64_t durable;
	u64 resumed;			/* the newest change that the instance has found here */
	spinlock_t lock;		/* guards the next two */
	struct list_head full;
	size_t full_bytes;
	struct work_struct committer;
};

static void commit(struct work_struct *work)
{
	wappa_call_mount(container_of(work, struct wappa_journal, committer)->mount, WAPPA_SYNC, NULL);
}

struct wappa_journal *wappa_journal_new(struct wappa_mount *mount)
{
	struct wappa_journal *journal = kzalloc(sizeof(*journal), GFP_KERNEL);
	int cpu;

	if (journal)
		journal->lanes = alloc_percpu(struct lane);
	if (!journal || !journal->lanes) {
		kfree(journal);
		return NULL;
	}
	for_each_possible_cpu(cpu)
		spin_lock_init(&per_cpu_ptr(journal->lanes, cpu)->lock);
	journal->mount = mount;
	spin_lock_init(&journal->lock);
	INIT_LIST_HEAD(&journal->full);
	INIT_WORK(&journal->committer, commit);
	return journal;
}

/* From here on the journal makes no call. */
void wappa_journal_stop(struct wappa_journal *journal)
{
	if (journal)
		disable_work_sync(&journal->committer);
}

static void free_chunks(struct list_head *chunks)
{
	struct chunk *chunk, *next;

	list_for_each_entry_safe(chunk, next, chunks, link)
		kvfree(chunk);
}

void wappa_journal_free(struct wappa_journal *journal)
{
	int cpu;

	if (!journal)
		return;
	for_each_possible_cpu(cpu)
		kvfree(per_cpu_ptr(journal->lanes, cpu)->open);
	free_chunks(&journal->full);
	free_percpu(journal->lanes);
	kfree(journal);
}

static struct wappa_journal *own_journal(void)
{
	return wappa_current_frame()->mount->journal;
}

static size_t entry_bytes(size_t len)
{
	return ALIGN(sizeof(struct entry) + len, __alignof__(struct entry));
}

static void *allocate_chunk(size_t size, gfp_t gfp)
{
	return kvmalloc(size, gfp);
}

/* Gives the lane an empty chunk with at least this much room. */
static noinline void replace_chunk(struct wappa_journal *journal, struct lane *lane, size_t bytes)
{
	size_t capacity = max(bytes, CHUNK_BYTES - sizeof(struct chunk));
	/* The gate has made this a scope with no reclaim from file systems. */
	struct chunk *chunk = wappa_alloc_retry(allocate_chunk, sizeof(*chunk) + capacity, GFP_KERNEL);

	*chunk = (struct chunk){ .capacity = capacity };
	scoped_guard(spinlock, &lane->lock)
		swap(lane->open, chunk);
	if (!chunk)
		return;
	guard(spinlock)(&journal->lock);
	list_add_tail(&chunk->link, &journal->full);
	journal->full_bytes += chunk->capacity;
	/* Until the first instance has started, there is none to ask. */
	if (journal->full_bytes > CROWDED_BYTES && READ_ONCE(journal->mount->recovers))
		queue_work(system_long_wq, &journal->committer);
}

static bool append(struct wappa_journal *journal, struct lane *lane, u64 sequence,
		   const u8 *change, size_t len)
{
	struct chunk *chunk;
	struct entry *entry;

	guard(spinlock)(&lane->lock);
	chunk = lane->open;
	if (!chunk)
		return false;
	if (chunk->newest <= (u64)atomic64_read(&journal->durable))
		chunk->len = 0;
	if (chunk->capacity - chunk->len < entry_bytes(len))
		return false;
	entry = (struct entry *)(chunk->entries + chunk->len);
	entry->sequence = sequence;
	entry->len = len;
	memcpy(entry->bytes, change, len);
	chunk->len += entry_bytes(len);
	chunk->newest = max(chunk->newest, sequence);
	return true;
}

void wappa_journal_keep(u64 sequence, const u8 *change, size_t len)
{
	struct wappa_journal *journal = own_journal();
	struct lane *lane = raw_cpu_ptr(journal->lanes);

	while (sequence > journal->resumed && !append(journal, lane, sequence, change, len))
		replace_chunk(journal, lane, entry_bytes(len));
	wappa_fault_point();
}

/* A commit and a checkpoint may report out of order. */
void wappa_journal_durable(u64 sequence)
{
	struct wappa_journal *journal = own_journal();
	struct chunk *chunk, *next;
	LIST_HEAD(unneeded);

	scoped_guard(spinlock, &journal->lock) {
		if (sequence > (u64)atomic64_read(&journal->durable))
			atomic64_set(&journal->durable, sequence);
		list_for_each_entry_safe(chunk, next, &journal->full, link) {
			if (chunk->newest > sequence)
				continue;
			list_move(&chunk->link, &unneeded);
			journal->full_bytes -= chunk->capacity;
		}
	}
	free_chunks(&unneeded);
}

/* No instance runs. */
void wappa_journal_clear(struct wappa_journal *journal)
{
	int cpu;

	for_each_possible_cpu(cpu)
		kvfree(xchg(&per_cpu_ptr(journal->lanes, cpu)->open, NULL));
	free_chunks(&journal->full);
	INIT_LIST_HEAD(&journal->full);
	journal->full_bytes = 0;
	journal->resumed = 0;
}

/* Returns the highest number in the chunk. */
static u64 list_chunk(const struct chunk *chunk, u64 after, struct wappa_bytes *changes, size_t count)
{
	const struct entry *entry;

	for (size_t at = 0; chunk && count && at < chunk->len; at += entry_bytes(entry->len)) {
		entry = (const struct entry *)(chunk->entries + at);
		if (entry->sequence > after && entry->sequence - after <= count)
			changes[entry->sequence - after - 1] =
				(struct wappa_bytes){ entry->bytes, entry->len };
	}
	return chunk ? chunk->newest : 0;
}

/* Only an instance that is starting calls this, so nothing changes meanwhile. */
long wappa_journal_resume(u64 sequence, struct wappa_bytes *changes, size_t count)
{
	struct wappa_journal *journal = own_journal();
	u64 newest = sequence;
	struct chunk *chunk;
	int cpu;

	if (sequence < (u64)atomic64_read(&journal->durable))
		return -EUCLEAN;
	list_for_each_entry(chunk, &journal->full, link)
		newest = max(newest, list_chunk(chunk, sequence, changes, count));
	for_each_possible_cpu(cpu) {
		chunk = per_cpu_ptr(journal->lanes, cpu)->open;
		newest = max(newest, list_chunk(chunk, sequence, changes, count));
	}
	journal->resumed = newest;
	return min_t(u64, newest - sequence, LONG_MAX);
}
