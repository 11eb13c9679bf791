// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The calls that Rust makes on a backing directory. They have the numbers and the arguments of the
 * calls that it serves.
 *
 * A call that needs an open file opens one for itself, so nothing here has to be closed after a
 * panic. Programs' own reads and writes seldom come this way; see uncached.c.
 */

#include <linux/cred.h>
#include <linux/falloc.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/mount.h>
#include <linux/namei.h>
#include <linux/posix_acl.h>
#include <linux/sched/task_stack.h>
#include <linux/statfs.h>
#include <linux/xattr.h>

#include "backing.h"

/* ext4 ends a listing at the greatest position, to which the host has to add two. */
#define END_OF_LISTING (LLONG_MAX - 2)
/* For the backing file system and the block layer, which the builder's stack check cannot see. */
#define MIN_STACK_BYTES (THREAD_SIZE * 3 / 8)

static int change_attributes(const struct path *path, const struct wappa_changes *changes)
{
	struct inode *inode = d_inode(path->dentry);
	u32 valid = changes->valid;
	struct iattr iattr = {
		.ia_valid = (valid & WAPPA_SET_MODE ? ATTR_MODE : 0) |
			    (valid & WAPPA_SET_UID ? ATTR_UID : 0) |
			    (valid & WAPPA_SET_GID ? ATTR_GID : 0) |
			    (valid & BIT(WAPPA_ATIME) ? ATTR_ATIME | ATTR_ATIME_SET : 0) |
			    (valid & BIT(WAPPA_MTIME) ? ATTR_MTIME | ATTR_MTIME_SET : 0) | ATTR_CTIME,
		.ia_mode = (inode->i_mode & S_IFMT) | (changes->mode & S_IALLUGO),
		.ia_vfsuid = VFSUIDT_INIT(KUIDT_INIT(changes->uid)),
		.ia_vfsgid = VFSGIDT_INIT(KGIDT_INIT(changes->gid)),
		.ia_atime = ns_to_timespec64(changes->times[WAPPA_ATIME]),
		.ia_mtime = ns_to_timespec64(changes->times[WAPPA_MTIME]),
	};
	int err = valid & WAPPA_SET_SIZE ? vfs_truncate(path, changes->size) : 0;

	err = err ?: mnt_want_write(path->mnt);
	if (err)
		return err;
	inode_lock(inode);
	err = notify_change(mnt_idmap(path->mnt), path->dentry, &iattr, NULL);
	inode_unlock(inode);
	mnt_drop_write(path->mnt);
	return err;
}

static long offer(const struct wappa_buffer *buffer, const void *value, size_t len)
{
	if (len <= buffer->len)
		memcpy(buffer->data, value, len);
	return len;
}

static long read_link(const struct path *path, const struct wappa_buffer *buffer)
{
	DEFINE_DELAYED_CALL(done);
	const char *target = vfs_get_link(path->dentry, &done);
	long len = IS_ERR(target) ? PTR_ERR(target) : offer(buffer, target, strlen(target));

	do_delayed_call(&done);
	return len;
}

static long get_xattr(const struct path *path, const struct wappa_query *query)
{
	char *name __free(kfree) = kmemdup_nul(query->name.data, query->name.len, GFP_KERNEL);
	struct mnt_idmap *idmap = mnt_idmap(path->mnt);
	void *value __free(kfree) = NULL;
	struct posix_acl *acl;
	size_t len;

	if (!name)
		return -ENOMEM;
	if (!is_posix_acl_xattr(name))
		return vfs_getxattr(idmap, path->dentry, name, query->value.data, query->value.len);
	acl = vfs_get_acl(idmap, path->dentry, name);
	if (IS_ERR(acl))
		return PTR_ERR(acl);
	value = compat_acl_to_xattr(acl, &len);
	posix_acl_release(acl);
	return value ? offer(&query->value, value, len) : -ENOMEM;
}

static int set_acl(const struct path *path, const char *name, struct wappa_bytes value)
{
	struct posix_acl *acl = posix_acl_from_xattr(&init_user_ns, value.data, value.len);
	int err;

	if (IS_ERR(acl))
		return PTR_ERR(acl);
	err = vfs_set_acl(mnt_idmap(path->mnt), path->dentry, name, acl);
	posix_acl_release(acl);
	return err;
}

