// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Reports forks, execs and exits, and which files and pipes each process reads and writes.
 *
 * A descriptor is looked up when it is used. So it does not matter how a process got it: by open,
 * dup, inheritance or a Unix socket.
 *
 * Repeats are left out. A read is reported only if the object was written since the process last
 * read it, and a write only if the process has read something since it last wrote there. If an LRU
 * map evicts an entry, the only effect is a redundant report.
 *
 * No program uses a raw tracepoint or fentry. Recent kernels can preempt such a program, and
 * meanwhile skip it for every other task on that CPU. Kprobes and perf's tracepoints run with
 * preemption off.
 *
 * Keep the structures and constants in step with probes.rs.
 */

#include "kernel.h"

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define TEXT_BYTES 8192
#define MAX_ARGUMENT_CHUNKS 16
#define MAX_DIRECTORY_DEPTH 64
#define NAME_BYTES 256

enum kind { FORK, PROGRAM, DIRECTORY, ARGUMENTS, EXEC, EXIT, READ, WRITE };
enum { NOTHING, REGULAR, PIPE, TERMINAL };
enum { PLAIN, AFRESH, MAPPED };
/* A flag in an EXEC report's detail. The three bits below it say which standard streams append. */
enum { IS_CUT = 8 };
/* A probe that returns zero hides its event from every user of perf. */
enum { PASS_ON = 1 };

struct settings {
	u64 root_ino;
	u32 own_pid, mount_namespace;
};

struct process {
	u64 started_ns;
	u32 pid, programs;
};

struct object {
	u64 ino;
	u32 device, generation;
	u64 kind;
};

struct report {
	u64 at_ns;
	struct process process, parent;
	struct object objects[3];
	u32 kind, uid;
	u64 detail;
	char name[16];
};

struct text_report {
	struct report report;
	char text[TEXT_BYTES + NAME_BYTES];
	u32 len;
};

struct contact {
	struct process process;
	struct object object;
};

/* Each field is the time of the last such report. */
struct object_times { u64 written, emptied; };
struct contact_times { u64 read, written; };

#define MAP(name, kind, entries, key_type, value_type) \
	struct { \
		__uint(type, BPF_MAP_TYPE_##kind); \
		__uint(max_entries, entries); \
		__type(key, key_type); \
		__type(value, value_type); \
	} name SEC(".maps")

MAP(settings, ARRAY, 1, u32, struct settings);
MAP(scratch, PERCPU_ARRAY, 1, u32, struct text_report);
MAP(last_reads, LRU_HASH, 8192, struct process, u64);
MAP(objects, LRU_HASH, 16384, struct object, struct object_times);
MAP(contacts, LRU_HASH, 32768, struct contact, struct contact_times);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 16 << 20);
} reports SEC(".maps");

/*
 * Signals that a report was lost. It is a ring and not a counter, because the kernel skips all
 * probes on a CPU while a process there reads a map.
 */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} losses SEC(".maps");

static void *only_entry(void *map)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(map, &zero);
}

static struct task_struct *current(void)
{
	return (struct task_struct *)bpf_get_current_task();
}

static void identify(struct task_struct *task, struct process *process)
{
	process->started_ns = BPF_CORE_READ(task, group_leader, start_boottime);
	process->pid = BPF_CORE_READ(task, tgid);
	process->programs = BPF_CORE_READ(task, self_exec_id);
}

static void begin(struct report *report, enum kind kind)
{
	*report = (struct report){
		.at_ns = bpf_ktime_get_boot_ns(), .kind = kind, .uid = bpf_get_current_uid_gid(),
	};
	identify(current(), &report->process);
	bpf_get_current_comm(report->name, sizeof(report->name));
}

static bool send(void *report, u64 len)
{
	struct settings *it = only_entry(&settings);

	if (!it || it->own_pid == bpf_get_current_pid_tgid() >> 32)
		return 0;
	if (!bpf_ringbuf_output(&reports, report, len, 0))
		return 1;
	bpf_ringbuf_output(&losses, &len, sizeof(len), 0);
	return 0;
}

