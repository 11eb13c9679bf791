// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The sched_ext scheduler that the kernel sees. It decides nothing: it passes each callback to
 * wappa_sched.ko (module/kfuncs.c), and makes the calls that only a BPF program may make.
 */

typedef _Bool bool;
typedef int s32;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name)	__attribute__((section(name), used))
#define KFUNC		extern __attribute__((section(".ksyms")))
/* A callback's arguments come as an array. */
#define OP(name)	SECTION("struct_ops/" #name) int name(u64 *args)
#define TASK(index)	((struct task_struct *)args[index])

#define SCX_DSQ_LOCAL	(1ull << 63 | 2)
enum { SCX_WAKE_SYNC = 0x10, SCX_KICK_PREEMPT = 2 };
enum { PICK_ATTEMPTS = 8 };

/* libbpf finds the kernel's fields by name. */
struct task_struct { int pid; } __attribute__((preserve_access_index));
struct scx_exit_info { const char *reason; char *msg; } __attribute__((preserve_access_index));

static long (*const read_kernel_string)(void *to, u32 size, const void *from) = (void *)115;

KFUNC void scx_bpf_dsq_insert(struct task_struct *task, u64 queue, u64 slice_ns, u64 flags);
KFUNC u64 scx_bpf_now(void);
KFUNC void scx_bpf_dispatch_cancel(void);
KFUNC void scx_bpf_kick_cpu(s32 cpu, u64 flags);
KFUNC void scx_bpf_error_bstr(char *format, u64 *values, u32 values_size);

KFUNC bool wappa_sched_enable(struct task_struct *task);
KFUNC void wappa_sched_disable(struct task_struct *task);
KFUNC s32 wappa_sched_select_cpu(struct task_struct *task, bool waker_will_sleep);
KFUNC bool wappa_sched_enqueue(struct task_struct *task, u64 now_ns);
KFUNC struct task_struct *wappa_sched_pick(s32 cpu, struct task_struct *prev, u64 *slice_ns);
KFUNC bool wappa_sched_claim(s32 cpu, struct task_struct *task);
KFUNC bool wappa_sched_running(struct task_struct *task);
KFUNC bool wappa_sched_stopping(struct task_struct *task, bool is_runnable, u64 now_ns);
KFUNC void wappa_sched_yield(struct task_struct *task);
KFUNC bool wappa_sched_tick(struct task_struct *task);
KFUNC void wappa_sched_set_weight(struct task_struct *task);
KFUNC void wappa_sched_set_cpumask(struct task_struct *task);
KFUNC s32 wappa_sched_attached(void);
KFUNC void wappa_sched_detached(void *why, u32 why_size);

static char policy_failed[] = "the policy has failed";
static char too_many_tasks[] = "there are more tasks than a policy can have";

/*
 * Reports an error unless condition holds. sched_ext then schedules by itself at once, and moves
 * every task to the default scheduler.
 */
static inline int require(bool condition, char *complaint)
{
	static u64 no_values;

	if (!condition)
		scx_bpf_error_bstr(complaint, &no_values, sizeof(no_values));
	return 0;
}

OP(enable) { return require(wappa_sched_enable(TASK(0)), too_many_tasks); }
OP(select_cpu) { return wappa_sched_select_cpu(TASK(0), args[2] & SCX_WAKE_SYNC); }
OP(enqueue) { return require(wappa_sched_enqueue(TASK(0), scx_bpf_now()), policy_failed); }
OP(running) { return require(wappa_sched_running(TASK(0)), policy_failed); }
OP(tick) { return require(wappa_sched_tick(TASK(0)), policy_failed); }
OP(set_weight) { wappa_sched_set_weight(TASK(0)); return 0; }
OP(set_cpumask) { wappa_sched_set_cpumask(TASK(0)); return 0; }
OP(disable) { wappa_sched_disable(TASK(0)); return 0; }

OP(stopping)
{
	return require(wappa_sched_stopping(TASK(0), args[1], scx_bpf_now()), policy_failed);
}

/* A yield to a specific task is treated as a plain yield, and reported as not honoured. */
OP(yield) { wappa_sched_yield(TASK(0)); return 0; }

OP(dispatch)
{
	s32 cpu = args[0];
	struct task_struct *prev = TASK(1);

	/*
	 * prev is a task or NULL. The verifier accepts either, but only after a branch that tells
	 * them apart.
	 */
	if (prev)
		asm volatile("" : "+r"(prev));
	for (int attempt = 0; attempt < PICK_ATTEMPTS; attempt++) {
		u64 slice_ns = 0;
		struct task_struct *next = wappa_sched_pick(cpu, prev, &slice_ns);

		if (!next)
			return require(slice_ns, policy_failed);
		scx_bpf_dsq_insert(next, SCX_DSQ_LOCAL, slice_ns, 0);
		if (wappa_sched_claim(cpu, next))
			return 0;
		scx_bpf_dispatch_cancel();
	}
	/*
	 * Too many stale picks: return, so that interrupts can run, and have this CPU pick again.
	 */
	scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	return 0;
}

OP(attached) { return wappa_sched_attached(); }

OP(detached)
{
	const struct scx_exit_info *info = (void *)args[0];
	char why[128] = {};

	if (read_kernel_string(why, sizeof(why), info->msg) <= 1)
		read_kernel_string(why, sizeof(why), info->reason);
	wappa_sched_detached(why, sizeof(why));
	return 0;
}

/* libbpf matches these to the kernel's by name, too. main.rs sets the first two. */
struct sched_ext_ops {
	u64 flags;
	u32 timeout_ms;
	char name[128];
	int (*enable)(u64 *), (*disable)(u64 *), (*select_cpu)(u64 *), (*enqueue)(u64 *);
	int (*dispatch)(u64 *), (*running)(u64 *), (*stopping)(u64 *), (*yield)(u64 *);
	int (*tick)(u64 *), (*set_weight)(u64 *), (*set_cpumask)(u64 *);
	int (*init)(u64 *), (*exit)(u64 *);
};

SECTION(".struct_ops.link") struct sched_ext_ops wappa = {
	.name = "wappa",
	.enable = enable, .disable = disable, .select_cpu = select_cpu, .enqueue = enqueue,
	.dispatch = dispatch, .running = running, .stopping = stopping, .yield = yield,
	.tick = tick, .set_weight = set_weight, .set_cpumask = set_cpumask,
	.init = attached, .exit = detached,
};

SECTION("license") char terms[] = "Dual MIT/GPL";
