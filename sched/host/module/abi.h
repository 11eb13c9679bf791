/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The interface between wappa_sched.ko and a policy's module. Keep src/abi.rs in step with it. */
#ifndef WAPPA_SCHED_ABI_H
#define WAPPA_SCHED_ABI_H

#include <linux/build_bug.h>
#include <linux/types.h>

#define WAPPA_SCHED_ABI_VERSION	3
#define WAPPA_MAX_CPUS		256
#define WAPPA_ROOT_GROUP	0

enum wappa_op {
	/* The variants of wappa_sched::host::Event. */
	WAPPA_NEW, WAPPA_SELECT_CPU, WAPPA_RUNNABLE, WAPPA_WITHDRAWN, WAPPA_PICK, WAPPA_RUNNING,
	WAPPA_STOPPED, WAPPA_MIGRATED, WAPPA_PRIORITY_CHANGED, WAPPA_AFFINITY_CHANGED, WAPPA_ENDED,
	WAPPA_TICK, WAPPA_TIMER, WAPPA_STALE, WAPPA_MOVE_FAILED, WAPPA_HINT,
	/* These move a batch of tasks. Events may run meanwhile, but no other op. */
	WAPPA_HAND_OVER_EARLY, WAPPA_TAKE_OVER_EARLY, WAPPA_TAKE_BACK,
	/* These manage an instance. No other call runs on it meanwhile. */
	WAPPA_INIT, WAPPA_HAND_OVER, WAPPA_TAKE_OVER, WAPPA_BEGIN,
	/* This one needs no instance. */
	WAPPA_END_RECORDING,
};

/* Why a task waits, and also why it stopped. For a stop, WAPPA_WOKEN means that it blocked. */
enum wappa_why { WAPPA_WOKEN, WAPPA_PREEMPTED, WAPPA_YIELDED, WAPPA_CHANGED };
enum wappa_answer { WAPPA_DONE, WAPPA_REFUSED, WAPPA_RUN, WAPPA_KEEP };
enum wappa_group_field {
	WAPPA_GROUP_PARENT, WAPPA_GROUP_WEIGHT, WAPPA_GROUP_QUOTA, WAPPA_GROUP_PERIOD,
};

struct wappa_task {
	u32 id, process;
	u64 runtime_ns;
	u64 allowed[WAPPA_MAX_CPUS / 64];
	u16 cpu;
	s8 nice;
	bool is_kernel;
};

struct wappa_place { u16 cpu, core, cache, node; };
struct wappa_message { u8 len, bytes[31]; };
struct wappa_bytes { const void *data; size_t len; };

/* The comment on a field lists the ops that use it. */
struct wappa_request {
	void *instance;			/* INIT writes it */
	u64 now_ns;
	struct wappa_task task;
	u64 slice_ns;			/* PICK writes it */
	u32 op;
	u32 serial;			/* RUNNABLE; PICK writes it */
	u32 why;			/* RUNNABLE, STOPPED, PICK */
	u32 other_task;			/* SELECT_CPU's waker; STALE; PICK writes it */
	u32 group;			/* the task's */
	u16 cpu;
	u16 other_cpu;			/* PICK, MIGRATED, MOVE_FAILED; SELECT_CPU writes it */
	bool has_task;			/* SELECT_CPU has a waker, or PICK a current task */
	bool flag;			/* waker will sleep; ENDED by death; recording overrun */
	struct wappa_message message;	/* HINT */
	struct wappa_bytes places;	/* INIT; len counts the places */
	struct wappa_bytes options;	/* INIT */
	struct wappa_bytes name;	/* INIT writes it */
	struct wappa_bytes version;	/* INIT writes it */
	struct wappa_bytes state;	/* HAND_OVER writes it, for TAKE_OVER; also _EARLY */
	void *journal;			/* Rust's own, for the call that it is recording */
};
static_assert(sizeof(struct wappa_request) == 232);

/* The module is a void pointer so that the symbols' checksums do not cover the kernel's structures. */
int wappa_sched_register(u32 abi_version, void *module, long (*call)(void *request));
void wappa_sched_unregister(void *module);

/* The services. Each may be used only during a call, and so with interrupts off. */
struct wappa_request *wappa_sched_request(void);
void *wappa_sched_alloc(size_t size, size_t align);
void wappa_sched_free(void *block, size_t size, size_t align);
bool wappa_sched_wait_for_lock(u32 *lock);
/* Zero for the root, and for a group that does not exist. */
u64 wappa_sched_read_group(u32 id, enum wappa_group_field field);

void wappa_sched_reschedule(u16 cpu, bool preempt);
void wappa_sched_set_timer(u16 cpu, u64 after_ns);
void wappa_sched_cancel_timer(u16 cpu);
void wappa_sched_notify(u32 process, const struct wappa_message *message);

/* Appends to the message that explains a refusal or a panic. */
void wappa_sched_explain(const char *text, size_t len);
/* Extends the budget, for the panic's message. False if this call has panicked already. */
bool wappa_sched_begin_panic(void);
void wappa_sched_escape(void);

extern bool wappa_sched_is_recording;
u64 wappa_sched_take_turn(void);
/*
 * Appends a framed entry to the recording. NULL means that an entry could not be encoded, which
 * counts as an overrun.
 */
void wappa_sched_record(const void *entry, size_t len);

#endif
