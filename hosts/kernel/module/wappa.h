/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The host's mounts and inodes, and what its files offer each other.
 *
 * Locks are taken in this order:
 *
 *   i_rwsem, invalidate_lock, a folio's lock or wappa_inode.attr_lock, wappa_mount.names,
 *   a range of a file, the gate, Rust's own
 *   s_umount, wappa_mount.control, the gate
 *
 * Inside the gate a thread touches no user memory, waits for no folio and reclaims from no file
 * system, so whoever is inside can always leave.
 */
#ifndef WAPPA_H
#define WAPPA_H

#include <linux/fs.h>
#include <linux/kobject.h>
#include <linux/pagemap.h>
#include <linux/siphash.h>

#include "abi.h"
#include "compat.h"

#define WAPPA_ROOT_INO 1
#define WAPPA_SLEEPER_BITS 5
#define WAPPA_MESSAGE_BYTES 512
/* A call that has panicked so often fails. */
#define WAPPA_MAX_PANICS 2

/* What `wappa upgrade` sends, to any file of the mount. tools/cli/src/upgrade.rs mirrors it. */
struct wappa_upgrade {
	char module[64];
	u64 timeout_ms;
	u64 started_ns, pause_ns;	/* results, as is the next */
	char message[WAPPA_MESSAGE_BYTES];
};

#define WAPPA_IOC_UPGRADE _IOWR(0xb9, 0x57, struct wappa_upgrade)
/* What `wappa tune` and `wappa scrub` send. The first returns 1 if the format has changed. */
#define WAPPA_IOC_TUNE _IOWR(0xb9, 0x58, char[4096])
#define WAPPA_IOC_SCRUB _IOWR(0xb9, 0x59, char[4096])
/* What `wappa subvolume` sends for a change. */
#define WAPPA_IOC_CHANGE_SUBVOLUME _IOW(0xb9, 0x5a, char[4096])

/* The kinds of thread that pass the gate. Each stage can be closed separately. */
enum wappa_stage {
	WAPPA_CALLS,
	WAPPA_BACKGROUND,	/* workers, except while they idle */
	WAPPA_COMPLETIONS,
	WAPPA_CONTROL,		/* the thread that has closed the other stages */
	WAPPA_STAGES,
};

enum {
	WAPPA_SEALED = WAPPA_STAGES,	/* all stages, for good */
	WAPPA_HELD,		/* all but the last, from a panic until it has been recovered from */
};

struct wappa_gate {
	struct wappa_gate_counts __percpu *counts;
	unsigned long closed;	/* a bit for each stage, and the two below */
	wait_queue_head_t changed;
};

struct wappa_outside_waits {
	unsigned long begun, ended;
};

struct wappa_tally {
	u64 calls, next_sample;
};

struct wappa_latencies {
	struct wappa_tally __percpu *tallies;
	struct wappa_histogram __percpu *histograms;
	struct wappa_latency_file *files;
};

struct wappa_reports {
	struct mutex lock;		/* guards all but the last; it may be taken inside the gate */
	struct wappa_report *open;	/* or NULL */
	struct wappa_instance *writer;	/* the successor that may add to it */
	const struct wappa_attempts *culprit;	/* identifies the call that has panicked, if any */
	struct list_head finished, published;
	struct work_struct publisher;
};

/* The mount parameters collected so far, in fc->fs_private. */
struct wappa_mount_params {
	char *options;
	struct wappa_bytes key;
	struct file *trace;
	struct file *image;	/* behind the loop device */
	enum { WAPPA_STANDBY_UNSAID, WAPPA_STANDBY_ON, WAPPA_STANDBY_OFF } standby;
	bool suid, dev;		/* whether the options suid and dev were given */
};

/* A loaded module that serves a file system type. */
struct wappa_provider {
	struct list_head link;
	struct module *owner;
	wappa_rust_fn entry;
	struct file_system_type *type;
	struct wappa_description description;
};

/* One provider's code, running on one mount. */
struct wappa_instance {
	struct wappa_mount *mount;
	struct wappa_provider *provider;
	void *rust;
	struct wappa_heap __percpu *heap;
	struct list_head workers, sockets;	/* under the mount's lock */
	char *panic_message;		/* takes a panic's message until it serves */
	bool ended;			/* none of its code may run again */
	bool is_recovering;		/* it does not serve yet, but may write */
	bool has_shadow, is_shadow;
	bool has_panicked;		/* under the lock of the mount's reports */
	bool has_served;		/* a call has returned from it */
	struct wappa_heap __percpu *abandoned_pages;	/* to be freed with it, after a panic */
	struct work_struct retirer;
};

