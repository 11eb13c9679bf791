// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Replacing the code behind a mount.
 *
 *   prepare      the old instance, while it still serves
 *   drain        the gate closes: on calls, then on workers, then on completions
 *   hand over    the old instance describes itself, and changes nothing
 *   take over    the successor reads that, on a thread of its own, which may be given up on
 *   accept       it gets the mount's pages; this cannot fail
 *
 * Until it is accepted the successor is fenced off: it has no pages, the device refuses its writes,
 * and its workers have no threads. So opening the gate undoes every step before that.
 */

#include <linux/kthread.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/uaccess.h>

#include "wappa.h"

struct upgrade {
	struct wappa_mount *mount;
	struct wappa_instance *spare;	/* the successor, and once that serves, its predecessor */
	struct task_struct *thread;
	struct completion begun, ended;
	struct work_struct retirer;

	/* The takeover thread owns these until it has ended. */
	struct wappa_recoverable_start offered;
	long outcome;
	char message[WAPPA_MESSAGE_BYTES];
};

static int refuse(struct wappa_upgrade *order, int err, const char *reason)
{
	strscpy(order->message, reason);
	return err;
}

static int take_over(void *data)
{
	struct upgrade *upgrade = data;

	wait_for_completion(&upgrade->begun);
	upgrade->outcome = wappa_call_instance(upgrade->spare, WAPPA_TAKE_OVER, 0, &upgrade->offered);
	complete_all(&upgrade->ended);
	return 0;
}

/* Frees whichever instance is not serving, once the thread has left it. */
static void retire(struct work_struct *work)
{
	struct upgrade *upgrade = container_of(work, struct upgrade, retirer);

	complete(&upgrade->begun);
	if (upgrade->thread) {
		wait_for_completion_state(&upgrade->ended, TASK_IDLE);
		kthread_stop_put(upgrade->thread);
	}
	wappa_instance_free(upgrade->spare);
	kvfree(upgrade->offered.start.state.data);
	kfree(upgrade->offered.start.settings.options.data);
	kfree(upgrade);
}

/* Does all that can be done before the pause. */
static int prepare_successor(struct upgrade *upgrade, struct wappa_upgrade *order)
{
	struct wappa_mount *mount = upgrade->mount;
	struct wappa_settings *settings = &upgrade->offered.start.settings;
	struct wappa_provider *provider = wappa_provider_named(order->module);
	struct task_struct *thread;
	char *options;

	if (!provider)
		return refuse(order, -ENODEV, "no such file system's module is loaded");
	upgrade->spare = wappa_instance_new(mount, provider);
	options = kstrdup(mount->options ?: "", GFP_KERNEL);
	settings->options = wappa_string(options);
	if (!upgrade->spare || !options)
		return refuse(order, -ENOMEM, "out of memory");
	if (provider->description.lacks & ~mount->lacks & WAPPA_LACKS_TRUST)
		return refuse(order, -EINVAL, "the new version is declared untrusted; mount it anew");
	if (provider->description.lacks & ~mount->lacks)
		return refuse(order, -EINVAL, "the new version cannot write what this one can; mount it anew");
	settings->message = (struct wappa_buffer){ upgrade->message, sizeof(upgrade->message) - 1 };
	upgrade->spare->panic_message = upgrade->message;
	wappa_describe_mount(mount, &upgrade->offered.start);
	if (mount->recovers)
		wappa_offer_recovery(mount, &upgrade->offered);

	thread = kthread_create(take_over, upgrade, "wappa-takeover/%s", mount->sb->s_id);
	if (IS_ERR(thread))
		return refuse(order, PTR_ERR(thread), "cannot start a thread");
	upgrade->thread = get_task_struct(thread);
	wake_up_process(thread);
	return 0;
}

static int ask_predecessor(struct wappa_mount *mount, struct wappa_upgrade *order, enum wappa_op op,
			   struct wappa_handover *handover)
{
	int err;

	handover->message = (struct wappa_buffer){ order->message, sizeof(order->message) - 1 };
	err = wappa_call_mount(mount, op, handover);
	if (!err || *order->message)
		return err;
	if (wappa_gate_is_held(&mount->gate))
		return refuse(order, err, "the old version has panicked, and is being recovered");
	return refuse(order, err, "the mount has failed; unmount it");
}

static int drain(struct wappa_mount *mount, struct wappa_upgrade *order, long patience)
{
	static const char *const reasons[] = {
		[WAPPA_CALLS] = "a call did not end in time",
		[WAPPA_BACKGROUND] = "a worker's step did not end in time",
		[WAPPA_COMPLETIONS] = "the completion of a write did not end in time",
	};
	unsigned long deadline = jiffies + patience;

	for (int stage = 0; stage < WAPPA_CONTROL; stage++)
		if (wappa_gate_close(&mount->gate, stage, max_t(long, deadline - jiffies, 1)))
			return refuse(order, -ETIMEDOUT, reasons[stage]);
	return 0;
}

