// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * wfq as a BPF programmer would write it, to tell sched_ext's cost from Wappa's.
 *
 * It has wfq's queue for each CPU, slice, credit, choice of CPU, preemption at wake-ups and stealing
 * by idle CPUs. It lacks groups, balancing between busy CPUs, and the timer that ends a protected
 * run. It uses sched_ext's own queues and idle mask, and skips its queue for a task that runs next.
 */

typedef _Bool bool;
typedef int s32;
typedef unsigned int u32;
typedef long long s64;
typedef unsigned long long u64;

#define SECTION(name)	__attribute__((section(name), used))
#define KFUNC		extern __attribute__((section(".ksyms")))
#define KERNEL_TYPE	__attribute__((preserve_access_index))
#define OP(name)	SECTION("struct_ops/" #name) int name(u64 *args)
#define TASK(index)	((struct task_struct *)args[index])

#define SCX_DSQ_LOCAL	(1ull << 63 | 2)
#define SCX_ENQ_PREEMPT	(1ull << 32)
enum { SCX_ENQ_WAKEUP = 1, SCX_WAKE_SYNC = 0x10, SCX_TASK_QUEUED = 1 };

enum { MAX_CPUS = 256, NORMAL_WEIGHT = 100 };
enum { SLICE_NS = 3000000, CREDIT_NS = 3000000, PREEMPTION_LEAD_NS = 1000000, MIN_RUN_NS = 500000 };

struct cpumask { unsigned long bits[1]; } KERNEL_TYPE;
struct sched_entity { u64 sum_exec_runtime; } KERNEL_TYPE;
struct sched_ext_entity { u32 flags, weight; u64 dsq_vtime; } KERNEL_TYPE;
struct task_struct {
	struct sched_entity se;
	struct sched_ext_entity scx;
	const struct cpumask *cpus_ptr;
} KERNEL_TYPE;

static u32 (*const this_cpu)(void) = (void *)8;

KFUNC s32 scx_bpf_create_dsq(u64 queue, s32 node);
KFUNC bool scx_bpf_dsq_insert___v2___now(struct task_struct *task, u64 queue, u64 slice_ns,
					 u64 flags);
/* Its successor's name begins with underscores, and clang 14 describes no such function in BTF. */
KFUNC void scx_bpf_dsq_insert_vtime(struct task_struct *task, u64 queue, u64 slice_ns, u64 vruntime,
				    u64 flags);
KFUNC bool scx_bpf_dsq_move_to_local___v2___now(u64 queue, u64 flags);
KFUNC struct task_struct *scx_bpf_dsq_peek(u64 queue);
KFUNC bool scx_bpf_task_set_dsq_vtime(struct task_struct *task, u64 vruntime);
KFUNC bool scx_bpf_test_and_clear_cpu_idle(s32 cpu);
KFUNC s32 scx_bpf_pick_idle_cpu(const struct cpumask *allowed, u64 flags);
KFUNC bool bpf_cpumask_test_cpu(u32 cpu, const struct cpumask *mask);
KFUNC s32 scx_bpf_task_cpu(const struct task_struct *task);
KFUNC u32 scx_bpf_nr_cpu_ids(void);
KFUNC u64 scx_bpf_now(void);

/* The run-queue lock guards each. */
static struct queue {
	u64 clock;
	/* The running task, as of its last charge. The weight is zero if there is none. */
	u64 vruntime, runtime_ns, charged_at_ns, min_run_end_ns;
	u32 weight;
	/* The last task that lost the CPU while it could run. */
	u64 preempted;
} __attribute__((aligned(64))) queues[MAX_CPUS];

static u32 cpu_count;

/* Without a variable of this type, clang 14 only declares it, and libbpf then matches no kfunc. */
struct cpumask unused_mask;

static inline struct queue *queue_of(u32 cpu)
{
	return &queues[cpu % MAX_CPUS];
}

static inline bool is_before(u64 one, u64 other)
{
	return (s64)(one - other) < 0;
}

static inline u64 vruntime_in(const struct queue *queue, const struct task_struct *task)
{
	u64 floor = queue->clock - CREDIT_NS;

	return is_before(task->scx.dsq_vtime, floor) ? floor : task->scx.dsq_vtime;
}

static inline void charge(struct queue *queue, const struct task_struct *task)
{
	u64 runtime_ns = task->se.sum_exec_runtime;

	queue->vruntime += (runtime_ns - queue->runtime_ns) * NORMAL_WEIGHT / queue->weight;
	queue->runtime_ns = runtime_ns;
}

static inline bool should_preempt(const struct queue *queue, u64 vruntime)
{
	u64 now_ns = scx_bpf_now();
	u64 ran_ns = (now_ns - queue->charged_at_ns) * NORMAL_WEIGHT / queue->weight;

	return now_ns >= queue->min_run_end_ns &&
	       is_before(vruntime + PREEMPTION_LEAD_NS, queue->vruntime + ran_ns);
}

