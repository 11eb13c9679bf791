/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Every difference between kernels. The other files use these names and never ask for a version.
 *
 * Nor does this file, since distributions backport interfaces. Kbuild defines HAVE_NAME if the
 * probe NAME in probes.c compiles against the kernel's headers.
 */
#ifndef WAPPA_COMPAT_H
#define WAPPA_COMPAT_H

#include <linux/backing-file.h>
#include <linux/bio.h>
#include <linux/freezer.h>
#include <linux/fs.h>
#include <linux/hrtimer.h>
#include <linux/iomap.h>
#include <linux/namei.h>
#include <linux/posix_acl_xattr.h>
#include <linux/slab.h>

#include "probes.inc"

/* The host's halves of iomap's callbacks, which each kernel wants in another shape. */
bool wappa_iomap_valid(struct inode *inode, const struct iomap *iomap);
int wappa_writeback_map(struct inode *inode, struct iomap *iomap, loff_t pos, unsigned int len);
int wappa_prepare_ioend(struct iomap_ioend *ioend, int err);
struct folio *wappa_get_folio(struct iomap_iter *iter, loff_t pos, unsigned int len);

/* Hears of a write to the backing file of @file. */
void wappa_copy_size(struct file *file);

#ifdef CONFIG_FREEZER
#define compat_freezer_is_active() static_branch_unlikely(&freezer_active)
#else
#define compat_freezer_is_active() false
#endif

#ifdef CONFIG_TINY_RCU
#define rcu_expedite_gp() ((void)0)
#define rcu_unexpedite_gp() ((void)0)
#else
/* They are exported, but their header is not installed. */
void rcu_expedite_gp(void);
void rcu_unexpedite_gp(void);
#endif

#ifdef HAVE_CREATE_WITHOUT_EXCL
#define COMPAT_CREATE_EXCL
#else
#define COMPAT_CREATE_EXCL , bool unused_excl
#endif

#ifdef HAVE_REVALIDATE_PARENT
#define COMPAT_REVALIDATE_PARENT struct inode *unused_dir, const struct qstr *unused_name,
#else
#define COMPAT_REVALIDATE_PARENT
#endif

#ifdef HAVE_MKDIR_RETURNS_DENTRY
typedef struct dentry *compat_mkdir_t;

static inline compat_mkdir_t compat_mkdir_result(struct dentry *alias_or_err)
{
	return alias_or_err;
}
#else
typedef int compat_mkdir_t;

/* The caller finds its own dentry unhashed, and looks the name up again. */
static inline compat_mkdir_t compat_mkdir_result(struct dentry *alias_or_err)
{
	if (IS_ERR(alias_or_err))
		return PTR_ERR(alias_or_err);
	dput(alias_or_err);
	return 0;
}
#endif

#ifdef HAVE_WRITE_BEGIN_KIOCB
typedef const struct kiocb *compat_writer_t;
#else
typedef struct file *compat_writer_t;
#endif

#ifdef HAVE_FILE_KATTR
typedef struct file_kattr compat_fileattr_t;
#else
typedef struct fileattr compat_fileattr_t;
#endif

#ifdef HAVE_SOCKADDR_UNSIZED
typedef struct sockaddr_unsized compat_sockaddr_t;
#else
typedef struct sockaddr compat_sockaddr_t;
#endif

#ifndef HAVE_WQ_PERCPU
#define WQ_PERCPU 0
#endif

#ifndef HAVE_HRTIMER_SETUP
static inline void hrtimer_setup(struct hrtimer *timer, enum hrtimer_restart (*function)(struct hrtimer *),
				 clockid_t clock, enum hrtimer_mode mode)
{
	hrtimer_init(timer, clock, mode);
	timer->function = function;
}
#endif

#ifndef HAVE_SET_DEFAULT_D_OP
static inline void set_default_d_op(struct super_block *sb, const struct dentry_operations *ops)
{
	sb->s_d_op = ops;
}
#endif

