// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The life of a run: its start, its upgrades and restarts, and its end by a stop or a fall-back.
 *
 * The module holds the shim's BPF link, so no process has to stay alive. Dropping the link gives
 * every task back to the default scheduler. After a failure a worker must drop it, and that worker
 * has to be scheduled. So the shim also reports an error to sched_ext, which then schedules by
 * itself.
 */

#include "host.h"

#include <linux/cpu.h>
#include <linux/file.h>
#include <linux/sysfs.h>

DEFINE_MUTEX(wappa_control_lock);
u64 wappa_run __read_mostly;

static u64 runs;
static struct wappa_instance *running;
static struct file *shim_link;

/* The shim writes these, without the lock. */
static enum { SHIM_AWAITED, SHIM_ATTACHED, SHIM_DETACHED } shim = SHIM_DETACHED;
static char detach_reason[WAPPA_TEXT_BYTES];

/* What the status file shows about the current run, or else the last one. */
static struct {
	char name[WAPPA_NAME_BYTES], version[WAPPA_NAME_BYTES], module[MODULE_NAME_LEN];
	char options[WAPPA_TEXT_BYTES], reason[WAPPA_TEXT_BYTES];
	u64 upgrades, restarts;
} facts;

/* Notes that `new` has taken the place of the running instance, if there was one. */
static void note_installed(struct wappa_instance *new, const char *options)
{
	struct wappa_instance *old = running;

	running = new;
	if (old)
		wappa_destroy_instance(old);
	strscpy(facts.name, new->name);
	strscpy(facts.version, new->version);
	strscpy(facts.module, new->module->name);
	if (options != facts.options)
		wappa_copy_line(facts.options, sizeof(facts.options), options, strlen(options));
}

/* Starts the policy from `init`, on the CPUs that are online now. */
static int start_afresh(const char *module, const char *options, char *reply)
{
	DECLARE_BITMAP(cpus, WAPPA_MAX_CPUS);
	struct wappa_instance *new;
	int error = wappa_read_topology(cpus, reply) ?: wappa_record_add_cpus(cpus);

	if (error)
		return error;
	new = wappa_create_instance(module, options, reply);
	if (IS_ERR(new))
		return PTR_ERR(new);
	wappa_begin(new);
	note_installed(new, options);
	WRITE_ONCE(wappa_run, ++runs);
	return 0;
}

/* Starts a run. The policy gets no calls until the shim is attached. */
int wappa_start(const char *module, int record_fd, const char *options, char *reply)
{
	unsigned int cpu;
	int error;

	if (running || READ_ONCE(shim) == SHIM_ATTACHED)
		return wappa_refuse(reply, -EBUSY, "%s is running; upgrade or stop it", facts.name);
	error = wappa_record_start(record_fd) ?: start_afresh(module, options, reply);
	if (error) {
		wappa_record_stop(NULL);
		return error;
	}
	for_each_possible_cpu(cpu)
		per_cpu(wappa_cpus, cpu).calls = per_cpu(wappa_cpus, cpu).stale_picks = 0;
	facts.upgrades = facts.restarts = facts.reason[0] = 0;
	WRITE_ONCE(shim, SHIM_AWAITED);
	return 0;
}

int wappa_adopt(int link_fd, bool is_partial)
{
	int error;

	if (!running || shim_link || READ_ONCE(shim) != SHIM_ATTACHED)
		return -ENODEV;
	error = is_partial ? wappa_outsiders_start() : 0;
	if (error)
		return error;
	shim_link = fget(link_fd);
	if (!shim_link)
		return -EBADF;
	/* CPUs may have come or gone since the start. */
	wappa_follow_hotplug();
	return 0;
}

static int try_upgrade(const char *module, const char *options, bool may_begin_early, char *reply)
{
	struct wappa_instance *new = wappa_create_instance(module, options, reply);
	int error;

	if (IS_ERR(new))
		return PTR_ERR(new);
	error = wappa_replace(running, new, may_begin_early, reply);
	if (error) {
		wappa_destroy_instance(new);
		return error;
	}
	note_installed(new, options);
	facts.upgrades++;
	return 0;
}

/* If `options` is empty, the new version gets the old one's options. */
int wappa_upgrade(const char *module, const char *options, char *reply)
{
	int error;

	if (!shim_link)
		return wappa_refuse(reply, -ENODEV, "no policy is running");
	options = *options ? options : facts.options;
	/* A recording needs the whole state in one entry. */
	error = try_upgrade(module, options, !READ_ONCE(wappa_sched_is_recording), reply);
	return error == -EAGAIN ? try_upgrade(module, options, false, reply) : error;
}

static void log_failure(void)
{
	pr_err("%s has given way to the default scheduler: %s\n", facts.name, facts.reason);
}

