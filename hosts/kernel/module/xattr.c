// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Extended attributes, and the ACLs and security labels that are kept in them. */

#include <linux/fs.h>
#include <linux/posix_acl.h>
#include <linux/security.h>
#include <linux/xattr.h>

#include "wappa.h"

static bool has_none(struct inode *inode)
{
	return !wappa_has(inode->i_sb, WAPPA_FEATURE_XATTRS) ||
	       test_bit(WAPPA_NO_XATTRS, &wappa_i(inode)->state);
}

/* As getxattr(2): an empty buffer asks for the length. */
static int get(struct inode *inode, const char *name, void *buffer, size_t size)
{
	struct wappa_query query = { .name = wappa_string(name), .value = { buffer, size } };
	long len = has_none(inode) ? -ENODATA : wappa_call(inode, WAPPA_GETXATTR, &query);

	if (len > XATTR_SIZE_MAX)
		return -E2BIG;
	return size && len > (long)size ? -ERANGE : len;
}

/* A value of NULL removes the attribute. */
static int set(struct inode *inode, const char *name, const void *value, size_t size, int flags)
{
	struct wappa_inode *wi = wappa_i(inode);
	struct timespec64 now = current_time(inode);
	struct wappa_xattr xattr = {
		.name = wappa_string(name),
		.value = { value, size },
		.mode = flags & XATTR_CREATE ? WAPPA_XATTR_CREATE :
			flags & XATTR_REPLACE ? WAPPA_XATTR_REPLACE : WAPPA_XATTR_EITHER,
	};
	int err;

	if (!value && has_none(inode))
		return -ENODATA;
	clear_bit(WAPPA_NO_XATTRS, &wi->state);
	scoped_guard(mutex, &wi->attr_lock) {
		err = value ? wappa_call_at(inode, now, WAPPA_SETXATTR, &xattr) :
			      wappa_call_at(inode, now, WAPPA_REMOVEXATTR, &xattr.name);
		if (!err)
			wappa_load_time(inode, WAPPA_CTIME, now);
	}
	/* Attributes may count towards st_blocks. */
	atomic_inc(&wi->sequence);
	return !err && IS_SYNC(inode) ? wappa_commit(inode) : err;
}

static int handle_get(const struct xattr_handler *handler, struct dentry *dentry,
		      struct inode *inode, const char *name, void *buffer, size_t size)
{
	return get(inode, xattr_full_name(handler, name), buffer, size);
}

static int handle_set(const struct xattr_handler *handler, struct mnt_idmap *idmap,
		      struct dentry *dentry, struct inode *inode, const char *name,
		      const void *value, size_t size, int flags)
{
	return set(inode, xattr_full_name(handler, name), value, size, flags);
}

#define HANDLER(namespace) \
	(&(const struct xattr_handler){ .prefix = namespace, .get = handle_get, .set = handle_set })

const struct xattr_handler *const wappa_xattr_handlers[] = {
	HANDLER(XATTR_USER_PREFIX),
	HANDLER(XATTR_TRUSTED_PREFIX),
	HANDLER(XATTR_SECURITY_PREFIX),
	NULL,
};

static bool is_listed(const char *name)
{
	return !str_has_prefix(name, XATTR_TRUSTED_PREFIX) || capable(CAP_SYS_ADMIN);
}

/* Fetches all the names, since the length that the user sees depends on which are hidden. */
static long fetch_names(struct inode *inode, struct wappa_buffer *names)
{
	long len = 256;

	do {
		kvfree(names->data);
		*names = (struct wappa_buffer){ kvmalloc(len, GFP_KERNEL), len };
		if (!names->data)
			return -ENOMEM;
		len = wappa_call(inode, WAPPA_LISTXATTR, names);
	} while (len > (long)names->len && len <= XATTR_LIST_MAX);
	return len > (long)names->len ? -E2BIG : len;
}

ssize_t wappa_listxattr(struct dentry *dentry, char *buffer, size_t size)
{
	struct wappa_buffer names = {};
	long len = has_none(d_inode(dentry)) ? 0 : fetch_names(d_inode(dentry), &names);
	const char *all = names.data;
	ssize_t listed = min(len, 0L);

	if (len > 0 && all[len - 1])
		listed = -EUCLEAN;
	for (long at = 0; at < len && listed >= 0; at += strlen(all + at) + 1) {
		size_t bytes = strlen(all + at) + 1;

		if (!is_listed(all + at))
			continue;
		if (size && listed + bytes > size) {
			listed = -ERANGE;
			break;
		}
		if (size)
			memcpy(buffer + listed, all + at, bytes);
		listed += bytes;
	}
	kvfree(names.data);
	return listed;
}

/* The entries that mirror the mode come from it, whatever is stored, so a chmod is one change. */
struct posix_acl *wappa_get_acl(struct inode *inode, int type, bool rcu)
{
	const char *name = posix_acl_xattr_name(type);
	void *value __free(kvfree) = NULL;
	struct posix_acl *acl;
	int len, err;