struct wappa_mount {
	struct rcu_head rcu;
	struct super_block *sb;
	struct wappa_instance *instance;	/* changes only while the gate is closed */
	struct mutex control;		/* held while closing the gate */
	struct mutex maintenance;	/* held while tuning, scrubbing or changing a subvolume */
	unsigned long upgrades;
	u64 last_pause_ns;
	struct wappa_trace *trace;	/* if it is recorded */
	struct wappa_tail *tail;	/* if the device ends inside a page */
	struct wappa_backing *backing;	/* if its source is a directory */
	char *source;
	struct net *net;		/* the mounter's */
	struct wappa_bytes key;
	struct wappa_config config;
	u32 lacks;			/* as the serving provider's description */
	struct wappa_gate gate;
	struct wappa_latencies latencies;
	struct wappa_heap __percpu *lasting_heap;	/* for memory that outlives an instance */
	bool needs_nosuid;		/* its programs run only through such a mount */
	bool read_only;			/* the device refuses writes */
	bool shut_down;
	bool has_mapped;		/* so the next is known */
	bool has_checksums;		/* it never loses them */
	bool lost_a_write;		/* of the file system's own, or a flush */
	atomic_t revocations;		/* of all inodes' mappings at once */
	struct workqueue_struct *completions;
	struct shrinker *shrinker;
	struct work_struct reaper;
	struct ratelimit_state log_limit;

	spinlock_t lock;		/* guards the next four */
	char *options;
	struct list_head invalidations;
	bool unmounting;
	bool recovers;			/* from a panic */
	struct work_struct invalidator;
	atomic_t subvolume_changes;	/* whose invalidations may still be queued */

	struct wappa_journal *journal;	/* unless standby=off was given */
	struct rb_root records;
	struct wappa_reports reports;
	struct workqueue_struct *recoverer_queue, *retirer_queue;
	struct work_struct recoverer;
	struct wappa_shadow_call *shadow_call;	/* for the recovery that is under way */
	bool needs_checkpoint;		/* likewise, from the shadow */
	bool has_worker_panicked;	/* and no call since */
	u32 recoveries, shadow_recoveries;
	unsigned int fruitless_panics;	/* in a row, with no call's end between them */
	u64 panicked_ns, last_recovery_ns;
	struct mutex starved_lock;	/* see wappa_begin_starved_write() */
	struct task_struct *starved_writer;	/* its holder */
	bool is_frozen;
	struct wappa_outside_waits __percpu *outside;
	atomic_t data_writes ____cacheline_aligned;	/* see wappa_begin_data_write() */

	struct rw_semaphore names;	/* see wappa_change_names() */
	atomic_long_t evictions;	/* of inodes that still have a name */
	atomic64_t version_floor;	/* see wappa_load_version() */
	atomic_long_t device_reads, device_writes, device_flushes;
	struct kobject *status_dir;
	struct kobj_attribute status;
	siphash_key_t lock_owner_key;
	wait_queue_head_t lock_waiters, pollers;
	wait_queue_head_t sleepers[1 << WAPPA_SLEEPER_BITS];
	const u32 *last_woken[1 << WAPPA_SLEEPER_BITS];	/* the word, for each of those */
};

/* The bits of wappa_inode.state. */
enum {
	WAPPA_REFERENCED,	/* eviction must send a forget */
	WAPPA_NO_XATTRS,	/* it is known to have none */
	WAPPA_SHARED_LOCKS,	/* it has been locked, and other machines may write it too */
	WAPPA_TAIL_ZEROED,	/* on the device, nothing stale follows the end of the file */
	WAPPA_DAMAGED,		/* a read has failed, so its folios are kept small */
};

/* An extent that the file system has returned, with the inode's counters at that time. */
struct wappa_cached_extent {
	struct wappa_extent extent;
	u32 op, sequence, revocations;
};

struct wappa_inode {
	struct inode vfs;
	unsigned long state;
	loff_t stored_size;		/* the file system's, which i_size may be ahead of */

	/* Held from a call that reads or changes attributes until the inode agrees with it. */
	struct mutex attr_lock;
	s64 stored_times[WAPPA_TIMES];	/* the file system's, which the inode's may be ahead of */
	s64 btime;
	s64 fetched_ctime;		/* see wappa_doubt_times() */
	u64 attr_expiry;		/* in jiffies */
	u32 flags;			/* of chattr */
	u32 blocks_sequence;		/* the sequence that i_blocks is right for */

	atomic_t sequence;		/* counts the calls that may have changed the file's space */
	atomic_t revocations;		/* those of them that did more than add to it */
	seqlock_t last_lock;
	struct wappa_cached_extent last;
	struct wappa_extent_cache *recent;	/* under last_lock; a direct open allocates it */