#ifdef HAVE_INODE_STATE_READ
static inline bool compat_inode_is_new(struct inode *inode)
{
	return inode_state_read_once(inode) & I_NEW;
}
#else
static inline bool compat_inode_is_new(struct inode *inode)
{
	return inode->i_state & I_NEW;
}
#endif

#ifdef HAVE_ALLOCATING_ACL_TO_XATTR
static inline void *compat_acl_to_xattr(const struct posix_acl *acl, size_t *size)
{
	return posix_acl_to_xattr(&init_user_ns, acl, size, GFP_KERNEL);
}
#else
static inline void *compat_acl_to_xattr(const struct posix_acl *acl, size_t *size)
{
	void *value;

	*size = posix_acl_xattr_size(acl->a_count);
	value = kmalloc(*size, GFP_KERNEL);
	if (value)
		posix_acl_to_xattr(&init_user_ns, acl, value, *size);
	return value;
}
#endif

#ifdef HAVE_FREEZE_OWNER
#define COMPAT_NO_FREEZE_OWNER , NULL
#else
#define COMPAT_NO_FREEZE_OWNER
#endif

#ifndef HAVE_IOMAP_BIO_READ
#define iomap_bio_read_folio iomap_read_folio
#define iomap_bio_readahead iomap_readahead
#endif

#ifndef HAVE_IOMAP_DIO_READ_SIMPLE
#define iomap_dio_read_simple(iocb, iter, begin) (-ENOTBLK)
#endif

#ifdef HAVE_IOMAP_WRITE_OPS
static inline const struct iomap_write_ops *compat_write_ops(void)
{
	static const struct iomap_write_ops ops = {
		.get_folio = wappa_get_folio, .iomap_valid = wappa_iomap_valid,
	};

	return &ops;
}

static inline void compat_revalidate_iomap(struct iomap *iomap)
{
}

#define compat_buffered_write(iocb, from, ops) \
	iomap_file_buffered_write(iocb, from, ops, compat_write_ops(), NULL)
#define compat_zero_range(inode, pos, len, ops) \
	iomap_zero_range(inode, pos, len, NULL, ops, compat_write_ops(), NULL)
#else
/* Makes iomap get its folios from the host, and then ask whether this mapping is still valid. */
static inline void compat_revalidate_iomap(struct iomap *iomap)
{
	static const struct iomap_folio_ops ops = {
		.get_folio = wappa_get_folio, .iomap_valid = wappa_iomap_valid,
	};

	iomap->folio_ops = &ops;
}

#define compat_buffered_write(iocb, from, ops) iomap_file_buffered_write(iocb, from, ops, NULL)
#define compat_zero_range(inode, pos, len, ops) iomap_zero_range(inode, pos, len, NULL, ops)
#endif

#ifdef HAVE_IOMAP_MKWRITE_PRIVATE
#define compat_page_mkwrite(vmf, ops) iomap_page_mkwrite(vmf, ops, NULL)
#else
#define compat_page_mkwrite iomap_page_mkwrite
#endif

#ifdef HAVE_IOMAP_WRITEBACK_RANGE
static inline ssize_t compat_writeback_range(struct iomap_writepage_ctx *wpc, struct folio *folio,
					     u64 pos, unsigned int len, u64 end_pos)
{
	return wappa_writeback_map(wpc->inode, &wpc->iomap, pos, len) ?:
	       iomap_add_to_ioend(wpc, folio, pos, end_pos, len);
}

static inline int compat_writeback_submit(struct iomap_writepage_ctx *wpc, int err)
{
	err = iomap_ioend_writeback_submit(wpc, wappa_prepare_ioend(wpc->wb_ctx, err));
	/* After a failure, iomap would go on adding to the ioend that has just ended. */
	wpc->wb_ctx = NULL;
	return err;
}

