// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Calls into Rust, and what follows a panic there.
 *
 * While a thread runs Rust, current->journal_info points at its frame. The functions that Rust
 * calls find the mount there, and a panic finds the address to return to.
 *
 * A panic runs no destructor, so its locks stay locked and no other thread sees what it left half
 * done. It seals the gate and wakes every sleeping thread, and each of those escapes too: it jumps
 * back to its C caller. Once the gate has drained, nothing can reach the mount's Rust memory, and
 * all of it is freed.
 */

#include <linux/cred.h>
#include <linux/module.h>
#include <linux/sched/mm.h>
#include <linux/sched/task_stack.h>

#include "wappa.h"

static bool measure_stack __read_mostly;
module_param(measure_stack, bool, 0644);
MODULE_PARM_DESC(measure_stack, "Look at the stack after each call into Rust, which is slow");

static unsigned int deepest_stack;
module_param(deepest_stack, uint, 0444);
MODULE_PARM_DESC(deepest_stack, "The most bytes of stack that such a thread has ever used");

/* A stack starts as zeros, but for the canary at its end. */
static noinline void note_stack_depth(void)
{
	const char *end = (char *)(end_of_stack(current) + 1);
	const char *reached = memchr_inv(end, 0, THREAD_SIZE - sizeof(long));
	unsigned int depth = (char *)task_stack_page(current) + THREAD_SIZE - reached;
	unsigned int deepest = READ_ONCE(deepest_stack);

	while (depth > deepest && !try_cmpxchg(&deepest_stack, &deepest, depth))
		;
}

/* The caller has entered the gate, and this leaves it. */
static long run_inside(struct wappa_instance *instance, enum wappa_stage stage,
		       wappa_rust_fn function, void *argument)
{
	struct wappa_mount *mount = instance->mount;
	struct wappa_frame frame = {
		.mount = mount, .instance = instance, .heap = instance->heap, .inside = true,
	};
	unsigned int allocation_scope = memalloc_nofs_save();
	void *outer = current->journal_info;
	long result;

	current->journal_info = &frame;
	result = unlikely(READ_ONCE(instance->ended)) ? -EIO : wappa_enter(function, argument, &frame);
	current->journal_info = outer;
	memalloc_nofs_restore(allocation_scope);
	if (unlikely(measure_stack))
		note_stack_depth();
	if (frame.inside)
		wappa_gate_leave(&mount->gate, stage);
	return result;
}

long wappa_run(struct wappa_instance *instance, enum wappa_stage stage, wappa_rust_fn function,
	       void *argument)
{
	if (!wappa_gate_enter(&instance->mount->gate, stage))
		return -EIO;
	return run_inside(instance, stage, function, argument);
}

static enum wappa_stage stage_of(enum wappa_op op)
{
	switch (op) {
	case WAPPA_INIT:
	case WAPPA_HAND_OVER:
	case WAPPA_REMOUNT:
	case WAPPA_DESTROY:
	case WAPPA_DROP:
		return WAPPA_CONTROL;
	case WAPPA_WRITTEN:
	case WAPPA_WRITE_FAILED:
		return WAPPA_COMPLETIONS;
	default:
		return WAPPA_CALLS;
	}
}

static bool outlasts_shutdown(enum wappa_op op)
{
	switch (op) {
	case WAPPA_THAW:
	case WAPPA_SHUTDOWN:
	case WAPPA_DESTROY:
	case WAPPA_DROP:
	case WAPPA_STATFS:
	case WAPPA_SHRINK:
	case WAPPA_COUNTERS:
	case WAPPA_FORGET:
	case WAPPA_RELEASE:
	case WAPPA_OPENDIR:
	case WAPPA_RELEASEDIR:
		return true;
	default:
		return false;
	}
}

/* This fills in the caller and the instance. */
static long call(struct wappa_mount *mount, enum wappa_op op, struct wappa_request *request)
{
	enum wappa_stage stage = stage_of(op);
	struct wappa_instance *instance;
	u64 began_ns;
	long result;

	if (unlikely(READ_ONCE(mount->shut_down)) && !outlasts_shutdown(op))
		return -EIO;
	if (!(current->flags & PF_KTHREAD)) {
		request->uid = __kuid_val(current_fsuid());
		request->gid = __kgid_val(current_fsgid());
		request->pid = current->pid;
	}
	began_ns = wappa_count_call(&mount->latencies, op);
	/*
	 * Reclaim must not wait at the gate: the thread that closed it may be waiting for memory.
	 */
	if (op == WAPPA_SHRINK ? !wappa_gate_try_enter(&mount->gate, stage) :
				 !wappa_gate_enter(&mount->gate, stage))
		return -EIO;
	instance = READ_ONCE(mount->instance);
	request->instance = instance->rust;
	result = run_inside(instance, stage, instance->provider->entry, request);
	if (unlikely(began_ns))
		wappa_sample_end(&mount->latencies, op, began_ns);
	return result;
}