	struct wappa_syncer *syncer;	/* see wappa_checked_writepages() */
	struct rw_semaphore writeback_lock;	/* shared by writepages; a truncation excludes it */
	spinlock_t io_lock;		/* guards the syncer and the next three */
	u32 tickets;
	struct rb_root_cached ranges;	/* that are locked, or wait to be */
	struct list_head ioends;	/* finished writes, not yet reported */
	struct work_struct ioend_work;

	struct xarray reservations;	/* for reservations.c, as are the next two */
	struct wappa_inode *next_to_restore;
	u8 restore_panics;
};

/* A call that the shadow is to serve if it panics again. It lies on the caller's stack. */
struct wappa_shadow_call {
	struct wappa_request *request;
	const struct cred *cred;	/* the caller's, while a recovery has the call */
	struct completion ended;
	bool is_served;
	long result;
};

/* What has happened to one call so far. */
struct wappa_attempts {
	unsigned int panics;		/* its own */
	bool is_bound;			/* it is only for the instance that followed so many */
	u32 recoveries;
	bool is_void;			/* that instance is gone, and the call may not have ended */
	struct wappa_shadow_call *shadow_call;	/* or NULL */
	bool has_had_checkpoint;	/* from the shadow; one of its panics is then not counted */
};

struct wappa_range_lock {
	struct rb_node node;
	u64 first, last, subtree_last;
	u32 ticket;
	bool exclusive, has_waiters;
};

/* A read or a write of blocks that have checksums. */
struct wappa_io {
	struct wappa_range_lock range;
	struct inode *inode;
	struct bio *bio;
	struct bvec_iter iter;		/* all of the bio */
	loff_t pos;
	u32 len;
	int err;
	bool remaps;			/* a part of the write goes to blocks that hold no data yet */
	bool is_checked;		/* if not, it is a write that comes here only to be recovered */
	bool is_counted;		/* see wappa_begin_data_write() */
	struct wappa_attempts report;	/* of a write's end */
	struct completion *waiter;
	void (*done)(struct wappa_io *io, int err);
	void *owner;			/* for done */
	struct work_struct work;
	struct wappa_checksum checksums[];
};

/* The private of an iomap that reserves a block whose present bytes are inline. */
#define WAPPA_OVER_INLINE ((void *)1)

/* The private_data of a file with wappa_uncached_file_operations. Any other has its handle there. */
struct wappa_uncached_file {
	u64 handle;
	struct file *backing;		/* or NULL */
};

extern const struct file_operations wappa_uncached_file_operations;

static inline u64 wappa_handle(const struct file *file)
{
	if (unlikely(file->f_op == &wappa_uncached_file_operations))
		return ((struct wappa_uncached_file *)file->private_data)->handle;
	return (u64)file->private_data;
}

static inline struct wappa_mount *wappa_sb(const struct super_block *sb)
{
	return sb->s_fs_info;
}

static inline struct wappa_inode *wappa_i(struct inode *inode)
{
	return container_of(inode, struct wappa_inode, vfs);
}

static inline bool wappa_has(const struct super_block *sb, u32 feature)
{
	return wappa_sb(sb)->config.features & feature;
}

static inline bool wappa_lacks(const struct super_block *sb, u32 ability)
{
	return READ_ONCE(wappa_sb(sb)->lacks) & ability;
}

static inline bool wappa_is_mapped(const struct inode *inode)
{
	return wappa_sb(inode->i_sb)->config.mapped;
}

static inline bool wappa_has_checksums(const struct inode *inode)
{
	return READ_ONCE(wappa_sb(inode->i_sb)->has_checksums);
}

static inline bool wappa_attrs_expire(const struct super_block *sb)
{
	return wappa_sb(sb)->config.attr_lifetime_ns != WAPPA_FOREVER;
}

/*
 * A file system that keeps its own times may have stamped a change otherwise than the host. So stat
 * asks again unless the inode's ctime is the one that was last fetched, which this rules out.
 */
static inline void wappa_doubt_times(struct inode *inode)
{
	WRITE_ONCE(wappa_i(inode)->fetched_ctime, S64_MIN);
}

static inline bool wappa_has_failed(const struct wappa_mount *mount)
{
	return READ_ONCE(mount->gate.closed) & BIT(WAPPA_SEALED);
}

static inline bool wappa_gate_is_held(const struct wappa_gate *gate)
{
	return test_bit_acquire(WAPPA_HELD, &gate->closed);
}

static inline u32 wappa_recoveries(const struct wappa_mount *mount)
{
	return smp_load_acquire(&mount->recoveries);
}

