// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Replacing an instance that has panicked.
 *
 *   stop         the gate holds callers back, and the threads inside escape and queue up again
 *   drain        they have all left, and the writes to blocks that the instance chose have ended
 *   shadow       if that is needed to get round a bug; see shadow.c
 *   start        a successor runs init on new memory, and redoes the journal's changes
 *   reserve      it reserves space for the dirty data; see reservations.c
 *   go on        call.c repeats the calls that were cut short, and checked.c the writes
 *
 * The successor does not know which blocks its predecessor had given to writes that were not yet
 * reported, and may give them to others. That is why those writes must end first, and be made again.
 */

#include <linux/module.h>
#include <linux/sched/mm.h>
#include <linux/wait_bit.h>

#include "wappa.h"

/* The mount fails after so many panics in a row that no call can be blamed for. */
#define MAX_FRUITLESS_PANICS 10

static bool is_restoring(void)
{
	return wappa_current_frame()->instance->is_recovering;
}

/* Makes the offer to an instance that is about to start, if the mount may be recovered. */
void wappa_offer_recovery(struct wappa_mount *mount, struct wappa_recoverable_start *start)
{
	static const struct wappa_recovery_services services = {
		.resume = wappa_journal_resume,
		.keep = wappa_journal_keep,
		.durable = wappa_journal_durable,
		.is_restoring = is_restoring,
		.put_record = wappa_record_put,
		.remove_record = wappa_record_remove,
		.next_record = wappa_record_next,
	};

	if (!mount->journal)
		return;
	start->start.config.features |= WAPPA_HOST_RECOVERY;
	start->offer.services = &services;
}

/* Whether a recovery follows the panic of this instance, which serves. */
bool wappa_begin_recovery(struct wappa_instance *instance)
{
	struct wappa_mount *mount = instance->mount;

	guard(spinlock)(&mount->lock);
	if (instance->ended) {
		wappa_defer_shadow(instance, wappa_current_frame()->attempts);
		return true;
	}
	if (!mount->recovers || wappa_is_down(mount->sb) || READ_ONCE(mount->lost_a_write))
		return false;
	mount->panicked_ns = ktime_get_ns();
	/* A call that panics again and again fails by itself. */
	if (wappa_current_frame()->attempts || READ_ONCE(instance->has_served))
		mount->fruitless_panics = 0;
	mount->fruitless_panics++;
	wappa_consider_shadow(instance, wappa_current_frame()->attempts);
	/* In this order, so that a caller who finds the instance ended has to wait. */
	wappa_gate_hold(&mount->gate);
	WRITE_ONCE(instance->ended, true);
	queue_work(mount->recoverer_queue, &mount->recoverer);
	return true;
}

/* Waits for a recovery that is under way, and returns whether the count of them is still this. */
bool wappa_is_unrecovered(struct wappa_mount *mount, u32 recoveries)
{
	smp_mb(); /* pairs with wappa_gate_hold(): a recovery sees what the caller has done */
	wappa_gate_wait_while_held(&mount->gate);
	return wappa_recoveries(mount) == recoveries;
}

void wappa_end_data_write(struct wappa_mount *mount)
{
	if (atomic_dec_and_test(&mount->data_writes) && unlikely(wappa_gate_is_held(&mount->gate)))
		wake_up_var(&mount->data_writes);
}

/*
 * Comes before a write to blocks that were mapped after so many @recoveries, and fails if they have
 * to be mapped again. Otherwise the write must be submitted before any other call is made.
 */
bool wappa_begin_data_write(struct wappa_mount *mount, u32 recoveries)
{
	atomic_inc(&mount->data_writes);
	smp_mb__after_atomic(); /* pairs with wappa_gate_hold() */
	if (likely(!wappa_gate_is_held(&mount->gate) && wappa_recoveries(mount) == recoveries))
		return true;
	wappa_end_data_write(mount);
	wappa_gate_wait_while_held(&mount->gate);
	return false;
}

/*
 * A write ends only if no recovery comes between its mapping and its report, so a program that keeps
 * meeting a bug could hold it up for ever. Writes that have lost twice go one at a time, and calls
 * that have panicked wait for them before they risk another panic.
 */
void wappa_begin_starved_write(struct wappa_mount *mount)
{
	mutex_lock(&mount->starved_lock);
	WRITE_ONCE(mount->starved_writer, current);
}

