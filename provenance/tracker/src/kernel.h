/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The parts of the kernel's structures that the probes read. libbpf finds their offsets by name. */

typedef unsigned char __u8, u8;
typedef unsigned short __u16, __be16, u16;
typedef unsigned int __u32, __be32, __wsum, u32;
typedef unsigned long long __u64, u64;
typedef int __s32;
typedef long long __s64;
typedef _Bool bool;

enum { BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_PERCPU_ARRAY = 6, BPF_MAP_TYPE_LRU_HASH = 9 };
enum { BPF_MAP_TYPE_RINGBUF = 27 };
enum { BPF_ANY };

enum { S_IFMT = 0170000, S_IFREG = 0100000, S_IFIFO = 0010000, S_IFCHR = 0020000 };
enum { FMODE_READ = 1, FMODE_WRITE = 2, O_APPEND = 02000 };
enum { PROT_WRITE = 2, MAP_SHARED = 1, MAP_ANONYMOUS = 0x20 };
enum { MINOR_BITS = 20, MEMORY_MAJOR = 1 };
enum { TS_COMPAT = 2, FICLONE = 0x40049409 };

enum {
	PROC_MAGIC = 0x9fa0, SYSFS_MAGIC = 0x62656572, CGROUP2_MAGIC = 0x63677270,
	DEBUGFS_MAGIC = 0x64626720, TRACEFS_MAGIC = 0x74726163, ANON_INODE_MAGIC = 0x09041934,
};

/* System call numbers of x86-64. */
enum {
	SYS_READ = 0, SYS_WRITE = 1, SYS_MMAP = 9, SYS_IOCTL = 16, SYS_PREAD = 17, SYS_PWRITE = 18,
	SYS_READV = 19, SYS_WRITEV = 20, SYS_SENDFILE = 40, SYS_SPLICE = 275, SYS_TEE = 276,
	SYS_VMSPLICE = 278, SYS_PREADV = 295, SYS_PWRITEV = 296, SYS_COPY_FILE_RANGE = 326,
	SYS_PREADV2 = 327, SYS_PWRITEV2 = 328,
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct trace_event_raw_sys_enter { long id; };
struct trace_event_raw_sys_exit { long id, ret; };
struct pt_regs { unsigned long di, si, dx, r10, r8; };
struct super_block { u32 s_dev; unsigned long s_magic; };
struct inode {
	u16 i_mode;
	struct super_block *i_sb;
	u64 i_ino;
	__s64 i_size;
	u32 i_rdev, i_generation;
};
struct qstr { const unsigned char *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; struct inode *d_inode; };
struct vfsmount { struct dentry *mnt_root; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct fs_struct { struct path root, pwd; };
struct file { u32 f_mode, f_flags; struct inode *f_inode; };
struct fdtable { u32 max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct mm_struct { unsigned long arg_start, arg_end; };
struct ns_common { u32 inum; };
struct mnt_namespace { struct ns_common ns; };
struct nsproxy { struct mnt_namespace *mnt_ns; };
typedef struct { int counter; } atomic_t;
struct signal_struct { atomic_t live; int group_exit_code; };
struct thread_info { u32 status; };
struct linux_binprm { const char *interp; };

struct task_struct {
	struct thread_info thread_info;
	int pid, tgid, exit_code;
	u64 start_boottime, self_exec_id;
	struct task_struct *group_leader;
	struct mm_struct *mm;
	struct fs_struct *fs;
	struct files_struct *files;
	struct nsproxy *nsproxy;
	struct signal_struct *signal;
};

#pragma clang attribute pop