static inline bool wappa_recovers(const struct inode *inode)
{
	return READ_ONCE(wappa_sb(inode->i_sb)->recovers);
}

static inline bool wappa_is_over(const struct wappa_instance *instance)
{
	return READ_ONCE(instance->ended) || wappa_has_failed(instance->mount);
}

static inline bool wappa_is_serving(const struct wappa_instance *instance)
{
	return READ_ONCE(instance->mount->instance) == instance;
}

static inline bool wappa_is_down(const struct super_block *sb)
{
	return unlikely(wappa_has_failed(wappa_sb(sb)) || READ_ONCE(wappa_sb(sb)->shut_down));
}

/* timespec64_to_ns() would saturate in the earliest second that a file may have. */
static inline s64 wappa_ns(struct timespec64 time)
{
	return time.tv_sec * NSEC_PER_SEC + time.tv_nsec;
}

static inline struct wappa_bytes wappa_string(const char *text)
{
	return (struct wappa_bytes){ text, text ? strlen(text) : 0 };
}

static inline struct wappa_bytes wappa_name(const struct dentry *dentry)
{
	return (struct wappa_bytes){ dentry->d_name.name, dentry->d_name.len };
}

#define wappa_printk(mount, level, format, ...) \
	printk(level "%s (%s): " format "\n", (mount)->sb->s_type->name, (mount)->sb->s_id, \
	       ##__VA_ARGS__)

/* Rate-limited logging, for errors that a program can provoke again and again. */
#define wappa_complain(mount, ...) do { \
	if (__ratelimit(&(mount)->log_limit)) \
		wappa_printk(mount, KERN_ERR, __VA_ARGS__); \
} while (0)

/* gate.c */
int wappa_gate_init(struct wappa_gate *gate);
void wappa_gate_free(struct wappa_gate *gate);
bool wappa_gate_try_enter(struct wappa_gate *gate, enum wappa_stage stage);
bool wappa_gate_enter(struct wappa_gate *gate, enum wappa_stage stage, const bool *cancelled);
void wappa_gate_leave(struct wappa_gate *gate, enum wappa_stage stage);
int wappa_gate_close(struct wappa_gate *gate, enum wappa_stage stage, long timeout);
void wappa_gate_open(struct wappa_gate *gate);
void wappa_gate_hold(struct wappa_gate *gate);
void wappa_gate_release(struct wappa_gate *gate);
void wappa_gate_wait_while_held(struct wappa_gate *gate);
void wappa_gate_seal(struct wappa_gate *gate);
unsigned long wappa_gate_passes(struct wappa_gate *gate);

/* enter_*.S and call.c */
#define WAPPA_FRAME_MAGIC 0x7761707061f4a3e5

/* Where a thread was interrupted. */
struct wappa_place {
	unsigned long address;
#ifdef CONFIG_ARM64
	unsigned long pstate;
#endif
};

struct wappa_frame {
	unsigned long landing[2];	/* first, for enter_*.S */
	struct wappa_mount *mount;
	struct wappa_instance *instance;
	struct wappa_heap __percpu *heap;
	struct wappa_attempts *attempts;	/* if the call is repeated after a panic */
	u64 magic;			/* while it is in use; for loops.c, as are the next two */
	struct wappa_place interrupted;
	u32 busy_ms;			/* since its last I/O, or the start of a worker's step */
	enum wappa_stage stage;
	bool inside;			/* the gate */
	bool panicking, has_escaped;
#ifdef CONFIG_LOCKDEP
	u8 locks;
	struct wappa_held_lock {
		size_t lock;
		struct lockdep_map *map;
	} held[24];
#endif
};

static inline struct wappa_frame *wappa_current_frame(void)
{
	return current->journal_info;
}

long wappa_enter(wappa_rust_fn function, void *argument, struct wappa_frame *frame);
void wappa_detour(void);
struct wappa_frame *wappa_landing(void);
long wappa_run(struct wappa_instance *instance, enum wappa_stage stage, wappa_rust_fn function,
	       void *argument);
long wappa_call_at(struct inode *inode, struct timespec64 now, enum wappa_op op, void *args);
long wappa_call(struct inode *inode, enum wappa_op op, void *args);
long wappa_call_file(struct file *file, enum wappa_op op, void *args);
long wappa_call_mount(struct wappa_mount *mount, enum wappa_op op, void *args);
long wappa_call_bound(struct inode *inode, enum wappa_op op, void *args,
		      struct wappa_attempts *attempts);
long wappa_call_instance(struct wappa_instance *instance, enum wappa_op op, u64 ino, void *args);
void wappa_give_up(struct wappa_mount *mount, const char *reason, size_t len);

