// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Asking a mapped file system where a file's bytes lie, and handing those extents to iomap.
 *
 * The host makes every call that can change a file's mappings, so two counters in the inode tell
 * whether an extent is still valid. Each is incremented after the call, and before the folios
 * concerned are unlocked or finish their writeback.
 *
 *   sequence     counts every such call, and validates a cached extent
 *   revocations  counts all but reserve and allocate, which leave earlier extents valid. It
 *                validates an extent that a write or a writeback is in the middle of using, and
 *                a cached extent of written data
 *
 * A change of subvolumes concerns any number of files, so a counter in the mount is added to both.
 */

#include <linux/blkdev.h>
#include <linux/sizes.h>

#include "wappa.h"

/* Bounds what a short or interrupted write has to give back. */
#define MAX_RESERVATION_BYTES SZ_16M

/* The extent's space was reserved by the call that returned it. */
#define IOMAP_F_FRESH IOMAP_F_PRIVATE

/* Random I/O goes all over a file, so the last extent is seldom the one that is needed next. */
struct wappa_extent_cache {
	unsigned int count;		/* of all that were ever put in the ring */
	struct wappa_cached_extent ring[40];
};

void wappa_remember_more(struct inode *inode)
{
	struct wappa_extent_cache *recent;

	if (READ_ONCE(wappa_i(inode)->recent))
		return;
	recent = kzalloc(sizeof(*recent), GFP_KERNEL_ACCOUNT);
	if (cmpxchg_release(&wappa_i(inode)->recent, NULL, recent))
		kfree(recent);
}

void wappa_revoke_mappings(struct inode *inode)
{
	atomic_inc(&wappa_i(inode)->sequence);
	smp_mb__before_atomic(); /* a thread that sees the next increment can use no cached extent */
	atomic_inc(&wappa_i(inode)->revocations);
}

static u32 read_counter(struct wappa_inode *wi, const atomic_t *counter)
{
	return atomic_read_acquire(counter) + atomic_read_acquire(&wappa_sb(wi->vfs.i_sb)->revocations);
}

bool wappa_iomap_valid(struct inode *inode, const struct iomap *iomap)
{
	return iomap->validity_cookie == read_counter(wappa_i(inode), &wappa_i(inode)->revocations);
}

/* Whether a cached extent can serve @op. Data that is not shared serves all three. */
static bool can_serve(struct wappa_inode *wi, const struct wappa_cached_extent *cached,
		      enum wappa_op op, u64 pos)
{
	if (pos - cached->extent.offset >= cached->extent.len ||
	    ((cached->extent.flags & WAPPA_EXTENT_SHARED) && op != WAPPA_MAP))
		return false;
	if (cached->extent.kind == WAPPA_DATA)
		return cached->revocations == read_counter(wi, &wi->revocations);
	return cached->sequence == read_counter(wi, &wi->sequence) &&
	       (cached->op == op || (cached->op == WAPPA_RESERVE && op == WAPPA_MAP));
}

static const struct wappa_cached_extent *find(struct wappa_inode *wi, enum wappa_op op, u64 pos)
{
	const struct wappa_extent_cache *recent = READ_ONCE(wi->recent);

	if (can_serve(wi, &wi->last, op, pos))
		return &wi->last;
	for (int i = 0; recent && i < min_t(u32, recent->count, ARRAY_SIZE(recent->ring)); i++)
		if (can_serve(wi, &recent->ring[i], op, pos))
			return &recent->ring[i];
	return NULL;
}

static void cache_extent(struct wappa_inode *wi, const struct wappa_cached_extent *cached)
{
	struct wappa_extent_cache *recent = READ_ONCE(wi->recent);

	write_seqlock(&wi->last_lock);
	wi->last = *cached;
	if (recent && cached->extent.kind == WAPPA_DATA)
		recent->ring[recent->count++ % ARRAY_SIZE(recent->ring)] = *cached;
	write_sequnlock(&wi->last_lock);
}

static bool must_ask(struct inode *inode, enum wappa_op op)
{
	return op != WAPPA_MAP && wappa_has(inode->i_sb, WAPPA_FEATURE_COPY_ON_WRITE);
}

