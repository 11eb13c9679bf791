// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * An inode's attributes.
 *
 * Explicit changes go to the file system at once. The times that reads and writes set stay in the
 * inode, and go with the next explicit change, fsync or writeback.
 */

#include <linux/blkdev.h>
#include <linux/fileattr.h>
#include <linux/iversion.h>
#include <linux/posix_acl.h>

#include "wappa.h"

#define CHATTR_FLAGS (FS_SYNC_FL | FS_IMMUTABLE_FL | FS_APPEND_FL | FS_NODUMP_FL | \
		      FS_NOATIME_FL | FS_DIRSYNC_FL)
/* These have the same values as their flags. */
#define STATX_FLAGS (STATX_ATTR_IMMUTABLE | STATX_ATTR_APPEND | STATX_ATTR_NODUMP)

static void load_flags(struct inode *inode, u32 flags)
{
	wappa_i(inode)->flags = flags;
	inode_set_flags(inode,
			(flags & FS_SYNC_FL ? S_SYNC : 0) |
			(flags & FS_IMMUTABLE_FL ? S_IMMUTABLE : 0) |
			(flags & FS_APPEND_FL ? S_APPEND : 0) |
			(flags & FS_NOATIME_FL ? S_NOATIME : 0) |
			(flags & FS_DIRSYNC_FL ? S_DIRSYNC : 0),
			S_SYNC | S_IMMUTABLE | S_APPEND | S_NOATIME | S_DIRSYNC);
}

static void load_mode(struct inode *inode, u32 mode)
{
	inode->i_mode = (inode->i_mode & S_IFMT) | (mode & S_IALLUGO);
}

/* Copies the attributes that permission checks use into the inode. */
void wappa_load_access(struct inode *inode, const struct wappa_attr *attr)
{
	load_mode(inode, attr->mode);
	i_uid_write(inode, attr->uid);
	i_gid_write(inode, attr->gid);
	load_flags(inode, attr->flags);
}

s64 wappa_get_time(struct inode *inode, int which)
{
	return wappa_ns(which == WAPPA_ATIME ? inode_get_atime(inode) :
			which == WAPPA_MTIME ? inode_get_mtime(inode) : inode_get_ctime(inode));
}

/* Sets a time that the file system has already stored. Every explicit change sets ctime here. */
void wappa_load_time(struct inode *inode, int which, struct timespec64 time)
{
	wappa_i(inode)->stored_times[which] = wappa_ns(time);
	if (which == WAPPA_ATIME)
		inode_set_atime_to_ts(inode, time);
	else if (which == WAPPA_MTIME)
		inode_set_mtime_to_ts(inode, time);
	else
		inode_set_ctime_to_ts(inode, time);
	if (which == WAPPA_CTIME && IS_I_VERSION(inode))
		inode_maybe_inc_iversion(inode, false);
}

static void add_unstored_times(struct inode *inode, struct wappa_changes *changes)
{
	/* A directory's other times change only with its names, and without attr_lock. */
	int count = S_ISDIR(inode->i_mode) ? WAPPA_ATIME + 1 : WAPPA_TIMES;

	for (int which = 0; which < count; which++) {
		if (changes->valid & BIT(which))
			continue;
		changes->times[which] = wappa_get_time(inode, which);
		if (changes->times[which] != wappa_i(inode)->stored_times[which])
			changes->valid |= BIT(which);
	}
}

/* Makes the changes in the file system and then, except for the size, in the inode. */
int wappa_store_attr(struct inode *inode, struct wappa_changes *changes)
{
	struct wappa_inode *wi = wappa_i(inode);
	u32 asked = changes->valid;
	int err;

	guard(mutex)(&wi->attr_lock);
	add_unstored_times(inode, changes);
	if (!changes->valid)
		return 0;
	err = wappa_call(inode, WAPPA_SETATTR, changes);
	if (err)
		return err;
	for (int which = 0; which < WAPPA_TIMES; which++) {
		if (asked & BIT(which))
			wappa_load_time(inode, which, ns_to_timespec64(changes->times[which]));
		else if (changes->valid & BIT(which))
			wi->stored_times[which] = changes->times[which];
	}
	changes->valid = asked;
	if (asked & WAPPA_SET_MODE)
		load_mode(inode, changes->mode);
	if (asked & WAPPA_SET_UID)
		i_uid_write(inode, changes->uid);
	if (asked & WAPPA_SET_GID)
		i_gid_write(inode, changes->gid);
	if (asked & WAPPA_SET_FLAGS)
		load_flags(inode, changes->flags);
	return 0;
}

