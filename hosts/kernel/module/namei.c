// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Looking up, adding, removing and moving names.
 *
 * Each is one call. The file system stamps the inodes with the call's time and counts their links,
 * and the host does the same to its own, so no inode becomes dirty.
 */

#include "wappa.h"

static void stamp_dir(struct inode *dir, struct timespec64 now)
{
	wappa_load_time(dir, WAPPA_MTIME, now);
	wappa_load_time(dir, WAPPA_CTIME, now);
}

/* Some file systems count no subdirectories, and a damaged one may count too few. */
static void drop_subdirectory(struct inode *dir)
{
	if (dir->i_nlink > 2)
		drop_nlink(dir);
}

static void drop_name(struct inode *inode)
{
	if (S_ISDIR(inode->i_mode))
		clear_nlink(inode);
	else if (inode->i_nlink)
		drop_nlink(inode);
}

static int commit_if_dirsync(struct inode *dir)
{
	return IS_DIRSYNC(dir) ? wappa_commit(dir) : 0;
}

static struct dentry *wappa_lookup(struct inode *dir, struct dentry *dentry, unsigned int flags)
{
	long evictions = atomic_long_read_acquire(&wappa_sb(dir->i_sb)->evictions);
	struct wappa_attr attr;
	struct wappa_entry entry = { .name = wappa_name(dentry), .attr = &attr };
	int err = wappa_call(dir, WAPPA_LOOKUP, &entry);

	if (err && err != -ENOENT)
		return ERR_PTR(err);
	wappa_renew_entry(dentry);
	/* Not every kernel tells ->create() of O_EXCL. */
	dentry->d_fsdata = (void *)(unsigned long)(flags & (LOOKUP_CREATE | LOOKUP_EXCL));
	return d_splice_alias(err ? NULL : wappa_iget_found(dir->i_sb, &attr, evictions), dentry);
}

static u32 inherited_flags(struct inode *dir, umode_t mode)
{
	u32 mask = FS_NODUMP_FL | FS_NOATIME_FL | (S_ISREG(mode) ? FS_SYNC_FL : 0) |
		   (S_ISDIR(mode) ? FS_SYNC_FL | FS_DIRSYNC_FL : 0);

	return wappa_i(dir)->flags & mask;
}

/*
 * Makes the kernel's inode for a new file, and decides its attributes. This comes before the file
 * system's call, since the security modules need an inode, and so that little can fail afterwards.
 */
static struct inode *prepare_inode(struct mnt_idmap *idmap, struct inode *dir,
				   struct dentry *dentry, umode_t mode, dev_t rdev,
				   struct wappa_new_inode *new)
{
	struct inode *inode = new_inode(dir->i_sb);
	int err;

	if (!inode)
		return ERR_PTR(-ENOMEM);
	inode_init_owner(idmap, inode, dir, mode);
	*new = (struct wappa_new_inode){
		.uid = i_uid_read(inode),
		.gid = i_gid_read(inode),
		.rdev = new_encode_dev(rdev),
		.flags = inherited_flags(dir, mode),
	};
	err = wappa_inherit_xattrs(inode, dir, &dentry->d_name, new);
	if (err) {
		wappa_free_xattrs(new);
		iput(inode);
		return ERR_PTR(err);
	}
	new->mode = inode->i_mode;
	return inode;
}

/* Fills a prepared inode from the one that the file system has made. A new one stays I_NEW. */
static struct inode *adopt(struct inode *inode, struct wappa_attr *attr, bool has_xattrs)
{
	struct super_block *sb = inode->i_sb;
	int err = inode_wrong_type(inode, attr->mode) ? -EUCLEAN : wappa_check_attr(sb, attr);

	inode->i_ino = attr->ino;
	if (err || insert_inode_locked(inode)) {
		iput(inode);
		/* Another thread guessed the file handle, and has loaded the inode first. */
		return err ? ERR_PTR(err) :
			     wappa_iget_found(sb, attr, atomic_long_read(&wappa_sb(sb)->evictions));
	}
	wappa_load_inode(inode, attr, true);
	if (!has_xattrs && !wappa_attrs_expire(sb)) {
		__set_bit(WAPPA_NO_XATTRS, &wappa_i(inode)->state);
		inode_has_no_xattr(inode);
	}
	return inode;
}

static struct inode *make(enum wappa_op op, struct mnt_idmap *idmap, struct inode *dir,
			  struct dentry *dentry, umode_t mode, dev_t rdev, const char *target)
{
	struct wappa_new_inode new;
	struct wappa_attr attr;
	struct wappa_entry entry = {
		.name = wappa_name(dentry), .target = wappa_string(target), .inode = &new,
		.attr = &attr,
	};
	struct inode *inode = prepare_inode(idmap, dir, dentry, mode, rdev, &new);
	struct timespec64 now = current_time(dir);
	int err;