/* Whether a write to the extent goes to other blocks, even if it holds data. */
static bool moves(struct inode *inode, enum wappa_op op, const struct wappa_extent *extent)
{
	return must_ask(inode, op) || (extent->flags & WAPPA_EXTENT_SHARED);
}

static bool reserves(struct inode *inode, enum wappa_op op, const struct wappa_extent *extent)
{
	return op == WAPPA_RESERVE && (extent->kind != WAPPA_DATA || moves(inode, op, extent));
}

static bool find_cached(struct wappa_inode *wi, enum wappa_op op, u64 pos,
			struct wappa_extent *extent)
{
	const struct wappa_cached_extent *cached;
	unsigned int version;

	do {
		version = read_seqbegin(&wi->last_lock);
		cached = find(wi, op, pos);
		if (cached)
			*extent = cached->extent;
	} while (read_seqretry(&wi->last_lock, version));
	extent->flags &= WAPPA_EXTENT_SHARED;
	return cached;
}

static bool has_address(const struct wappa_extent *extent)
{
	return extent->kind == WAPPA_UNWRITTEN || extent->kind == WAPPA_DATA;
}

/* iomap trusts what it is given, and safe Rust must not be able to upset the kernel. */
static bool is_sound(struct inode *inode, enum wappa_op op, u64 pos,
		     const struct wappa_extent *extent)
{
	u64 device_bytes = wappa_device_bytes(wappa_sb(inode->i_sb));

	if (op == WAPPA_MAP)
		device_bytes = round_up(device_bytes, i_blocksize(inode));
	if (extent->offset > pos || pos - extent->offset >= extent->len || extent->device ||
	    !IS_ALIGNED(extent->offset | extent->len | extent->address, i_blocksize(inode)))
		return false;
	if (has_address(extent))
		return extent->address < device_bytes && extent->len <= device_bytes - extent->address;
	if (extent->kind == WAPPA_INLINE)
		return (op == WAPPA_MAP || (op == WAPPA_RESERVE && wappa_has_checksums(inode))) &&
		       !extent->offset && extent->len == i_blocksize(inode);
	return op == WAPPA_MAP || (op == WAPPA_RESERVE && extent->kind == WAPPA_DELAYED);
}

static int ask(struct inode *inode, enum wappa_op op, u64 pos, u64 len, struct wappa_extent *extent)
{
	struct wappa_inode *wi = wappa_i(inode);
	u32 revocations = read_counter(wi, &wi->revocations);
	u32 sequence = read_counter(wi, &wi->sequence);
	u64 start = round_down(pos, i_blocksize(inode));
	u64 end = round_up(pos + len, i_blocksize(inode));
	/* A hole may reach past any offset. */
	u64 limit = round_down(MAX_LFS_FILESIZE, PAGE_SIZE);
	int err;

	*extent = (struct wappa_extent){ .offset = start, .len = end - start };
	err = wappa_call(inode, op, extent);
	/*
	 * If another call has changed the sequence meanwhile, the cached extent will not be used.
	 */
	if (op != WAPPA_MAP) {
		atomic_inc(&wi->sequence);
		sequence++;
	}
	if (err)
		return err;
	if (unlikely((extent->flags & WAPPA_EXTENT_CHECKSUMS) && !wappa_has_checksums(inode)))
		WRITE_ONCE(wappa_sb(inode->i_sb)->has_checksums, true);
	/* Only the requested range is reserved, unless the extent needs no reservation. */
	if (reserves(inode, op, extent))
		limit = end;
	extent->len = min(extent->len, limit - min(extent->offset, limit));
	if (!is_sound(inode, op, pos, extent)) {
		wappa_complain(wappa_sb(inode->i_sb),
			       "inode %llu has an impossible mapping at byte %llu; run fsck",
			       (u64)inode->i_ino, pos);
		return -EUCLEAN;
	}
	/* Under copy-on-write, the newly allocated blocks do not yet hold the file's data. */
	if (op != WAPPA_ALLOCATE || !moves(inode, op, extent))
		cache_extent(wi, &(struct wappa_cached_extent){ *extent, op, sequence, revocations });
	return 0;
}

/*
 * Serves @op, one of map, reserve and allocate, for the start of a range. IOMAP_WRITE without
 * IOMAP_FAULT says that the caller holds no folio, so that this may make room.
 */
