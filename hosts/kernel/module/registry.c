// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The module itself, and the file system types that it registers for others.
 *
 * A type belongs to wappa.ko and not to the module that provides its code, so several versions of
 * one file system can be loaded at once. New mounts get the newest, and each pins its provider.
 */

#include <linux/ctype.h>
#include <linux/module.h>

#include "wappa.h"

/* The VFS may hold a type after it is unregistered, so its memory stays until wappa.ko goes. */
struct wappa_type {
	struct list_head link;
	struct file_system_type vfs;
	unsigned int providers;
	char name[32];
};

static DEFINE_MUTEX(registry_lock);
static LIST_HEAD(types);
static LIST_HEAD(providers);

/* The VFS expects a type to be static, and lockdep has to be told of keys that are not. */
static void for_each_key(struct file_system_type *type, void (*visit)(struct lock_class_key *))
{
	visit(&type->s_lock_key);
	visit(&type->s_umount_key);
	visit(&type->s_vfs_rename_key);
	for (int level = 0; level < SB_FREEZE_LEVELS; level++)
		visit(&type->s_writers_key[level]);
	visit(&type->i_lock_key);
	visit(&type->i_mutex_key);
	visit(&type->invalidate_lock_key);
	visit(&type->i_mutex_dir_key);
}

static struct wappa_type *type_named(struct wappa_bytes name)
{
	struct wappa_type *type;

	list_for_each_entry(type, &types, link)
		if (strlen(type->name) == name.len && !memcmp(type->name, name.data, name.len))
			return type;
	type = kzalloc(sizeof(*type), GFP_KERNEL);
	if (!type)
		return NULL;
	memcpy(type->name, name.data, name.len);
	type->vfs.name = type->name;
	type->vfs.owner = THIS_MODULE;
	type->vfs.init_fs_context = wappa_init_fs_context;
	type->vfs.kill_sb = wappa_kill_sb;
	for_each_key(&type->vfs, lockdep_register_key);
	list_add(&type->link, &types);
	return type;
}

static bool is_type_name(struct wappa_bytes name)
{
	const char *text = name.data;

	for (size_t i = 0; i < name.len; i++)
		if (!isalnum(text[i]) && text[i] != '-' && text[i] != '_')
			return false;
	return name.len && name.len < sizeof_field(struct wappa_type, name);
}

static int refuse(struct module *owner, int err, const char *reason)
{
	pr_err("wappa: cannot load %s: %s\n", module_name(owner), reason);
	return err;
}

static int add_provider(struct wappa_provider *provider)
{
	int flags = FS_ALLOW_IDMAP | (provider->description.needs_device ? FS_REQUIRES_DEV : 0);
	struct wappa_type *type;

	guard(mutex)(&registry_lock);
	type = type_named(provider->description.name);
	if (!type)
		return -ENOMEM;
	if (!type->providers) {
		type->vfs.fs_flags = flags;
		if (register_filesystem(&type->vfs))
			return refuse(provider->owner, -EBUSY, "its name is taken; rename it");
	} else if (type->vfs.fs_flags != flags) {
		return refuse(provider->owner, -EBUSY,
			      "a loaded version differs on needing a device; unload that first");
	}
	type->providers++;
	provider->type = &type->vfs;
	list_add(&provider->link, &providers);
	return 0;
}

int wappa_register(u32 abi_version, void *module, wappa_rust_fn entry)
{
	struct module *owner = module;
	struct wappa_description description = {};
	struct wappa_request request = { .op = WAPPA_DESCRIBE, .args = &description };
	struct wappa_provider *provider;
	struct wappa_frame frame;
	int err;

	/* This call uses no function of the host and cannot panic, so it needs no mount. */
	if (abi_version != WAPPA_ABI_VERSION || wappa_enter(entry, &request, &frame) != abi_version)
		return refuse(owner, -EPROTO, "it was built for another wappa.ko; rebuild both");
	if (!is_type_name(description.name))
		return refuse(owner, -EINVAL, "name it with 1 to 31 letters, digits, - and _");

	provider = kmalloc(sizeof(*provider), GFP_KERNEL);
	if (!provider)
		return -ENOMEM;
	*provider = (struct wappa_provider){
		.owner = owner, .entry = entry, .description = description,
	};
	err = add_provider(provider);
	if (err)
		kfree(provider);
	return err;
}
EXPORT_SYMBOL_GPL(wappa_register);