int wappa_store_times(struct inode *inode)
{
	struct wappa_changes changes = {};

	return wappa_store_attr(inode, &changes);
}

/* Only the file system knows how much space a file has, so it is asked if that may have changed. */
static void update_blocks(struct inode *inode)
{
	struct wappa_inode *wi = wappa_i(inode);
	struct wappa_attr attr;
	u32 sequence;

	/* A streamed file system sees cached data only at writeback. */
	if (!wappa_is_mapped(inode) && mapping_tagged(inode->i_mapping, PAGECACHE_TAG_DIRTY))
		filemap_fdatawrite(inode->i_mapping);
	if (smp_load_acquire(&wi->blocks_sequence) == atomic_read(&wi->sequence))
		return;
	guard(mutex)(&wi->attr_lock);
	sequence = atomic_read(&wi->sequence);
	if (wappa_call(inode, WAPPA_GETATTR, &attr))
		return;
	inode->i_blocks = DIV_ROUND_UP(attr.allocated, SECTOR_SIZE);
	smp_store_release(&wi->blocks_sequence, sequence); /* after i_blocks */
}

int wappa_getattr(struct mnt_idmap *idmap, const struct path *path, struct kstat *stat, u32 mask,
		  unsigned int flags)
{
	struct inode *inode = d_inode(path->dentry);
	struct super_block *sb = inode->i_sb;

	/* Unmounting tools look at the root first, so a mount that is down still answers. */
	if ((wappa_attrs_expire(sb) || wappa_has(sb, WAPPA_FEATURE_OWN_TIMES)) &&
	    !(flags & AT_STATX_DONT_SYNC) && !wappa_is_down(sb)) {
		bool doubts = wappa_has(sb, WAPPA_FEATURE_OWN_TIMES) &&
			      READ_ONCE(wappa_i(inode)->fetched_ctime) != wappa_get_time(inode, WAPPA_CTIME);
		int err = doubts ? wappa_try_reload(inode) : wappa_revalidate(inode);

		if (err)
			return err;
	}
	if (mask & STATX_BLOCKS)
		update_blocks(inode);
	generic_fillattr(idmap, mask, inode, stat);
	if (mask & STATX_BTIME) {
		stat->result_mask |= STATX_BTIME;
		stat->btime = ns_to_timespec64(wappa_i(inode)->btime);
	}
	/* What a backing file needs is not known here. */
	if ((mask & STATX_DIOALIGN) && S_ISREG(inode->i_mode) &&
	    !wappa_has(sb, WAPPA_FEATURE_BACKING_FILES)) {
		bool mapped = wappa_is_mapped(inode);

		stat->result_mask |= STATX_DIOALIGN;
		stat->dio_mem_align = mapped ? bdev_dma_alignment(sb->s_bdev) + 1 : 1;
		stat->dio_offset_align = mapped ? bdev_logical_block_size(sb->s_bdev) : 1;
		/* Less than a block would go through the page cache. */
		if (mapped && !wappa_learn_checksums(inode) && wappa_has_checksums(inode))
			stat->dio_offset_align = i_blocksize(inode);
	}
	if (wappa_has(sb, WAPPA_FEATURE_INODE_FLAGS)) {
		stat->attributes_mask |= STATX_FLAGS;
		stat->attributes |= wappa_i(inode)->flags & STATX_FLAGS;
	}
	return 0;
}