/* For an instance that does not serve yet. */
long wappa_call_instance(struct wappa_instance *instance, enum wappa_op op, void *args)
{
	struct wappa_request request = {
		.instance = instance->rust, .args = args, .now = ktime_get_coarse_real_ns(), .op = op,
	};

	return wappa_run(instance, WAPPA_CONTROL, instance->provider->entry, &request);
}

/* For calls that set timestamps. The host must set the same time in its own inodes. */
long wappa_call_at(struct inode *inode, struct timespec64 now, enum wappa_op op, void *args)
{
	struct wappa_request request = {
		.args = args, .ino = inode->i_ino, .now = wappa_ns(now), .op = op,
	};

	return call(wappa_sb(inode->i_sb), op, &request);
}

long wappa_call(struct inode *inode, enum wappa_op op, void *args)
{
	struct timespec64 now;

	ktime_get_coarse_real_ts64(&now);
	return wappa_call_at(inode, now, op, args);
}

/* For calls that come through an open file, which the file system may want to know. */
long wappa_call_file(struct file *file, enum wappa_op op, void *args)
{
	struct inode *inode = file_inode(file);
	struct wappa_file_request longer;

	if (!wappa_has(inode->i_sb, WAPPA_FEATURE_OPEN_FILES) || !S_ISREG(inode->i_mode))
		return wappa_call(inode, op, args);
	longer.request = (struct wappa_request){
		.args = args, .ino = inode->i_ino, .now = ktime_get_coarse_real_ns(),
		.op = op | WAPPA_HAS_HANDLE,
	};
	longer.handle = wappa_handle(file);
	return call(wappa_sb(inode->i_sb), op, &longer.request);
}

long wappa_call_mount(struct wappa_mount *mount, enum wappa_op op, void *args)
{
	struct wappa_request request = { .args = args, .now = ktime_get_coarse_real_ns(), .op = op };

	return call(mount, op, &request);
}

void wappa_caller_process(struct wappa_process *process)
{
	struct task_struct *leader;

	guard(rcu)();
	leader = READ_ONCE(current->group_leader);
	process->pid = current->flags & PF_KTHREAD ? 0 : current->tgid;
	process->started = leader->start_boottime / (NSEC_PER_SEC / USER_HZ);
	process->seen_ns = ktime_get_boottime_ns();
	memcpy(process->name, leader->comm, sizeof(process->name));
}
EXPORT_SYMBOL_GPL(wappa_caller_process);

bool wappa_caller_has_group(u32 gid)
{
	return in_group_p(KGIDT_INIT(gid));
}
EXPORT_SYMBOL_GPL(wappa_caller_has_group);

struct wappa_frame *wappa_landing(void)
{
	return wappa_current_frame();
}

/* wappa_escape() is in enter.S, but only C can give a symbol its version. */
EXPORT_SYMBOL_GPL(wappa_escape);

/* Whether this call has panicked before, which happens if printing the message panics. */
bool wappa_panicking(void)
{
	struct wappa_frame *frame = wappa_current_frame();
	bool again = frame->panicking;

	frame->panicking = true;
	return again;
}
EXPORT_SYMBOL_GPL(wappa_panicking);

void wappa_fail(const char *reason, size_t len)
{
	struct wappa_instance *instance = wappa_current_frame()->instance;
	struct wappa_mount *mount = instance->mount;

	if (!wappa_is_serving(instance)) {
		snprintf(instance->panic_message, WAPPA_MESSAGE_BYTES, "the new version %.*s", (int)len,
			 reason);
		return;
	}
	wappa_gate_seal(&mount->gate);
	wappa_printk(mount, KERN_ERR, "%.*s; this mount has failed, so unmount it", (int)len, reason);
	wappa_wake_everyone(mount);
	queue_work(system_long_wq, &mount->reaper);
}
EXPORT_SYMBOL_GPL(wappa_fail);

void wappa_log(u32 level, const char *text, size_t len)
{
	struct wappa_mount *mount = wappa_current_frame()->mount;

	if (!__ratelimit(&mount->log_limit))
		return;
	if (level == WAPPA_LOG_ERROR)
		wappa_printk(mount, KERN_ERR, "%.*s", (int)len, text);
	else if (level == WAPPA_LOG_WARNING)
		wappa_printk(mount, KERN_WARNING, "%.*s", (int)len, text);
	else
		wappa_printk(mount, KERN_INFO, "%.*s", (int)len, text);
}
EXPORT_SYMBOL_GPL(wappa_log);
