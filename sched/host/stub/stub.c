// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The only C in a policy's module: it registers the Rust entry point. */

#include <linux/module.h>

#include "abi.h"

long wappa_module_call(void *request);

static int __init offer(void)
{
	return wappa_sched_register(WAPPA_SCHED_ABI_VERSION, THIS_MODULE, wappa_module_call);
}
module_init(offer);

static void __exit retract(void)
{
	wappa_sched_unregister(THIS_MODULE);
}
module_exit(retract);

MODULE_DESCRIPTION("The " KBUILD_MODNAME " CPU scheduler, on Wappa");
MODULE_LICENSE("Dual MIT/GPL");
