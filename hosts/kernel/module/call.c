// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Calls into Rust, and what follows a panic there.
 *
 * While a thread runs Rust, current->journal_info points at its frame. The functions that Rust
 * calls find the mount there, and a panic finds the address to return to.
 *
 * A panic runs no destructor, so its locks stay locked and no other thread sees what it left half
 * done. It bars the gate and wakes every sleeping thread, and each of those escapes too: it jumps
 * back to its C caller. Once the gate has drained, nothing can reach the instance's memory, and all
 * of it is freed. If the mount recovers, the calls that have escaped are made again.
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
static long run_inside(struct wappa_frame *frame, struct wappa_instance *instance,
		       wappa_rust_fn function, void *argument)
{
	struct wappa_mount *mount = instance->mount;
	unsigned int allocation_scope = memalloc_nofs_save();
	void *outer = current->journal_info;
	long result = -EIO;

	frame->mount = mount;
	frame->instance = instance;
	frame->heap = instance->heap;
	frame->inside = true;
	frame->magic = WAPPA_FRAME_MAGIC;
	barrier(); /* an interrupt may look at the frame from here on */
	current->journal_info = frame;
	if (unlikely(READ_ONCE(instance->ended) || (wappa_panic_every && wappa_draw_fault())))
		frame->has_escaped = true;
	else
		result = wappa_enter(function, argument, frame);
	wappa_disown_locks(frame);
	current->journal_info = outer;
	WRITE_ONCE(frame->magic, 0);
	memalloc_nofs_restore(allocation_scope);
	if (unlikely(measure_stack))
		note_stack_depth();
	if (unlikely(!READ_ONCE(instance->has_served)) && frame->attempts && !frame->has_escaped)
		WRITE_ONCE(instance->has_served, true);
	if (frame->inside)
		wappa_gate_leave(&mount->gate, frame->stage);
	return result;
}

long wappa_run(struct wappa_instance *instance, enum wappa_stage stage, wappa_rust_fn function,
	       void *argument)
{
	struct wappa_frame frame = { .stage = stage };

	if (!wappa_gate_enter(&instance->mount->gate, stage, &instance->ended))
		return -EIO;
	return run_inside(&frame, instance, function, argument);
}

