// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * /dev/wappa-hints, to which an application writes hints and from which it reads notices.
 * wappa_sched::Client is the user-space side.
 *
 * The queues belong to the open file and not to an instance, so an upgrade does not touch them. A
 * file serves only the process that opened it, and only during the run in which it sent GREET.
 */

#include "host.h"

#include <linux/hashtable.h>
#include <linux/kfifo.h>
#include <linux/miscdevice.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#define QUEUE_LENGTH 64

enum { GREET, SEND, QUEUE };

struct hint_request {
	u8 kind, reserved[3];
	s32 thread;
	/* For GREET, this is the policy's name. */
	struct wappa_message message;
};

struct hint {
	struct task_struct *task;
	struct wappa_message message;
};

struct client {
	struct hlist_node by_process;
	struct pid *process;
	u64 run;

	struct mutex hint_lock;
	DECLARE_KFIFO(hints, struct hint, QUEUE_LENGTH);
	struct delayed_work delivery;

	raw_spinlock_t notice_lock;
	DECLARE_KFIFO(notices, struct wappa_message, QUEUE_LENGTH);
	/*
	 * A notice may be sent under the run-queue lock, where waking a task would deadlock. So the
	 * wakeup is deferred.
	 */
	struct irq_work bell;
	wait_queue_head_t readers;
};

/* Read under RCU. */
static DEFINE_HASHTABLE(clients, 8);
static DEFINE_MUTEX(clients_lock);

static bool is_connected(const struct client *client)
{
	u64 run = READ_ONCE(client->run);

	return run && run == READ_ONCE(wappa_run);
}

void wappa_sched_notify(u32 process, const struct wappa_message *message)
{
	struct client *client;

	__this_cpu_sub(wappa_sched_steps_left, WAPPA_ACTION_STEPS);
	guard(rcu)();
	hash_for_each_possible_rcu(clients, client, by_process, process) {
		if (pid_nr(client->process) != process || !is_connected(client))
			continue;
		guard(raw_spinlock)(&client->notice_lock);
		if (kfifo_is_full(&client->notices))
			kfifo_skip(&client->notices);
		kfifo_put(&client->notices, *message);
		irq_work_queue(&client->bell);
	}
}
EXPORT_SYMBOL_GPL(wappa_sched_notify);

static void wake_readers(struct irq_work *bell)
{
	wake_up_all(&container_of(bell, struct client, bell)->readers);
}

void wappa_hang_up_clients(void)
{
	struct client *client;
	int bucket;

	guard(mutex)(&clients_lock);
	hash_for_each(clients, bucket, client, by_process)
		wake_up_all(&client->readers);
}

static int deliver(struct client *client, const struct hint *hint)
{
	int error = wappa_deliver_hint(hint->task, client->run, &hint->message);

	put_task_struct(hint->task);
	return error;
}

static void deliver_queued(struct client *client)
{
	struct hint hint;

	lockdep_assert_held(&client->hint_lock);
	while (kfifo_get(&client->hints, &hint))
		deliver(client, &hint);
}

static void deliver_later(struct work_struct *work)
{
	struct client *client = container_of(work, struct client, delivery.work);

	guard(mutex)(&client->hint_lock);
	deliver_queued(client);
}

static struct task_struct *get_own_thread(pid_t thread)
{
	struct task_struct *task;

	guard(rcu)();
	task = pid_task(find_vpid(thread), PIDTYPE_PID);
	return task && same_thread_group(task, current) ? get_task_struct(task) : ERR_PTR(-EPERM);
}

static int serve(struct client *client, const struct hint_request *request)
{
	struct hint hint = { .message = request->message };

	if (request->kind == GREET && !client->run) {
		WRITE_ONCE(client->run, wappa_run_of(&request->message));
		return client->run ? 0 : -ENOTCONN;
	}
	if (request->kind != SEND && request->kind != QUEUE)
		return -EINVAL;
	if (!is_connected(client))
		return -ENOTCONN;
	hint.task = get_own_thread(request->thread);
	if (IS_ERR(hint.task))
		return PTR_ERR(hint.task);

	if (request->kind == SEND || kfifo_is_full(&client->hints))
		deliver_queued(client);
	if (request->kind == SEND)
		return deliver(client, &hint);
	kfifo_put(&client->hints, hint);
	queue_delayed_work(system_dfl_wq, &client->delivery, 1);
	return 0;
}

static ssize_t hints_write(struct file *file, const char __user *from, size_t len, loff_t *unused)
{
	struct client *client = file->private_data;
	struct hint_request request;

	if (client->process != task_tgid(current))
		return -EPERM;
	if (len != sizeof(request))
		return -EINVAL;
	if (copy_from_user(&request, from, len))
		return -EFAULT;
	guard(mutex)(&client->hint_lock);
	return serve(client, &request) ?: len;
}

/* Reads one notice, or returns 0 if there is none. */
static ssize_t hints_read(struct file *file, char __user *to, size_t len, loff_t *unused)
{
	struct client *client = file->private_data;
	struct wappa_message notice;

	if (client->process != task_tgid(current))
		return -EPERM;
	if (len < sizeof(notice))
		return -EINVAL;
	scoped_guard(raw_spinlock_irqsave, &client->notice_lock)
		if (!kfifo_get(&client->notices, &notice))
			return is_connected(client) ? 0 : -ENOTCONN;
	return copy_to_user(to, &notice, sizeof(notice)) ? -EFAULT : sizeof(notice);
}

static __poll_t hints_poll(struct file *file, poll_table *table)
{
	struct client *client = file->private_data;

	poll_wait(file, &client->readers, table);
	return EPOLLOUT | (kfifo_is_empty(&client->notices) ? 0 : EPOLLIN) |
	       (is_connected(client) ? 0 : EPOLLHUP);
}

static int hints_open(struct inode *inode, struct file *file)
{
	struct client *client = kzalloc(sizeof(*client), GFP_KERNEL_ACCOUNT);

	if (!client)
		return -ENOMEM;
	client->process = get_pid(task_tgid(current));
	mutex_init(&client->hint_lock);
	INIT_KFIFO(client->hints);
	INIT_DELAYED_WORK(&client->delivery, deliver_later);
	raw_spin_lock_init(&client->notice_lock);
	INIT_KFIFO(client->notices);
	init_irq_work(&client->bell, wake_readers);
	init_waitqueue_head(&client->readers);
	file->private_data = client;

	guard(mutex)(&clients_lock);
	hash_add_rcu(clients, &client->by_process, (u32)pid_nr(client->process));
	return stream_open(inode, file);
}

static int hints_release(struct inode *inode, struct file *file)
{
	struct client *client = file->private_data;

	scoped_guard(mutex, &clients_lock)
		hash_del_rcu(&client->by_process);
	cancel_delayed_work_sync(&client->delivery);
	deliver_later(&client->delivery.work);
	synchronize_rcu();
	irq_work_sync(&client->bell);
	put_pid(client->process);
	kfree(client);
	return 0;
}

static const struct file_operations hints_operations = {
	.owner = THIS_MODULE,
	.open = hints_open,
	.release = hints_release,
	.read = hints_read,
	.write = hints_write,
	.poll = hints_poll,
};

struct miscdevice wappa_hints_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "wappa-hints",
	.fops = &hints_operations,
	.mode = 0666,
};