int wappa_stop(void)
{
	bool was_ejected = smp_load_acquire(&shim) == SHIM_DETACHED;

	if (!running)
		return -ENODEV;
	wappa_outsiders_stop();
	/*
	 * Dropping the last reference waits until sched_ext has detached the shim. The loader may
	 * still hold another.
	 */
	if (shim_link)
		__fput_sync(shim_link);
	shim_link = NULL;
	cmpxchg(&shim, SHIM_AWAITED, SHIM_DETACHED);
	wappa_end();
	WRITE_ONCE(wappa_run, 0);
	wappa_cpus_quiesce();
	wappa_hang_up_clients();

	if (running->has_failed || was_ejected) {
		strscpy(facts.reason, running->has_failed ? running->failure : detach_reason);
		log_failure();
	}
	wappa_record_stop(running);
	wappa_destroy_instance(running);
	running = NULL;
	return 0;
}

/*
 * The process that started this run has closed the device. Stops the run unless its shim was
 * adopted.
 */
void wappa_abandon_start(u64 run)
{
	if (run == wappa_run && !shim_link)
		wappa_stop();
}

static void end_if_over(struct work_struct *work)
{
	guard(mutex)(&wappa_control_lock);
	if (running && (READ_ONCE(running->has_failed) || READ_ONCE(shim) == SHIM_DETACHED))
		wappa_stop();
}
static DECLARE_WORK(ending, end_if_over);

static void queue_ending(struct irq_work *work)
{
	queue_work(system_dfl_wq, &ending);
}
static DEFINE_IRQ_WORK(ending_irq_work, queue_ending);

/* Schedules the end of the run. It may be called from any context. */
void wappa_fall_back(void)
{
	irq_work_queue(&ending_irq_work);
}

static bool have_cpus_changed(void)
{
	unsigned int cpu;

	guard(cpus_read_lock)();
	for_each_possible_cpu(cpu)
		if (cpu_online(cpu) != wappa_is_in_topology(cpu))
			return true;
	return false;
}

/* A policy's topology never changes, so other CPUs need another instance. */
static void restart_if_cpus_changed(struct work_struct *work)
{
	char reply[WAPPA_TEXT_BYTES] = "there is not enough memory";

	guard(mutex)(&wappa_control_lock);
	if (!shim_link || READ_ONCE(running->has_failed) || !have_cpus_changed())
		return;
	if (start_afresh(facts.module, facts.options, reply)) {
		wappa_stop();
		snprintf(facts.reason, sizeof(facts.reason), "no restart after CPU hotplug: %.200s",
			 reply);
		log_failure();
		return;
	}
	facts.restarts++;
	wappa_hang_up_clients();
}
static DECLARE_WORK(restart, restart_if_cpus_changed);

/*
 * The worker is frozen during a suspend. Afterwards it finds the same CPUs as before, and so the
 * policy keeps its state.
 */
void wappa_follow_hotplug(void)
{
	queue_work(system_freezable_wq, &restart);
}

int wappa_shim_attached(void)
{
	return cmpxchg(&shim, SHIM_AWAITED, SHIM_ATTACHED) == SHIM_AWAITED ? 0 : -ENODEV;
}

void wappa_shim_detached(const char *why, size_t len)
{
	wappa_copy_line(detach_reason, sizeof(detach_reason), why, len);
	smp_store_release(&shim, SHIM_DETACHED);
	wappa_fall_back();
}

/* The run's number if the policy has this name, and otherwise zero. */
u64 wappa_run_of(const struct wappa_message *name)
{
	guard(mutex)(&wappa_control_lock);
	return name->len == strlen(facts.name) && !memcmp(name->bytes, facts.name, name->len) ?
	       wappa_run : 0;
}

ssize_t wappa_describe(char *page)
{
	const char *state = running ? "running" : facts.reason[0] ? "failed" : "stopped";
	u64 calls = 0, stale_picks = 0;
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		calls += per_cpu(wappa_cpus, cpu).calls;
		stale_picks += per_cpu(wappa_cpus, cpu).stale_picks;
	}
	return sysfs_emit(page,
			  "state=%s\npolicy=%s\nversion=%s\nmodule=%s\noptions=%s\nreason=%s\n"
			  "recording=%s\ntasks=%u\nupgrades=%llu\ncalls=%llu\nstale_picks=%llu\n"
			  "restarts=%llu\n",
			  state, facts.name, facts.version, facts.module, facts.options,
			  facts.reason, wappa_record_state(), wappa_task_count(), facts.upgrades,
			  calls, stale_picks, facts.restarts);
}

void wappa_policy_exit(void)
{
	irq_work_sync(&ending_irq_work);
	cancel_work_sync(&ending);
	cancel_work_sync(&restart);
}
