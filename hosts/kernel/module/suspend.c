// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Keeping a volume unchanged while the machine hibernates.
 *
 * The machine resumes from its memory image, so no metadata may be written after that image is
 * taken. The freezer stops programs and the file system's workers. It does not stop writeback or
 * completions, whose calls may need a checkpoint, so those wait here before they write.
 */

#include "wappa.h"

static struct workqueue_struct *freezable;

int wappa_suspend_init(void)
{
	freezable = alloc_workqueue("wappa-resume", WQ_FREEZABLE | WQ_MEM_RECLAIM | WQ_UNBOUND, 0);
	return freezable ? 0 : -ENOMEM;
}

void wappa_suspend_exit(void)
{
	if (freezable)
		destroy_workqueue(freezable);
}

static void do_nothing(struct work_struct *work)
{
}

/* No module is told that kernel threads are frozen, but a freezable queue runs nothing meanwhile. */
void wappa_wait_for_resume(void)
{
	struct work_struct work;

	if (!compat_freezer_is_active() || !(current->flags & PF_WQ_WORKER))
		return;
	INIT_WORK_ONSTACK(&work, do_nothing);
	queue_work(freezable, &work);
	flush_work(&work);
	destroy_work_on_stack(&work);
}