static bool carries_no_data(unsigned long magic)
{
	return magic == PROC_MAGIC || magic == SYSFS_MAGIC || magic == CGROUP2_MAGIC ||
	       magic == DEBUGFS_MAGIC || magic == TRACEFS_MAGIC || magic == ANON_INODE_MAGIC;
}

/*
 * If fd is a regular file, a pipe or an input device that is open in this mode, fills in object and
 * returns the file.
 */
static struct file *resolve(u32 fd, u32 mode, struct object *object)
{
	struct task_struct *task = current();
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct file *file = 0;
	struct inode *inode;
	u32 type;

	if (fd >= BPF_CORE_READ(table, max_fds))
		return 0;
	bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + fd);
	if (!file || !(BPF_CORE_READ(file, f_mode) & mode))
		return 0;
	inode = BPF_CORE_READ(file, f_inode);
	type = BPF_CORE_READ(inode, i_mode) & S_IFMT;
	if (type == S_IFCHR && fd == 0 && mode == FMODE_READ &&
	    BPF_CORE_READ(inode, i_rdev) >> MINOR_BITS != MEMORY_MAJOR) {
		object->kind = TERMINAL;
		return file;
	}
	if ((type != S_IFREG && type != S_IFIFO) || carries_no_data(BPF_CORE_READ(inode, i_sb, s_magic)))
		return 0;
	object->ino = BPF_CORE_READ(inode, i_ino);
	object->device = BPF_CORE_READ(inode, i_sb, s_dev);
	object->generation = BPF_CORE_READ(inode, i_generation);
	object->kind = type == S_IFREG ? REGULAR : PIPE;
	return file;
}

/*
 * What was last reported about a process and an object. A process that reads back its own write
 * gains no new input, so that causes no further reports.
 */
struct history {
	struct contact contact;
	u64 last_read;
	struct object_times object;
	struct contact_times between;
};

#define LOOK_UP(map, key, into) ({ \
	typeof(into) *found = bpf_map_lookup_elem(&map, &key); \
	if (found) \
		into = *found; \
})

static struct file *load_history(u32 fd, u32 mode, struct history *history)
{
	struct file *file = resolve(fd, mode, &history->contact.object);

	if (!file)
		return 0;
	identify(current(), &history->contact.process);
	LOOK_UP(last_reads, history->contact.process, history->last_read);
	LOOK_UP(objects, history->contact.object, history->object);
	LOOK_UP(contacts, history->contact, history->between);
	return file;
}

static u64 send_flow(struct history *history, enum kind kind, u64 how)
{
	struct report report;

	begin(&report, kind);
	report.objects[0] = history->contact.object;
	report.detail = how;
	return send(&report, sizeof(report)) ? report.at_ns : 0;
}

static __noinline void note_read(u32 fd)
{
	struct history history = {};
	u64 now;

	if (!load_history(fd, FMODE_READ, &history) || (history.between.read && history.between.read >= history.object.written))
		return;
	now = send_flow(&history, READ, 0);
	if (!now)
		return;
	if (history.between.written && history.between.written >= history.last_read)
		history.between.written = now;
	history.between.read = now;
	bpf_map_update_elem(&last_reads, &history.contact.process, &now, BPF_ANY);
	bpf_map_update_elem(&contacts, &history.contact, &history.between, BPF_ANY);
}

static __noinline void note_write(u32 fd, u64 how)
{
	struct history history = {};
	struct file *file = load_history(fd, FMODE_WRITE, &history);
	u64 now;

	if (!file)
		return;
	if (how == PLAIN && history.contact.object.kind == REGULAR && !BPF_CORE_READ(file, f_inode, i_size))
		how = AFRESH;
	if (how == PLAIN && history.between.written && history.between.written >= history.last_read &&
	    history.between.written >= history.object.emptied)
		return;
	now = send_flow(&history, WRITE, how);
	if (!now)
		return;
	if (history.between.read && history.between.read >= history.object.written)
		history.between.read = now;
	history.between.written = history.object.written = now;
	if (how == AFRESH)
		history.object.emptied = now;
	bpf_map_update_elem(&objects, &history.contact.object, &history.object, BPF_ANY);
	bpf_map_update_elem(&contacts, &history.contact, &history.between, BPF_ANY);
}