/* Without @xattr, this removes the attribute. */
static int set_xattr(const struct path *path, struct wappa_bytes given, const struct wappa_xattr *xattr)
{
	char *name __free(kfree) = kmemdup_nul(given.data, given.len, GFP_KERNEL);
	struct mnt_idmap *idmap = mnt_idmap(path->mnt);
	int err = name ? mnt_want_write(path->mnt) : -ENOMEM;

	if (err)
		return err;
	if (is_posix_acl_xattr(name))
		err = xattr ? set_acl(path, name, xattr->value) : vfs_remove_acl(idmap, path->dentry, name);
	else if (!xattr)
		err = vfs_removexattr(idmap, path->dentry, name);
	else
		err = vfs_setxattr(idmap, path->dentry, name, xattr->value.data, xattr->value.len,
				   xattr->mode == WAPPA_XATTR_CREATE ? XATTR_CREATE :
				   xattr->mode == WAPPA_XATTR_REPLACE ? XATTR_REPLACE : 0);
	mnt_drop_write(path->mnt);
	return err;
}

static int report_usage(const struct path *path, struct wappa_statfs *usage)
{
	struct kstatfs stat;
	int err = vfs_statfs(path, &stat);

	if (!err)
		*usage = (struct wappa_statfs){
			stat.f_blocks * stat.f_frsize / SZ_4K, stat.f_bfree * stat.f_frsize / SZ_4K,
			stat.f_bavail * stat.f_frsize / SZ_4K, stat.f_files, stat.f_ffree,
		};
	return err;
}

static int sync_all(struct super_block *sb)
{
	guard(rwsem_read)(&sb->s_umount);
	return sync_filesystem(sb);
}

struct lister {
	struct dir_context ctx;
	struct wappa_directory *dir;
	void *next, *end;
	struct wappa_dirent *last;	/* until the position after it is known */
	bool has_advanced;
};

static void end_entry(struct lister *lister, loff_t position)
{
	if (lister->last)
		lister->last->next = min(position, END_OF_LISTING);
	lister->last = NULL;
}

static bool add_entry(struct dir_context *ctx, const char *name, int len, loff_t position, u64 ino,
		      unsigned int type)
{
	struct lister *lister = container_of(ctx, struct lister, ctx);
	struct wappa_dirent *entry = lister->next;
	size_t bytes = sizeof(*entry) + ALIGN(len, __alignof__(*entry));

	end_entry(lister, position);
	lister->has_advanced = true;
	if (name[0] == '.' && (len == 1 || (len == 2 && name[1] == '.')))
		return true;
	if (bytes > lister->end - lister->next)
		return false;
	*entry = (struct wappa_dirent){ wappa_backing_number(lister->dir, ino), 0, len, type };
	memcpy(lister->next + sizeof(*entry), name, len);
	lister->last = entry;
	lister->next += bytes;
	return true;
}

/* Some file systems list no types. */
static void add_types(const struct path *path, void *entries, const void *end)
{
	while (entries < end) {
		struct wappa_dirent *entry = entries;
		const char *name = entries + sizeof(*entry);

		if (entry->file_type == DT_UNKNOWN) {
			struct dentry *found = compat_lookup_positive(mnt_idmap(path->mnt), path->dentry,
								      name, entry->name_len);
			if (!IS_ERR(found)) {
				entry->file_type = fs_umode_to_dtype(d_inode(found)->i_mode);
				dput(found);
			}
		}
		entries += sizeof(*entry) + ALIGN(entry->name_len, __alignof__(*entry));
	}
}

/* This also moves the listing's position on. */
static long list(struct wappa_directory *dir, struct file *file, struct wappa_listing *listing)
{
	void *entries = listing->entries.data;
	struct lister lister = {
		.ctx.actor = add_entry, .dir = dir, .next = entries, .end = entries + listing->entries.len,
	};
	loff_t result;

	listing->more = false;
	if (listing->position >= END_OF_LISTING)
		return 0;
	result = listing->position ? vfs_llseek(file, listing->position, SEEK_SET) : 0;
	result = result < 0 ? result : iterate_dir(file, &lister.ctx);
	if (result < 0)
		return result;
	end_entry(&lister, lister.ctx.pos);
	add_types(&file->f_path, entries, lister.next);
	listing->position = lister.ctx.pos;
	listing->more = lister.has_advanced && lister.ctx.pos < END_OF_LISTING;
	return lister.next - entries;
}

static long transfer(struct file *file, u32 op, const struct wappa_transfer *part)
{
	loff_t pos = part->offset;
	size_t done = 0;

	while (done < part->len) {
		ssize_t moved = op == WAPPA_READ ?
				kernel_read(file, part->data + done, part->len - done, &pos) :
				kernel_write(file, part->data + done, part->len - done, &pos);

		if (moved <= 0)
			return moved ?: op == WAPPA_READ ? done : -EIO;
		done += moved;
	}
	return done;
}

static int allocate(struct file *file, const struct wappa_range *range)
{
	int mode = (range->detail & WAPPA_FALLOC_KEEP_SIZE ? FALLOC_FL_KEEP_SIZE : 0) |
		   (range->detail & WAPPA_FALLOC_PUNCH ? FALLOC_FL_PUNCH_HOLE : 0) |
		   (range->detail & WAPPA_FALLOC_ZERO ? FALLOC_FL_ZERO_RANGE : 0);

	return vfs_fallocate(file, mode, range->offset, range->len);
}

