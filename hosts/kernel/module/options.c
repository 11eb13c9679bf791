// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Passing mount options to the file system, and its error messages back to the user.
 *
 * The VFS takes the options that it knows, such as ro and sync. The rest are joined with commas,
 * and the file system parses them.
 */

#include <linux/file.h>
#include <linux/fs_context.h>
#include <linux/fs_parser.h>
#include <linux/seq_file.h>

#include "wappa.h"

static int append(char **options, const char *name, int name_len, const char *value)
{
	char *longer = kasprintf(GFP_KERNEL, "%s%s%.*s%s%s", *options ?: "", *options ? "," : "",
				 name_len, name, value ? "=" : "", value ?: "");

	if (!longer)
		return -ENOMEM;
	kfree(*options);
	*options = longer;
	return 0;
}

static int take_trace(struct fs_context *fc, struct file *file)
{
	struct wappa_mount_params *params = fc->fs_private;

	if (fc->purpose != FS_CONTEXT_FOR_MOUNT || params->trace)
		return invalfc(fc, "a mount is recorded once, from its start");
	if (!S_ISREG(file_inode(file)->i_mode) || !(file->f_mode & FMODE_WRITE) ||
	    !(file->f_flags & O_APPEND))
		return invalfc(fc, "the trace must be a regular file that is open for appending");
	params->trace = get_file(file);
	return 0;
}

static int take_image(struct fs_context *fc, struct file *file)
{
	struct wappa_mount_params *params = fc->fs_private;

	if (fc->purpose != FS_CONTEXT_FOR_MOUNT || params->image)
		return invalfc(fc, "a mount has one image, from its start");
	if (!S_ISREG(file_inode(file)->i_mode) || !(file->f_mode & FMODE_READ))
		return invalfc(fc, "the image must be a regular file that is open for reading");
	params->image = get_file(file);
	return 0;
}

static int take_standby(struct fs_context *fc, const char *value)
{
	struct wappa_mount_params *params = fc->fs_private;

	if (!value || (strcmp(value, "on") && strcmp(value, "off")))
		return invalfc(fc, "in the kernel, mount option standby takes on or off");
	params->standby = strcmp(value, "on") ? WAPPA_STANDBY_OFF : WAPPA_STANDBY_ON;
	return 0;
}

static int parse_param(struct fs_context *fc, struct fs_parameter *param)
{
	struct wappa_mount_params *params = fc->fs_private;
	const char *value = param->type == fs_value_is_string ? param->string : NULL;

	if (!strcmp(param->key, "source"))
		return -ENOPARAM;
	if (!strcmp(param->key, "record") && param->type == fs_value_is_file)
		return take_trace(fc, param->file);
	if (!strcmp(param->key, "image") && param->type == fs_value_is_file)
		return take_image(fc, param->file);
	if (!strcmp(param->key, "suid") && param->type == fs_value_is_flag) {
		params->suid = true;
		return 0;
	}
	if (!strcmp(param->key, "dev") && param->type == fs_value_is_flag) {
		params->dev = true;
		return 0;
	}
	if (!strcmp(param->key, "standby"))
		return take_standby(fc, value);
	if (!value && param->type != fs_value_is_flag)
		return invalfc(fc, "give the mount option %s as text", param->key);
	if (strpbrk(param->key, ",=") || (value && strchr(value, ',')))
		return invalfc(fc, "the mount option %s holds a comma; leave it out", param->key);
	if (wappa_string(params->options).len > PAGE_SIZE)
		return invalfc(fc, "the mount options are too long; give fewer");
	if (!strcmp(param->key, "keyfile") && fc->purpose == FS_CONTEXT_FOR_MOUNT) {
		int err = wappa_key_read(fc, value ?: "", &params->key);

		if (err)
			return err;
	}
	return append(&params->options, param->key, strlen(param->key), value);
}