void wappa_end_starved_write(struct wappa_mount *mount)
{
	smp_store_mb(mount->starved_writer, NULL);
	wake_up_var(&mount->starved_writer);
	mutex_unlock(&mount->starved_lock);
}

/* The wait is bounded, because the write may need a lock that the caller holds. */
void wappa_yield_to_starved_write(struct wappa_mount *mount)
{
	struct task_struct *writer = READ_ONCE(mount->starved_writer);

	if (writer && writer != current)
		wait_var_event_timeout(&mount->starved_writer, !READ_ONCE(mount->starved_writer), HZ);
}

static void retire(struct work_struct *work)
{
	struct wappa_instance *instance = container_of(work, struct wappa_instance, retirer);
	struct wappa_heap __percpu *pages = instance->abandoned_pages;

	wappa_instance_free(instance);
	wappa_heap_empty(pages);
	free_percpu(pages);
}

/* Leaves the rest of an instance to be freed after the pause. No thread is inside it. */
static void abandon(struct wappa_instance *instance, struct wappa_heap __percpu *pages)
{
	WRITE_ONCE(instance->ended, true);
	wappa_close_sockets(instance);
	instance->abandoned_pages = pages;
	INIT_WORK(&instance->retirer, retire);
	queue_work(instance->mount->retirer_queue, &instance->retirer);
}

static int refuse(char *message, int err, const char *reason)
{
	if (!*message)
		strscpy(message, reason, WAPPA_MESSAGE_BYTES);
	return err;
}

/* Fills in the start of an instance that follows a panic. A refusal's reason goes to @message. */
void wappa_describe_recovery(struct wappa_mount *mount, struct wappa_recoverable_start *start,
			     char *message)
{
	memset(message, 0, WAPPA_MESSAGE_BYTES);
	wappa_describe_mount(mount, &start->start);
	wappa_offer_recovery(mount, start);
	start->start.settings.options = wappa_string(mount->options);
	start->start.settings.message = (struct wappa_buffer){ message, WAPPA_MESSAGE_BYTES - 1 };
}

static noinline int start(struct wappa_instance *successor, char *message)
{
	struct wappa_mount *mount = successor->mount;
	struct wappa_reported_start offered = { .start.offer.is_resuming = true };
	struct wappa_start *start = &offered.start.start;
	int err;

	wappa_describe_recovery(mount, &offered.start, message);
	wappa_offer_report(successor, &offered);
	err = wappa_call_instance(successor, WAPPA_INIT, 0, &offered);
	if (err)
		return refuse(message, err, "it does not start again");
	successor->rust = start->instance;
	successor->has_shadow = offered.start.offer.is_taken & WAPPA_HAS_SHADOW;
	if (!offered.start.offer.is_taken || memcmp(&start->config, &mount->config, sizeof(mount->config)))
		return refuse(message, -EINVAL, "it has started with another configuration");
	/* It has not redone what a remount had begun, and will give those numbers to other changes. */
	if (start->settings.read_only)
		wappa_journal_clear(mount->journal);
	if (READ_ONCE(mount->is_frozen))
		err = wappa_call_instance(successor, WAPPA_SETTLE, 0, NULL);
	if (!err && mount->config.mapped)
		wappa_restore_reservations(successor);
	return err ? refuse(message, err, "it cannot be frozen again") : 0;
}

static struct wappa_heap __percpu *new_heap(void)
{
	struct wappa_heap __percpu *heap;

	while (!(heap = wappa_heap_new()))
		memalloc_retry_wait(GFP_NOFS);
	return heap;
}

static struct wappa_instance *new_successor(struct wappa_mount *mount)
{
	struct wappa_provider *provider = mount->instance->provider;
	struct wappa_instance *successor;

	for (;; memalloc_retry_wait(GFP_NOFS)) {
		__module_get(provider->owner);
		successor = wappa_instance_new(mount, provider);
		if (successor)
			return successor;
	}
}

/* Returns -EAGAIN if the successor has panicked too. */
static int replace(struct wappa_mount *mount, char *message)
{
	struct wappa_instance *successor = new_successor(mount);
	struct wappa_heap __percpu *pages = xchg(&mount->lasting_heap, new_heap());
	int err;

	successor->is_recovering = true;
	err = start(successor, message);
	if (successor->ended)
		err = -EAGAIN;
	else if (err == -EAGAIN)
		err = -EIO;
	successor->is_recovering = false;
	if (err)
		abandon(successor, xchg(&mount->lasting_heap, pages));
	else
		abandon(xchg(&mount->instance, successor), pages);
	return err;
}