int wappa_map(struct inode *inode, enum wappa_op op, loff_t pos, u64 len, unsigned int flags,
	      struct iomap *iomap)
{
	static const u16 types[] = {
		[WAPPA_HOLE] = IOMAP_HOLE,
		[WAPPA_DELAYED] = IOMAP_DELALLOC,
		[WAPPA_UNWRITTEN] = IOMAP_UNWRITTEN,
		[WAPPA_DATA] = IOMAP_MAPPED,
		[WAPPA_INLINE] = IOMAP_INLINE,
	};
	struct wappa_inode *wi = wappa_i(inode);
	struct wappa_extent extent = {};

	if (wappa_is_down(inode->i_sb))
		return -EIO;
	iomap->validity_cookie = read_counter(wi, &wi->revocations);
	/* Whether a cached extent is still shared, only the file system knows. */
	if (must_ask(inode, op) || !find_cached(wi, op, pos, &extent) ||
	    ((flags & IOMAP_REPORT) && extent.flags)) {
		int err = flags & IOMAP_NOWAIT ? -EAGAIN : ask(inode, op, pos, len, &extent);

		if (err == -ENOSPC && (flags & (IOMAP_WRITE | IOMAP_FAULT)) == IOMAP_WRITE) {
			wappa_make_room(inode->i_sb);
			iomap->validity_cookie = read_counter(wi, &wi->revocations);
			err = ask(inode, op, pos, len, &extent);
		}
		if (err)
			return err;
	}
	/* I/O that has begun cannot be retried as a whole. */
	if ((flags & (IOMAP_NOWAIT | IOMAP_OVERWRITE_ONLY)) && pos + len > extent.offset + extent.len)
		return -EAGAIN;
	if (reserves(inode, op, &extent))
		wappa_note_reserved(inode, pos, min(pos + len, extent.offset + extent.len));
	iomap->offset = extent.offset;
	iomap->length = extent.len;
	iomap->type = types[extent.kind];
	iomap->addr = has_address(&extent) ? extent.address : IOMAP_NULL_ADDR;
	iomap->flags = (extent.flags & WAPPA_EXTENT_FRESH) && op == WAPPA_RESERVE ? IOMAP_F_FRESH : 0;
	if ((flags & IOMAP_REPORT) && (extent.flags & WAPPA_EXTENT_SHARED))
		iomap->flags |= IOMAP_F_SHARED;
	iomap->bdev = inode->i_sb->s_bdev;
	iomap->private = NULL;
	if (extent.kind == WAPPA_INLINE && op == WAPPA_RESERVE) {
		iomap->type = IOMAP_DELALLOC;
		iomap->private = WAPPA_OVER_INLINE;
	}
	compat_revalidate_iomap(iomap);
	return 0;
}

/* Only a mapping tells whether the volume has checksums, and a read must know before it starts. */
int wappa_learn_checksums(struct inode *inode)
{
	struct wappa_mount *mount = wappa_sb(inode->i_sb);
	struct iomap iomap;
	int err;

	if (likely(smp_load_acquire(&mount->has_mapped)))
		return 0;
	err = wappa_map(inode, WAPPA_MAP, 0, 1, 0, &iomap);
	if (!err)
		smp_store_release(&mount->has_mapped, true);
	return err;
}

/* Inline data is read through the file system, so readers check this before they call iomap. */
bool wappa_is_inline(struct inode *inode)
{
	loff_t stored = READ_ONCE(wappa_i(inode)->stored_size);
	struct iomap iomap;

	return stored <= i_blocksize(inode) && !wappa_map(inode, WAPPA_MAP, 0, 1, 0, &iomap) &&
	       iomap.type == IOMAP_INLINE;
}

int wappa_read_begin(struct inode *inode, loff_t pos, loff_t len, unsigned int flags,
		     struct iomap *iomap, struct iomap *srcmap)
{
	int err = wappa_map(inode, WAPPA_MAP, pos, len, flags, iomap);