enum { NO_FD = -1 };

/*
 * A write is reported on entry, before anyone can see its data. A read is reported on return, when
 * it has its data. A copy is reported at both points.
 */
static void note_call(u64 number, bool has_returned)
{
	struct pt_regs *regs = (struct pt_regs *)bpf_task_pt_regs(bpf_get_current_task_btf());
	u32 from = NO_FD, to = NO_FD;
	struct task_struct *task;
	u64 how = PLAIN;

	switch (number) {
	case SYS_READ: case SYS_PREAD: case SYS_READV: case SYS_PREADV: case SYS_PREADV2:
		if (!has_returned)
			return;
		from = BPF_CORE_READ(regs, di);
		break;
	case SYS_WRITE: case SYS_PWRITE: case SYS_WRITEV: case SYS_PWRITEV: case SYS_PWRITEV2:
		if (has_returned)
			return;
		to = BPF_CORE_READ(regs, di);
		break;
	case SYS_VMSPLICE:
		from = to = BPF_CORE_READ(regs, di);
		break;
	case SYS_SENDFILE:
		from = BPF_CORE_READ(regs, si), to = BPF_CORE_READ(regs, di);
		break;
	case SYS_TEE:
		from = BPF_CORE_READ(regs, di), to = BPF_CORE_READ(regs, si);
		break;
	case SYS_SPLICE: case SYS_COPY_FILE_RANGE:
		from = BPF_CORE_READ(regs, di), to = BPF_CORE_READ(regs, dx);
		break;
	case SYS_IOCTL:
		if (!has_returned || (u32)BPF_CORE_READ(regs, si) != FICLONE)
			return;
		from = BPF_CORE_READ(regs, dx), to = BPF_CORE_READ(regs, di);
		break;
	case SYS_MMAP:
		if (!has_returned || BPF_CORE_READ(regs, r10) & MAP_ANONYMOUS)
			return;
		from = BPF_CORE_READ(regs, r8);
		if (BPF_CORE_READ(regs, r10) & MAP_SHARED && BPF_CORE_READ(regs, dx) & PROT_WRITE)
			to = from, how = MAPPED;
		break;
	default:
		return;
	}
	/* A 32-bit call has other numbers. */
	task = current();
	if (BPF_CORE_READ(task, thread_info.status) & TS_COMPAT)
		return;
	if (from != NO_FD)
		note_read(from);
	if (to != NO_FD)
		note_write(to, how);
}

SEC("tp/raw_syscalls/sys_enter")
int on_call(struct trace_event_raw_sys_enter *call)
{
	note_call(call->id, 0);
	return PASS_ON;
}

SEC("tp/raw_syscalls/sys_exit")
int on_return(struct trace_event_raw_sys_exit *call)
{
	if (call->ret >= 0)
		note_call(call->id, 1);
	return PASS_ON;
}

/*
 * A kprobe, because perf's tracepoints for fork and exec give neither the child nor the
 * interpreter.
 */
SEC("kprobe/wake_up_new_task")
int on_fork(struct pt_regs *regs)
{
	struct task_struct *child = (struct task_struct *)regs->di;
	struct report report;

	if (BPF_CORE_READ(child, pid) != BPF_CORE_READ(child, tgid))
		return PASS_ON;
	begin(&report, FORK);
	report.parent = report.process;
	identify(child, &report.process);
	send(&report, sizeof(report));
	return PASS_ON;
}

SEC("tp/sched/sched_process_exit")
int on_exit(void *context)
{
	struct task_struct *task = current();
	struct report report;

	if (BPF_CORE_READ(task, signal, live.counter))
		return PASS_ON;
	begin(&report, EXIT);
	report.detail = BPF_CORE_READ(task, signal, group_exit_code) ?: BPF_CORE_READ(task, exit_code);
	send(&report, sizeof(report));
	return PASS_ON;
}

