// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * What Rust needs of the scheduler and the processor: sleeping on a word, workers and clocks.
 *
 * Rust's locks are words that it changes by itself, and it comes here only to sleep and to wake.
 * The sleepers are queued by mount, so a panic can wake them all without knowing the locks.
 *
 * The freezer takes a worker between its steps, or wherever it sleeps: in a step it may be waiting
 * for the network, or for a thread that is frozen already.
 */

#include <linux/delay.h>
#include <linux/freezer.h>
#include <linux/hash.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/sched/task.h>
#include <asm/cpufeature.h>

#include "wappa.h"

struct sleeper {
	struct wait_queue_entry entry;
	const u32 *word;
};

struct wappa_worker {
	struct list_head link;
	struct wappa_instance *instance;
	struct task_struct *task;
	wappa_rust_fn run;
	void *argument;
	struct completion ended;
	struct work_struct starter;
	char name[TASK_COMM_LEN];
};

static int work(void *data);

static wait_queue_head_t *queue_of(struct wappa_mount *mount, const u32 *word)
{
	return &mount->sleepers[hash_ptr(word, WAPPA_SLEEPER_BITS)];
}

static int wake_if_on(struct wait_queue_entry *entry, unsigned int mode, int flags, void *word)
{
	if (word && word != container_of(entry, struct sleeper, entry)->word)
		return 0;
	return autoremove_wake_function(entry, mode, flags, word);
}

/* Returns whether the time has run out. */
bool wappa_sleep_on(struct wappa_instance *instance, const u32 *word, u32 expected, u64 timeout_ns,
		    int state)
{
	wait_queue_head_t *queue = queue_of(instance->mount, word);
	struct sleeper sleeper = { .word = word };
	ktime_t timeout = timeout_ns;
	bool is_late = false;

	if (kthread_func(current) == work)
		state |= TASK_FREEZABLE;
	init_wait(&sleeper.entry);
	sleeper.entry.func = wake_if_on;
	prepare_to_wait_exclusive(queue, &sleeper.entry, state);
	if (!wappa_is_over(instance) && READ_ONCE(*word) == expected)
		is_late = !schedule_hrtimeout_range(timeout_ns < KTIME_MAX ? &timeout : NULL,
						    current->timer_slack_ns, HRTIMER_MODE_REL);
	finish_wait(queue, &sleeper.entry);
	return is_late && READ_ONCE(*word) == expected;
}

/* If this or the next returns false, the instance is over and the caller must escape. */
bool wappa_wait(const u32 *word, u32 expected, u64 timeout_ns)
{
	struct wappa_instance *instance = wappa_current_frame()->instance;

	if (timeout_ns == WAPPA_FOREVER - 1)
		wappa_wait_for_lock(instance, word, expected);
	else
		wappa_sleep_on(instance, word, expected, timeout_ns, TASK_UNINTERRUPTIBLE);
	return !wappa_is_over(instance);
}
EXPORT_SYMBOL_GPL(wappa_wait);

/* A worker between its steps holds nothing, so it sleeps outside the gate. */
bool wappa_idle(const u32 *word, u32 expected, u64 timeout_ns)
{
	struct wappa_frame *frame = wappa_current_frame();

	wappa_gate_leave(&frame->mount->gate, WAPPA_BACKGROUND);
	cond_resched();
	wappa_sleep_on(frame->instance, word, expected, timeout_ns, TASK_IDLE);
	try_to_freeze();
	WRITE_ONCE(frame->busy_ms, 0);
	frame->inside = wappa_gate_enter(&frame->mount->gate, WAPPA_BACKGROUND, &frame->instance->ended);
	return frame->inside && !wappa_is_over(frame->instance);
}
EXPORT_SYMBOL_GPL(wappa_idle);

void wappa_wake_on(struct wappa_mount *mount, const u32 *word, bool all)
{
	wait_queue_head_t *queue = queue_of(mount, word);

	if (!wq_has_sleeper(queue))
		return;
	WRITE_ONCE(mount->last_woken[queue - mount->sleepers], word);
	__wake_up(queue, TASK_NORMAL, all ? 0 : 1, (void *)word);
}

void wappa_wake(const u32 *word, bool all)
{
	wappa_wake_on(wappa_current_frame()->mount, word, all);
}
EXPORT_SYMBOL_GPL(wappa_wake);

void wappa_wake_everyone(struct wappa_mount *mount)
{
	for (int i = 0; i < ARRAY_SIZE(mount->sleepers); i++)
		wake_up_all(&mount->sleepers[i]);
	wake_up_all(&mount->gate.changed);
}

