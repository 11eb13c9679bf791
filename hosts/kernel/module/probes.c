// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Probes for the kernel's interfaces, for compat.h. This file is never linked.
 *
 * Kbuild compiles it once for each PROBE_NAME below, and defines HAVE_NAME if that succeeds. Each
 * probe uses the newer form of an interface. If a kernel has neither that nor the older form, the
 * module does not compile.
 */

#include <linux/backing-file.h>
#include <linux/fileattr.h>
#include <linux/fs.h>
#include <linux/hrtimer.h>
#include <linux/iomap.h>
#include <linux/namei.h>
#include <linux/posix_acl_xattr.h>
#include <linux/socket.h>
#include <linux/workqueue.h>

/* A null pointer to @type, through which to name a member. */
#define A(type) ((struct type *)NULL)
#define HAS_TYPE(value, ...) static_assert(__builtin_types_compatible_p(typeof(value), __VA_ARGS__))

void wappa_probe(void *p);

void wappa_probe(void *p)
{
#if defined(PROBE_CREATE_WITHOUT_EXCL)
	A(inode_operations)->create(p, p, p, 0);
#elif defined(PROBE_REVALIDATE_PARENT)
	A(dentry_operations)->d_revalidate(p, p, p, 0);
#elif defined(PROBE_MKDIR_RETURNS_DENTRY)
	HAS_TYPE(A(inode_operations)->mkdir(p, p, p, 0), struct dentry *);
#elif defined(PROBE_WRITE_BEGIN_KIOCB)
	HAS_TYPE(A(address_space_operations)->write_begin,
		 int (*)(const struct kiocb *, struct address_space *, loff_t, unsigned int,
			 struct folio **, void **));
#elif defined(PROBE_FILE_KATTR)
	(void)sizeof(struct file_kattr);
#elif defined(PROBE_SOCKADDR_UNSIZED)
	(void)sizeof(struct sockaddr_unsized);
#elif defined(PROBE_WQ_PERCPU)
	(void)WQ_PERCPU;
#elif defined(PROBE_SET_DEFAULT_D_OP)
	(void)set_default_d_op;
#elif defined(PROBE_INODE_STATE_READ)
	(void)inode_state_read_once;
#elif defined(PROBE_ALLOCATING_ACL_TO_XATTR)
	HAS_TYPE(posix_acl_to_xattr(p, p, p, 0), void *);
#elif defined(PROBE_FREEZE_OWNER)
	freeze_super(p, FREEZE_HOLDER_KERNEL, p);
#elif defined(PROBE_IOMAP_BIO_READ)
	(void)iomap_bio_read_folio;
#elif defined(PROBE_IOMAP_DIO_READ_SIMPLE)
	(void)iomap_dio_read_simple;
#elif defined(PROBE_IOMAP_WRITE_OPS)
	(void)sizeof(struct iomap_write_ops);
#elif defined(PROBE_IOMAP_MKWRITE_PRIVATE)
	iomap_page_mkwrite(p, p, p);
#elif defined(PROBE_IOMAP_WRITEBACK_RANGE)
	(void)A(iomap_writeback_ops)->writeback_range;
#elif defined(PROBE_IOEND_UNWRITTEN_FLAG)
	(void)IOMAP_IOEND_UNWRITTEN;
#elif defined(PROBE_DELEGATED_INODE)
	(void)vfs_rmdir(p, p, p, p);
#elif defined(PROBE_LOOKUP_BY_QSTR)
	(void)lookup_one_positive_unlocked(p, p, p);
#elif defined(PROBE_CREATE_WITHOUT_DIR)
	(void)vfs_create(p, p, 0, p);
#elif defined(PROBE_START_CREATING)
	(void)start_creating;
#elif defined(PROBE_START_RENAMING)
	(void)start_renaming;
#elif defined(PROBE_END_WRITE_KIOCB)
	A(backing_file_ctx)->end_write(p, 0);
#elif defined(PROBE_HRTIMER_SETUP)
	(void)hrtimer_setup;
#endif
}
