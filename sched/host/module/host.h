/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * wappa_sched.ko connects a fixed sched_ext shim to a policy's module.
 *
 * A *run* lasts from a start to a stop or a fall-back. An *instance* is one version of the policy,
 * with its heap; an upgrade or a restart replaces the instance, and the run goes on.
 *
 * Locks, outermost first:
 *
 *   wappa_control_lock	starts, upgrades, restarts and stops
 *   pi_lock, rq lock	the kernel's, which order the events of one task
 *   the CPUs' gates	highest CPU first; a call holds its CPU's, and an upgrade holds all
 *   the policy's own
 *   a client's notice_lock, or a limit's lock
 */
#ifndef WAPPA_SCHED_HOST_H
#define WAPPA_SCHED_HOST_H

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/hrtimer.h>
#include <linux/irq_work.h>
#include <linux/module.h>
#include <linux/percpu.h>
#include <linux/sched.h>
#include <linux/sched/clock.h>
#include <linux/smp.h>

#include "abi.h"

#define WAPPA_NAME_BYTES	32
#define WAPPA_TEXT_BYTES	256
/* It cannot go offline on x86, so every topology has it. */
#define WAPPA_BOOT_CPU		0
/* A call's budget. A step is an iteration of a loop, a function call, or 64 bytes of memcpy(). */
#define WAPPA_STEPS		(1 << 24)
/* What an action costs of it, since that takes far longer than most iterations. */
#define WAPPA_ACTION_STEPS	64

struct cgroup;
struct wappa_group;

struct wappa_instance {
	long (*call)(void *request);
	void *rust;
	struct wappa_heap *heap;
	/* Once set, its code is not entered again, and nobody waits for its locks. */
	bool has_failed;
	struct module *module;
	char name[WAPPA_NAME_BYTES], version[WAPPA_NAME_BYTES];
	char failure[WAPPA_TEXT_BYTES];
};

/* The top of the policy's stack, and the caller's frame pointer. enter.S depends on the layout. */
struct wappa_frame { void *stack_top, *bp; };

struct wappa_cpu {
	/* A spin lock that guards the fields from `instance` to `text`. */
	u32 gate;
	/* NULL outside a run, and on a CPU that is not in the policy's topology. */
	struct wappa_instance *instance;
	struct wappa_request request;

	/* The call in progress, or NULL. */
	struct wappa_instance *callee;
	struct wappa_frame frame;
	/*
	 * Whether this CPU may be rescheduled directly. schedule() would clear a request that is
	 * made inside it.
	 */
	bool is_outside_schedule;
	bool is_panicking;
	u32 *awaited_lock;
	size_t text_len;
	char text[WAPPA_TEXT_BYTES];

	/* The last pick, and the task that was on the CPU during it. */
	u32 picked_id, picked_serial;
	struct task_struct *picked_over;
	u64 calls, stale_picks;

	unsigned int number;
	struct hrtimer timer;
	u64 timer_grace_ns;
	/*
	 * Work that has been posted to this CPU, and the interrupts that deliver it from other CPUs
	 * and from itself.
	 */
	atomic_t pending ____cacheline_aligned;
	atomic64_t pending_timer;
	call_single_data_t remote_call;
	struct irq_work own_work;
};

DECLARE_PER_CPU_ALIGNED(struct wappa_cpu, wappa_cpus);

/* The code that the builder adds to a policy counts the first down, and compares with the second. */
DECLARE_PER_CPU(long, wappa_sched_steps_left);
DECLARE_PER_CPU(void *, wappa_sched_stack_limit);

/* What this CPU writes into a lock. The policy reads it, to take a free lock without a call. */
DECLARE_PER_CPU(u32, wappa_sched_lock_holder);

/* The CPUs of the policy's topology. It changes only while all gates are held. */
extern DECLARE_BITMAP(wappa_online, WAPPA_MAX_CPUS);

static inline bool wappa_is_in_topology(unsigned int cpu)
{
	return cpu < WAPPA_MAX_CPUS && test_bit(cpu, wappa_online);
}

static inline void wappa_close_gate(struct wappa_cpu *cpu)
{
	while (unlikely(xchg(&cpu->gate, 1)))
		smp_cond_load_relaxed(&cpu->gate, !VAL);
}

static inline void wappa_open_gate(struct wappa_cpu *cpu)
{
	smp_store_release(&cpu->gate, 0);
}

/* guard(wappa_gate)(cpu), where interrupts are off. */
DEFINE_GUARD(wappa_gate, struct wappa_cpu *, wappa_close_gate(_T), wappa_open_gate(_T))

/* call.c, enter.S */
int wappa_stacks_init(void);
void wappa_stacks_exit(void);
long wappa_sched_enter(void *request, long (*function)(void *), struct wappa_frame *frame);
long wappa_tell_as_boot_cpu(struct wappa_cpu *cpu, enum wappa_op op);
struct wappa_frame *wappa_sched_landing(void);
void wappa_note_failure(struct wappa_cpu *cpu, struct wappa_instance *instance);
void wappa_copy_line(char *to, size_t size, const char *text, size_t len);

/* Returns a wappa_answer, or -EIO after a panic. The caller holds this CPU's gate. */
static inline long wappa_call(struct wappa_cpu *cpu, struct wappa_instance *instance,
			      enum wappa_op op)
{
	long answer;

