// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The only C in a policy's module: it registers the Rust entry point. */

#include <linux/module.h>

#include "abi.h"

long wappa_module_call(void *request);

static int __init stub_init(void)
{
	return wappa_sched_register(WAPPA_SCHED_ABI_VERSION, THIS_MODULE, wappa_module_call);
}
module_init(stub_init);

static void __exit stub_exit(void)
{
	wappa_sched_unregister(THIS_MODULE);
}
module_exit(stub_exit);

MODULE_DESCRIPTION("The " KBUILD_MODNAME " CPU scheduler, on Wappa");
MODULE_LICENSE("Dual MIT/GPL");