static void run_shadow(struct wappa_mount *mount, char *message)
{
	struct wappa_instance *shadow = new_successor(mount);

	wappa_run_shadow(shadow, message);
	abandon(shadow, new_heap());
}

static int try_successors(struct wappa_mount *mount, char *message)
{
	bool has_used_shadow = false;
	int err = -EAGAIN, tries = 0;

	for (; err == -EAGAIN; mount->fruitless_panics += err == -EAGAIN) {
		if (READ_ONCE(mount->lost_a_write) || READ_ONCE(mount->shut_down)) {
			strscpy(message, "the volume has stopped writing", WAPPA_MESSAGE_BYTES);
			return -EIO;
		}
		if (mount->fruitless_panics >= MAX_FRUITLESS_PANICS) {
			strscpy(message, "it keeps panicking", WAPPA_MESSAGE_BYTES);
			return -EIO;
		}
		/* Two successors in a row have panicked as they started. */
		mount->needs_checkpoint |= tries >= 2 && mount->instance->has_shadow;
		if (mount->needs_checkpoint || (mount->shadow_call && !tries)) {
			run_shadow(mount, message);
			mount->shadow_recoveries += !has_used_shadow;
			has_used_shadow = true;
		}
		tries++;
		err = replace(mount, message);
	}
	return err;
}

static void recover(struct work_struct *work)
{
	struct wappa_mount *mount = container_of(work, struct wappa_mount, recoverer);
	/* Reclaiming this mount's inodes would wait at the gate. */
	unsigned int allocation_scope = memalloc_nofs_save();
	char message[WAPPA_MESSAGE_BYTES];
	int err;

	guard(mutex)(&mount->control);
	wappa_drain(mount, WAPPA_CONTROL);
	wait_var_event(&mount->data_writes, !atomic_read(&mount->data_writes));
	wappa_close_sockets(mount->instance);
	wappa_trace_end(mount->trace);
	err = try_successors(mount, message);
	wappa_end_report(mount, NULL);
	if (err) {
		wappa_give_up(mount, message, strlen(message));
	} else {
		/* Whoever sees the new count must find the cached extents revoked. */
		smp_store_release(&mount->recoveries, mount->recoveries + 1);
		mount->last_recovery_ns = ktime_get_ns() - mount->panicked_ns;
	}
	wappa_end_shadow_call(mount);
	wappa_gate_open(&mount->gate);
	wappa_gate_release(&mount->gate);
	memalloc_nofs_restore(allocation_scope);
	if (err)
		return;
	wappa_start_workers(mount->instance);
	/* The successor does not know who waits for a file to be ready, or for a lock. */
	wake_up_all(&mount->pollers);
	wake_up_all(&mount->lock_waiters);
	if (__ratelimit(&mount->log_limit))
		wappa_printk(mount, KERN_INFO, "recovered, with a pause of %llu us",
			     mount->last_recovery_ns / NSEC_PER_USEC);
}

/* For a new mount, whose instance has said whether it can be recovered. */
int wappa_enable_recovery(struct wappa_mount *mount)
{
	/* Every worker of another queue may be waiting at the gate. */
	mount->recoverer_queue =
		alloc_ordered_workqueue("wappa-recover/%s", WQ_MEM_RECLAIM, mount->sb->s_id);
	mount->retirer_queue = alloc_ordered_workqueue("wappa-retire/%s", 0, mount->sb->s_id);
	if (!mount->recoverer_queue || !mount->retirer_queue)
		return -ENOMEM;
	INIT_WORK(&mount->recoverer, recover);
	guard(spinlock)(&mount->lock);
	mount->recovers = true;
	return 0;
}

/* For an unmount, which has made everything durable. */
void wappa_disable_recovery(struct wappa_mount *mount)
{
	wappa_journal_stop(mount->journal);
	scoped_guard(spinlock, &mount->lock)
		mount->recovers = false;
	if (mount->recoverer_queue)
		destroy_workqueue(mount->recoverer_queue);
	if (mount->retirer_queue)
		destroy_workqueue(mount->retirer_queue);
}
