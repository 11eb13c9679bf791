// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Mounting, remounting and unmounting, and the operations on a mount as a whole. */

#include <linux/backing-dev.h>
#include <linux/blkdev.h>
#include <linux/fs_context.h>
#include <linux/magic.h>
#include <linux/random.h>
#include <linux/statfs.h>
#include <linux/writeback.h>
#include <net/net_namespace.h>

#include "wappa.h"

#define DRAIN_TIMEOUT (30 * HZ)

static int wappa_sync_fs(struct super_block *sb, int wait)
{
	return wait ? wappa_call_mount(wappa_sb(sb), WAPPA_SYNC, NULL) : 0;
}

/* A successor must hear of the freeze too, either here or from its recovery. */
static int wappa_freeze_fs(struct super_block *sb)
{
	struct wappa_mount *mount = wappa_sb(sb);
	u32 recoveries;
	int err;

	do {
		recoveries = wappa_recoveries(mount);
		err = wappa_call_mount(mount, WAPPA_SETTLE, NULL);
		WRITE_ONCE(mount->is_frozen, !err);
	} while (!err && !wappa_is_unrecovered(mount, recoveries));
	return err;
}

/* A mount that has failed must thaw too. */
static int wappa_unfreeze_fs(struct super_block *sb)
{
	WRITE_ONCE(wappa_sb(sb)->is_frozen, false);
	wappa_call_mount(wappa_sb(sb), WAPPA_THAW, NULL);
	return 0;
}

static int wappa_write_inode(struct inode *inode, struct writeback_control *wbc)
{
	return wappa_store_times(inode);
}

/*
 * fusermount lets a user mount only on the types in a list of its own. Other programs would treat a
 * mount specially if it had one of those types. So only fusermount is given one: FUSE's, which the
 * same volume has under a server.
 */
static long type_for_caller(struct super_block *sb)
{
	return str_has_prefix(current->comm, "fusermount") ? FUSE_SUPER_MAGIC : sb->s_magic;
}

static int wappa_statfs(struct dentry *dentry, struct kstatfs *stat)
{
	struct super_block *sb = dentry->d_sb;
	struct wappa_statfs usage;
	int err = wappa_call_mount(wappa_sb(sb), WAPPA_STATFS, &usage);

	if (err)
		return err;
	stat->f_type = type_for_caller(sb);
	stat->f_bsize = sb->s_blocksize;
	stat->f_blocks = usage.blocks;
	stat->f_bfree = usage.blocks_free;
	stat->f_bavail = usage.blocks_available;
	stat->f_files = usage.files;
	stat->f_ffree = usage.files_free;
	stat->f_namelen = NAME_MAX;
	stat->f_fsid = uuid_is_null(&sb->s_uuid) ? u64_to_fsid(huge_encode_dev(sb->s_dev)) :
						   uuid_to_fsid(sb->s_uuid.b);
	return 0;
}

/* Stops all writing, as a power cut would. */
void wappa_shut_down(struct super_block *sb)
{
	struct wappa_mount *mount = wappa_sb(sb);

	if (xchg(&mount->shut_down, true))
		return;
	wappa_call_mount(mount, WAPPA_SHUTDOWN, NULL);
	wappa_printk(mount, KERN_WARNING, "shut down; unmount it");
}

/*
 * For a write that found no space. Writeback turns reservations into blocks, which may be fewer,
 * and a commit lets freed blocks be used again. The caller holds no folio.
 */
void wappa_make_room(struct super_block *sb)
{
	/* A freeze or a remount holds this lock while it waits for writers. */
	if (!down_read_trylock(&sb->s_umount))
		return;
	sync_inodes_sb(sb);
	wappa_sync_fs(sb, true);
	up_read(&sb->s_umount);
}

static unsigned long shrink(struct shrinker *shrinker, u64 pages)
{
	long left = wappa_call_mount(shrinker->private_data, WAPPA_SHRINK, &pages);

	return max(left, 0L);
}

/* Without __GFP_FS, the thread may be deep in a file system already, and short of stack. */
static unsigned long count_cache(struct shrinker *shrinker, struct shrink_control *control)
{
	return control->gfp_mask & __GFP_FS ? shrink(shrinker, 0) : 0;
}

static unsigned long scan_cache(struct shrinker *shrinker, struct shrink_control *control)
{
	unsigned long before = count_cache(shrinker, control);

	if (!before)
		return SHRINK_STOP;
	return before - min(before, shrink(shrinker, control->nr_to_scan));
}