static bool send_text(struct text_report *it, enum kind kind, u64 len)
{
	it->report.kind = kind;
	/*
	 * The barriers keep the compiler from using a copy of len that the verifier has not seen
	 * checked.
	 */
	barrier_var(len);
	if (len > sizeof(it->text))
		return 0;
	barrier_var(len);
	return send(it, sizeof(it->report) + len);
}

/* Sends the names from the working directory up to the root, each followed by a NUL. */
static bool send_directory(struct text_report *it, struct fs_struct *fs)
{
	struct dentry *dentry = BPF_CORE_READ(fs, pwd.dentry), *root = BPF_CORE_READ(fs, root.dentry);
	struct vfsmount *inner = BPF_CORE_READ(fs, pwd.mnt), *root_mount = BPF_CORE_READ(fs, root.mnt);
	volatile u32 *len = &it->len;

	*len = 0;
	for (int depth = 0; depth < MAX_DIRECTORY_DEPTH; depth++) {
		struct mount *mount = (void *)inner - bpf_core_field_offset(struct mount, mnt);
		u32 used = *len;

		if (dentry == root && inner == root_mount)
			return send_text(it, DIRECTORY, used);
		if (used > TEXT_BYTES)
			break;
		if (dentry == BPF_CORE_READ(inner, mnt_root)) {
			dentry = BPF_CORE_READ(mount, mnt_mountpoint);
			inner = (void *)BPF_CORE_READ(mount, mnt_parent) + bpf_core_field_offset(struct mount, mnt);
			continue;
		}
		*len += bpf_probe_read_kernel_str(it->text + used, NAME_BYTES, BPF_CORE_READ(dentry, d_name.name));
		dentry = BPF_CORE_READ(dentry, d_parent);
	}
	return 0;
}

/* The environment begins where the arguments end, and is never read. */
static bool send_arguments(struct text_report *it, struct mm_struct *mm)
{
	u64 at = BPF_CORE_READ(mm, arg_start), end = BPF_CORE_READ(mm, arg_end);

	for (int chunk = 0; chunk < MAX_ARGUMENT_CHUNKS && at < end; chunk++, at += TEXT_BYTES) {
		u64 len = end - at;

		barrier_var(len);
		if (len > TEXT_BYTES)
			len = TEXT_BYTES;
		if (bpf_probe_read_user(it->text, len, (void *)at) || !send_text(it, ARGUMENTS, len))
			return 0;
	}
	return at >= end;
}

static bool shares_our_view(struct task_struct *task)
{
	struct settings *it = only_entry(&settings);

	return it && it->mount_namespace == BPF_CORE_READ(task, nsproxy, mnt_ns, ns.inum) &&
	       it->root_ino == BPF_CORE_READ(task, fs, root.dentry, d_inode, i_ino);
}

/* Sends the texts first, so that the final EXEC report can say whether they are complete. */
SEC("kprobe/finalize_exec")
int on_exec(struct pt_regs *regs)
{
	struct linux_binprm *binary = (struct linux_binprm *)regs->di;
	struct text_report *it = only_entry(&scratch);
	struct task_struct *task = current();
	bool is_whole;
	long len;

	if (!it)
		return PASS_ON;
	begin(&it->report, EXEC);
	len = bpf_probe_read_kernel_str(it->text, TEXT_BYTES, BPF_CORE_READ(binary, interp));
	is_whole = send_text(it, PROGRAM, len - 1);
	is_whole &= send_directory(it, BPF_CORE_READ(task, fs));
	is_whole &= send_arguments(it, BPF_CORE_READ(task, mm));
	is_whole &= shares_our_view(task);

	it->report.detail = is_whole ? 0 : IS_CUT;
	for (u32 fd = 0; fd < 3; fd++) {
		struct file *file = resolve(fd, fd ? FMODE_WRITE : FMODE_READ, &it->report.objects[fd]);

		if (file && BPF_CORE_READ(file, f_flags) & O_APPEND)
			it->report.detail |= 1 << fd;
	}
	send_text(it, EXEC, 0);
	return PASS_ON;
}
