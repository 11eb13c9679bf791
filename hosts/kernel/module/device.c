// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The file system's own I/O to its device.
 *
 * Every bio has ended when a call returns, and the wait cannot be cut short, so no I/O refers to
 * the memory of a mount whose gate has drained.
 */

#include <linux/blkdev.h>
#include <linux/major.h>
#include <linux/module.h>
#include <linux/sched/task_stack.h>
#include <linux/vmalloc.h>

#include "wappa.h"

struct batch {
	struct block_device *bdev;
	blk_opf_t opf;
	atomic_t pending;
	blk_status_t status;
	struct completion done;
};

static void end_io(struct bio *bio)
{
	struct batch *batch = bio->bi_private;

	if (bio->bi_status)
		WRITE_ONCE(batch->status, bio->bi_status);
	bio_put(bio);
	if (atomic_dec_and_test(&batch->pending))
		complete(&batch->done);
}

/* Each page is a bounce buffer for the memory at its private address. */
static void end_bounced_io(struct bio *bio)
{
	struct bvec_iter_all iter;
	struct bio_vec *vec;

	bio_for_each_segment_all(vec, bio, iter) {
		if (bio_op(bio) == REQ_OP_READ && !bio->bi_status)
			memcpy_from_bvec((char *)page_private(vec->bv_page), vec);
		set_page_private(vec->bv_page, 0);
		__free_page(vec->bv_page);
	}
	end_io(bio);
}

static size_t add_bounced(struct bio *bio, void *data, size_t len)
{
	struct page *page = alloc_page(GFP_NOFS | __GFP_NOFAIL);

	len = min(len, PAGE_SIZE);
	set_page_private(page, (unsigned long)data);
	if (op_is_write(bio_op(bio)))
		memcpy(page_address(page), data, len);
	__bio_add_page(bio, page, len, 0);
	return len;
}

static size_t add_in_place(struct bio *bio, void *data, size_t len)
{
	struct page *page = is_vmalloc_addr(data) ? vmalloc_to_page(data) : virt_to_page(data);

	len = min(len, PAGE_SIZE - offset_in_page(data));
	__bio_add_page(bio, page, len, offset_in_page(data));
	return len;
}

/* Stacks and a module's constants are not for DMA. */
static bool usable_in_place(struct block_device *bdev, const void *data)
{
	if ((unsigned long)data & (bdev_dma_alignment(bdev) | (bdev_logical_block_size(bdev) - 1)))
		return false;
	return !object_is_on_stack(data) && (is_vmalloc_addr(data) || virt_addr_valid(data));
}

static void submit(struct batch *batch, const struct wappa_transfer *transfer, size_t len)
{
	bool in_place = usable_in_place(batch->bdev, transfer->data);
	size_t done = 0;

	while (done < len) {
		unsigned int pages = bio_max_segs(DIV_ROUND_UP(len - done, PAGE_SIZE) + 1);
		struct bio *bio = bio_alloc(batch->bdev, pages, batch->opf, GFP_NOFS);

		bio->bi_iter.bi_sector = (transfer->offset + done) >> SECTOR_SHIFT;
		bio->bi_private = batch;
		bio->bi_end_io = in_place ? end_io : end_bounced_io;
		while (done < len && pages--) {
			void *data = transfer->data + done;

			done += in_place ? add_in_place(bio, data, len - done) :
					   add_bounced(bio, data, len - done);
		}
		atomic_inc(&batch->pending);
		submit_bio(bio);
	}
}

static int check_range(struct wappa_mount *mount, u64 offset, u64 len)
{
	u32 sector_bytes = bdev_logical_block_size(mount->sb->s_bdev);
	u64 end = round_up(wappa_device_bytes(mount), sector_bytes);

	if ((offset | len) & (sector_bytes - 1))
		return -EINVAL;
	return offset > end || len > end - offset ? -EIO : 0;
}

static int prepare_to_write(struct wappa_mount *mount)
{
	struct wappa_instance *instance = wappa_current_frame()->instance;

	wappa_wait_for_resume();
	if (wappa_is_down(mount->sb))
		return -EIO;
	if (instance->is_shadow ? !mount->needs_checkpoint :
				  !wappa_is_serving(instance) && !instance->is_recovering)
		return -EROFS;
	return READ_ONCE(mount->read_only) ? -EROFS : 0;
}