/* lockdep.c */
#ifdef CONFIG_LOCKDEP
void wappa_disown_locks(struct wappa_frame *frame);
void wappa_lockdep_exit(void);
#else
static inline void wappa_disown_locks(struct wappa_frame *frame) {}
static inline void wappa_lockdep_exit(void) {}
#endif

/* recovery.c and reservations.c */
void wappa_offer_recovery(struct wappa_mount *mount, struct wappa_recoverable_start *start);
void wappa_describe_recovery(struct wappa_mount *mount, struct wappa_recoverable_start *start,
			     char *message);
int wappa_enable_recovery(struct wappa_mount *mount);
void wappa_disable_recovery(struct wappa_mount *mount);
bool wappa_begin_recovery(struct wappa_instance *instance);
bool wappa_is_unrecovered(struct wappa_mount *mount, u32 recoveries);
void wappa_begin_starved_write(struct wappa_mount *mount);
void wappa_end_starved_write(struct wappa_mount *mount);
void wappa_yield_to_starved_write(struct wappa_mount *mount);
bool wappa_begin_data_write(struct wappa_mount *mount, u32 recoveries);
void wappa_end_data_write(struct wappa_mount *mount);
void wappa_note_reserved(struct inode *inode, loff_t start, loff_t end);
void wappa_note_unreserved(struct inode *inode, loff_t start, loff_t end);
void wappa_note_writeback(struct inode *inode, loff_t start, loff_t end, bool is_in_place);
void wappa_note_written(struct inode *inode, loff_t start, loff_t end);
void wappa_restore_reservations(struct wappa_instance *instance);

/* shadow.c */
bool wappa_suits_shadow(enum wappa_op op);
void wappa_consider_shadow(struct wappa_instance *instance, struct wappa_attempts *attempts);
void wappa_defer_shadow(struct wappa_instance *instance, struct wappa_attempts *attempts);
bool wappa_await_shadow(struct wappa_shadow_call *call);
void wappa_run_shadow(struct wappa_instance *shadow, char *message);
void wappa_end_shadow_call(struct wappa_mount *mount);

/* reports.c */
void wappa_reports_init(struct wappa_reports *reports);
void wappa_reports_free(struct wappa_reports *reports);
void wappa_report_panic(const char *reason, size_t len);
void wappa_offer_report(struct wappa_instance *successor, struct wappa_reported_start *start);
void wappa_end_report(struct wappa_mount *mount, const struct wappa_attempts *attempts);
int wappa_show_last_report(struct wappa_mount *mount, char *page, int len);

/* journal.c and records.c */
struct wappa_journal *wappa_journal_new(struct wappa_mount *mount);
void wappa_journal_stop(struct wappa_journal *journal);
void wappa_journal_free(struct wappa_journal *journal);
void wappa_journal_clear(struct wappa_journal *journal);
long wappa_journal_resume(u64 sequence, struct wappa_bytes *changes, size_t count);
void wappa_journal_keep(u64 sequence, const u8 *change, size_t len);
void wappa_journal_durable(u64 sequence);
void wappa_record_put(const struct wappa_record *given);
void wappa_record_remove(u64 key);
const struct wappa_record *wappa_record_next(const struct wappa_record *last);
void wappa_records_free(struct rb_root *records);

/* deadline.c and loops.c */
extern unsigned int wappa_deadline;
int wappa_loops_init(void);
void wappa_loops_exit(void);
void wappa_check_loop(struct wappa_place *resume);
void wappa_wait_for_lock(struct wappa_instance *instance, const u32 *word, u32 expected);

/* These two go around a wait for the device, a backing directory or the network. */
static inline void wappa_begin_outside(struct wappa_mount *mount)
{
	this_cpu_inc(mount->outside->begun);
}

static inline void wappa_end_outside(struct wappa_mount *mount)
{
	this_cpu_inc(mount->outside->ended);
	WRITE_ONCE(wappa_current_frame()->busy_ms, 0);
}

/* Has the same effect on other threads as such a wait. */
static inline void wappa_note_activity(struct wappa_mount *mount)
{
	this_cpu_inc(mount->outside->begun);
	this_cpu_inc(mount->outside->ended);
}

/* faults.c */
extern unsigned int wappa_panic_every;
bool wappa_draw_fault(void);

/* For a function that Rust has called. It may not return, so the caller must hold nothing. */
static inline void wappa_fault_point(void)
{
	if (unlikely(wappa_panic_every) && wappa_draw_fault())
		wappa_escape();
}

