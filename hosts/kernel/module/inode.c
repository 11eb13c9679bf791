// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The kernel's inodes: finding, filling and evicting them.
 *
 * An inode in the cache is the host's one reference to the file system's, and eviction gives it
 * back with a forget.
 */

#include <linux/fiemap.h>

#include "wappa.h"

static struct kmem_cache *inodes;

static void construct(void *object)
{
	struct wappa_inode *wi = object;

	inode_init_once(&wi->vfs);
	mutex_init(&wi->attr_lock);
	seqlock_init(&wi->last_lock);
	init_rwsem(&wi->writeback_lock);
	spin_lock_init(&wi->io_lock);
	wi->ranges = RB_ROOT_CACHED;
	xa_init(&wi->reservations);
	INIT_LIST_HEAD(&wi->ioends);
	INIT_WORK(&wi->ioend_work, wappa_finish_ioends);
}

int wappa_inodes_init(void)
{
	inodes = kmem_cache_create("wappa_inode", sizeof(struct wappa_inode), 0,
				   SLAB_RECLAIM_ACCOUNT | SLAB_ACCOUNT, construct);
	return inodes ? 0 : -ENOMEM;
}

void wappa_inodes_exit(void)
{
	rcu_barrier();
	kmem_cache_destroy(inodes);
}

struct inode *wappa_alloc_inode(struct super_block *sb)
{
	struct wappa_inode *wi = alloc_inode_sb(sb, inodes, GFP_KERNEL);

	if (!wi)
		return NULL;
	wi->state = 0;
	wi->blocks_sequence = 0;
	atomic_set(&wi->sequence, 0);
	atomic_set(&wi->revocations, 0);
	wi->last.extent.len = 0;
	wi->recent = NULL;
	wi->syncer = NULL;
	wi->restore_panics = 0;
	return &wi->vfs;
}

void wappa_free_inode(struct inode *inode)
{
	if (S_ISLNK(inode->i_mode))
		kfree(inode->i_link);
	kfree(wappa_i(inode)->recent);
	kmem_cache_free(inodes, wappa_i(inode));
}

void wappa_evict_inode(struct inode *inode)
{
	truncate_inode_pages_final(&inode->i_data);
	xa_destroy(&wappa_i(inode)->reservations);
	clear_inode(inode);
	if (!test_bit(WAPPA_REFERENCED, &wappa_i(inode)->state))
		return;
	if (inode->i_nlink) {
		wappa_keep_version(inode);
		wappa_call(inode, WAPPA_FORGET, NULL);
		atomic_long_inc(&wappa_sb(inode->i_sb)->evictions);
	} else {
		/* This deletes the file, which must wait for a thaw. */
		sb_start_intwrite(inode->i_sb);
		wappa_call(inode, WAPPA_FORGET, NULL);
		sb_end_intwrite(inode->i_sb);
	}
}

/* A target never changes, so it is kept in i_link, where the VFS looks before it asks. */
static const char *wappa_get_link(struct dentry *dentry, struct inode *inode,
				  struct delayed_call *done)
{
	char *scratch __free(kfree) = NULL;
	struct wappa_buffer buffer;
	char *target;
	long len;

	if (!dentry)
		return ERR_PTR(-ECHILD);
	scratch = kmalloc(PATH_MAX, GFP_KERNEL);
	if (!scratch)
		return ERR_PTR(-ENOMEM);
	buffer = (struct wappa_buffer){ scratch, PATH_MAX };
	len = wappa_call(inode, WAPPA_READLINK, &buffer);
	if (len <= 0 || len >= PATH_MAX)
		return ERR_PTR(len < 0 ? len : -EUCLEAN);
	target = kmemdup_nul(scratch, len, GFP_KERNEL_ACCOUNT);
	if (!target)
		return ERR_PTR(-ENOMEM);
	if (cmpxchg_release(&inode->i_link, NULL, target))
		kfree(target);
	return READ_ONCE(inode->i_link);
}

static int wappa_fiemap(struct inode *inode, struct fiemap_extent_info *info, u64 start, u64 len)
{
	if (!wappa_is_mapped(inode))
		return -EOPNOTSUPP;
	return iomap_fiemap(inode, info, start, len, &wappa_read_ops);
}

static const struct inode_operations file_inode_operations = {
	WAPPA_COMMON_INODE_OPERATIONS,
	.fiemap = wappa_fiemap,
};

static const struct inode_operations symlink_inode_operations = {
	WAPPA_COMMON_INODE_OPERATIONS,
	.get_link = wappa_get_link,
};

static const struct inode_operations special_inode_operations = {
	WAPPA_COMMON_INODE_OPERATIONS,
};