	if (err || (flags & IOMAP_REPORT))
		return err;
	/* A direct read has just written the cached data, so what is still delayed came later. */
	if (iomap->type == IOMAP_DELALLOC)
		iomap->type = IOMAP_HOLE;
	if (iomap->type == IOMAP_MAPPED && iomap->addr + iomap->length > bdev_nr_bytes(iomap->bdev))
		return wappa_tail_map(inode, pos, iomap);
	/* This gets the bio to wappa_checked_submit(), which maps it again. */
	if (iomap->type == IOMAP_INLINE && (flags & IOMAP_DIRECT) && wappa_has_checksums(inode)) {
		iomap->type = IOMAP_MAPPED;
		iomap->addr = 0;
	}
	return iomap->type == IOMAP_INLINE ? -EIO : 0;
}

const struct iomap_ops wappa_read_ops = { .iomap_begin = wappa_read_begin };

static int write_begin(struct inode *inode, loff_t pos, loff_t len, unsigned int flags,
		       struct iomap *iomap, struct iomap *srcmap)
{
	len = min_t(loff_t, len, MAX_RESERVATION_BYTES);
	return wappa_map(inode, WAPPA_RESERVE, pos, len, flags, iomap);
}

void wappa_unreserve(struct inode *inode, loff_t pos, loff_t len, struct iomap *unused)
{
	struct wappa_range range = { .offset = pos, .len = len };

	wappa_note_unreserved(inode, pos, pos + len);
	wappa_call(inode, WAPPA_UNRESERVE, &range);
	wappa_revoke_mappings(inode);
}

static int write_end(struct inode *inode, loff_t pos, loff_t len, ssize_t written,
		     unsigned int flags, struct iomap *iomap)
{
	loff_t start = iomap_last_written_block(inode, pos, written);
	loff_t end = round_up(pos + len, i_blocksize(inode));

	if (!(iomap->flags & IOMAP_F_FRESH) || (flags & IOMAP_FAULT) || start >= end)
		return 0;
	/* A page fault may have come to rely on part of the reservation; iomap spares that part. */
	filemap_invalidate_lock(inode->i_mapping);
	iomap_write_delalloc_release(inode, start, end, flags, iomap, wappa_unreserve);
	filemap_invalidate_unlock(inode->i_mapping);
	return 0;
}

const struct iomap_ops wappa_write_ops = { .iomap_begin = write_begin, .iomap_end = write_end };

/* Zeroing is a cached write, except where there is nothing but zeros already. */
static int zero_begin(struct inode *inode, loff_t pos, loff_t len, unsigned int flags,
		      struct iomap *iomap, struct iomap *srcmap)
{
	/* In this order, since cached data may be written and dropped at any moment. */
	bool cached = filemap_range_has_page(inode->i_mapping, pos, pos + len - 1);
	int err = wappa_map(inode, WAPPA_MAP, pos, len, 0, iomap);

	if (err || iomap->type == IOMAP_HOLE)
		return err;
	if (!cached && (iomap->type == IOMAP_DELALLOC || iomap->type == IOMAP_UNWRITTEN)) {
		iomap->type = IOMAP_HOLE;
		return 0;
	}
	err = wappa_map(inode, WAPPA_RESERVE, pos, len, IOMAP_WRITE, iomap);
	if (!err && iomap->type == IOMAP_UNWRITTEN)
		iomap->type = IOMAP_DELALLOC;
	return err;
}

const struct iomap_ops wappa_zero_ops = { .iomap_begin = zero_begin };

/*
 * Tells the file system that a write has ended with @err, and returns the write's outcome.
 * @checksums may be NULL. Unless the write @remaps, it has only overwritten data in place. If the
 * @attempts become void, the write has to be made again.
 */
int wappa_written(struct inode *inode, loff_t pos, u64 len, int err,
		  const struct wappa_buffer *checksums, bool remaps, struct wappa_attempts *attempts)
{
	struct wappa_range range = { .offset = pos, .len = len, .detail = (u64)checksums };
	int refused = wappa_call_bound(inode, err ? WAPPA_WRITE_FAILED : WAPPA_WRITTEN, &range, attempts);

	if (!attempts->is_void)
		wappa_note_written(inode, pos, pos + len);
	if (remaps)
		wappa_revoke_mappings(inode);
	if (!err && !refused)
		wappa_stored_up_to(inode, pos + len);
	else if (!err)
		wappa_learn_stored_size(inode);
	return err ?: refused;
}
