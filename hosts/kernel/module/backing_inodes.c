// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A mount's backing directories, and the inodes in them that are in use.
 *
 * They belong to the mount and not to an instance, so the numbers last through an upgrade. Those
 * are the same as a server gives, in hosts/backing.
 */

#include <linux/cred.h>
#include <linux/exportfs.h>
#include <linux/fs_context.h>
#include <linux/hashtable.h>
#include <linux/mount.h>
#include <linux/namei.h>

#include "backing.h"

#define MAX_DIRECTORIES 64

/*
 * Where a thread has last found an inode in a directory. The host takes its reference only after a
 * lookup has returned, and until then the forget of an earlier one can still come. The thread then
 * finds the inode again by this name. Keeping the inode itself would keep a deleted file's space.
 */
struct last_found {
	struct hlist_node node;
	struct wappa_directory *dir;
	struct pid *thread;
	u64 ino;
	struct dentry *parent;
	struct name_snapshot name;
};

/* By thread. While a thread lives and its directory is mounted, no other frees its entry. */
static DEFINE_HASHTABLE(last_found, 8);
static DEFINE_SPINLOCK(last_found_lock);

static void free_found(struct hlist_head *list)
{
	struct hlist_node *next;
	struct last_found *found;

	hlist_for_each_entry_safe(found, next, list, node) {
		release_dentry_name_snapshot(&found->name);
		dput(found->parent);
		put_pid(found->thread);
		kfree(found);
	}
}

static int note_found(struct wappa_directory *dir, struct dentry *dentry, u64 ino)
{
	struct last_found *old, *found = kmalloc(sizeof(*found), GFP_NOFS);
	struct hlist_node *next;
	HLIST_HEAD(spent);

	if (!found)
		return -ENOMEM;
	found->dir = dir;
	found->thread = get_pid(task_pid(current));
	found->ino = ino;
	found->parent = dget_parent(dentry);
	take_dentry_name_snapshot(&found->name, dentry);
	spin_lock(&last_found_lock);
	hash_for_each_possible_safe(last_found, old, next, node, (unsigned long)found->thread) {
		if (old->dir == dir &&
		    (old->thread == found->thread || !pid_has_task(old->thread, PIDTYPE_PID))) {
			hash_del(&old->node);
			hlist_add_head(&old->node, &spent);
		}
	}
	hash_add(last_found, &found->node, (unsigned long)found->thread);
	spin_unlock(&last_found_lock);
	free_found(&spent);
	return 0;
}

static void drop_all_found(struct wappa_directory *dir)
{
	struct hlist_node *next;
	struct last_found *found;
	HLIST_HEAD(spent);
	int bucket;

	spin_lock(&last_found_lock);
	hash_for_each_safe(last_found, bucket, next, found, node) {
		if (found->dir == dir) {
			hash_del(&found->node);
			hlist_add_head(&found->node, &spent);
		}
	}
	spin_unlock(&last_found_lock);
	free_found(&spent);
}

/* Enters @ino again, if it is what this thread has last found and still has that name. */
static noinline struct dentry *find_again(struct wappa_directory *dir, u64 ino)
{
	struct pid *thread = task_pid(current);
	struct last_found *found;
	struct wappa_attr attr;
	struct dentry *dentry;

	spin_lock(&last_found_lock);
	hash_for_each_possible(last_found, found, node, (unsigned long)thread)
		if (found->dir == dir && found->thread == thread)
			break;
	spin_unlock(&last_found_lock);
	if (!found || found->ino != ino)
		return NULL;
	dentry = compat_lookup_positive(mnt_idmap(dir->mnt), found->parent, found->name.name.name,
					found->name.name.len);
	if (IS_ERR(dentry))
		return NULL;
	if (!wappa_backing_enter(dir, dget(dentry), &attr) && attr.ino == ino)
		return dentry;
	dput(dentry);
	return NULL;
}

static int open_directory(struct wappa_mount *mount, struct fs_context *fc, const char *name)
{
	struct wappa_backing *backing = mount->backing;
	struct wappa_directory *dir = &backing->directories[backing->count];
	struct super_block *sb = mount->sb;
	struct kstat stat;
	struct path path;
	int err = kern_path(name, LOOKUP_FOLLOW | LOOKUP_DIRECTORY, &path);

	if (err)
		return wappa_refuse(fc, mount, err, "its source is no directory; name one to build on");
	sb->s_stack_depth = max(sb->s_stack_depth, path.mnt->mnt_sb->s_stack_depth + 1);
	err = vfs_getattr(&path, &stat, STATX_INO, AT_STATX_SYNC_AS_STAT);
	dir->mnt = err ? ERR_PTR(err) : clone_private_mount(&path);
	path_put(&path);
	if (IS_ERR(dir->mnt))
		return wappa_refuse(fc, mount, PTR_ERR(dir->mnt), "the directory's mount cannot be bound");
	dir->dev = stat.dev;
	dir->root_ino = stat.ino;
	xa_init(&dir->dentries);
	backing->count++;
	if (sb->s_stack_depth > FILESYSTEM_MAX_STACK_DEPTH)
		return wappa_refuse(fc, mount, -EINVAL, "too many file systems are stacked here");
	return 0;
}