static int add_shrinker(struct wappa_mount *mount)
{
	mount->shrinker = shrinker_alloc(0, "wappa:%s", mount->sb->s_id);
	if (!mount->shrinker)
		return -ENOMEM;
	mount->shrinker->count_objects = count_cache;
	mount->shrinker->scan_objects = scan_cache;
	mount->shrinker->private_data = mount;
	shrinker_register(mount->shrinker);
	return 0;
}

static void wappa_put_super(struct super_block *sb)
{
	struct wappa_mount *mount = wappa_sb(sb);

	wappa_status_remove(mount);
	shrinker_free(mount->shrinker);
	wappa_end_instance(mount);
	/* The device's own cache has not seen what the mount wrote. */
	if (sb->s_bdev)
		invalidate_bdev(sb->s_bdev);
}

static const struct super_operations operations = {
	.alloc_inode = wappa_alloc_inode,
	.free_inode = wappa_free_inode,
	.write_inode = wappa_write_inode,
	.evict_inode = wappa_evict_inode,
	.put_super = wappa_put_super,
	.sync_fs = wappa_sync_fs,
	.freeze_fs = wappa_freeze_fs,
	.unfreeze_fs = wappa_unfreeze_fs,
	.statfs = wappa_statfs,
	.show_options = wappa_show_options,
	.shutdown = wappa_shut_down,
};

/* Whatever this leaves, even if it fails, wappa_kill_sb() frees. */
static int new_mount(struct super_block *sb, struct fs_context *fc)
{
	struct wappa_mount *mount = kzalloc(sizeof(*mount), GFP_KERNEL);
	struct wappa_mount_params *params = fc->fs_private;
	struct wappa_provider *provider;

	if (!mount)
		return -ENOMEM;
	sb->s_fs_info = mount;
	mount->sb = sb;
	mount->net = get_net(fc->net_ns);
	mount->read_only = sb_rdonly(sb);
	atomic64_set(&mount->version_floor, ktime_get_real_ns());
	spin_lock_init(&mount->lock);
	mutex_init(&mount->control);
	mutex_init(&mount->maintenance);
	mutex_init(&mount->starved_lock);
	init_rwsem(&mount->names);
	wappa_reports_init(&mount->reports);
	INIT_LIST_HEAD(&mount->invalidations);
	INIT_WORK(&mount->invalidator, wappa_invalidate_queued);
	INIT_WORK(&mount->reaper, wappa_reap);
	ratelimit_state_init(&mount->log_limit, 5 * HZ, 50);
	get_random_bytes(&mount->lock_owner_key, sizeof(mount->lock_owner_key));
	init_waitqueue_head(&mount->lock_waiters);
	init_waitqueue_head(&mount->pollers);
	for (int i = 0; i < ARRAY_SIZE(mount->sleepers); i++)
		init_waitqueue_head(&mount->sleepers[i]);

	if (!sb->s_bdev)
		snprintf(sb->s_id, sizeof(sb->s_id), "%u:%u", MAJOR(sb->s_dev), MINOR(sb->s_dev));
	provider = wappa_provider_get(sb->s_type);
	if (!provider)
		return -ENODEV;
	mount->lacks = provider->description.lacks;
	mount->instance = wappa_instance_new(mount, provider);
	mount->lasting_heap = wappa_heap_new();
	mount->source = kstrdup(fc->source ?: "", GFP_KERNEL);
	mount->completions = alloc_workqueue("wappa/%s", WQ_MEM_RECLAIM | WQ_PERCPU, 0, sb->s_id);
	mount->outside = alloc_percpu(struct wappa_outside_waits);
	if (!mount->instance || !mount->lasting_heap || !mount->source || !mount->completions ||
	    !mount->outside)
		return -ENOMEM;
	if (params->standby != WAPPA_STANDBY_OFF && !(mount->journal = wappa_journal_new(mount)))
		return -ENOMEM;
	return wappa_latencies_init(&mount->latencies) ?: wappa_gate_init(&mount->gate) ?:
	       (sb->s_bdev ? sync_blockdev(sb->s_bdev) : super_setup_bdi(sb));
}