void wappa_unregister(void *module)
{
	struct wappa_provider *provider;

	guard(mutex)(&registry_lock);
	list_for_each_entry(provider, &providers, link) {
		if (provider->owner != module)
			continue;
		if (!--container_of(provider->type, struct wappa_type, vfs)->providers)
			unregister_filesystem(provider->type);
		list_del(&provider->link);
		kfree(provider);
		return;
	}
}
EXPORT_SYMBOL_GPL(wappa_unregister);

struct wappa_provider *wappa_provider_get(struct file_system_type *type)
{
	struct wappa_provider *provider;

	guard(mutex)(&registry_lock);
	list_for_each_entry(provider, &providers, link)
		if (provider->type == type && try_module_get(provider->owner))
			return provider;
	return NULL;
}

/* Whether a new mount would get a version that lacks this. The caller holds the lock. */
static bool type_lacks(const struct file_system_type *type, u32 ability)
{
	struct wappa_provider *provider;

	list_for_each_entry(provider, &providers, link)
		if (provider->type == type)
			return provider->description.lacks & ability;
	return false;
}

bool wappa_type_is_read_only(const struct file_system_type *type)
{
	guard(mutex)(&registry_lock);
	return type_lacks(type, WAPPA_LACKS_CHANGES);
}

/* The parameter's argument is the WAPPA_LACKS_ bit to look for. */
static int list_types(char *page, const struct kernel_param *param)
{
	struct wappa_type *type;
	int len = 0;

	guard(mutex)(&registry_lock);
	list_for_each_entry(type, &types, link)
		if (type_lacks(&type->vfs, (unsigned long)param->arg))
			len += scnprintf(page + len, PAGE_SIZE - len, "%s\n", type->name);
	return len;
}

static int refuse_value(const char *value, const struct kernel_param *unused)
{
	return -EPERM;
}

/* `wappa mount` has to know before it opens an image. */
module_param_call(read_only_types, refuse_value, list_types, (void *)WAPPA_LACKS_CHANGES, 0444);
MODULE_PARM_DESC(read_only_types, "Lists the file systems that cannot write");
module_param_call(untrusted_types, refuse_value, list_types, (void *)WAPPA_LACKS_TRUST, 0444);
MODULE_PARM_DESC(untrusted_types, "Lists the file systems that are nosuid,nodev by default");

struct wappa_provider *wappa_provider_named(const char *module)
{
	struct wappa_provider *provider;

	guard(mutex)(&registry_lock);
	list_for_each_entry(provider, &providers, link)
		if (!strcmp(module_name(provider->owner), module) && try_module_get(provider->owner))
			return provider;
	return NULL;
}

void wappa_provider_put(struct wappa_provider *provider)
{
	module_put(provider->owner);
}

static void release_module(void)
{
	struct wappa_type *type, *next;

	wappa_lockdep_exit();
	wappa_loops_exit();
	wappa_checked_direct_exit();
	wappa_checked_exit();
	wappa_suspend_exit();
	wappa_status_exit();
	wappa_listings_exit();
	wappa_inodes_exit();
	list_for_each_entry_safe(type, next, &types, link) {
		for_each_key(&type->vfs, lockdep_unregister_key);
		kfree(type);
	}
}

static int __init wappa_init(void)
{
	int err = wappa_inodes_init() ?: wappa_listings_init() ?: wappa_status_init() ?:
		  wappa_suspend_init() ?: wappa_checked_init() ?: wappa_loops_init();

	if (err)
		release_module();
	return err;
}

static void __exit wappa_exit(void)
{
	release_module();
}

module_init(wappa_init);
module_exit(wappa_exit);
MODULE_DESCRIPTION("Host for file systems written in safe Rust");
MODULE_LICENSE("Dual MIT/GPL");
