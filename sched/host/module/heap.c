// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * An instance's heap.
 *
 * Under the run-queue lock, the kernel's allocators may deadlock by waking kswapd, or else refuse
 * large blocks. So all the memory is reserved beforehand, and is freed in one piece however the
 * instance ends.
 *
 * Block sizes are powers of two. A CPU takes pages from the reserve and keeps them. A block that
 * another CPU frees is returned to the page's owner, so free memory cannot pile up on a CPU that
 * does not allocate. No locks are used.
 */

#include "host.h"

#include <linux/llist.h>
#include <linux/mm.h>
#include <linux/vmalloc.h>

#define SMALLEST_ORDER	4
#define ORDERS		32
#define BYTES_PER_CPU	SZ_256K

static ushort heap_mib = 16;
module_param(heap_mib, ushort, 0644);
MODULE_PARM_DESC(heap_mib, "Memory for a policy, besides 256 KiB for each CPU");

/* One CPU's blocks of one size. */
struct size_cache {
	struct llist_node *free;
	struct llist_head returned;
	/* The unused rest of the page that was taken last. */
	void *fresh, *fresh_end;
};

struct wappa_heap {
	void *memory;
	size_t bytes;
	atomic_long_t bytes_taken;
	struct size_cache __percpu *caches;
	/* For each page, the CPU that took it. */
	u16 owners[];
};

struct wappa_heap *wappa_heap_create(void)
{
	size_t bytes = (size_t)READ_ONCE(heap_mib) * SZ_1M + num_online_cpus() * BYTES_PER_CPU;
	struct wappa_heap *heap = vzalloc(struct_size(heap, owners, bytes / PAGE_SIZE));

	if (!heap)
		return NULL;
	heap->bytes = bytes;
	heap->memory = __vmalloc(bytes, GFP_KERNEL | __GFP_NOWARN);
	heap->caches = __alloc_percpu(ORDERS * sizeof(struct size_cache), SMP_CACHE_BYTES);
	if (heap->memory && heap->caches)
		return heap;
	wappa_heap_destroy(heap);
	return NULL;
}

void wappa_heap_destroy(struct wappa_heap *heap)
{
	free_percpu(heap->caches);
	vfree(heap->memory);
	vfree(heap);
}

static unsigned int order_of(size_t size, size_t align)
{
	return fls64(max3(size, align, (size_t)1 << SMALLEST_ORDER) - 1);
}

static bool refill(struct wappa_heap *heap, struct size_cache *cache, size_t bytes)
{
	long start = atomic_long_read(&heap->bytes_taken);

	do {
		if (bytes > heap->bytes - start)
			return false;
	} while (!atomic_long_try_cmpxchg(&heap->bytes_taken, &start, start + bytes));
	heap->owners[start / PAGE_SIZE] = smp_processor_id();
	cache->fresh = heap->memory + start;
	cache->fresh_end = cache->fresh + bytes;
	return true;
}

void *wappa_sched_alloc(size_t size, size_t align)
{
	struct wappa_heap *heap = this_cpu_read(wappa_cpus.callee)->heap;
	unsigned int order = order_of(size, align);
	struct llist_node *block;
	struct size_cache *cache;

	if (order >= ORDERS || align > PAGE_SIZE)
		return NULL;
	cache = this_cpu_ptr(heap->caches + order);
	block = cache->free ?: llist_del_all(&cache->returned);
	if (block) {
		cache->free = block->next;
		return block;
	}
	if (cache->fresh == cache->fresh_end && !refill(heap, cache, PAGE_ALIGN(BIT(order))))
		return NULL;
	block = cache->fresh;
	cache->fresh += BIT(order);
	return block;
}
EXPORT_SYMBOL_GPL(wappa_sched_alloc);

void wappa_sched_free(void *block, size_t size, size_t align)
{
	struct wappa_heap *heap = this_cpu_read(wappa_cpus.callee)->heap;
	unsigned int owner = heap->owners[(block - heap->memory) / PAGE_SIZE];
	struct size_cache *cache = per_cpu_ptr(heap->caches + order_of(size, align), owner);
	struct llist_node *node = block;

	if (owner == smp_processor_id()) {
		node->next = cache->free;
		cache->free = node;
	} else {
		llist_add(node, &cache->returned);
	}
}
EXPORT_SYMBOL_GPL(wappa_sched_free);
