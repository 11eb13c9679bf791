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
#define SLEEPING_OP(name) SECTION("struct_ops.s/" #name) int name(u64 *args)
#define TASK(index)	((struct task_struct *)args[index])
#define CGROUP(index)	((struct cgroup *)args[index])

#define SCX_DSQ_LOCAL	(1ull << 63 | 2)
enum { SCX_WAKE_SYNC = 0x10, SCX_KICK_PREEMPT = 2 };
enum { SCX_SLICE_DFL = 20 * 1000 * 1000 };
enum { PICK_ATTEMPTS = 8 };
/* As in module/tasks.c. */
enum { ENQUEUE_FAILED, ENQUEUE_HELD, ENQUEUE_LOCALLY };

/* libbpf finds the kernel's fields by name. */
struct task_struct { int pid; } __attribute__((preserve_access_index));
struct cgroup { int level; } __attribute__((preserve_access_index));
struct scx_cgroup_init_args {
	u32 weight;
	u64 bw_period_us, bw_quota_us, bw_burst_us;
	bool sched_idle;
} __attribute__((preserve_access_index));
struct scx_exit_info { const char *reason; char *msg; } __attribute__((preserve_access_index));

static long (*const read_kernel_string)(void *to, u32 size, const void *from) = (void *)115;

/*
 * The kernel will drop the suffix of the first, when it removes the older function of that name.
 * libbpf ignores the last suffix of each, and finds whichever exists.
 */
KFUNC bool scx_bpf_dsq_insert___v2___now(struct task_struct *task, u64 queue, u64 slice_ns,
					 u64 flags) __attribute__((weak));
KFUNC bool scx_bpf_dsq_insert___later(struct task_struct *task, u64 queue, u64 slice_ns,
				      u64 flags) __attribute__((weak));
KFUNC struct cgroup *scx_bpf_task_cgroup(struct task_struct *task);
KFUNC void bpf_cgroup_release(struct cgroup *cgroup);
KFUNC u64 scx_bpf_now(void);
KFUNC void scx_bpf_dispatch_cancel(void);
KFUNC void scx_bpf_kick_cpu(s32 cpu, u64 flags);
KFUNC void scx_bpf_error_bstr(char *format, u64 *values, u32 values_size);

KFUNC bool wappa_sched_enable(struct task_struct *task, struct cgroup *cgroup);
KFUNC void wappa_sched_disable(struct task_struct *task);
KFUNC s32 wappa_sched_select_cpu(struct task_struct *task, bool waker_will_sleep);
KFUNC s32 wappa_sched_enqueue(struct task_struct *task, u64 now_ns);
KFUNC struct task_struct *wappa_sched_pick(s32 cpu, struct task_struct *prev, u64 *slice_ns);
KFUNC bool wappa_sched_claim(s32 cpu, struct task_struct *task);
KFUNC bool wappa_sched_running(struct task_struct *task);
KFUNC bool wappa_sched_stopping(struct task_struct *task, bool is_runnable, u64 now_ns);
KFUNC void wappa_sched_yield(struct task_struct *task);
KFUNC bool wappa_sched_tick(struct task_struct *task);
KFUNC void wappa_sched_set_weight(struct task_struct *task);
KFUNC void wappa_sched_set_cpumask(struct task_struct *task);
KFUNC void wappa_sched_move(struct task_struct *task, struct cgroup *to);
KFUNC s32 wappa_sched_group_init(struct cgroup *cgroup);
KFUNC void wappa_sched_group_exit(struct cgroup *cgroup);
KFUNC void wappa_sched_group_weight(struct cgroup *cgroup, u32 weight);
KFUNC void wappa_sched_group_idle(struct cgroup *cgroup, bool is_idle);
KFUNC void wappa_sched_group_limit(struct cgroup *cgroup, u64 period_us, u64 quota_us,
				   u64 burst_us);