	/* lock.c depends on the order of these two. */
	WRITE_ONCE(cpu->callee, instance);
	WRITE_ONCE(cpu->calls, cpu->calls + (op < WAPPA_INIT));
	cpu->request.instance = instance->rust;
	cpu->request.op = op;
	__this_cpu_write(wappa_sched_steps_left, WAPPA_STEPS);
	answer = wappa_sched_enter(&cpu->request, instance->call, &cpu->frame);
	if (unlikely(answer < 0))
		wappa_note_failure(cpu, instance);
	WRITE_ONCE(cpu->callee, NULL);
	return answer;
}

/* Sends an event to the running policy. Returns -EIO if there is none, or it has failed. */
static __always_inline long wappa_tell(struct wappa_cpu *cpu, enum wappa_op op)
{
	struct wappa_instance *instance = cpu->instance;

	if (unlikely(!instance))
		return wappa_tell_as_boot_cpu(cpu, op);
	if (unlikely(READ_ONCE(instance->has_failed)))
		return -EIO;
	return wappa_call(cpu, instance, op);
}

/* heap.c */
struct wappa_heap *wappa_heap_create(void);
void wappa_heap_destroy(struct wappa_heap *heap);

/* cpus.c */
void wappa_cpus_init(void);
void wappa_cpus_quiesce(void);
void wappa_cpu_came_online(unsigned int number);

/* kfuncs.c */
int wappa_kfuncs_init(void);

/* tasks.c */
bool wappa_on_enable(struct task_struct *task, struct cgroup *cgroup);
void wappa_on_disable(struct task_struct *task);
s32 wappa_on_select_cpu(struct task_struct *task, bool waker_will_sleep);
s32 wappa_on_enqueue(struct task_struct *task, u64 now_ns);
struct task_struct *wappa_on_pick(s32 number, struct task_struct *prev, u64 *slice_ns);
bool wappa_on_claim(s32 number, struct task_struct *task);
bool wappa_on_running(struct task_struct *task);
bool wappa_on_stopping(struct task_struct *task, bool is_runnable, u64 now_ns);
void wappa_on_yield(struct task_struct *task);
bool wappa_on_tick(struct task_struct *task);
void wappa_on_set_weight(struct task_struct *task);
void wappa_on_set_cpumask(struct task_struct *task);
void wappa_on_move(struct task_struct *task, struct cgroup *to);
void wappa_introduce_tasks(struct wappa_instance *instance);
u32 wappa_current_group(void);
void wappa_end_throttling(void);
int wappa_tasks_init(void);
void wappa_tasks_exit(void);
unsigned int wappa_task_count(void);
int wappa_deliver_hint(struct task_struct *task, u64 run, const struct wappa_message *message);

/* groups.c */
int wappa_on_group_init(struct cgroup *cgroup);
void wappa_on_group_exit(struct cgroup *cgroup);
void wappa_on_group_weight(struct cgroup *cgroup, u32 weight);
void wappa_on_group_idle(struct cgroup *cgroup, bool is_idle);
void wappa_on_group_limit(struct cgroup *cgroup, u64 period_us, u64 quota_us, u64 burst_us);
u32 wappa_group_id(struct cgroup *cgroup);
u32 wappa_enter_group(struct cgroup *cgroup);

/* limits.c */
/* How many groups have a limit. */
extern atomic_t wappa_limit_count;
struct wappa_group *wappa_charge_group(u32 id, u64 ran_ns);
bool wappa_throttle(struct task_struct *task);
void wappa_limits_exit(void);

/* outsiders.c */
int wappa_outsiders_start(void);
void wappa_outsiders_stop(void);
u32 wappa_outsider_group(struct task_struct *task);

/* hints.c */
extern struct miscdevice wappa_hints_device;
void wappa_hang_up_clients(void);

/* record.c */
int wappa_record_start(int fd);
int wappa_record_add_cpus(const unsigned long *cpus);
void wappa_record_stop(struct wappa_instance *instance);
const char *wappa_record_state(void);

/* control.c */
__printf(3, 4) int wappa_refuse(char *reply, int error, const char *format, ...);

/* instance.c */
int wappa_read_topology(unsigned long *cpus, char *reply);
struct wappa_instance *wappa_create_instance(const char *module, const char *options, char *reply);
void wappa_destroy_instance(struct wappa_instance *instance);
void wappa_begin(struct wappa_instance *instance);
void wappa_end(void);
int wappa_replace(struct wappa_instance *old, struct wappa_instance *new, bool may_begin_early,
		  char *reply);

/* policy.c */
extern struct mutex wappa_control_lock;
/* The current run's number, or zero between runs. A restart changes it, to disconnect clients. */
extern u64 wappa_run;
int wappa_start(const char *module, int record_fd, const char *options, char *reply);
int wappa_adopt(int link_fd, bool is_partial);
int wappa_upgrade(const char *module, const char *options, char *reply);
int wappa_stop(void);
void wappa_abandon_start(u64 run);
u64 wappa_run_of(const struct wappa_message *name);
ssize_t wappa_describe(char *page);
void wappa_fall_back(void);
void wappa_follow_hotplug(void);
int wappa_shim_attached(void);
void wappa_shim_detached(const char *why, size_t len);
void wappa_policy_exit(void);

#endif