/* instance.c and upgrade.c */
struct wappa_instance *wappa_instance_new(struct wappa_mount *mount, struct wappa_provider *provider);
void wappa_instance_free(struct wappa_instance *instance);
void wappa_describe_mount(struct wappa_mount *mount, struct wappa_start *start);
long wappa_mount_bytes(struct wappa_mount *mount);
void wappa_drain(struct wappa_mount *mount, enum wappa_stage end);
void wappa_reap(struct work_struct *work);
void wappa_end_instance(struct wappa_mount *mount);
long wappa_upgrade(struct super_block *sb, struct wappa_upgrade __user *arg);

/* heap.c */
void *wappa_alloc_retry(void *(*allocate)(size_t size, gfp_t gfp), size_t size, gfp_t gfp);
struct wappa_heap __percpu *wappa_heap_new(void);
void wappa_heap_free(struct wappa_heap __percpu *heaps, void *memory, size_t size, size_t align);
long wappa_heap_bytes(struct wappa_heap __percpu *heaps);
void wappa_heap_empty(struct wappa_heap __percpu *heaps);

/* tail.c */
int wappa_tail_load(struct wappa_mount *mount, struct fs_context *fc, struct file *image);
void wappa_tail_free(struct wappa_tail *tail);
u64 wappa_device_bytes(struct wappa_mount *mount);
size_t wappa_device_share(struct wappa_mount *mount, const struct wappa_transfer *transfer);
void wappa_tail_read(struct wappa_mount *mount, const struct wappa_transfer *transfer);
int wappa_tail_write(struct wappa_mount *mount, const struct wappa_transfer *transfer, bool durably);
int wappa_tail_map(struct inode *inode, loff_t pos, struct iomap *iomap);

/* backing_inodes.c */
int wappa_backing_open(struct wappa_mount *mount, struct fs_context *fc);
void wappa_backing_free(struct wappa_backing *backing);

/* suspend.c */
int wappa_suspend_init(void);
void wappa_suspend_exit(void);
void wappa_wait_for_resume(void);

/* threads.c and net.c */
bool wappa_sleep_on(struct wappa_instance *instance, const u32 *word, u32 expected, u64 timeout_ns,
		    int state);
void wappa_wake_on(struct wappa_mount *mount, const u32 *word, bool all);
void wappa_wake_everyone(struct wappa_mount *mount);
void wappa_start_workers(struct wappa_instance *instance);
void wappa_join_all(struct wappa_instance *instance);
void wappa_close_sockets(struct wappa_instance *instance);

/* registry.c */
struct wappa_provider *wappa_provider_get(struct file_system_type *type);
struct wappa_provider *wappa_provider_named(const char *module);
void wappa_provider_put(struct wappa_provider *provider);
bool wappa_type_is_read_only(const struct file_system_type *type);

/* key.c */
int wappa_key_read(struct fs_context *fc, const char *path, struct wappa_bytes *key);
int wappa_key_copy(struct wappa_bytes *to, const struct wappa_bytes *from);
bool wappa_key_equals(const struct wappa_bytes *a, const struct wappa_bytes *b);
void wappa_key_free(struct wappa_bytes *key);

/* options.c */
int wappa_init_fs_context(struct fs_context *fc);
long wappa_call_with_settings(struct fs_context *fc, struct wappa_mount *mount, enum wappa_op op,
			      struct wappa_settings *settings);
int wappa_refuse(struct fs_context *fc, struct wappa_mount *mount, int err, const char *reason);
void wappa_keep_options(struct fs_context *fc, struct wappa_mount *mount);
int wappa_show_options(struct seq_file *seq, struct dentry *root);

/* super.c */
int wappa_fill_super(struct super_block *sb, struct fs_context *fc);
int wappa_reconfigure(struct fs_context *fc);
void wappa_kill_sb(struct super_block *sb);
void wappa_shut_down(struct super_block *sb);
void wappa_make_room(struct super_block *sb);

/* trace.c */
int wappa_trace_start(struct wappa_mount *mount, struct file *file);
void wappa_trace_end(struct wappa_trace *trace);
void wappa_trace_finish(struct wappa_trace *trace);

/* latency.c */
int wappa_latencies_init(struct wappa_latencies *latencies);
void wappa_latencies_free(struct wappa_latencies *latencies);
int wappa_latencies_add(struct wappa_latencies *latencies, struct kobject *dir);
u64 wappa_sample_begin(struct wappa_latencies *latencies, enum wappa_op op);
void wappa_sample_end(struct wappa_latencies *latencies, enum wappa_op op, u64 began_ns);

/* Counts a call. Returns the time if it is one of those that are timed, and otherwise zero. */
static inline u64 wappa_count_call(struct wappa_latencies *latencies, enum wappa_op op)
{
	struct wappa_tally __percpu *tally = &latencies->tallies[op];
	u64 calls = this_cpu_inc_return(tally->calls);

	if (likely(calls < this_cpu_read(tally->next_sample)))
		return 0;
	return wappa_sample_begin(latencies, op);
}