static int start_instance(struct wappa_mount *mount, struct fs_context *fc, bool *recovers)
{
	struct block_device *bdev = mount->sb->s_bdev;
	struct wappa_mount_params *params = fc->fs_private;
	struct wappa_recoverable_start offered = {};
	struct wappa_start *start = &offered.start;
	u32 block_bytes;
	int err;

	wappa_describe_mount(mount, start);
	wappa_offer_recovery(mount, &offered);
	err = wappa_call_with_settings(fc, mount, WAPPA_INIT, &start->settings);
	if (err)
		return err;
	mount->instance->rust = start->instance;
	mount->config = start->config;
	block_bytes = start->config.block_bytes;
	if (!is_power_of_2(block_bytes) || block_bytes < SECTOR_SIZE || block_bytes > PAGE_SIZE)
		return wappa_refuse(fc, mount, -EINVAL,
				    "block_bytes must be a power of two from 512 to 4096");
	if (start->config.mapped && (!bdev || start->sector_bytes > block_bytes))
		return wappa_refuse(fc, mount, -EINVAL,
				    "it needs a device whose sectors are no larger than its blocks");
	*recovers = offered.offer.is_taken;
	mount->instance->has_shadow = offered.offer.is_taken & WAPPA_HAS_SHADOW;
	if (!*recovers && params->standby == WAPPA_STANDBY_ON)
		return wappa_refuse(fc, mount, -EINVAL,
				    "this file system cannot be recovered; leave out standby=on");
	return 0;
}

static void configure(struct super_block *sb, const struct wappa_config *config)
{
	sb->s_op = &operations;
	sb->s_magic = config->magic;
	sb->s_blocksize = config->block_bytes;
	sb->s_blocksize_bits = ilog2(config->block_bytes);
	/* The end of the largest folio must fit into a loff_t. */
	sb->s_maxbytes = min_t(u64, config->max_file_bytes, round_down(MAX_LFS_FILESIZE, PMD_SIZE));
	sb->s_time_gran = 1;
	sb->s_time_min = config->min_seconds;
	sb->s_time_max = config->max_seconds;
	if (memchr_inv(config->uuid, 0, sizeof(config->uuid)))
		super_set_uuid(sb, config->uuid, sizeof(config->uuid));
	if (config->mapped)
		sb->s_iflags |= SB_I_CGROUPWB;
	if (wappa_has(sb, WAPPA_FEATURE_XATTRS)) {
		sb->s_xattr = wappa_xattr_handlers;
		sb->s_flags |= SB_POSIXACL;
	}
	if (wappa_has(sb, WAPPA_FEATURE_EXPORT))
		sb->s_export_op = &wappa_export_operations;
	/* Changes that the host does not see cannot be counted, so there NFS goes by ctime. */
	if (wappa_has(sb, WAPPA_FEATURE_EXPORT) && !wappa_attrs_expire(sb))
		sb->s_flags |= SB_I_VERSION;
	else
		sb->s_flags &= ~SB_I_VERSION;
	if (config->entry_lifetime_ns != WAPPA_FOREVER)
		set_default_d_op(sb, &wappa_expiring_dentry_operations);
	if (wappa_has(sb, WAPPA_FEATURE_OWN_TIMES))
		sb->s_flags |= SB_NOATIME;
	/* This lets the VFS remember that a file has no privileges for a write to clear. */
	if (wappa_attrs_expire(sb) && !wappa_has(sb, WAPPA_FEATURE_BACKING_FILES))
		sb->s_flags &= ~SB_NOSEC;
	else
		sb->s_flags |= SB_NOSEC;
}

/*
 * A file system can neither see nor set the flags of a mount, and mount(8) does not pass on suid and
 * dev. The superblock has its own nodev. For nosuid, wappa_open() checks the mount.
 */
static void restrict_untrusted(struct super_block *sb, const struct wappa_mount_params *params)
{
	wappa_sb(sb)->needs_nosuid = !params->suid;
	if (!params->dev)
		sb->s_iflags |= SB_I_NODEV;
}

static int add_root(struct super_block *sb, struct fs_context *fc)
{
	struct inode *root = wappa_iget(sb, WAPPA_ROOT_INO);

	if (!IS_ERR(root) && !S_ISDIR(root->i_mode)) {
		iput(root);
		root = ERR_PTR(-EUCLEAN);
	}
	if (IS_ERR(root))
		return wappa_refuse(fc, wappa_sb(sb), PTR_ERR(root),
				    "cannot read the root directory; run fsck");
	sb->s_root = d_make_root(root);
	return sb->s_root ? 0 : -ENOMEM;
}