static long call_on_file(struct wappa_directory *dir, const struct path *path, u32 op, void *args)
{
	bool is_dir = op == WAPPA_READDIR || op == WAPPA_FSYNCDIR;
	int access = op == WAPPA_WRITE || op == WAPPA_FALLOCATE ? O_WRONLY : O_RDONLY;
	struct file *file;
	long result;

	/* Opening a pipe could wait for ever, and a device lies outside the directory. */
	if (is_dir ? !d_is_dir(path->dentry) : !d_is_reg(path->dentry))
		return is_dir ? -ENOTDIR : -EINVAL;
	result = wappa_backing_may_open(path, access);
	if (result)
		return result;
	file = kernel_file_open(path, access | O_LARGEFILE, current_cred());
	if (IS_ERR(file))
		return PTR_ERR(file);
	switch (op) {
	case WAPPA_READDIR:
		result = list(dir, file, args);
		break;
	case WAPPA_READ:
	case WAPPA_WRITE:
		result = transfer(file, op, args);
		break;
	case WAPPA_SEEK_DATA:
	case WAPPA_SEEK_HOLE:
		result = vfs_llseek(file, *(u64 *)args, op == WAPPA_SEEK_DATA ? SEEK_DATA : SEEK_HOLE);
		break;
	case WAPPA_FALLOCATE:
		result = allocate(file, args);
		break;
	default:
		result = vfs_fsync(file, *(u64 *)args);
	}
	fput(file);
	return result;
}

static long find_parent(struct wappa_directory *dir, struct dentry *dentry, u64 *result)
{
	struct dentry *parent = dentry == dir->mnt->mnt_root ? dget(dentry) : dget_parent(dentry);
	struct wappa_attr attr;
	int err = wappa_backing_getattr(dir, parent, &attr);

	dput(parent);
	if (!err)
		*result = attr.ino;
	return err;
}

static long dispatch(struct wappa_directory *dir, const struct path *path, u32 op, void *args)
{
	const struct wappa_buffer *buffer = args;

	switch (op) {
	case WAPPA_LOOKUP ... WAPPA_RENAME:
		return wappa_backing_name_call(dir, path, op, args);
	case WAPPA_PARENT:
		return find_parent(dir, path->dentry, args);
	case WAPPA_GETATTR:
		return wappa_backing_getattr(dir, path->dentry, args);
	case WAPPA_SETATTR:
		return change_attributes(path, args);
	case WAPPA_READLINK:
		return read_link(path, buffer);
	case WAPPA_LISTXATTR:
		return vfs_listxattr(path->dentry, buffer->data, buffer->len);
	case WAPPA_GETXATTR:
		return get_xattr(path, args);
	case WAPPA_SETXATTR:
		return set_xattr(path, ((struct wappa_xattr *)args)->name, args);
	case WAPPA_REMOVEXATTR:
		return set_xattr(path, *(struct wappa_bytes *)args, NULL);
	case WAPPA_STATFS:
		return report_usage(path, args);
	case WAPPA_SYNC:
		return sync_all(path->mnt->mnt_sb);
	case WAPPA_READDIR:
	case WAPPA_FSYNC ... WAPPA_FSYNCDIR:
	case WAPPA_READ ... WAPPA_FALLOCATE:
		return call_on_file(dir, path, op, args);
	default:
		return -ENOSYS;
	}
}

static unsigned long stack_left(void)
{
	return current_stack_pointer - (unsigned long)task_stack_page(current);
}

long wappa_directory_call(u32 index, u32 op, u64 ino, void *args)
{
	struct wappa_frame *frame = wappa_current_frame();
	struct wappa_backing *backing = frame->mount->backing;
	struct wappa_directory *dir = &backing->directories[index];
	const struct cred *caller;
	struct path path;
	long result = 0;

	if (op != WAPPA_FORGET && stack_left() < MIN_STACK_BYTES)
		return -ENOMEM;
	/* The backing file system has a use of its own for this field. */
	current->journal_info = NULL;
	wappa_begin_outside(frame->mount);
	caller = override_creds(backing->cred);
	if (op == WAPPA_FORGET) {
		dput(xa_erase(&dir->dentries, ino));
	} else {
		result = wappa_backing_find(dir, ino, &path) ?: dispatch(dir, &path, op, args);
		dput(path.dentry);
	}
	revert_creds(caller);
	current->journal_info = frame;
	wappa_end_outside(frame->mount);
	wappa_fault_point();
	/* The codes that restart a system call mean nothing to Rust. */
	return result <= -ERESTARTSYS && result >= -ERESTART_RESTARTBLOCK ? -EINTR : result;
}
EXPORT_SYMBOL_GPL(wappa_directory_call);