KFUNC void wappa_sched_hotplug(s32 cpu, bool is_online);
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

static inline void insert_locally(struct task_struct *task, u64 slice_ns)
{
	if (scx_bpf_dsq_insert___v2___now)
		scx_bpf_dsq_insert___v2___now(task, SCX_DSQ_LOCAL, slice_ns, 0);
	else
		scx_bpf_dsq_insert___later(task, SCX_DSQ_LOCAL, slice_ns, 0);
}

OP(enable)
{
	struct cgroup *cgroup = scx_bpf_task_cgroup(TASK(0));
	bool has_slot = wappa_sched_enable(TASK(0), cgroup);

	bpf_cgroup_release(cgroup);
	return require(has_slot, too_many_tasks);
}

OP(enqueue)
{
	s32 outcome = wappa_sched_enqueue(TASK(0), scx_bpf_now());

	if (outcome == ENQUEUE_LOCALLY)
		insert_locally(TASK(0), SCX_SLICE_DFL);
	return require(outcome != ENQUEUE_FAILED, policy_failed);
}

OP(select_cpu) { return wappa_sched_select_cpu(TASK(0), args[2] & SCX_WAKE_SYNC); }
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
		insert_locally(next, slice_ns);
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

SLEEPING_OP(cgroup_init)
{
	const struct scx_cgroup_init_args *settings = (void *)args[1];
	s32 error = wappa_sched_group_init(CGROUP(0));

	wappa_sched_group_weight(CGROUP(0), settings->weight);
	wappa_sched_group_idle(CGROUP(0), settings->sched_idle);
	wappa_sched_group_limit(CGROUP(0), settings->bw_period_us, settings->bw_quota_us,
				settings->bw_burst_us);
	return error;
}

SLEEPING_OP(cgroup_exit) { wappa_sched_group_exit(CGROUP(0)); return 0; }
OP(cgroup_move) { wappa_sched_move(TASK(0), CGROUP(2)); return 0; }
OP(cgroup_set_weight) { wappa_sched_group_weight(CGROUP(0), args[1]); return 0; }
OP(cgroup_set_idle) { wappa_sched_group_idle(CGROUP(0), args[1]); return 0; }

OP(cgroup_set_bandwidth)
{
	wappa_sched_group_limit(CGROUP(0), args[1], args[2], args[3]);
	return 0;
}

/* Without these two, sched_ext would detach the shim whenever a CPU comes or goes. */
SLEEPING_OP(cpu_online) { wappa_sched_hotplug(args[0], 1); return 0; }
SLEEPING_OP(cpu_offline) { wappa_sched_hotplug(args[0], 0); return 0; }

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
	int (*cgroup_init)(u64 *), (*cgroup_exit)(u64 *), (*cgroup_move)(u64 *);
	int (*cgroup_set_weight)(u64 *), (*cgroup_set_idle)(u64 *), (*cgroup_set_bandwidth)(u64 *);
	int (*cpu_online)(u64 *), (*cpu_offline)(u64 *), (*init)(u64 *), (*exit)(u64 *);
};

SECTION(".struct_ops.link") struct sched_ext_ops wappa = {
	.name = "wappa",
	.enable = enable, .disable = disable, .select_cpu = select_cpu, .enqueue = enqueue,
	.dispatch = dispatch, .running = running, .stopping = stopping, .yield = yield,
	.tick = tick, .set_weight = set_weight, .set_cpumask = set_cpumask,
	.cgroup_init = cgroup_init, .cgroup_exit = cgroup_exit, .cgroup_move = cgroup_move,
	.cgroup_set_weight = cgroup_set_weight, .cgroup_set_idle = cgroup_set_idle,
	.cgroup_set_bandwidth = cgroup_set_bandwidth,
	.cpu_online = cpu_online, .cpu_offline = cpu_offline,
	.init = attached, .exit = detached,
};

SECTION("license") char terms[] = "Dual MIT/GPL";