static int get_tree(struct fs_context *fc)
{
	struct wappa_mount_params *params = fc->fs_private;
	struct super_block *sb;
	int err;

	if (wappa_type_is_read_only(fc->fs_type))
		fc->sb_flags |= SB_RDONLY;
	if (!(fc->fs_type->fs_flags & FS_REQUIRES_DEV))
		return get_tree_nodev(fc, wappa_fill_super);
	err = get_tree_bdev(fc, wappa_fill_super);
	if (err)
		return err;
	/* A second mount of a device shares the first one's superblock, with no call to Rust. */
	sb = fc->root->d_sb;
	if (wappa_key_equals(&wappa_sb(sb)->key, &params->key))
		return 0;
	dput(fc->root);
	fc->root = NULL;
	deactivate_locked_super(sb);
	return invalfc(fc, "the device is mounted with another key; give the same keyfile=");
}

static void free_context(struct fs_context *fc)
{
	struct wappa_mount_params *params = fc->fs_private;

	if (params->trace)
		fput(params->trace);
	if (params->image)
		fput(params->image);
	kfree(params->options);
	wappa_key_free(&params->key);
	kfree(params);
}

int wappa_init_fs_context(struct fs_context *fc)
{
	static const struct fs_context_operations operations = {
		.parse_param = parse_param,
		.get_tree = get_tree,
		.reconfigure = wappa_reconfigure,
		.free = free_context,
	};

	fc->fs_private = kzalloc(sizeof(struct wappa_mount_params), GFP_KERNEL);
	if (!fc->fs_private)
		return -ENOMEM;
	fc->ops = &operations;
	return 0;
}

/* Reports an error in the kernel's log, and through the fs_context if there is one. */
int wappa_refuse(struct fs_context *fc, struct wappa_mount *mount, int err, const char *reason)
{
	wappa_printk(mount, KERN_ERR, "%s", reason);
	if (fc->log.log)
		errorfc(fc, "%s", reason);
	return err;
}

/* Makes a call whose arguments begin with the settings, which are filled in here. */
long wappa_call_with_settings(struct fs_context *fc, struct wappa_mount *mount, enum wappa_op op,
			      struct wappa_settings *settings)
{
	char *message __free(kfree) = kzalloc(WAPPA_MESSAGE_BYTES, GFP_KERNEL);
	struct wappa_mount_params *params = fc->fs_private;
	long err;

	if (!message)
		return -ENOMEM;
	settings->options = wappa_string(params->options);
	settings->message = (struct wappa_buffer){ message, WAPPA_MESSAGE_BYTES - 1 };
	err = wappa_call_mount(mount, op, settings);
	if (err)
		wappa_refuse(fc, mount, err,
			     *message ? message : "the file system has failed; see the kernel's log");
	return err;
}

static const char *next_option(const char *option)
{
	const char *comma = strchr(option, ',');

	return comma ? comma + 1 : NULL;
}

static bool is_given(const char *options, const char *option)
{
	size_t len = strcspn(option, ",=");

	for (; options; options = next_option(options))
		if (strcspn(options, ",=") == len && !memcmp(options, option, len))
			return true;
	return false;
}

/* Notes the accepted options for /proc/mounts, with the earlier ones that they do not replace. */
void wappa_keep_options(struct fs_context *fc, struct wappa_mount *mount)
{
	struct wappa_mount_params *params = fc->fs_private;
	char *options = params->options;

	params->options = NULL;
	for (const char *old = mount->options; old; old = next_option(old))
		if (!is_given(options, old) && append(&options, old, strcspn(old, ","), NULL))
			break;
	scoped_guard(spinlock, &mount->lock)
		swap(mount->options, options);
	kfree(options);
}

int wappa_show_options(struct seq_file *seq, struct dentry *root)
{
	struct wappa_mount *mount = wappa_sb(root->d_sb);

	guard(spinlock)(&mount->lock);
	if (!mount->journal)
		seq_puts(seq, ",standby=off");
	if (mount->options) {
		seq_putc(seq, ',');
		seq_escape(seq, mount->options, " \t\n\\");
	}
	return 0;
}
