// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Rust's allocator, which lists each instance's memory so that all of it can be freed at once.
 *
 * A block is on the list of the CPU that allocated it. Its link lies behind it, or in its struct
 * page, so the block keeps the kernel's natural alignment and a device can use it in place.
 *
 *   up to SLAB_BYTES     kmalloc, with a trailer
 *   up to PAGES_ORDER    whole pages, if they are at hand
 *   otherwise            vmalloc, with a trailer
 *
 * Most calls allocate and free the same few small sizes. So each CPU keeps the last freed block of
 * each such size as a spare, which stays on its list.
 *
 * A caller allocates for the whole volume: it may be taking everyone's checkpoint, and a failed
 * allocation is often a panic. So no block is charged to its cgroup, and only a size that the
 * machine cannot afford is refused.
 */

#include <linux/module.h>
#include <linux/sched/mm.h>
#include <linux/sizes.h>
#include <linux/vmalloc.h>

#include "wappa.h"

#define MAX_SPARE_BYTES 512
#define SPARE_STEP __alignof__(struct trailer)

struct trailer {
	struct list_head link;
	u32 offset, cpu;
};

struct wappa_heap {
	spinlock_t lock;
	struct list_head trailers, pages;
	long bytes;
	void *spares[MAX_SPARE_BYTES / SPARE_STEP + 1];	/* by size */
};

#define SLAB_BYTES (SZ_2K - sizeof(struct trailer))
#define PAGES_ORDER PAGE_ALLOC_COSTLY_ORDER
#define MAX_BLOCK_BYTES min_t(u64, SZ_1G, (u64)totalram_pages() * PAGE_SIZE / 2)

struct wappa_heap __percpu *wappa_heap_new(void)
{
	struct wappa_heap __percpu *heaps = alloc_percpu(struct wappa_heap);
	int cpu;

	if (!heaps)
		return NULL;
	for_each_possible_cpu(cpu) {
		struct wappa_heap *heap = per_cpu_ptr(heaps, cpu);

		spin_lock_init(&heap->lock);
		INIT_LIST_HEAD(&heap->trailers);
		INIT_LIST_HEAD(&heap->pages);
	}
	return heaps;
}

void wappa_use_lasting_heap(bool lasting)
{
	struct wappa_frame *frame = wappa_current_frame();

	frame->heap = lasting ? frame->mount->lasting_heap : frame->instance->heap;
}
EXPORT_SYMBOL_GPL(wappa_use_lasting_heap);

static size_t padded(size_t size, size_t align)
{
	return ALIGN(size, max(align, __alignof__(struct trailer)));
}

static bool has_trailer(const void *memory, size_t size)
{
	return size <= SLAB_BYTES || is_vmalloc_addr(memory);
}

/*
 * Allocates, and retries after a failure. Without __GFP_NOFAIL, vmalloc gives up for a thread that
 * has been killed, and every allocator gives up for the OOM killer's victim. A thread that is
 * reclaiming must not use that flag, and so loops here.
 */
void *wappa_alloc_retry(void *(*allocate)(size_t size, gfp_t gfp), size_t size, gfp_t gfp)
{
	void *memory;

	gfp |= __GFP_NOWARN | (current->flags & PF_MEMALLOC ? 0 : __GFP_NOFAIL);
	while (!(memory = allocate(size, gfp)))
		memalloc_retry_wait(gfp);
	return memory;
}

static void *from_slab(size_t size, gfp_t gfp)
{
	return kmalloc(size, gfp);
}

static void *from_pages(size_t size, gfp_t gfp)
{
	struct page *page = NULL;

	if (size <= PAGE_SIZE) {
		page = alloc_page(gfp);
		return page ? page_address(page) : NULL;
	}
	if (get_order(size) <= PAGES_ORDER)
		page = alloc_pages((gfp & ~__GFP_NOFAIL) | __GFP_COMP | __GFP_NORETRY,
				   get_order(size));
	return page ? page_address(page) : __vmalloc(size + sizeof(struct trailer), gfp);
}

static void track(void *memory, size_t size)
{
	int cpu = raw_smp_processor_id();
	struct wappa_heap *heap = per_cpu_ptr(wappa_current_frame()->heap, cpu);

	guard(spinlock)(&heap->lock);
	heap->bytes += size;
	if (has_trailer(memory, size)) {
		struct trailer *trailer = memory + size;

		trailer->offset = size;
		trailer->cpu = cpu;
		list_add(&trailer->link, &heap->trailers);
	} else {
		set_page_private(virt_to_page(memory), cpu);
		list_add(&virt_to_page(memory)->lru, &heap->pages);
	}
}