static int work(void *data)
{
	struct wappa_worker *worker = data;

	set_freezable();
	wappa_run(worker->instance, WAPPA_BACKGROUND, worker->run, worker->argument);
	complete(&worker->ended);
	return 0;
}

static bool start(struct wappa_worker *worker)
{
	const char *device = worker->instance->mount->sb->s_id;
	struct task_struct *task = kthread_create(work, worker, "%s/%s", worker->name, device);

	if (IS_ERR(task))
		return false;
	worker->task = get_task_struct(task);
	wake_up_process(task);
	return true;
}

/*
 * The file system has already been told that this worker exists, so starting it cannot be refused.
 */
static void start_late(struct work_struct *starter)
{
	struct wappa_worker *worker = container_of(starter, struct wappa_worker, starter);

	while (!READ_ONCE(worker->instance->ended) && !start(worker))
		msleep(100);
}

/*
 * In an upgrade or a recovery, the successor's threads are made only once it serves, since making
 * them would lengthen the pause. A caller that has been killed cannot make a thread either.
 */
void *wappa_spawn(const char *name, size_t len, wappa_rust_fn run, void *argument)
{
	struct wappa_worker *worker = kmalloc(sizeof(*worker), GFP_NOFS);
	struct wappa_instance *instance = wappa_current_frame()->instance;

	if (!worker)
		return NULL;
	*worker = (struct wappa_worker){ .instance = instance, .run = run, .argument = argument };
	memcpy(worker->name, name, min(len, sizeof(worker->name) - 1));
	init_completion(&worker->ended);
	INIT_WORK(&worker->starter, start_late);
	if (wappa_is_serving(instance) && !start(worker)) {
		if (!fatal_signal_pending(current)) {
			kfree(worker);
			return NULL;
		}
		queue_work(system_long_wq, &worker->starter);
	}
	scoped_guard(spinlock, &instance->mount->lock)
		list_add(&worker->link, &instance->workers);
	return worker;
}
EXPORT_SYMBOL_GPL(wappa_spawn);

/* For a successor that has been accepted. */
void wappa_start_workers(struct wappa_instance *instance)
{
	struct wappa_worker *worker;

	guard(spinlock)(&instance->mount->lock);
	list_for_each_entry(worker, &instance->workers, link)
		if (!worker->task)
			queue_work(system_long_wq, &worker->starter);
}

static void join(struct wappa_worker *worker)
{
	scoped_guard(spinlock, &worker->instance->mount->lock)
		list_del(&worker->link);
	flush_work(&worker->starter);
	if (worker->task) {
		/* A thread that is stopped before it has begun would never run, or drop its closure. */
		wait_for_completion(&worker->ended);
		kthread_stop_put(worker->task);
	}
	kfree(worker);
}

/* A worker that drops its own handle, or has not started yet, is joined when its instance ends. */
void wappa_join(void *handle)
{
	struct wappa_worker *worker = handle;

	if (worker->task != current && wappa_is_serving(worker->instance))
		join(worker);
}
EXPORT_SYMBOL_GPL(wappa_join);

/* None of the instance's code can run any more, so nobody else changes the list. */
void wappa_join_all(struct wappa_instance *instance)
{
	while (!list_empty(&instance->workers))
		join(list_first_entry(&instance->workers, struct wappa_worker, link));
}

u64 wappa_monotonic_ns(void)
{
	return ktime_get_ns();
}
EXPORT_SYMBOL_GPL(wappa_monotonic_ns);

s64 wappa_realtime_ns(void)
{
	return ktime_get_real_ns();
}
EXPORT_SYMBOL_GPL(wappa_realtime_ns);

u64 wappa_random(void)
{
	return get_random_u64();
}
EXPORT_SYMBOL_GPL(wappa_random);

u32 wappa_cpu(void)
{
	return raw_smp_processor_id();
}
EXPORT_SYMBOL_GPL(wappa_cpu);

u32 wappa_cpus(void)
{
	return nr_cpu_ids;
}
EXPORT_SYMBOL_GPL(wappa_cpus);

bool wappa_has_crc_instruction(void)
{
#ifdef CONFIG_ARM64
	return alternative_has_cap_likely(ARM64_HAS_CRC32);
#else
	return boot_cpu_has(X86_FEATURE_XMM4_2);
#endif
}
EXPORT_SYMBOL_GPL(wappa_has_crc_instruction);