static int note_write(struct wappa_mount *mount, int err)
{
	if (unlikely(err))
		WRITE_ONCE(mount->lost_a_write, true);
	return err ? -EIO : 0;
}

static int transfer_all(struct wappa_mount *mount, u32 direction,
			const struct wappa_transfer *transfers, size_t count)
{
	struct batch batch = { .bdev = mount->sb->s_bdev, .pending = ATOMIC_INIT(1) };
	bool reads = direction == WAPPA_IO_READ;
	int err = reads ? 0 : prepare_to_write(mount);
	struct blk_plug plug;

	for (size_t i = 0; i < count && !err; i++)
		err = check_range(mount, transfers[i].offset, transfers[i].len);
	if (err)
		return err;

	/* A caller waits for each of these bios, so writeback throttling must not delay them. */
	batch.opf = REQ_META | (reads ? REQ_OP_READ | REQ_PRIO : REQ_OP_WRITE | REQ_SYNC | REQ_IDLE);
	if (direction == WAPPA_IO_WRITE_THROUGH)
		batch.opf |= REQ_FUA;
	atomic_long_add(count, reads ? &mount->device_reads : &mount->device_writes);
	init_completion(&batch.done);
	wappa_begin_outside(mount);
	blk_start_plug(&plug);
	for (size_t i = 0; i < count; i++)
		submit(&batch, &transfers[i], wappa_device_share(mount, &transfers[i]));
	blk_finish_plug(&plug);
	if (!atomic_dec_and_test(&batch.pending))
		wait_for_completion_io(&batch.done);
	err = batch.status ? -EIO : 0;
	for (size_t i = 0; mount->tail && i < count && !err; i++) {
		if (reads)
			wappa_tail_read(mount, &transfers[i]);
		else
			err = wappa_tail_write(mount, &transfers[i], batch.opf & REQ_FUA);
	}
	wappa_end_outside(mount);
	err = reads ? err : note_write(mount, err);
	wappa_fault_point();
	return err;
}

/* Nothing tells whether a loop device's file has holes, so `wappa mount` gives nodiscard if not. */
static int describe(struct wappa_mount *mount, struct wappa_device_state *state)
{
	struct block_device *bdev = mount->sb->s_bdev;

	state->bytes = wappa_device_bytes(mount);
	state->is_sparse = MAJOR(bdev->bd_dev) == LOOP_MAJOR && bdev_max_discard_sectors(bdev);
	return 0;
}

int wappa_device_transfer(u32 direction, const struct wappa_transfer *transfers, size_t count)
{
	struct wappa_mount *mount = wappa_current_frame()->mount;

	return direction == WAPPA_IO_DESCRIBE ? describe(mount, transfers->data) :
						transfer_all(mount, direction, transfers, count);
}
EXPORT_SYMBOL_GPL(wappa_device_transfer);

int wappa_device_flush(void)
{
	struct wappa_mount *mount = wappa_current_frame()->mount;
	int err = prepare_to_write(mount);

	if (err)
		return err == -EROFS ? 0 : err;
	atomic_long_inc(&mount->device_flushes);
	wappa_begin_outside(mount);
	err = note_write(mount, blkdev_issue_flush(mount->sb->s_bdev));
	wappa_end_outside(mount);
	wappa_fault_point();
	return err;
}
EXPORT_SYMBOL_GPL(wappa_device_flush);

int wappa_device_discard(u64 offset, u64 len)
{
	struct wappa_mount *mount = wappa_current_frame()->mount;
	struct wappa_transfer range = { .offset = offset, .len = len };
	struct block_device *bdev = mount->sb->s_bdev;
	int err;

	if (!bdev_max_discard_sectors(bdev))
		return -EOPNOTSUPP;
	wappa_begin_outside(mount);
	err = prepare_to_write(mount) ?: check_range(mount, offset, len) ?:
	      blkdev_issue_discard(bdev, offset >> SECTOR_SHIFT,
				   wappa_device_share(mount, &range) >> SECTOR_SHIFT, GFP_NOFS);
	wappa_end_outside(mount);
	return err;
}
EXPORT_SYMBOL_GPL(wappa_device_discard);