static void change_time(struct wappa_changes *changes, int which, struct timespec64 time)
{
	changes->valid |= BIT(which);
	changes->times[which] = wappa_ns(time);
}

static void translate(struct mnt_idmap *idmap, struct inode *inode, const struct iattr *iattr,
		      struct wappa_changes *changes)
{
	struct user_namespace *ns = i_user_ns(inode);

	if (iattr->ia_valid & ATTR_MODE) {
		changes->valid |= WAPPA_SET_MODE;
		changes->mode = iattr->ia_mode;
	}
	if (iattr->ia_valid & ATTR_UID) {
		changes->valid |= WAPPA_SET_UID;
		changes->uid = from_kuid(ns, from_vfsuid(idmap, ns, iattr->ia_vfsuid));
	}
	if (iattr->ia_valid & ATTR_GID) {
		changes->valid |= WAPPA_SET_GID;
		changes->gid = from_kgid(ns, from_vfsgid(idmap, ns, iattr->ia_vfsgid));
	}
	if (iattr->ia_valid & ATTR_SIZE) {
		changes->valid |= WAPPA_SET_SIZE;
		changes->size = iattr->ia_size;
		/* truncate(2) leaves these to us. */
		if (iattr->ia_size != inode->i_size) {
			struct timespec64 now = current_time(inode);

			change_time(changes, WAPPA_MTIME, now);
			change_time(changes, WAPPA_CTIME, now);
		}
	}
	if (iattr->ia_valid & ATTR_ATIME)
		change_time(changes, WAPPA_ATIME, iattr->ia_atime);
	if (iattr->ia_valid & ATTR_MTIME)
		change_time(changes, WAPPA_MTIME, iattr->ia_mtime);
	if (iattr->ia_valid & ATTR_CTIME)
		change_time(changes, WAPPA_CTIME, iattr->ia_ctime);
}

int wappa_setattr(struct mnt_idmap *idmap, struct dentry *dentry, struct iattr *iattr)
{
	struct inode *inode = d_inode(dentry);
	struct wappa_changes changes = {};
	int err = setattr_prepare(idmap, dentry, iattr);

	if (err)
		return err;
	translate(idmap, inode, iattr, &changes);
	err = iattr->ia_valid & ATTR_SIZE ? wappa_truncate(inode, &changes) :
					    wappa_store_attr(inode, &changes);
	if (!err && (iattr->ia_valid & ATTR_MODE))
		forget_cached_acl(inode, ACL_TYPE_ACCESS);
	return !err && IS_SYNC(inode) ? wappa_commit(inode) : err;
}

int wappa_fileattr_get(struct dentry *dentry, compat_fileattr_t *fa)
{
	if (!wappa_has(dentry->d_sb, WAPPA_FEATURE_INODE_FLAGS))
		return -ENOTTY;
	fileattr_fill_flags(fa, wappa_i(d_inode(dentry))->flags);
	return 0;
}

int wappa_fileattr_set(struct mnt_idmap *idmap, struct dentry *dentry, compat_fileattr_t *fa)
{
	struct wappa_changes changes = { .valid = WAPPA_SET_FLAGS, .flags = fa->flags };
	struct inode *inode = d_inode(dentry);
	int err;

	if (!wappa_has(inode->i_sb, WAPPA_FEATURE_INODE_FLAGS))
		return -ENOTTY;
	if (fileattr_has_fsx(fa) || (fa->flags & ~CHATTR_FLAGS) ||
	    ((fa->flags & FS_DIRSYNC_FL) && !S_ISDIR(inode->i_mode)))
		return -EOPNOTSUPP;
	/* Writeback write-protects the pages again, so mappings are subject to the flag too. */
	if (fa->flags & FS_IMMUTABLE_FL) {
		inode_dio_wait(inode);
		err = filemap_write_and_wait(inode->i_mapping);
		if (err)
			return err;
	}
	change_time(&changes, WAPPA_CTIME, current_time(inode));
	err = wappa_store_attr(inode, &changes);
	return !err && IS_SYNC(inode) ? wappa_commit(inode) : err;
}