static inline int compat_writepages(struct address_space *mapping, struct writeback_control *wbc)
{
	static const struct iomap_writeback_ops ops = {
		.writeback_range = compat_writeback_range,
		.writeback_submit = compat_writeback_submit,
	};
	struct iomap_writepage_ctx wpc = { .inode = mapping->host, .wbc = wbc, .ops = &ops };

	return iomap_writepages(&wpc);
}

/* Ends a write that succeeded. Unlike iomap_finish_ioends(), it may run in an interrupt. */
static inline void compat_finish_ioend_now(struct iomap_ioend *ioend)
{
	struct folio_iter fi;

	bio_for_each_folio_all(fi, &ioend->io_bio)
		iomap_finish_folio_write(ioend->io_inode, fi.folio, fi.length);
	bio_put(&ioend->io_bio);
}
#else
static inline int compat_map_blocks(struct iomap_writepage_ctx *wpc, struct inode *inode,
				    loff_t pos, unsigned int len)
{
	return wappa_writeback_map(inode, &wpc->iomap, pos, len);
}

static inline int compat_prepare_ioend(struct iomap_ioend *ioend, int err)
{
	ioend->io_bio.bi_private = ioend->io_bio.bi_end_io;
	return wappa_prepare_ioend(ioend, err);
}

static inline int compat_writepages(struct address_space *mapping, struct writeback_control *wbc)
{
	static const struct iomap_writeback_ops ops = {
		.map_blocks = compat_map_blocks,
		.prepare_ioend = compat_prepare_ioend,
	};
	struct iomap_writepage_ctx wpc = {};

	return iomap_writepages(mapping, wbc, &wpc, &ops);
}

static inline void compat_finish_ioend_now(struct iomap_ioend *ioend)
{
	bio_end_io_t *iomap_end_io = ioend->io_bio.bi_private;

	iomap_end_io(&ioend->io_bio);
}
#endif

#ifdef HAVE_IOEND_UNWRITTEN_FLAG
static inline bool compat_ioend_is_unwritten(struct iomap_ioend *ioend)
{
	return ioend->io_flags & IOMAP_IOEND_UNWRITTEN;
}
#else
static inline bool compat_ioend_is_unwritten(struct iomap_ioend *ioend)
{
	return ioend->io_type == IOMAP_UNWRITTEN;
}
#endif

#ifdef HAVE_DELEGATED_INODE
#define COMPAT_NO_DELEGATION , NULL
#else
#define COMPAT_NO_DELEGATION
#endif

#ifdef HAVE_LOOKUP_BY_QSTR
#define compat_lookup_positive(idmap, parent, name, len) \
	lookup_one_positive_unlocked(idmap, &QSTR_LEN(name, len), parent)
#else
#define compat_lookup_positive(idmap, parent, name, len) \
	lookup_one_positive_unlocked(idmap, name, parent, len)
#endif

#ifdef HAVE_CREATE_WITHOUT_DIR
#define compat_create(idmap, dir, dentry, mode) vfs_create(idmap, dentry, mode, NULL)
#else
#define compat_create(idmap, dir, dentry, mode) vfs_create(idmap, dir, dentry, mode, true)
#endif

#ifdef HAVE_START_CREATING
#define compat_start_creating(idmap, parent, name, len) start_creating(idmap, parent, &QSTR_LEN(name, len))
#define compat_start_removing(idmap, parent, name, len) start_removing(idmap, parent, &QSTR_LEN(name, len))
#define compat_end_change(dir, dentry) end_dirop(dentry)

/* After a failure, vfs_mkdir() has unlocked the directory itself. */
static inline int compat_mkdir_and_end(struct mnt_idmap *idmap, struct inode *dir,
				       struct dentry *dentry, umode_t mode)
{
	dentry = vfs_mkdir(idmap, dir, dentry, mode, NULL);
	end_creating(dentry);
	return PTR_ERR_OR_ZERO(dentry);
}
#else
/* Locks the directory and looks the name up. */
static inline struct dentry *compat_start_creating(struct mnt_idmap *idmap, struct dentry *parent,
						   const char *name, size_t len)
{
	struct dentry *dentry;

	inode_lock_nested(d_inode(parent), I_MUTEX_PARENT);
	dentry = lookup_one(idmap, name, parent, len);
	if (IS_ERR(dentry))
		inode_unlock(d_inode(parent));
	return dentry;
}