/* status.c */
int wappa_status_init(void);
void wappa_status_exit(void);
int wappa_status_add(struct wappa_mount *mount);
void wappa_status_remove(struct wappa_mount *mount);

/* inode.c */
int wappa_inodes_init(void);
void wappa_inodes_exit(void);
struct inode *wappa_alloc_inode(struct super_block *sb);
void wappa_free_inode(struct inode *inode);
void wappa_evict_inode(struct inode *inode);
int wappa_check_attr(struct super_block *sb, const struct wappa_attr *attr);
void wappa_load_inode(struct inode *inode, const struct wappa_attr *attr, bool is_new);
struct inode *wappa_iget(struct super_block *sb, u64 ino);
struct inode *wappa_iget_found(struct super_block *sb, struct wappa_attr *attr, long evictions);

/* attr.c */
void wappa_load_access(struct inode *inode, const struct wappa_attr *attr);
s64 wappa_get_time(struct inode *inode, int which);
void wappa_load_time(struct inode *inode, int which, struct timespec64 time);
int wappa_store_attr(struct inode *inode, struct wappa_changes *changes);
int wappa_store_times(struct inode *inode);
int wappa_getattr(struct mnt_idmap *idmap, const struct path *path, struct kstat *stat, u32 mask,
		  unsigned int flags);
int wappa_setattr(struct mnt_idmap *idmap, struct dentry *dentry, struct iattr *iattr);
int wappa_fileattr_get(struct dentry *dentry, compat_fileattr_t *fa);
int wappa_fileattr_set(struct mnt_idmap *idmap, struct dentry *dentry, compat_fileattr_t *fa);

/* The inode operations that all file types share. */
#define WAPPA_COMMON_INODE_OPERATIONS \
	.permission = wappa_permission, \
	.getattr = wappa_getattr, \
	.setattr = wappa_setattr, \
	.listxattr = wappa_listxattr, \
	.get_inode_acl = wappa_get_acl, \
	.set_acl = wappa_set_acl, \
	.fileattr_get = wappa_fileattr_get, \
	.fileattr_set = wappa_fileattr_set

/* namei.c, dir.c and export.c */
extern const struct inode_operations wappa_dir_inode_operations;
extern const struct file_operations wappa_dir_operations;
extern const struct export_operations wappa_export_operations;
void wappa_load_version(struct inode *inode, bool is_new);
void wappa_keep_version(struct inode *inode);
int wappa_listings_init(void);
void wappa_listings_exit(void);

/* xattr.c */
extern const struct xattr_handler *const wappa_xattr_handlers[];
ssize_t wappa_listxattr(struct dentry *dentry, char *buffer, size_t size);
struct posix_acl *wappa_get_acl(struct inode *inode, int type, bool rcu);
int wappa_set_acl(struct mnt_idmap *idmap, struct dentry *dentry, struct posix_acl *acl, int type);
int wappa_inherit_xattrs(struct inode *inode, struct inode *dir, const struct qstr *name,
			 struct wappa_new_inode *new);
void wappa_free_xattrs(struct wappa_new_inode *new);

/* coherence.c */
extern const struct dentry_operations wappa_expiring_dentry_operations;
u64 wappa_expiry(u64 lifetime_ns);
void wappa_renew_entry(struct dentry *dentry);
long wappa_change_names(struct inode *dir, struct timespec64 now, enum wappa_op op, void *args);
int wappa_reload(struct inode *inode, bool locked);
int wappa_try_reload(struct inode *inode);
int wappa_revalidate(struct inode *inode);
int wappa_refresh(struct inode *inode);
int wappa_permission(struct mnt_idmap *idmap, struct inode *inode, int mask);
int wappa_check_name(struct inode *dir, struct dentry *dentry);
void wappa_queue_invalidation(struct wappa_mount *mount, u64 ino, const char *name, size_t len);
void wappa_invalidate_queued(struct work_struct *work);
void wappa_stop_invalidating(struct wappa_mount *mount);

/* file.c, uncached.c, mmap.c, ioctl.c and locks.c */
extern const struct file_operations wappa_file_operations, wappa_locking_file_operations,
	wappa_polling_file_operations;
