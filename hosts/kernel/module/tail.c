// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The end of a device whose size is not a whole number of blocks.
 *
 * A loop device leaves out its file's last, partial sector. So whoever mounts also passes that file,
 * and the host serves the sector from a copy in memory. The copy is of the whole last page, since
 * iomap cannot read a block that reaches past the device either.
 */

#include <linux/blkdev.h>
#include <linux/file.h>
#include <linux/fs_context.h>
#include <linux/sched/mm.h>

#include "wappa.h"

struct wappa_tail {
	struct file *image;		/* if there is a partial sector */
	u64 start;			/* of the page */
	u64 sectors_end, end;		/* of the device and of the image */
	char *page;
};

struct image_write {
	struct work_struct work;
	struct completion done;
	struct wappa_tail *tail;
	const void *data;
	ssize_t written;
};

static int read_sectors(struct wappa_tail *tail, struct block_device *bdev)
{
	struct folio *folio;

	if (tail->sectors_end == tail->start)
		return 0;
	folio = read_mapping_folio(bdev->bd_mapping, tail->start >> PAGE_SHIFT, NULL);
	if (IS_ERR(folio))
		return PTR_ERR(folio);
	memcpy_from_folio(tail->page, folio, offset_in_folio(folio, tail->start),
			  tail->sectors_end - tail->start);
	folio_put(folio);
	return 0;
}

static int read_rest(struct wappa_tail *tail)
{
	ssize_t len = tail->end - tail->sectors_end;
	loff_t pos = tail->sectors_end;

	return !len || kernel_read(tail->image, tail->page + (pos - tail->start), len, &pos) == len ?
	       0 : -EIO;
}

int wappa_tail_load(struct wappa_mount *mount, struct fs_context *fc, struct file *image)
{
	struct block_device *bdev = mount->sb->s_bdev;
	u64 sectors_end = bdev ? bdev_nr_bytes(bdev) : 0;
	u64 end = image ? i_size_read(file_inode(image)) : sectors_end;
	struct wappa_tail *tail;
	int err;

	if (image && (!bdev || bdev_logical_block_size(bdev) != SECTOR_SIZE ||
		      end - sectors_end >= SECTOR_SIZE))
		return wappa_refuse(fc, mount, -EINVAL, "the image does not fit the device");
	if (PAGE_ALIGNED(end))
		return 0;
	tail = mount->tail = kzalloc(sizeof(*tail), GFP_KERNEL);
	if (!tail)
		return -ENOMEM;
	*tail = (struct wappa_tail){
		.image = end > sectors_end ? get_file(image) : NULL,
		.start = round_down(end, PAGE_SIZE), .sectors_end = sectors_end, .end = end,
		.page = (char *)get_zeroed_page(GFP_KERNEL),
	};
	if (!tail->page)
		return -ENOMEM;
	err = read_sectors(tail, bdev) ?: read_rest(tail);
	if (err && tail->image)
		return wappa_refuse(fc, mount, err, "cannot read the end of the image");
	/* A bad sector there matters only to a file that lies in it. */
	if (err)
		wappa_tail_free(xchg(&mount->tail, NULL));
	return 0;
}

void wappa_tail_free(struct wappa_tail *tail)
{
	if (!tail)
		return;
	if (tail->image)
		fput(tail->image);
	free_page((unsigned long)tail->page);
	kfree(tail);
}

/* The size that the file system sees. */
u64 wappa_device_bytes(struct wappa_mount *mount)
{
	return mount->tail && mount->tail->image ? mount->tail->end : bdev_nr_bytes(mount->sb->s_bdev);
}

/* How much of a transfer the device itself can take. The rest is the partial sector. */
size_t wappa_device_share(struct wappa_mount *mount, const struct wappa_transfer *transfer)
{
	struct wappa_tail *tail = mount->tail;

	if (likely(!tail || !tail->image) || transfer->offset + transfer->len <= tail->sectors_end)
		return transfer->len;
	return tail->sectors_end - min(transfer->offset, tail->sectors_end);
}

void wappa_tail_read(struct wappa_mount *mount, const struct wappa_transfer *transfer)
{
	struct wappa_tail *tail = mount->tail;
	size_t share = wappa_device_share(mount, transfer);

	memcpy(transfer->data + share, tail->page + (tail->sectors_end - tail->start),
	       transfer->len - share);
}

static void write_image(struct work_struct *work)
{
	struct image_write *write = container_of(work, struct image_write, work);
	unsigned int allocation_scope = memalloc_noio_save();
	loff_t pos = write->tail->sectors_end;

	write->written = kernel_write(write->tail->image, write->data, write->tail->end - pos, &pos);
	memalloc_noio_restore(allocation_scope);
	complete(&write->done);
}

/* Another file system cannot run on a thread that is in ours, so a work item does this write. */
static int write_partial_sector(struct wappa_tail *tail, const void *sector)
{
	struct image_write write = { .tail = tail, .data = sector };
	ssize_t len = tail->end - tail->sectors_end;

	if (!(tail->image->f_mode & FMODE_WRITE) || memchr_inv(sector + len, 0, SECTOR_SIZE - len))
		return -EIO;
	init_completion(&write.done);
	INIT_WORK_ONSTACK(&write.work, write_image);
	queue_work(system_long_wq, &write.work);
	wait_for_completion_io(&write.done);
	destroy_work_on_stack(&write.work);
	return write.written == len ? 0 : -EIO;
}

/* Finishes a write whose share the device has taken. A flush of the loop device covers the rest. */
int wappa_tail_write(struct wappa_mount *mount, const struct wappa_transfer *transfer, bool durably)
{
	struct wappa_tail *tail = mount->tail;
	size_t share = wappa_device_share(mount, transfer);
	u64 first = max(transfer->offset, tail->start);
	u64 end = min(transfer->offset + transfer->len, tail->end);

	if (share < transfer->len && (write_partial_sector(tail, transfer->data + share) ||
				      (durably && blkdev_issue_flush(mount->sb->s_bdev))))
		return -EIO;
	if (first < end)
		memcpy(tail->page + (first - tail->start), transfer->data + (first - transfer->offset),
		       end - first);
	return 0;
}

/*
 * For a read of a mapping whose last block reaches past the device. That block becomes inline data,
 * which iomap takes only at the end of a file.
 */
int wappa_tail_map(struct inode *inode, loff_t pos, struct iomap *iomap)
{
	struct wappa_tail *tail = wappa_sb(inode->i_sb)->tail;
	u64 before = iomap->length - i_blocksize(inode);
	u64 address = iomap->addr + before;
	loff_t rest;

	if (pos < iomap->offset + before) {
		iomap->length = before;
		return 0;
	}
	iomap->offset += before;
	iomap->length -= before;
	rest = i_size_read(inode) - iomap->offset;
	if (!tail || address - tail->start >= PAGE_SIZE || rest > (loff_t)iomap->length)
		return -EIO;
	iomap->type = rest > 0 ? IOMAP_INLINE : IOMAP_HOLE;
	iomap->addr = IOMAP_NULL_ADDR;
	iomap->inline_data = tail->page + (address - tail->start);
	return 0;
}
