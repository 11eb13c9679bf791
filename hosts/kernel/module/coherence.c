// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Cache coherence, for a file system that can change without this host's knowledge.
 *
 * Such a file system may limit how long names and attributes are cached, and may report what has
 * changed. A file system that does neither pays for none of this.
 */

#include <linux/iversion.h>
#include <linux/module.h>
#include <linux/namei.h>
#include <linux/posix_acl.h>

#include "wappa.h"

/* An inode, or a name in it. */
struct invalidation {
	struct list_head link;
	u64 ino;
	size_t name_len;
	char name[];
};

u64 wappa_expiry(u64 lifetime_ns)
{
	return get_jiffies_64() + nsecs_to_jiffies64(lifetime_ns);
}

static bool has_passed(u64 expiry)
{
	return time_after_eq64(get_jiffies_64(), expiry);
}

void wappa_renew_entry(struct dentry *dentry)
{
	u64 lifetime_ns = wappa_sb(dentry->d_sb)->config.entry_lifetime_ns;

	if (lifetime_ns != WAPPA_FOREVER)
		WRITE_ONCE(dentry->d_time, wappa_expiry(lifetime_ns));
}

/*
 * Makes a call that changes names. The API guarantees that no lookup in the directory overlaps such
 * a call. The directory's lock is not enough for that, since a lookup that revalidates an entry
 * cannot always take it.
 */
long wappa_change_names(struct inode *dir, struct timespec64 now, enum wappa_op op, void *args)
{
	struct wappa_mount *mount = wappa_sb(dir->i_sb);

	if (mount->config.entry_lifetime_ns == WAPPA_FOREVER)
		return wappa_call_at(dir, now, op, args);
	guard(rwsem_read)(&mount->names);
	return wappa_call_at(dir, now, op, args);
}

static int still_names(struct inode *dir, struct dentry *dentry)
{
	struct inode *inode = d_inode(dentry);
	struct wappa_attr attr;
	struct wappa_entry entry = { .attr = &attr };
	struct name_snapshot snapshot;
	int err;

	take_dentry_name_snapshot(&snapshot, dentry);
	entry.name = (struct wappa_bytes){ snapshot.name.name, snapshot.name.len };
	err = wappa_call(dir, WAPPA_LOOKUP, &entry);
	release_dentry_name_snapshot(&snapshot);
	if (err)
		return err == -ENOENT ? !inode : err;
	if (!inode || attr.ino != inode->i_ino || attr.generation != inode->i_generation ||
	    inode_wrong_type(inode, attr.mode))
		return 0;
	wappa_renew_entry(dentry);
	return 1;
}

/*
 * For a call that is about to remove or replace a name, with the directory locked. A change of
 * subvolumes lets such calls go on before it has invalidated its names. The VFS retries after ESTALE.
 */
int wappa_check_name(struct inode *dir, struct dentry *dentry)
{
	int valid;

	if (likely(!atomic_read(&wappa_sb(dir->i_sb)->subvolume_changes)))
		return 0;
	valid = still_names(dir, dentry);
	if (valid)
		return min(valid, 0);
	d_drop(dentry);
	return -ESTALE;
}

static int revalidate_entry(COMPAT_REVALIDATE_PARENT struct dentry *dentry, unsigned int flags)
{
	struct dentry *parent;
	int valid = 1;
	/* Someone else may have made the name since, and O_CREAT must then open that file. */
	bool doubts = (flags & LOOKUP_REVAL) || ((flags & LOOKUP_CREATE) && d_really_is_negative(dentry));

	if (!doubts && !has_passed(READ_ONCE(dentry->d_time)))
		return 1;
	if (flags & LOOKUP_RCU)
		return -ECHILD;
	if (d_really_is_negative(dentry))
		return 0;
	/* This very thread may hold the directory's lock, so it must not wait for that. */
	parent = dget_parent(dentry);
	if (inode_trylock_shared(d_inode(parent))) {
		if (dentry->d_parent == parent)
			valid = still_names(d_inode(parent), dentry);
		inode_unlock_shared(d_inode(parent));
	} else {
		guard(rwsem_write)(&wappa_sb(dentry->d_sb)->names);
		if (READ_ONCE(dentry->d_parent) == parent)
			valid = still_names(d_inode(parent), dentry);
	}
	dput(parent);
	return valid;
}

