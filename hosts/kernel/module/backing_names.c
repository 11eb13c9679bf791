// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The calls on the names in a backing directory.
 *
 * The VFS refuses a name that has a slash or is "..", and nothing here follows a symbolic link.
 */

#include <linux/cred.h>
#include <linux/file.h>
#include <linux/mount.h>
#include <linux/namei.h>

#include "backing.h"

static struct dentry *lookup(const struct path *parent, struct wappa_bytes name)
{
	return compat_lookup_positive(mnt_idmap(parent->mnt), parent->dentry, name.data, name.len);
}

static struct dentry *make_nameless(const struct path *parent, umode_t mode)
{
	struct file *file = kernel_tmpfile_open(mnt_idmap(parent->mnt), parent, mode,
						O_RDWR | O_LARGEFILE, current_cred());
	struct dentry *made;

	if (IS_ERR(file))
		return ERR_CAST(file);
	made = dget(file->f_path.dentry);
	fput(file);
	return made;
}

/* @linked is the inode to give the name to, if it is not a new one. */
static int add_name(const struct path *parent, u32 op, const struct wappa_entry *entry,
		    struct dentry *linked)
{
	struct mnt_idmap *idmap = mnt_idmap(parent->mnt);
	struct inode *dir = d_inode(parent->dentry);
	char *target __free(kfree) = NULL;
	struct dentry *dentry;
	int err;

	if (op == WAPPA_SYMLINK) {
		target = kmemdup_nul(entry->target.data, entry->target.len, GFP_KERNEL);
		if (!target)
			return -ENOMEM;
	}
	dentry = compat_start_creating(idmap, parent->dentry, entry->name.data, entry->name.len);
	if (IS_ERR(dentry))
		return PTR_ERR(dentry);
	if (op == WAPPA_MKDIR)
		return compat_mkdir_and_end(idmap, dir, dentry, entry->inode->mode);
	if (op == WAPPA_LINK)
		err = vfs_link(linked, idmap, dir, dentry, NULL);
	else if (op == WAPPA_SYMLINK)
		err = vfs_symlink(idmap, dir, dentry, target COMPAT_NO_DELEGATION);
	else if (S_ISREG(entry->inode->mode))
		err = compat_create(idmap, dir, dentry, entry->inode->mode);
	else
		err = vfs_mknod(idmap, dir, dentry, entry->inode->mode,
				new_decode_dev(entry->inode->rdev) COMPAT_NO_DELEGATION);
	compat_end_change(dir, dentry);
	return err;
}

/* The inode has its owner from the start. The mounter's capabilities stay. */
static int make(struct wappa_directory *dir, const struct path *parent, u32 op,
		const struct wappa_entry *entry)
{
	kuid_t uid = KUIDT_INIT(entry->inode->uid);
	kgid_t gid = KGIDT_INIT(entry->inode->gid);
	const struct cred *mounter = NULL;
	struct cred *owner = NULL;
	struct dentry *made;

	if (!uid_eq(uid, current_fsuid()) || !gid_eq(gid, current_fsgid())) {
		owner = prepare_creds();
		if (!owner)
			return -ENOMEM;
		owner->fsuid = uid;
		owner->fsgid = gid;
		mounter = override_creds(owner);
	}
	made = op == WAPPA_TMPFILE ? make_nameless(parent, entry->inode->mode) :
				     ERR_PTR(add_name(parent, op, entry, NULL));
	if (owner) {
		revert_creds(mounter);
		put_cred(owner);
	}
	/* Some file systems leave the new name's dentry empty. */
	return wappa_backing_enter(dir, made ?: lookup(parent, entry->name), entry->attr);
}

static int link(struct wappa_directory *dir, const struct path *parent, const struct wappa_entry *entry)
{
	struct path linked;
	int err = wappa_backing_find(dir, entry->linked, &linked);

	if (err)
		return err;
	err = add_name(parent, WAPPA_LINK, entry, linked.dentry) ?:
	      wappa_backing_getattr(dir, linked.dentry, entry->attr);
	dput(linked.dentry);
	return err;
}

static int remove_name(const struct path *parent, u32 op, struct wappa_bytes name)
{
	struct mnt_idmap *idmap = mnt_idmap(parent->mnt);
	struct dentry *dentry = compat_start_removing(idmap, parent->dentry, name.data, name.len);
	struct inode *dir = d_inode(parent->dentry);
	int err;

	if (IS_ERR(dentry))
		return PTR_ERR(dentry);
	err = op == WAPPA_RMDIR ? vfs_rmdir(idmap, dir, dentry COMPAT_NO_DELEGATION) :
				  vfs_unlink(idmap, dir, dentry, NULL);
	compat_end_change(dir, dentry);
	return err;
}

static int rename(struct wappa_directory *dir, const struct path *parent, const struct wappa_rename *args)
{
	struct qstr from = QSTR_INIT(args->from.data, args->from.len);
	struct qstr to = QSTR_INIT(args->to.data, args->to.len);
	unsigned int flags = args->mode == WAPPA_RENAME_EXCHANGE ? RENAME_EXCHANGE :
			     args->mode == WAPPA_RENAME_NOREPLACE ? RENAME_NOREPLACE : 0;
	struct path new_parent;
	int err = wappa_backing_find(dir, args->to_dir, &new_parent);

	if (err)
		return err;
	err = !d_can_lookup(new_parent.dentry) ? -ENOTDIR :
	      compat_rename(mnt_idmap(dir->mnt), parent->dentry, &from, new_parent.dentry, &to, flags);
	dput(new_parent.dentry);
	return err;
}

long wappa_backing_name_call(struct wappa_directory *dir, const struct path *path, u32 op, void *args)
{
	const struct wappa_entry *entry = args;
	int err;

	if (!d_can_lookup(path->dentry))
		return -ENOTDIR;
	if (op == WAPPA_LOOKUP)
		return wappa_backing_enter(dir, lookup(path, entry->name), entry->attr);
	err = mnt_want_write(dir->mnt);
	if (err)
		return err;
	if (op == WAPPA_RENAME)
		err = rename(dir, path, args);
	else if (op == WAPPA_UNLINK || op == WAPPA_RMDIR)
		err = remove_name(path, op, entry->name);
	else
		err = op == WAPPA_LINK ? link(dir, path, entry) : make(dir, path, op, entry);
	mnt_drop_write(dir->mnt);
	return err;
}
