// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * /dev/wappa-sched, for `wappa sched`. One write is one command, and a read then gives its reply:
 *
 *   start MODULE RECORD_FD OPTIONS	it is undone if the file is closed before...
 *   adopt LINK_FD all|partial		...the attached shim has been handed over
 *   upgrade MODULE OPTIONS		replies with the pause and the whole time, in nanoseconds
 *   stop
 *
 * Anyone may read /sys/class/misc/wappa-sched/status.
 */

#include "host.h"

#include <linux/device.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/slab.h>

struct controller {
	u64 started_run;
	char reply[WAPPA_TEXT_BYTES];
};

/* Formats a one-line reply for the user, and returns `error`. */
int wappa_refuse(char *reply, int error, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reply, WAPPA_TEXT_BYTES, format, arguments);
	va_end(arguments);
	return error;
}

static int run_command(struct controller *controller, char *rest)
{
	const char *verb = strsep(&rest, " "), *subject = strsep(&rest, " ") ?: "";
	int fd, error;

	if (!strcmp(verb, "stop"))
		return wappa_stop();
	if (!strcmp(verb, "adopt"))
		return kstrtoint(subject, 10, &fd) ?:
		       wappa_adopt(fd, rest && !strcmp(rest, "partial"));
	if (!strcmp(verb, "upgrade"))
		return wappa_upgrade(subject, rest ?: "", controller->reply);
	if (strcmp(verb, "start") || kstrtoint(strsep(&rest, " ") ?: "", 10, &fd))
		return -EINVAL;
	error = wappa_start(subject, fd, rest ?: "", controller->reply);
	if (!error)
		controller->started_run = wappa_run;
	return error;
}

static ssize_t control_write(struct file *file, const char __user *from, size_t len, loff_t *unused)
{
	struct controller *controller = file->private_data;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (len >= WAPPA_TEXT_BYTES)
		return -E2BIG;
	char *command __free(kfree) = memdup_user_nul(from, len);

	if (IS_ERR(command))
		return PTR_ERR(command);
	guard(mutex)(&wappa_control_lock);
	controller->reply[0] = 0;
	return run_command(controller, command) ?: len;
}

static ssize_t control_read(struct file *file, char __user *to, size_t len, loff_t *unused)
{
	struct controller *controller = file->private_data;
	const char *reply = controller->reply;
	loff_t start = 0;

	return simple_read_from_buffer(to, len, &start, reply, strnlen(reply, WAPPA_TEXT_BYTES));
}

static int control_open(struct inode *inode, struct file *file)
{
	file->private_data = kzalloc(sizeof(struct controller), GFP_KERNEL);
	return file->private_data ? stream_open(inode, file) : -ENOMEM;
}

static int control_release(struct inode *inode, struct file *file)
{
	struct controller *controller = file->private_data;

	if (controller->started_run) {
		guard(mutex)(&wappa_control_lock);
		wappa_abandon_start(controller->started_run);
	}
	kfree(controller);
	return 0;
}

static ssize_t status_show(struct device *device, struct device_attribute *attribute, char *page)
{
	guard(mutex)(&wappa_control_lock);
	return wappa_describe(page);
}
static DEVICE_ATTR_RO(status);

static struct attribute *control_attrs[] = { &dev_attr_status.attr, NULL };
ATTRIBUTE_GROUPS(control);

static const struct file_operations control_operations = {
	.owner = THIS_MODULE,
	.open = control_open,
	.release = control_release,
	.read = control_read,
	.write = control_write,
};

static struct miscdevice control_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "wappa-sched",
	.fops = &control_operations,
	.groups = control_groups,
	.mode = 0600,
};

static int __init host_init(void)
{
	int error = wappa_stacks_init();

	if (error)
		return error;
	wappa_cpus_init();
	error = wappa_tasks_init() ?: wappa_kfuncs_init() ?: misc_register(&wappa_hints_device);
	if (error)
		goto free_memory;
	error = misc_register(&control_device);
	if (!error)
		return 0;
	misc_deregister(&wappa_hints_device);
free_memory:
	wappa_tasks_exit();
	wappa_stacks_exit();
	return error;
}

static void __exit host_exit(void)
{
	misc_deregister(&control_device);
	misc_deregister(&wappa_hints_device);
	wappa_policy_exit();
	wappa_limits_exit();
	wappa_tasks_exit();
	wappa_stacks_exit();
}

module_init(host_init);
module_exit(host_exit);
MODULE_DESCRIPTION("Runs Wappa's CPU schedulers on sched_ext");
MODULE_LICENSE("Dual MIT/GPL");