static noinline void *allocate(size_t size, size_t align, bool zeroed)
{
	gfp_t gfp = GFP_NOFS | (zeroed ? __GFP_ZERO : 0);
	void *memory;

	/* kmalloc aligns to the greatest power of two that divides the size. */
	if (size <= SLAB_BYTES)
		memory = wappa_alloc_retry(from_slab, ALIGN(size + sizeof(struct trailer), align), gfp);
	else
		memory = wappa_alloc_retry(from_pages, size, gfp);
	track(memory, size);
	return memory;
}

/* Replaces this CPU's spare of a padded size, and returns the old one. */
static void *swap_spare(struct wappa_heap __percpu *heaps, size_t size, void *memory)
{
	return this_cpu_xchg(heaps->spares[size / SPARE_STEP], memory);
}

void *wappa_alloc(size_t size, size_t align, bool zeroed)
{
	void *memory = NULL;

	wappa_fault_point();
	if (align > PAGE_SIZE || (size > PAGE_SIZE && size > MAX_BLOCK_BYTES))
		return NULL;
	size = padded(size, align);
	if (size <= MAX_SPARE_BYTES && align <= SPARE_STEP && !zeroed)
		memory = swap_spare(wappa_current_frame()->heap, size, NULL);
	return memory ?: allocate(size, align, zeroed);
}
EXPORT_SYMBOL_GPL(wappa_alloc);

static void free_block_pages(struct page *page)
{
	set_page_private(page, 0);
	__free_pages(page, compound_order(page));
}

static void untrack(struct wappa_heap *heap, struct list_head *link, size_t size)
{
	guard(spinlock)(&heap->lock);
	heap->bytes -= size;
	list_del(link);
}

void wappa_heap_free(struct wappa_heap __percpu *heaps, void *memory, size_t size, size_t align)
{
	size = padded(size, align);
	if (has_trailer(memory, size)) {
		struct trailer *trailer = memory + size;

		untrack(per_cpu_ptr(heaps, trailer->cpu), &trailer->link, size);
		kvfree(memory);
	} else {
		struct page *page = virt_to_page(memory);

		untrack(per_cpu_ptr(heaps, page_private(page)), &page->lru, size);
		free_block_pages(page);
	}
}

void wappa_free(void *memory, size_t size, size_t align)
{
	struct wappa_heap __percpu *heaps = wappa_current_frame()->heap;

	size = padded(size, align);
	if (size <= MAX_SPARE_BYTES)
		memory = swap_spare(heaps, size, memory);
	if (memory)
		wappa_heap_free(heaps, memory, size, SPARE_STEP);
}
EXPORT_SYMBOL_GPL(wappa_free);

/* What is in use, which the spares are not. */
long wappa_heap_bytes(struct wappa_heap __percpu *heaps)
{
	long bytes = 0;
	int cpu;

	for_each_possible_cpu(cpu) {
		struct wappa_heap *heap = per_cpu_ptr(heaps, cpu);

		bytes += READ_ONCE(heap->bytes);
		for (size_t i = 0; i < ARRAY_SIZE(heap->spares); i++)
			bytes -= READ_ONCE(heap->spares[i]) ? i * SPARE_STEP : 0;
	}
	return bytes;
}

/* No thread may be running the code that uses this heap, or ever do so again. */
void wappa_heap_empty(struct wappa_heap __percpu *heaps)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		struct wappa_heap *heap = per_cpu_ptr(heaps, cpu);
		struct trailer *trailer, *next_trailer;
		struct page *page, *next_page;

		list_for_each_entry_safe(trailer, next_trailer, &heap->trailers, link) {
			list_del(&trailer->link);
			kvfree((void *)trailer - trailer->offset);
			cond_resched();
		}
		list_for_each_entry_safe(page, next_page, &heap->pages, lru) {
			list_del(&page->lru);
			free_block_pages(page);
			cond_resched();
		}
		memset(heap->spares, 0, sizeof(heap->spares));
		WRITE_ONCE(heap->bytes, 0);
	}
}
