// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Recording: each CPU puts entries into a ring of its own, and a worker moves them to the file.
 *
 * A CPU cannot wait for room in its ring, since it holds the run-queue lock. Nothing after a lost
 * entry could be replayed, so the first overrun ends the recording, and the run goes on.
 */

#include "host.h"

#include <linux/file.h>
#include <linux/fs.h>
#include <linux/kfifo.h>
#include <linux/vmalloc.h>

#define DRAIN_PERIOD msecs_to_jiffies(10)

static ushort ring_kib = 4096;
module_param(ring_kib, ushort, 0644);
MODULE_PARM_DESC(ring_kib, "The size of each CPU's ring for recording");

bool wappa_sched_is_recording __read_mostly;
EXPORT_SYMBOL_GPL(wappa_sched_is_recording);

static DEFINE_PER_CPU(struct kfifo, rings);
static atomic64_t turns __cacheline_aligned;
static struct file *file;
static bool was_asked_for, is_overrun, is_unwritable;

u64 wappa_sched_take_turn(void)
{
	return atomic64_fetch_inc(&turns);
}
EXPORT_SYMBOL_GPL(wappa_sched_take_turn);

void wappa_sched_record(const void *entry, size_t len)
{
	struct kfifo *ring = per_cpu_ptr(&rings, wappa_sched_request()->cpu);

	/* A call that was in progress at an overrun has not noted all its steps, so drop it. */
	if (!READ_ONCE(wappa_sched_is_recording) &&
	    wappa_sched_request()->op != WAPPA_END_RECORDING)
		return;
	if (entry && len <= kfifo_avail(ring)) {
		kfifo_in(ring, entry, len);
	} else {
		WRITE_ONCE(is_overrun, true);
		WRITE_ONCE(wappa_sched_is_recording, false);
	}
}
EXPORT_SYMBOL_GPL(wappa_sched_record);

static void drain(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		struct kfifo *ring = per_cpu_ptr(&rings, cpu);
		/* Entries are added whole, so this length ends at an entry's boundary. */
		unsigned int left = kfifo_len(ring);

		smp_rmb();
		while (left && !is_unwritable) {
			unsigned char *start;
			unsigned int len = kfifo_out_linear_ptr(ring, &start, left);
			ssize_t written = kernel_write(file, start, len, &file->f_pos);

			if (written <= 0) {
				is_unwritable = true;
				WRITE_ONCE(wappa_sched_is_recording, false);
				break;
			}
			/* Finish reading the bytes before the producer may overwrite them. */
			smp_mb();
			kfifo_skip_count(ring, written);
			left -= written;
		}
	}
}

static void drain_regularly(struct work_struct *work)
{
	drain();
	if (READ_ONCE(wappa_sched_is_recording))
		queue_delayed_work(system_dfl_wq, to_delayed_work(work), DRAIN_PERIOD);
}
static DECLARE_DELAYED_WORK(drainer, drain_regularly);

static void release(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		vfree(per_cpu(rings, cpu).kfifo.data);
		memset(per_cpu_ptr(&rings, cpu), 0, sizeof(struct kfifo));
	}
	fput(file);
	file = NULL;
}

/* Makes a ring for each of these CPUs that has none, if there is a recording. */
int wappa_record_add_cpus(const unsigned long *cpus)
{
	size_t bytes = roundup_pow_of_two(max_t(size_t, READ_ONCE(ring_kib), 1) * SZ_1K);
	unsigned int cpu;

	for_each_set_bit(cpu, cpus, WAPPA_MAX_CPUS) {
		struct kfifo *ring = per_cpu_ptr(&rings, cpu);
		void *buffer;

		if (!file || ring->kfifo.data)
			continue;
		buffer = vmalloc_node(bytes, cpu_to_node(cpu));
		if (!buffer || kfifo_init(ring, buffer, bytes))
			return -ENOMEM;
	}
	return 0;
}

/*
 * Starts recording to `fd`, to which the caller has written the magic. A negative `fd` means no
 * recording.
 */
int wappa_record_start(int fd)
{
	was_asked_for = is_overrun = is_unwritable = false;
	if (fd < 0)
		return 0;
	file = fget(fd);
	if (!file)
		return -EBADF;
	if (!(file->f_mode & FMODE_WRITE) || !S_ISREG(file_inode(file)->i_mode)) {
		release();
		return -EBADF;
	}
	atomic64_set(&turns, 0);
	was_asked_for = wappa_sched_is_recording = true;
	queue_delayed_work(system_dfl_wq, &drainer, DRAIN_PERIOD);
	return 0;
}

/*
 * Ends the recording. No CPU may be calling the policy. `instance`, unless NULL, encodes the final
 * entry.
 */
void wappa_record_stop(struct wappa_instance *instance)
{
	if (!file)
		return;
	WRITE_ONCE(wappa_sched_is_recording, false);
	cancel_delayed_work_sync(&drainer);
	drain();
	if (instance) {
		guard(irq)();
		struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);

		guard(wappa_gate)(cpu);
		cpu->request.flag = is_overrun;
		wappa_call(cpu, instance, WAPPA_END_RECORDING);
	}
	drain();
	release();
}

const char *wappa_record_state(void)
{
	if (!was_asked_for)
		return "off";
	if (is_unwritable)
		return "unwritable";
	if (is_overrun)
		return "overrun";
	return file ? "on" : "complete";
}
