/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the files about backing directories share. */
#ifndef WAPPA_BACKING_H
#define WAPPA_BACKING_H

#include <linux/xarray.h>

#include "wappa.h"

struct wappa_directory {
	struct vfsmount *mnt;		/* a private copy, with nothing mounted below it */
	dev_t dev;			/* the root's, as is the next */
	u64 root_ino;
	struct xarray dentries;		/* a reference to each inode in use, by its number */
};

struct wappa_backing {
	const struct cred *cred;	/* the mounter's */
	unsigned int count;
	struct wappa_directory directories[];
};

/* backing_inodes.c */
u64 wappa_backing_number(const struct wappa_directory *dir, u64 ino);
int wappa_backing_find(struct wappa_directory *dir, u64 ino, struct path *path);
int wappa_backing_may_open(const struct path *path, unsigned int flags);
int wappa_backing_getattr(struct wappa_directory *dir, struct dentry *dentry, struct wappa_attr *attr);
int wappa_backing_enter(struct wappa_directory *dir, struct dentry *dentry, struct wappa_attr *attr);

/* backing_names.c */
long wappa_backing_name_call(struct wappa_directory *dir, const struct path *path, u32 op,
			     void *args);

#endif