int wappa_backing_open(struct wappa_mount *mount, struct fs_context *fc)
{
	const char *separators = wappa_lacks(mount->sb, WAPPA_ON_DIRECTORIES) ? ":" : "";
	char *source __free(kfree) = NULL;
	unsigned int count = 1;
	struct cred *cred;
	char *rest;
	int err = 0;

	if (!wappa_lacks(mount->sb, WAPPA_ON_DIRECTORY))
		return 0;
	for (rest = strpbrk(mount->source, separators); rest; rest = strpbrk(rest + 1, separators))
		count++;
	if (count > MAX_DIRECTORIES)
		return wappa_refuse(fc, mount, -EINVAL, "a mount takes at most 64 directories");
	source = rest = kstrdup(mount->source, GFP_KERNEL);
	mount->backing = kzalloc(struct_size(mount->backing, directories, count), GFP_KERNEL);
	if (!source || !mount->backing)
		return -ENOMEM;
	mount->backing->cred = cred = prepare_creds();
	if (!cred)
		return -ENOMEM;
	/* With this right, every user would get past their disk quota. */
	cap_lower(cred->cap_effective, CAP_SYS_RESOURCE);
	while (rest && !err)
		err = open_directory(mount, fc, strsep(&rest, separators));
	return err;
}

void wappa_backing_free(struct wappa_backing *backing)
{
	struct dentry *dentry;
	unsigned long ino;

	if (!backing)
		return;
	for (unsigned int i = 0; i < backing->count; i++) {
		drop_all_found(&backing->directories[i]);
		xa_for_each(&backing->directories[i].dentries, ino, dentry)
			dput(dentry);
		xa_destroy(&backing->directories[i].dentries);
		kern_unmount(backing->directories[i].mnt);
	}
	put_cred(backing->cred);
	kfree(backing);
}

u32 wappa_directory_count(void)
{
	struct wappa_backing *backing = wappa_current_frame()->mount->backing;

	return backing ? backing->count : 0;
}
EXPORT_SYMBOL_GPL(wappa_directory_count);

/* The number for an inode on the root's device. */
u64 wappa_backing_number(const struct wappa_directory *dir, u64 ino)
{
	return ino == dir->root_ino ? WAPPA_ROOT_INO : ino == WAPPA_ROOT_INO ? dir->root_ino : ino;
}

/* The caller puts path->dentry. The mount lasts anyway. */
int wappa_backing_find(struct wappa_directory *dir, u64 ino, struct path *path)
{
	path->mnt = dir->mnt;
	xa_lock(&dir->dentries);
	path->dentry = dget(ino == WAPPA_ROOT_INO ? dir->mnt->mnt_root : xa_load(&dir->dentries, ino));
	xa_unlock(&dir->dentries);
	path->dentry = path->dentry ?: find_again(dir, ino);
	return path->dentry ? 0 : -ESTALE;
}

/* What the VFS checks before it opens a file, and the kernel's own ways to open one do not. */
int wappa_backing_may_open(const struct path *path, unsigned int flags)
{
	struct inode *inode = d_inode(path->dentry);

	if (!(OPEN_FMODE(flags) & FMODE_WRITE))
		return inode_permission(mnt_idmap(path->mnt), inode, MAY_READ);
	if (IS_APPEND(inode) && !(flags & O_APPEND))
		return -EPERM;
	return inode_permission(mnt_idmap(path->mnt), inode, MAY_WRITE);
}

static u32 generation(struct inode *inode)
{
	u32 handle[MAX_HANDLE_SZ / sizeof(u32)], hash = 0;
	int words = ARRAY_SIZE(handle), type;

	if (!exportfs_can_decode_fh(inode->i_sb->s_export_op))
		return 0;
	type = exportfs_encode_inode_fh(inode, (struct fid *)handle, &words, NULL, 0);
	for (int i = 0; i < words && type >= 0 && type != FILEID_INVALID; i++)
		hash = hash * 31 + handle[i];
	return hash;
}

int wappa_backing_getattr(struct wappa_directory *dir, struct dentry *dentry, struct wappa_attr *attr)
{
	struct path path = { .mnt = dir->mnt, .dentry = dentry };
	struct kstat stat;
	int err = vfs_getattr(&path, &stat, STATX_BASIC_STATS | STATX_BTIME, AT_STATX_SYNC_AS_STAT);

	if (err)
		return err;
	*attr = (struct wappa_attr){
		/* Btrfs repeats its numbers in each subvolume, and tells those apart by the device. */
		.ino = stat.dev == dir->dev ? wappa_backing_number(dir, stat.ino) :
		       stat.ino ^ (u64)((MINOR(stat.dev) & 0x1fff) | 0x2000) << 48,
		.size = stat.size,
		.allocated = stat.blocks << SECTOR_SHIFT,
		.times = { wappa_ns(stat.atime), wappa_ns(stat.mtime), wappa_ns(stat.ctime) },
		.btime = wappa_ns(stat.btime),
		.generation = generation(d_inode(dentry)),
		.mode = stat.mode,
		.nlink = stat.nlink,
		.uid = from_kuid_munged(&init_user_ns, stat.uid),
		.gid = from_kgid_munged(&init_user_ns, stat.gid),
		.rdev = new_encode_dev(stat.rdev),
	};
	return 0;
}

/* Keeps an inode that has been found or made until it is forgotten. This takes over @dentry. */
int wappa_backing_enter(struct wappa_directory *dir, struct dentry *dentry, struct wappa_attr *attr)
{
	struct dentry *earlier;
	int err;

	if (IS_ERR(dentry))
		return PTR_ERR(dentry);
	err = wappa_backing_getattr(dir, dentry, attr) ?: note_found(dir, dentry, attr->ino);
	earlier = err ? NULL : xa_store(&dir->dentries, attr->ino, dentry, GFP_NOFS);
	err = err ?: xa_err(earlier);
	dput(err ? dentry : earlier);
	return err;
}