#define compat_start_removing compat_start_creating

static inline void compat_end_change(struct inode *dir, struct dentry *dentry)
{
	inode_unlock(dir);
	dput(dentry);
}

static inline int compat_mkdir_and_end(struct mnt_idmap *idmap, struct inode *dir,
				       struct dentry *dentry, umode_t mode)
{
	int err = vfs_mkdir(idmap, dir, dentry, mode);

	compat_end_change(dir, dentry);
	return err;
}
#endif

#ifdef HAVE_START_RENAMING
static inline int compat_rename(struct mnt_idmap *idmap, struct dentry *old_parent, struct qstr *from,
				struct dentry *new_parent, struct qstr *to, unsigned int flags)
{
	struct renamedata rename = {
		.mnt_idmap = idmap, .old_parent = old_parent, .new_parent = new_parent, .flags = flags,
	};
	int err = start_renaming(&rename, 0, from, to);

	if (err)
		return err;
	err = vfs_rename(&rename);
	end_renaming(&rename);
	return err;
}
#else
/* @trap is the directory, if any, that lies above one of the two parents and in the other. */
static inline int compat_rename_locked(struct renamedata *rename, struct dentry *trap)
{
	bool is_taken = d_is_positive(rename->new_dentry);

	if (d_is_negative(rename->old_dentry) || (!is_taken && (rename->flags & RENAME_EXCHANGE)))
		return -ENOENT;
	if (is_taken && (rename->flags & RENAME_NOREPLACE))
		return -EEXIST;
	if (rename->old_dentry == trap || rename->new_dentry == trap)
		return -EINVAL;
	return vfs_rename(rename);
}

static inline int compat_rename(struct mnt_idmap *idmap, struct dentry *old_parent, struct qstr *from,
				struct dentry *new_parent, struct qstr *to, unsigned int flags)
{
	struct dentry *trap = lock_rename(new_parent, old_parent);
	struct renamedata rename = {
		.old_mnt_idmap = idmap, .old_dir = d_inode(old_parent),
		.new_mnt_idmap = idmap, .new_dir = d_inode(new_parent), .flags = flags,
	};
	int err;

	if (IS_ERR(trap))
		return PTR_ERR(trap);
	rename.old_dentry = lookup_one(idmap, from->name, old_parent, from->len);
	rename.new_dentry = lookup_one(idmap, to->name, new_parent, to->len);
	err = PTR_ERR_OR_ZERO(rename.old_dentry) ?: PTR_ERR_OR_ZERO(rename.new_dentry) ?:
	      compat_rename_locked(&rename, trap);
	unlock_rename(new_parent, old_parent);
	if (!IS_ERR(rename.old_dentry))
		dput(rename.old_dentry);
	if (!IS_ERR(rename.new_dentry))
		dput(rename.new_dentry);
	return err;
}
#endif

#ifdef HAVE_END_WRITE_KIOCB
static inline void compat_end_backing_write(struct kiocb *iocb, ssize_t written)
{
	wappa_copy_size(iocb->ki_filp);
}

static inline struct backing_file_ctx compat_backing_ctx(struct file *file, const struct cred *cred)
{
	return (struct backing_file_ctx){ .cred = cred, .end_write = compat_end_backing_write };
}
#else
static inline void compat_end_backing_write(struct file *file, loff_t pos, ssize_t written)
{
	wappa_copy_size(file);
}

static inline struct backing_file_ctx compat_backing_ctx(struct file *file, const struct cred *cred)
{
	return (struct backing_file_ctx){
		.cred = cred, .user_file = file, .end_write = compat_end_backing_write,
	};
}
#endif

#endif