OP(select_cpu)
{
	struct task_struct *task = TASK(0);
	s32 last = args[1], cpu = last;

	if (!bpf_cpumask_test_cpu(last, task->cpus_ptr) || !scx_bpf_test_and_clear_cpu_idle(last))
		cpu = scx_bpf_pick_idle_cpu(task->cpus_ptr, 0);
	if (cpu < 0) {
		cpu = this_cpu();
		if (!(args[2] & SCX_WAKE_SYNC) || !bpf_cpumask_test_cpu(cpu, task->cpus_ptr) ||
		    scx_bpf_dsq_peek(cpu))
			cpu = last;
	}
	if (cpu != last)
		scx_bpf_task_set_dsq_vtime(task, task->scx.dsq_vtime - queue_of(last)->clock +
						 queue_of(cpu)->clock);
	return cpu;
}

OP(enqueue)
{
	struct task_struct *task = TASK(0);
	s32 cpu = scx_bpf_task_cpu(task);
	struct queue *queue = queue_of(cpu);
	u64 vruntime = vruntime_in(queue, task);

	if (args[1] & SCX_ENQ_WAKEUP && (!queue->weight || should_preempt(queue, vruntime)))
		scx_bpf_dsq_insert___v2___now(task, SCX_DSQ_LOCAL, SLICE_NS,
					      queue->weight ? SCX_ENQ_PREEMPT : 0);
	else
		scx_bpf_dsq_insert_vtime(task, cpu, SLICE_NS, vruntime, 0);
	return 0;
}

OP(dispatch)
{
	struct task_struct *prev = TASK(1), *first;
	u32 cpu = args[0];
	struct queue *queue = queue_of(cpu);

	/* sched_ext keeps a runnable task if nothing is dispatched. */
	if (prev && prev->scx.flags & SCX_TASK_QUEUED && queue->weight) {
		charge(queue, prev);
		queue->charged_at_ns = scx_bpf_now();
		first = scx_bpf_dsq_peek(cpu);
		if (first && is_before(first->scx.dsq_vtime, queue->vruntime))
			scx_bpf_dsq_move_to_local___v2___now(cpu, 0);
		return 0;
	}
	for (u32 step = 0; step < MAX_CPUS && step < cpu_count; step++)
		if (scx_bpf_dsq_move_to_local___v2___now((cpu + step) % cpu_count, 0))
			break;
	return 0;
}

OP(running)
{
	struct task_struct *task = TASK(0);
	struct queue *queue = queue_of(scx_bpf_task_cpu(task));

	queue->vruntime = vruntime_in(queue, task);
	queue->runtime_ns = task->se.sum_exec_runtime;
	queue->weight = task->scx.weight;
	queue->charged_at_ns = scx_bpf_now();
	queue->min_run_end_ns = 0;
	if (queue->preempted == (u64)task) {
		queue->min_run_end_ns = queue->charged_at_ns + MIN_RUN_NS;
		queue->preempted = 0;
	}
	if (is_before(queue->clock, queue->vruntime))
		queue->clock = queue->vruntime;
	return 0;
}

OP(stopping)
{
	struct task_struct *task = TASK(0);
	struct queue *queue = queue_of(scx_bpf_task_cpu(task));

	if (!queue->weight)
		return 0;
	charge(queue, task);
	scx_bpf_task_set_dsq_vtime(task, queue->vruntime);
	queue->weight = 0;
	if (args[1])
		queue->preempted = (u64)task;
	return 0;
}

OP(enable)
{
	scx_bpf_task_set_dsq_vtime(TASK(0), queue_of(scx_bpf_task_cpu(TASK(0)))->clock);
	return 0;
}

SECTION("struct_ops.s/init") int init(u64 *args)
{
	s32 error = 0;

	cpu_count = scx_bpf_nr_cpu_ids();
	for (u32 cpu = 0; cpu < MAX_CPUS && cpu < cpu_count && !error; cpu++)
		error = scx_bpf_create_dsq(cpu, -1);
	return error;
}

struct sched_ext_ops {
	char name[128];
	int (*select_cpu)(u64 *), (*enqueue)(u64 *), (*dispatch)(u64 *), (*running)(u64 *);
	int (*stopping)(u64 *), (*enable)(u64 *), (*init)(u64 *);
};

SECTION(".struct_ops.link") struct sched_ext_ops bpf_wfq = {
	.name = "bpf_wfq",
	.select_cpu = select_cpu, .enqueue = enqueue, .dispatch = dispatch, .running = running,
	.stopping = stopping, .enable = enable, .init = init,
};

SECTION("license") char terms[] = "Dual MIT/GPL";