static void set_operations(struct inode *inode, dev_t rdev)
{
	struct super_block *sb = inode->i_sb;

	switch (inode->i_mode & S_IFMT) {
	case S_IFREG:
		inode->i_op = &file_inode_operations;
		inode->i_fop = wappa_has(sb, WAPPA_FEATURE_OPEN_FILES) ? &wappa_polling_file_operations :
			       wappa_has(sb, WAPPA_FEATURE_LOCKS) ? &wappa_locking_file_operations :
			       &wappa_file_operations;
		if (wappa_has(sb, WAPPA_FEATURE_OWN_TIMES))
			inode->i_flags |= S_NOCMTIME;
		if (wappa_is_mapped(inode)) {
			inode->i_data.a_ops = &wappa_mapped_operations;
			mapping_set_large_folios(&inode->i_data);
		} else {
			inode->i_data.a_ops = &wappa_streamed_operations;
			/* Rust borrows a folio while it is written, so it must not change. */
			mapping_set_stable_writes(&inode->i_data);
		}
		break;
	case S_IFDIR:
		inode->i_op = &wappa_dir_inode_operations;
		inode->i_fop = &wappa_dir_operations;
		break;
	case S_IFLNK:
		inode->i_op = &symlink_inode_operations;
		break;
	default:
		inode->i_op = &special_inode_operations;
		init_special_inode(inode, inode->i_mode, rdev);
	}
	/* Where wappa_permission() has nothing to add, path walks skip it. */
	if (!wappa_has(sb, WAPPA_FEATURE_ACCESS) && !wappa_attrs_expire(sb))
		inode->i_opflags |= IOP_FASTPERM;
}

int wappa_check_attr(struct super_block *sb, const struct wappa_attr *attr)
{
	if (likely(attr->ino && attr->size <= sb->s_maxbytes))
		return 0;
	wappa_complain(wappa_sb(sb), "inode %llu of %llu bytes is impossible; run fsck", attr->ino,
		       attr->size);
	return -EUCLEAN;
}

/* Fills an inode that nobody else can see yet. */
void wappa_load_inode(struct inode *inode, const struct wappa_attr *attr, bool is_new)
{
	struct wappa_inode *wi = wappa_i(inode);

	inode->i_mode = attr->mode;
	inode->i_generation = attr->generation;
	inode->i_size = attr->size;
	inode->i_blocks = DIV_ROUND_UP(attr->allocated, SECTOR_SIZE);
	set_nlink(inode, attr->nlink);
	wappa_load_access(inode, attr);
	for (int which = 0; which < WAPPA_TIMES; which++)
		wappa_load_time(inode, which, ns_to_timespec64(attr->times[which]));
	wappa_load_version(inode, is_new);
	wi->stored_size = attr->size;
	wi->btime = attr->btime;
	wi->fetched_ctime = attr->times[WAPPA_CTIME];
	if (wappa_attrs_expire(inode->i_sb))
		wi->attr_expiry = wappa_expiry(wappa_sb(inode->i_sb)->config.attr_lifetime_ns);
	set_operations(inode, new_decode_dev(attr->rdev));
	__set_bit(WAPPA_REFERENCED, &wi->state);
}

static struct inode *finish_new(struct inode *inode, struct wappa_attr *attr, bool ask)
{
	int err = ask ? wappa_call(inode, WAPPA_GETATTR, attr) : 0;

	err = err ?: wappa_check_attr(inode->i_sb, attr);
	/* An inode with no name is either in the cache already or on its way out. */
	if (!err && !attr->nlink)
		err = -ESTALE;
	if (err) {
		iget_failed(inode);
		return ERR_PTR(err);
	}
	wappa_load_inode(inode, attr, false);
	unlock_new_inode(inode);
	return inode;
}

/* Either invalidate() finds a new inode, or the caller sees the counts that it has raised. */
static struct inode *hash_inode(struct super_block *sb, u64 ino)
{
	struct inode *inode = iget_locked(sb, ino);

	if (inode && compat_inode_is_new(inode))
		smp_mb();
	return inode;
}

struct inode *wappa_iget(struct super_block *sb, u64 ino)
{
	struct inode *inode = hash_inode(sb, ino);
	struct wappa_attr attr;

	if (!inode)
		return ERR_PTR(-ENOMEM);
	return compat_inode_is_new(inode) ? finish_new(inode, &attr, true) : inode;
}

/*
 * The inode whose attributes a call has returned. @evictions is the mount's count from before that
 * call: if it has moved, the inode may have been changed and evicted since, so this asks again.
 */
struct inode *wappa_iget_found(struct super_block *sb, struct wappa_attr *attr, long evictions)
{
	struct inode *inode = hash_inode(sb, attr->ino);

	if (!inode)
		return ERR_PTR(-ENOMEM);
	if (compat_inode_is_new(inode))
		return finish_new(inode, attr,
				  atomic_long_read(&wappa_sb(sb)->evictions) != evictions);
	if (inode->i_generation == attr->generation && !inode_wrong_type(inode, attr->mode))
		return inode;
	/* The number has been reused behind the host's back. The VFS retries, without this inode. */
	d_mark_dontcache(inode);
	d_prune_aliases(inode);
	iput(inode);
	return ERR_PTR(-ESTALE);
}