int wappa_fill_super(struct super_block *sb, struct fs_context *fc)
{
	struct wappa_mount_params *params = fc->fs_private;
	struct wappa_mount *mount;
	int err = new_mount(sb, fc);
	bool recovers = false;

	if (err)
		return err;
	mount = wappa_sb(sb);
	err = params->trace ? wappa_trace_start(mount, params->trace) : 0;
	err = err ?: wappa_key_copy(&mount->key, &params->key);
	err = err ?: wappa_tail_load(mount, fc, params->image);
	err = err ?: wappa_backing_open(mount, fc);
	err = err ?: start_instance(mount, fc, &recovers);
	if (!err) {
		configure(sb, &mount->config);
		if (wappa_lacks(sb, WAPPA_LACKS_TRUST))
			restrict_untrusted(sb, params);
		wappa_keep_options(fc, mount);
		err = recovers ? wappa_enable_recovery(mount) : 0;
		err = err ?: add_shrinker(mount) ?: wappa_status_add(mount) ?: add_root(sb, fc);
	}
	/* The VFS calls put_super only for a mount that has a root. */
	if (err) {
		wappa_stop_invalidating(mount);
		wappa_put_super(sb);
	}
	return err;
}

/* The API guarantees that no change overlaps a remount. The file system's workers keep running. */
static int remount_exclusive(struct wappa_mount *mount, struct fs_context *fc, bool read_only)
{
	struct wappa_settings settings = { .read_only = read_only };
	bool was_read_only = mount->read_only;
	int err;

	if (wappa_gate_close(&mount->gate, WAPPA_CALLS, DRAIN_TIMEOUT) ||
	    wappa_gate_close(&mount->gate, WAPPA_COMPLETIONS, DRAIN_TIMEOUT))
		return wappa_refuse(fc, mount, -EBUSY, "a call is taking too long; try again");
	WRITE_ONCE(mount->read_only, was_read_only && read_only);
	err = wappa_call_with_settings(fc, mount, WAPPA_REMOUNT, &settings);
	WRITE_ONCE(mount->read_only, err ? was_read_only : read_only);
	return err;
}

int wappa_reconfigure(struct fs_context *fc)
{
	struct super_block *sb = fc->root->d_sb;
	struct wappa_mount_params *params = fc->fs_private;
	struct wappa_mount *mount = wappa_sb(sb);
	bool read_only = (fc->sb_flags_mask & SB_RDONLY ? fc->sb_flags : sb->s_flags) & SB_RDONLY;
	int err;

	/* mount(2) would set or clear this by the option iversion. */
	fc->sb_flags_mask &= ~SB_I_VERSION;
	/* Going read-only is part of unmounting the root, and a mount that is down writes nothing. */
	if (wappa_is_down(sb) && read_only)
		return 0;
	if (!read_only && wappa_lacks(sb, WAPPA_LACKS_CHANGES))
		return wappa_refuse(fc, mount, -EROFS, "this file system cannot write; leave it read-only");
	if (params->standby && (params->standby == WAPPA_STANDBY_ON ? !mount->recovers : mount->recovers))
		return wappa_refuse(fc, mount, -EINVAL, "standby= cannot change while mounted; unmount first");
	err = sync_filesystem(sb);
	if (err && !read_only)
		return err;
	for (int tries = 0; tries < WAPPA_MAX_PANICS; tries++) {
		wappa_gate_wait_while_held(&mount->gate);
		guard(mutex)(&mount->control);
		err = remount_exclusive(mount, fc, read_only);
		wappa_gate_open(&mount->gate);
		if (!err)
			wappa_keep_options(fc, mount);
		if (!err || !wappa_gate_is_held(&mount->gate))
			break;
	}
	return err;
}

void wappa_kill_sb(struct super_block *sb)
{
	struct wappa_mount *mount = wappa_sb(sb);

	if (mount)
		wappa_stop_invalidating(mount);
	if (sb->s_type->fs_flags & FS_REQUIRES_DEV)
		kill_block_super(sb);
	else
		kill_anon_super(sb);
	if (!mount)
		return;
	if (mount->completions)
		destroy_workqueue(mount->completions);
	wappa_instance_free(mount->instance);
	wappa_journal_free(mount->journal);
	wappa_records_free(&mount->records);
	wappa_reports_free(&mount->reports);
	wappa_trace_finish(mount->trace);
	wappa_tail_free(mount->tail);
	wappa_backing_free(mount->backing);
	wappa_gate_free(&mount->gate);
	wappa_latencies_free(&mount->latencies);
	free_percpu(mount->lasting_heap);
	free_percpu(mount->outside);
	put_net(mount->net);
	kfree(mount->source);
	wappa_key_free(&mount->key);
	kfree(mount->options);
	/* A path walk under RCU may still read the configuration. */
	kfree_rcu(mount, rcu);
}