	if (IS_ERR(inode))
		return inode;
	err = wappa_change_names(dir, now, op, &entry);
	wappa_free_xattrs(&new);
	if (err) {
		iput(inode);
		return ERR_PTR(err);
	}
	if (op != WAPPA_TMPFILE)
		stamp_dir(dir, now);
	if (op == WAPPA_MKDIR)
		inc_nlink(dir);
	return adopt(inode, &attr, new.xattr_count);
}

static int instantiate(struct inode *dir, struct dentry *dentry, struct inode *inode)
{
	if (IS_ERR(inode)) {
		/* Whatever went wrong, the name can no longer be trusted to be absent. */
		d_drop(dentry);
		return PTR_ERR(inode);
	}
	wappa_renew_entry(dentry);
	if (compat_inode_is_new(inode))
		d_instantiate_new(dentry, inode);
	else
		d_instantiate(dentry, inode);
	return commit_if_dirsync(dir);
}

static int wappa_mknod(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
		       umode_t mode, dev_t rdev)
{
	return instantiate(dir, dentry, make(WAPPA_MKNOD, idmap, dir, dentry, mode, rdev, NULL));
}

static int wappa_create(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
			umode_t mode COMPAT_CREATE_EXCL)
{
	int err = wappa_mknod(idmap, dir, dentry, mode | S_IFREG, 0);

	/* Someone else has made the name since its lookup. ESTALE has the VFS open that file. */
	return err == -EEXIST && (unsigned long)dentry->d_fsdata == LOOKUP_CREATE ? -ESTALE : err;
}

static compat_mkdir_t wappa_mkdir(struct mnt_idmap *idmap, struct inode *dir,
				  struct dentry *dentry, umode_t mode)
{
	struct inode *inode = make(WAPPA_MKDIR, idmap, dir, dentry, mode | S_IFDIR, 0, NULL);
	struct dentry *alias;
	int err;

	if (IS_ERR(inode) || compat_inode_is_new(inode))
		return compat_mkdir_result(ERR_PTR(instantiate(dir, dentry, inode)));
	/* An open by handle has already given it a dentry, and a directory can have only one. */
	d_drop(dentry);
	wappa_renew_entry(dentry);
	err = commit_if_dirsync(dir);
	if (err)
		iput(inode);
	alias = err ? ERR_PTR(err) : d_splice_alias(inode, dentry);
	return compat_mkdir_result(alias);
}

static int wappa_symlink(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
			 const char *target)
{
	return instantiate(dir, dentry,
			   make(WAPPA_SYMLINK, idmap, dir, dentry, S_IFLNK | 0777, 0, target));
}

static int wappa_tmpfile(struct mnt_idmap *idmap, struct inode *dir, struct file *file,
			 umode_t mode)
{
	struct inode *inode = make(WAPPA_TMPFILE, idmap, dir, file->f_path.dentry, mode, 0, NULL);

	if (IS_ERR(inode))
		return PTR_ERR(inode);
	/* d_tmpfile() takes a link away. */
	set_nlink(inode, 1);
	d_tmpfile(file, inode);
	if (compat_inode_is_new(inode))
		unlock_new_inode(inode);
	return finish_open_simple(file, 0);
}

/* Adds or removes one name of @inode. */
static int relink(enum wappa_op op, struct inode *dir, struct dentry *dentry, struct inode *inode)
{
	struct wappa_entry entry = { .name = wappa_name(dentry), .linked = inode->i_ino };
	struct timespec64 now = current_time(dir);
	int err;

	guard(mutex)(&wappa_i(inode)->attr_lock);
	err = wappa_change_names(dir, now, op, &entry);
	if (err)
		return err;
	stamp_dir(dir, now);
	wappa_load_time(inode, WAPPA_CTIME, now);
	if (op == WAPPA_LINK)
		inc_nlink(inode);
	else
		drop_name(inode);
	if (op == WAPPA_RMDIR)
		drop_subdirectory(dir);
	return 0;
}

static int wappa_link(struct dentry *old, struct inode *dir, struct dentry *dentry)
{
	struct inode *inode = d_inode(old);
	int err = relink(WAPPA_LINK, dir, dentry, inode);

	if (err)
		return err;
	ihold(inode);
	return instantiate(dir, dentry, inode);
}

/* An error would keep the name in the VFS's cache, although the file system has dropped it. */
static int commit_removal(struct inode *dir, struct dentry *dentry)
{
	int err = commit_if_dirsync(dir);

	if (err)
		d_drop(dentry);
	return err;
}