/* A recovery needs the mount's control lock, so the calls that hold it cannot wait for one. */
static enum wappa_stage stage_of(enum wappa_op op)
{
	switch (op) {
	case WAPPA_INIT:
	case WAPPA_PREPARE:
	case WAPPA_HAND_OVER:
	case WAPPA_COUNTERS:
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

/* Returns whether the call has been cut short by a panic, and is to be made again. */
static __always_inline bool attempt(struct wappa_mount *mount, enum wappa_op op,
				    struct wappa_request *request, struct wappa_attempts *attempts,
				    long *result)
{
	struct wappa_frame frame = { .stage = stage_of(op) };
	struct wappa_instance *instance;

	*result = -EIO;
	/*
	 * Reclaim must not wait at the gate: the thread that closed it may be waiting for memory.
	 */
	if (op == WAPPA_SHRINK ? !wappa_gate_try_enter(&mount->gate, frame.stage) :
				 !wappa_gate_enter(&mount->gate, frame.stage, NULL))
		return false;
	if (attempts->is_bound && attempts->recoveries != mount->recoveries) {
		wappa_gate_leave(&mount->gate, frame.stage);
		attempts->is_void = true;
		return false;
	}
	instance = READ_ONCE(mount->instance);
	request->instance = instance->rust;
	if (!mount->recovers) {
		request->op &= ~WAPPA_HAS_MARK;
	} else if (op != WAPPA_SHRINK && frame.stage != WAPPA_CONTROL) {
		request->op |= WAPPA_HAS_MARK;
		frame.attempts = attempts;
	}
	*result = run_inside(&frame, instance, instance->provider->entry, request);
	if (likely(!frame.has_escaped) || !frame.attempts)
		return false;
	attempts->panics += frame.panicking;
	return true;
}

/* Makes a call again until it has ended. */
static noinline long repeat(struct wappa_mount *mount, enum wappa_op op,
			    struct wappa_marked_request *marked, struct wappa_attempts *attempts)
{
	struct wappa_request *request = &marked->file.request;
	struct wappa_shadow_call shadow_call = { .request = request };
	long result = -EIO;

	init_completion(&shadow_call.ended);
	attempts->shadow_call = wappa_suits_shadow(op) ? &shadow_call : NULL;
	do {
		if (wappa_await_shadow(&shadow_call)) {
			result = shadow_call.result;
			break;
		}
		if (attempts->panics)
			wappa_yield_to_starved_write(mount);
		/* A name that the call has changed must not be reported as unchanged. */
		marked->mark.only_looks = attempts->panics == WAPPA_MAX_PANICS;
		if (attempts->panics > WAPPA_MAX_PANICS ||
		    (marked->mark.only_looks && (!marked->mark.is_set || attempts->is_bound)))
			break;
	} while (attempt(mount, op, request, attempts, &result));
	attempts->shadow_call = NULL;
	if (attempts->panics)
		wappa_end_report(mount, attempts);
	if (result >= 0 || shadow_call.is_served || attempts->panics < WAPPA_MAX_PANICS ||
	    wappa_has_failed(mount))
		return result;
	wappa_complain(mount, "a call on inode %llu has panicked twice, and fails", request->ino);
	/* It may have done a part of its work. */
	if (marked->mark.is_set && request->ino && !attempts->is_bound)
		wappa_queue_invalidation(mount, request->ino, "", 0);
	return -EIO;
}

/* This fills in the caller and the instance. */
static long call(struct wappa_mount *mount, enum wappa_op op, struct wappa_marked_request *marked,
		 struct wappa_attempts *attempts)
{
	struct wappa_request *request = &marked->file.request;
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
	if (unlikely(attempt(mount, op, request, attempts, &result)))
		result = repeat(mount, op, marked, attempts);
	if (unlikely(began_ns))
		wappa_sample_end(&mount->latencies, op, began_ns);
	return result;
}

#define REQUEST(...) (&(struct wappa_marked_request){ .file.request = { __VA_ARGS__ } })

/* For an instance that does not serve yet. */
long wappa_call_instance(struct wappa_instance *instance, enum wappa_op op, u64 ino, void *args)
{
	struct wappa_request request = {
		.instance = instance->rust, .args = args, .ino = ino,
		.now = ktime_get_coarse_real_ns(), .op = op,
	};

	return wappa_run(instance, WAPPA_CONTROL, instance->provider->entry, &request);
}

/* For calls that set timestamps. The host must set the same time in its own inodes. */
long wappa_call_at(struct inode *inode, struct timespec64 now, enum wappa_op op, void *args)
{
	return call(wappa_sb(inode->i_sb), op,
		    REQUEST(.args = args, .ino = inode->i_ino, .now = wappa_ns(now), .op = op),
		    &(struct wappa_attempts){});
}

/* For a call that means nothing to a later instance, if its attempts say so. */
long wappa_call_bound(struct inode *inode, enum wappa_op op, void *args,
		      struct wappa_attempts *attempts)
{
	return call(wappa_sb(inode->i_sb), op,
		    REQUEST(.args = args, .ino = inode->i_ino, .now = ktime_get_coarse_real_ns(), .op = op),
		    attempts);
}

long wappa_call(struct inode *inode, enum wappa_op op, void *args)
{
	return wappa_call_bound(inode, op, args, &(struct wappa_attempts){});
}

/* For calls that come through an open file, which the file system may want to know. */
long wappa_call_file(struct file *file, enum wappa_op op, void *args)
{
	struct inode *inode = file_inode(file);
	struct wappa_marked_request *marked;

	if (!wappa_has(inode->i_sb, WAPPA_FEATURE_OPEN_FILES) || !S_ISREG(inode->i_mode))
		return wappa_call(inode, op, args);
	marked = REQUEST(.args = args, .ino = inode->i_ino, .now = ktime_get_coarse_real_ns(),
			 .op = op | WAPPA_HAS_HANDLE);
	marked->file.handle = wappa_handle(file);
	return call(wappa_sb(inode->i_sb), op, marked, &(struct wappa_attempts){});
}

long wappa_call_mount(struct wappa_mount *mount, enum wappa_op op, void *args)
{
	return call(mount, op, REQUEST(.args = args, .now = ktime_get_coarse_real_ns(), .op = op),
		    &(struct wappa_attempts){});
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
	struct wappa_frame *frame = wappa_current_frame();

	frame->has_escaped = true;
	return frame;
}

/* wappa_escape() is in assembly, but only C can give a symbol its version. */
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

void wappa_give_up(struct wappa_mount *mount, const char *reason, size_t len)
{
	wappa_gate_seal(&mount->gate);
	wappa_printk(mount, KERN_ERR, "%.*s; this mount has failed, so unmount it", (int)len, reason);
	wappa_wake_everyone(mount);
	queue_work(system_long_wq, &mount->reaper);
}

void wappa_fail(const char *reason, size_t len)
{
	struct wappa_instance *instance = wappa_current_frame()->instance;
	struct wappa_mount *mount = instance->mount;

	if (instance->is_recovering) {
		WRITE_ONCE(instance->ended, true);
		wappa_report_panic(reason, len);
		wappa_complain(mount, "%.*s, while recovering", (int)len, reason);
	} else if (instance->is_shadow) {
		WRITE_ONCE(instance->ended, true);
		wappa_complain(mount, "the shadow: %.*s", (int)len, reason);
	} else if (!wappa_is_serving(instance)) {
		snprintf(instance->panic_message, WAPPA_MESSAGE_BYTES, "the new version %.*s", (int)len,
			 reason);
	} else if (wappa_begin_recovery(instance)) {
		wappa_wake_everyone(mount);
		wappa_report_panic(reason, len);
		wappa_complain(mount, "%.*s; recovering", (int)len, reason);
	} else {
		wappa_give_up(mount, reason, len);
	}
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