	if (rcu)
		return ERR_PTR(-ECHILD);
	/* The ACL may grow between asking for its length and fetching it. */
	do {
		len = get(inode, name, NULL, 0);
		if (len <= 0)
			break;
		kvfree(value);
		value = kvmalloc(len, GFP_KERNEL);
		len = value ? get(inode, name, value, len) : -ENOMEM;
	} while (len == -ERANGE);
	if (len <= 0)
		return len == -ENODATA ? NULL : ERR_PTR(len);
	acl = posix_acl_from_xattr(&init_user_ns, value, len);
	if (IS_ERR_OR_NULL(acl) || type != ACL_TYPE_ACCESS)
		return acl;
	err = __posix_acl_chmod(&acl, GFP_KERNEL, inode->i_mode);
	return err ? ERR_PTR(err) : acl;
}

static int set_mode(struct inode *inode, umode_t mode)
{
	struct wappa_changes changes = { .valid = WAPPA_SET_MODE | BIT(WAPPA_CTIME), .mode = mode };
	int err;

	if (mode == inode->i_mode)
		return 0;
	changes.times[WAPPA_CTIME] = wappa_ns(current_time(inode));
	err = wappa_store_attr(inode, &changes);
	forget_cached_acl(inode, ACL_TYPE_ACCESS);
	return err;
}

int wappa_set_acl(struct mnt_idmap *idmap, struct dentry *dentry, struct posix_acl *acl, int type)
{
	struct inode *inode = d_inode(dentry);
	umode_t old_mode = inode->i_mode, mode = old_mode;
	void *value __free(kfree) = NULL;
	size_t size = 0;
	int err;

	if (type == ACL_TYPE_ACCESS && acl) {
		err = posix_acl_update_mode(idmap, inode, &mode, &acl);
		if (err)
			return err;
	}
	if (acl) {
		value = compat_acl_to_xattr(acl, &size);
		if (!value)
			return -ENOMEM;
	}
	/* Rights are taken first and given last, so that a power cut leaves nobody with too many. */
	err = set_mode(inode, old_mode & mode);
	if (err)
		return err;
	err = set(inode, posix_acl_xattr_name(type), value, size, 0);
	if (err && err != -ENODATA) {
		set_mode(inode, old_mode);
		return err;
	}
	forget_cached_acl(inode, type);
	err = set_mode(inode, mode);
	return !err && IS_SYNC(inode) ? wappa_commit(inode) : err;
}

/* Adds an attribute for a new inode, and takes over @value, even if it is NULL. */
static int add_initial(struct wappa_new_inode *new, const char *prefix, const char *name,
		       void *value, size_t size)
{
	char *full_name = kasprintf(GFP_KERNEL, "%s%s", prefix, name);
	struct wappa_xattr *xattrs = NULL;

	if (full_name && value)
		xattrs = krealloc_array(new->xattrs, new->xattr_count + 1, sizeof(*xattrs),
					GFP_KERNEL);
	if (!xattrs) {
		kfree(full_name);
		kfree(value);
		return -ENOMEM;
	}
	xattrs[new->xattr_count++] = (struct wappa_xattr){ wappa_string(full_name), { value, size } };
	new->xattrs = xattrs;
	return 0;
}

static int add_acl(struct inode *inode, int type, struct posix_acl *acl,
		   struct wappa_new_inode *new)
{
	size_t size;
	void *value;

	set_cached_acl(inode, type, acl);
	if (!acl)
		return 0;
	value = compat_acl_to_xattr(acl, &size);
	return add_initial(new, "", posix_acl_xattr_name(type), value, size);
}

static int add_labels(struct inode *inode, const struct xattr *labels, void *new)
{
	int err = 0;

	for (; labels->name && !err; labels++)
		err = add_initial(new, XATTR_SECURITY_PREFIX, labels->name,
				  kmemdup(labels->value, labels->value_len, GFP_KERNEL),
				  labels->value_len);
	return err;
}

/* Applies the umask or the directory's default ACL to a new inode, and collects its attributes. */
int wappa_inherit_xattrs(struct inode *inode, struct inode *dir, const struct qstr *name,
			 struct wappa_new_inode *new)
{
	struct posix_acl *access, *defaults;
	int err;

	if (!wappa_has(dir->i_sb, WAPPA_FEATURE_XATTRS))
		return 0;
	err = posix_acl_create(dir, &inode->i_mode, &defaults, &access);
	if (err)
		return err;
	if (access || defaults) {
		err = add_acl(inode, ACL_TYPE_ACCESS, access, new) ?:
		      add_acl(inode, ACL_TYPE_DEFAULT, defaults, new);
		posix_acl_release(access);
		posix_acl_release(defaults);
	} else {
		cache_no_acl(inode);
	}
	return err ?: security_inode_init_security(inode, dir, name, add_labels, new);
}

void wappa_free_xattrs(struct wappa_new_inode *new)
{
	for (u32 i = 0; i < new->xattr_count; i++) {
		kfree(new->xattrs[i].name.data);
		kfree(new->xattrs[i].value.data);
	}
	kfree(new->xattrs);
}