const struct dentry_operations wappa_expiring_dentry_operations = {
	.d_revalidate = revalidate_entry,
};

/* Returns whether the contents seem to have changed. */
static bool load_links_and_times(struct inode *inode, const struct wappa_attr *attr)
{
	struct wappa_inode *wi = wappa_i(inode);
	bool modified = attr->times[WAPPA_MTIME] != wi->stored_times[WAPPA_MTIME];

	for (int which = 0; which < WAPPA_TIMES; which++) {
		if (wappa_get_time(inode, which) == wi->stored_times[which])
			wappa_load_time(inode, which, ns_to_timespec64(attr->times[which]));
		wi->stored_times[which] = attr->times[which];
	}
	WRITE_ONCE(wi->fetched_ctime, attr->times[WAPPA_CTIME]);
	set_nlink(inode, attr->nlink);
	inode->i_blocks = DIV_ROUND_UP(attr->allocated, SECTOR_SIZE);
	WRITE_ONCE(wi->attr_expiry, wappa_expiry(wappa_sb(inode->i_sb)->config.attr_lifetime_ns));
	return modified;
}

static void load_size(struct inode *inode, loff_t size)
{
	filemap_invalidate_lock(inode->i_mapping);
	truncate_setsize(inode, size);
	WRITE_ONCE(wappa_i(inode)->stored_size, size);
	clear_bit(WAPPA_TAIL_ZEROED, &wappa_i(inode)->state);
	filemap_invalidate_unlock(inode->i_mapping);
}

static void drop_clean_data(struct inode *inode)
{
	wappa_revoke_mappings(inode);
	invalidate_inode_pages2(&inode->i_data);
}

/*
 * Fetches the attributes anew. Links, times and the size could be changing through this host too,
 * so they are taken only if the caller has @locked the inode.
 */
int wappa_reload(struct inode *inode, bool locked)
{
	struct wappa_inode *wi = wappa_i(inode);
	bool appending = i_size_read(inode) != READ_ONCE(wi->stored_size);
	struct wappa_attr attr;
	bool modified = false;

	scoped_guard(mutex, &wi->attr_lock) {
		int err = wappa_call(inode, WAPPA_GETATTR, &attr);

		err = err ?: wappa_check_attr(inode->i_sb, &attr);
		if (err)
			return err;
		if (attr.generation != inode->i_generation || inode_wrong_type(inode, attr.mode))
			return -ESTALE;
		wappa_load_access(inode, &attr);
		if (locked)
			modified = load_links_and_times(inode, &attr);
	}
	clear_bit(WAPPA_NO_XATTRS, &wi->state);
	forget_all_cached_acls(inode);
	if (!locked)
		return 0;
	inode_set_flags(inode, 0, S_NOSEC);
	if (!appending && attr.size != inode->i_size) {
		load_size(inode, attr.size);
		modified = true;
	}
	if (modified)
		drop_clean_data(inode);
	return 0;
}

/* For an open. Times are too coarse to tell whether somebody else has written to the file. */
int wappa_refresh(struct inode *inode)
{
	int err;

	inode_lock(inode);
	err = wappa_reload(inode, true);
	drop_clean_data(inode);
	inode_unlock(inode);
	return err;
}

static bool attrs_have_expired(struct inode *inode)
{
	return wappa_attrs_expire(inode->i_sb) && has_passed(READ_ONCE(wappa_i(inode)->attr_expiry));
}

/* The caller may hold the inode's lock already. */
int wappa_try_reload(struct inode *inode)
{
	bool locked = inode_trylock(inode);
	int err = wappa_reload(inode, locked);

	if (locked)
		inode_unlock(inode);
	return err;
}