int wappa_uncached_open(struct file *file, const struct wappa_backing_file *which);
int wappa_flush(struct file *file, fl_owner_t owner);
int wappa_release(struct inode *inode, struct file *file);
loff_t wappa_llseek(struct file *file, loff_t offset, int whence);
__poll_t wappa_poll(struct file *file, struct poll_table_struct *table);
u64 wappa_access_mode(struct file *file);
int wappa_fsync(struct file *file, loff_t start, loff_t end, int data_only);
int wappa_commit(struct inode *inode);
int wappa_mmap(struct file *file, struct vm_area_struct *vma);
long wappa_ioctl(struct file *file, unsigned int command, unsigned long arg);
int wappa_lock(struct file *file, int command, struct file_lock *request);
int wappa_flock(struct file *file, int command, struct file_lock *request);
void wappa_unlock_all(struct inode *inode, fl_owner_t owner);

/* resize.c */
void wappa_zero_past_end(struct inode *inode, struct folio *folio);
void wappa_stored_up_to(struct inode *inode, loff_t size);
void wappa_learn_stored_size(struct inode *inode);
int wappa_store_appends(struct inode *inode, loff_t end);
int wappa_prepare_cached_write(struct inode *inode, loff_t start, loff_t end);
int wappa_prepare_growth(struct inode *inode);
int wappa_truncate(struct inode *inode, struct wappa_changes *changes);
int wappa_fallocate_locked(struct file *file, int mode, loff_t offset, loff_t len);
long wappa_fallocate(struct file *file, int mode, loff_t offset, loff_t len);

/* inline.c */
bool wappa_write_inline(struct kiocb *iocb, struct iov_iter *from);
bool wappa_write_back_inline(struct address_space *mapping, struct writeback_control *wbc);

/* swap.c */
int wappa_swap_activate(struct swap_info_struct *swap, struct file *file, sector_t *span);

/* sharing.c */
loff_t wappa_remap_file_range(struct file *in, loff_t pos_in, struct file *out, loff_t pos_out,
			      loff_t len, unsigned int flags);
long wappa_change_subvolume(struct file *file, void __user *arg);

/* mapping.c */
extern const struct iomap_ops wappa_read_ops, wappa_write_ops, wappa_zero_ops;
void wappa_remember_more(struct inode *inode);
void wappa_revoke_mappings(struct inode *inode);
int wappa_map(struct inode *inode, enum wappa_op op, loff_t pos, u64 len, unsigned int flags,
	      struct iomap *iomap);
int wappa_read_begin(struct inode *inode, loff_t pos, loff_t len, unsigned int flags,
		     struct iomap *iomap, struct iomap *srcmap);
bool wappa_is_inline(struct inode *inode);
void wappa_unreserve(struct inode *inode, loff_t pos, loff_t len, struct iomap *unused);
int wappa_written(struct inode *inode, loff_t pos, u64 len, int err,
		  const struct wappa_buffer *checksums, bool remaps, struct wappa_attempts *attempts);
int wappa_learn_checksums(struct inode *inode);

/* mapped.c, direct.c and streamed.c */
extern const struct address_space_operations wappa_mapped_operations, wappa_streamed_operations;
void wappa_finish_ioends(struct work_struct *work);
ssize_t wappa_mapped_direct_read(struct kiocb *iocb, struct iov_iter *to);
ssize_t wappa_mapped_direct_write(struct kiocb *iocb, struct iov_iter *from);
ssize_t wappa_streamed_direct_read(struct kiocb *iocb, struct iov_iter *to);
ssize_t wappa_streamed_direct_write(struct kiocb *iocb, struct iov_iter *from);
int wappa_stream_in(struct inode *inode, struct file *file, loff_t pos, void *data, size_t len);

/* ranges.c */
void wappa_lock_range(struct inode *inode, struct wappa_range_lock *range, loff_t pos, u64 len,
		      bool exclusive);
void wappa_unlock_range(struct inode *inode, struct wappa_range_lock *range);

/* checked.c */
int wappa_checked_init(void);
void wappa_checked_exit(void);
struct wappa_io *wappa_io_new(struct inode *inode, struct bio *bio, loff_t pos, u32 len,
			      void (*done)(struct wappa_io *io, int err));
int wappa_io_prepare(struct wappa_io *io);
void wappa_io_submit(struct wappa_io *io);
void wappa_io_wait(struct wappa_io *io);
void wappa_io_run(struct wappa_io *io);

/* checked_cache.c and checked_direct.c */
void wappa_checked_readahead(struct readahead_control *control);
int wappa_checked_read_folio(struct folio *folio);
int wappa_checked_writeback(struct iomap_ioend *ioend, bool is_checked);
int wappa_checked_writepages(struct address_space *mapping, struct writeback_control *wbc);
void wappa_checked_direct_exit(void);
bool wappa_suits_checksums(struct kiocb *iocb, struct iov_iter *iter);
void wappa_checked_submit(const struct iomap_iter *iter, struct bio *bio, loff_t pos);

#endif