/* The gate is closed and drained. */
static int replace(struct upgrade *upgrade, struct wappa_upgrade *order, long patience)
{
	struct wappa_mount *mount = upgrade->mount;
	struct wappa_start *start = &upgrade->offered.start;
	struct wappa_handover handover = {};
	int err = ask_predecessor(mount, order, WAPPA_HAND_OVER, &handover);

	if (err)
		return err;
	/* A successor that stalls may go on reading this for longer than its predecessor lives. */
	start->state.data = kvmemdup(handover.state.data, handover.state.len, GFP_NOFS | __GFP_NOWARN);
	start->state.len = handover.state.len;
	wappa_heap_free(mount->instance->heap, handover.state.data, handover.state.len, 1);
	if (!start->state.data)
		return refuse(order, -ENOMEM, "there is not enough memory for a copy of the state");

	complete(&upgrade->begun);
	if (!wait_for_completion_timeout(&upgrade->ended, patience))
		return refuse(order, -ETIMEDOUT, "the new version did not take over in time");
	if (upgrade->outcome)
		return refuse(order, upgrade->outcome, upgrade->message);
	if (memcmp(&start->config, &mount->config, sizeof(mount->config)))
		return refuse(order, -EINVAL, "the new version has another configuration; mount it anew");

	upgrade->spare->rust = start->instance;
	err = wappa_call_instance(upgrade->spare, WAPPA_ACCEPT, 0, &handover);
	if (err)
		return refuse(order, err, "the mount has failed; unmount it");
	WRITE_ONCE(mount->lacks, upgrade->spare->provider->description.lacks);
	/* A version that keeps no journal leaves a gap in it, so recovery ends for good. */
	scoped_guard(spinlock, &mount->lock)
		mount->recovers &= !!upgrade->offered.offer.is_taken;
	upgrade->spare->has_shadow = upgrade->offered.offer.is_taken & WAPPA_HAS_SHADOW;
	upgrade->spare = xchg(&mount->instance, upgrade->spare);
	return 0;
}

static int attempt(struct upgrade *upgrade, struct wappa_upgrade *order)
{
	long patience = min(msecs_to_jiffies(order->timeout_ms), 100UL * HZ) + 1;
	struct wappa_mount *mount = upgrade->mount;
	struct wappa_handover unused = {};
	unsigned int allocation_scope;
	int err;

	wappa_gate_wait_while_held(&mount->gate);
	guard(mutex)(&mount->control);
	/* Reclaiming this mount's inodes would wait at the gate, for this thread or for a recovery. */
	allocation_scope = memalloc_nofs_save();
	err = prepare_successor(upgrade, order) ?:
	      ask_predecessor(mount, order, WAPPA_PREPARE, &unused);

	/* Sleep first, so that the pause begins with a fresh time slice and is not preempted. */
	schedule_timeout_uninterruptible(1);
	order->started_ns = ktime_get_ns();
	err = err ?: drain(mount, order, patience) ?: replace(upgrade, order, patience);
	if (upgrade->spare)
		WRITE_ONCE(upgrade->spare->ended, true);
	order->pause_ns = ktime_get_ns() - order->started_ns;
	wappa_gate_open(&mount->gate);
	memalloc_nofs_restore(allocation_scope);
	/* Let the threads that waited at the gate run before the cleanup. */
	schedule_timeout_uninterruptible(1);

	if (!err) {
		wappa_start_workers(mount->instance);
		mount->upgrades++;
		mount->last_pause_ns = order->pause_ns;
	}
	return err;
}

long wappa_upgrade(struct super_block *sb, struct wappa_upgrade __user *arg)
{
	struct wappa_upgrade *order __free(kfree) = NULL;
	struct wappa_mount *mount = wappa_sb(sb);
	struct upgrade *upgrade;
	int err;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	order = memdup_user(arg, sizeof(*order));
	if (IS_ERR(order))
		return PTR_ERR(order);
	order->module[sizeof(order->module) - 1] = 0;
	memset(order->message, 0, sizeof(order->message));
	upgrade = kzalloc(sizeof(*upgrade), GFP_KERNEL);
	if (!upgrade)
		return -ENOMEM;
	upgrade->mount = mount;
	init_completion(&upgrade->begun);
	init_completion(&upgrade->ended);
	INIT_WORK(&upgrade->retirer, retire);

	/* A successor would not know that it must write nothing. */
	if (sb_start_write_trylock(sb)) {
		err = attempt(upgrade, order);
		sb_end_write(sb);
	} else {
		err = refuse(order, -EBUSY, "it is frozen; thaw it first");
	}
	if (err)
		wappa_printk(mount, KERN_WARNING, "not upgraded: %s", order->message);
	else
		wappa_printk(mount, KERN_INFO, "upgraded to %s, with a pause of %llu us",
			     order->module, order->pause_ns / NSEC_PER_USEC);

	/* Only a successor that has stalled is left to end in its own time. */
	wappa_wake_everyone(mount);
	if (upgrade->offered.start.state.data && !completion_done(&upgrade->ended))
		queue_work(mount->completions, &upgrade->retirer);
	else
		retire(&upgrade->retirer);
	return copy_to_user(arg, order, sizeof(*order)) ? -EFAULT : err;
}