int wappa_revalidate(struct inode *inode)
{
	return likely(!attrs_have_expired(inode)) ? 0 : wappa_try_reload(inode);
}

int wappa_permission(struct mnt_idmap *idmap, struct inode *inode, int mask)
{
	bool asks = wappa_has(inode->i_sb, WAPPA_FEATURE_ACCESS) &&
		    (mask & (MAY_ACCESS | MAY_CHDIR | MAY_OPEN));
	u64 wanted = mask & (MAY_READ | MAY_WRITE | MAY_EXEC);

	if (mask & MAY_NOT_BLOCK) {
		if (asks || attrs_have_expired(inode))
			return -ECHILD;
		return generic_permission(idmap, inode, mask);
	}
	return wappa_revalidate(inode) ?: generic_permission(idmap, inode, mask) ?:
	       (asks ? wappa_call(inode, WAPPA_ACCESS, &wanted) : 0);
}

void wappa_queue_invalidation(struct wappa_mount *mount, u64 ino, const char *name, size_t len)
{
	struct invalidation *note = kmalloc(struct_size(note, name, len), GFP_NOFS | __GFP_NOFAIL);

	note->ino = ino;
	note->name_len = len;
	memcpy(note->name, name, len);
	guard(spinlock)(&mount->lock);
	if (mount->unmounting) {
		kfree(note);
		return;
	}
	list_add_tail(&note->link, &mount->invalidations);
	queue_work(system_long_wq, &mount->invalidator);
}

/* The caller is inside the gate and cannot wait for the VFS, so this only queues the work. */
void wappa_invalidate(u64 ino, const char *name, size_t len)
{
	struct wappa_mount *mount = wappa_current_frame()->mount;

	if (ino)
		wappa_queue_invalidation(mount, ino, name, len);
	else
		wake_up_all(&mount->pollers);
}
EXPORT_SYMBOL_GPL(wappa_invalidate);

static void invalidate_entry(struct inode *dir, const struct invalidation *note)
{
	struct qstr name = QSTR_INIT(note->name, note->name_len);
	struct dentry *parent = d_find_any_alias(dir), *dentry;

	if (!parent)
		return;
	name.hash = full_name_hash(parent, note->name, note->name_len);
	dentry = d_lookup(parent, &name);
	if (dentry)
		d_invalidate(dentry);
	dput(dentry);
	dput(parent);
}

static void invalidate(struct super_block *sb, const struct invalidation *note)
{
	struct inode *inode = ilookup(sb, note->ino);

	if (!inode) {
		/*
		 * The inode may just have been read, and must have a new version when it is
		 * reloaded.
		 */
		atomic64_inc(&wappa_sb(sb)->version_floor);
		smp_mb__after_atomic(); /* a miss takes no lock; pairs with hash_inode() */
		inode = ilookup(sb, note->ino);
	}
	if (!inode)
		return;
	/* This also waits for a lookup whose answer is out of date. */
	inode_lock(inode);
	if (note->name_len) {
		invalidate_entry(inode, note);
	} else {
		wappa_reload(inode, true);
		drop_clean_data(inode);
	}
	inode_inc_iversion(inode);
	inode_unlock(inode);
	iput(inode);
}

void wappa_invalidate_queued(struct work_struct *work)
{
	struct wappa_mount *mount = container_of(work, struct wappa_mount, invalidator);
	struct invalidation *note, *next;
	LIST_HEAD(notes);

	scoped_guard(spinlock, &mount->lock)
		list_splice_init(&mount->invalidations, &notes);
	/* A lookup that has its answer but no inode yet must ask again. */
	atomic_long_inc(&mount->evictions);
	list_for_each_entry_safe(note, next, &notes, link) {
		invalidate(mount->sb, note);
		kfree(note);
		cond_resched();
	}
}

/* The VFS tolerates no references to inodes and entries once it begins to unmount. */
void wappa_stop_invalidating(struct wappa_mount *mount)
{
	scoped_guard(spinlock, &mount->lock)
		mount->unmounting = true;
	flush_work(&mount->invalidator);
}