static int wappa_unlink(struct inode *dir, struct dentry *dentry)
{
	return wappa_check_name(dir, dentry) ?: relink(WAPPA_UNLINK, dir, dentry, d_inode(dentry)) ?:
	       commit_removal(dir, dentry);
}

static int wappa_rmdir(struct inode *dir, struct dentry *dentry)
{
	return wappa_check_name(dir, dentry) ?: relink(WAPPA_RMDIR, dir, dentry, d_inode(dentry)) ?:
	       commit_removal(dir, dentry);
}

static void note_move(struct inode *inode, struct inode *from, struct inode *to,
		      struct timespec64 now)
{
	wappa_load_time(inode, WAPPA_CTIME, now);
	if (S_ISDIR(inode->i_mode) && from != to) {
		drop_subdirectory(from);
		inc_nlink(to);
	}
}

static int move(struct inode *from_dir, struct inode *moved, struct inode *to_dir,
		struct inode *other, struct wappa_rename *rename)
{
	/* Two renames can meet the same two inodes in opposite roles. */
	struct inode *first = other && other < moved ? other : moved;
	struct inode *second = first == moved ? other : moved;
	struct timespec64 now = current_time(from_dir);
	int err;

	mutex_lock(&wappa_i(first)->attr_lock);
	if (second)
		mutex_lock_nested(&wappa_i(second)->attr_lock, SINGLE_DEPTH_NESTING);
	err = wappa_change_names(from_dir, now, WAPPA_RENAME,
				 &(struct wappa_marked_rename){ *rename, moved->i_ino });
	if (!err) {
		stamp_dir(from_dir, now);
		stamp_dir(to_dir, now);
		note_move(moved, from_dir, to_dir, now);
		if (rename->mode == WAPPA_RENAME_EXCHANGE) {
			note_move(other, to_dir, from_dir, now);
		} else if (other) {
			wappa_load_time(other, WAPPA_CTIME, now);
			drop_name(other);
			if (S_ISDIR(other->i_mode))
				drop_subdirectory(to_dir);
		}
	}
	if (second)
		mutex_unlock(&wappa_i(second)->attr_lock);
	mutex_unlock(&wappa_i(first)->attr_lock);
	return err;
}

static int wappa_rename(struct mnt_idmap *idmap, struct inode *from_dir, struct dentry *from,
			struct inode *to_dir, struct dentry *to, unsigned int flags)
{
	struct inode *moved = d_inode(from), *other = d_inode(to);
	struct wappa_new_inode whiteout = {};
	struct wappa_rename rename = {
		.from = wappa_name(from), .to = wappa_name(to), .to_dir = to_dir->i_ino,
		.mode = flags & RENAME_EXCHANGE ? WAPPA_RENAME_EXCHANGE :
			flags & RENAME_NOREPLACE ? WAPPA_RENAME_NOREPLACE : WAPPA_RENAME_REPLACE,
	};
	int err = wappa_check_name(from_dir, from) ?: wappa_check_name(to_dir, to);

	if (err)
		return err;
	if ((flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE | RENAME_WHITEOUT)) ||
	    ((flags & RENAME_WHITEOUT) && !wappa_has(from_dir->i_sb, WAPPA_FEATURE_WHITEOUT)))
		return -EINVAL;
	/* After a power cut, the name has either the old contents or the new. */
	if (other && S_ISREG(moved->i_mode))
		err = filemap_write_and_wait(moved->i_mapping);
	if (!err && (flags & RENAME_EXCHANGE) && S_ISREG(other->i_mode))
		err = filemap_write_and_wait(other->i_mapping);
	if (err)
		return err;
	if (flags & RENAME_WHITEOUT) {
		struct inode *unused = prepare_inode(idmap, from_dir, from, S_IFCHR | WHITEOUT_MODE,
						     WHITEOUT_DEV, &whiteout);

		if (IS_ERR(unused))
			return PTR_ERR(unused);
		iput(unused);
		rename.whiteout = &whiteout;
	}
	err = move(from_dir, moved, to_dir, other, &rename);
	wappa_free_xattrs(&whiteout);
	if (err)
		return err;
	err = commit_removal(IS_DIRSYNC(to_dir) ? to_dir : from_dir, from);
	if (err)
		d_drop(to);
	return err;
}

const struct inode_operations wappa_dir_inode_operations = {
	WAPPA_COMMON_INODE_OPERATIONS,
	.lookup = wappa_lookup,
	.create = wappa_create,
	.mknod = wappa_mknod,
	.mkdir = wappa_mkdir,
	.symlink = wappa_symlink,
	.tmpfile = wappa_tmpfile,
	.link = wappa_link,
	.unlink = wappa_unlink,
	.rmdir = wappa_rmdir,
	.rename = wappa_rename,
};
