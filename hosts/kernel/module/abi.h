/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What crosses between wappa.ko and a file system's module.
 *
 * `make snapshots` generates src/abi/generated.rs from this file. No kernel structure appears here,
 * so one Rust object serves every kernel.
 *
 * wappa.ko stays loaded while releases come and go, so it must take their modules in both
 * directions. A new function is harmless, and any other change needs a new version, which costs
 * every user a remount. Handles are void pointers because a symbol's checksum covers every
 * structure that its type can reach.
 */
#ifndef WAPPA_ABI_H
#define WAPPA_ABI_H

#define WAPPA_ABI_VERSION 1

/*
 * The table of calls. Each is a method of the trait, and its comment gives the type of its
 * arguments. A call's number is its position, so a new one goes at the end. A module that is too
 * old to know it answers ENOSYS.
 *
 * An OWN call is the host's own business. The others are counted in sysfs under their names, and a
 * SAMPLED one is too cheap to be timed each time.
 */
#define WAPPA_CALLS(OWN, TIMED, SAMPLED) \
	OWN(DESCRIBE) /* wappa_description; returns the version of the ABI */ \
	OWN(INIT) /* wappa_start */ \
	OWN(PREPARE) /* wappa_handover, as are the next two */ \
	OWN(HAND_OVER) \
	OWN(ACCEPT) \
	OWN(TAKE_OVER) /* wappa_start */ \
	OWN(REMOUNT) /* wappa_settings */ \
	OWN(DESTROY) \
	OWN(DROP) \
	TIMED(SYNC, "sync") \
	TIMED(SETTLE, "settle") \
	OWN(THAW) \
	OWN(SHUTDOWN) \
	SAMPLED(STATFS, "statfs") /* wappa_statfs */ \
	TIMED(TRIM, "trim") /* wappa_range, with the shortest run; returns the bytes */ \
	OWN(SHRINK) /* u64 pages; returns how many more there are */ \
	OWN(COUNTERS) /* wappa_buffer; returns the length of the text */ \
	\
	SAMPLED(LOOKUP, "lookup") /* wappa_entry, as are the next seven */ \
	SAMPLED(MKNOD, "mknod") \
	SAMPLED(MKDIR, "mkdir") \
	SAMPLED(SYMLINK, "symlink") \
	SAMPLED(TMPFILE, "tmpfile") \
	SAMPLED(LINK, "link") \
	SAMPLED(UNLINK, "unlink") \
	SAMPLED(RMDIR, "rmdir") \
	SAMPLED(RENAME, "rename") /* wappa_rename */ \
	SAMPLED(READDIR, "readdir") /* wappa_listing; returns the bytes filled */ \
	SAMPLED(PARENT, "parent") /* u64 result */ \
	\
	SAMPLED(FORGET, "forget") \
	SAMPLED(GETATTR, "getattr") /* wappa_attr */ \
	SAMPLED(SETATTR, "setattr") /* wappa_changes */ \
	SAMPLED(READLINK, "readlink") /* wappa_buffer; returns the length, even if that does not fit */ \
	SAMPLED(LISTXATTR, "listxattr") /* likewise */ \
	SAMPLED(GETXATTR, "getxattr") /* wappa_query; returns likewise */ \
	SAMPLED(SETXATTR, "setxattr") /* wappa_xattr */ \
	SAMPLED(REMOVEXATTR, "removexattr") /* wappa_bytes name */ \
	SAMPLED(ACCESS, "access") /* u64 of MAY_READ, MAY_WRITE and MAY_EXEC */ \
	\
	SAMPLED(OPEN, "open") /* u64 flags, which become the handle */ \
	SAMPLED(OPENDIR, "opendir") /* u64 result */ \
	SAMPLED(RELEASE, "release") /* wappa_closing */ \
	TIMED(FLUSH, "flush") /* u64 handle, as is the next */ \
	SAMPLED(RELEASEDIR, "releasedir") \
	TIMED(FSYNC, "fsync") /* u64 data_only, as is the next */ \
	TIMED(FSYNCDIR, "fsyncdir") \
	SAMPLED(GETLK, "getlk") /* wappa_lock, which becomes the conflicting one */ \
	SAMPLED(SETLK, "setlk") /* wappa_lock */ \
	TIMED(IOCTL, "ioctl") /* wappa_ioctl */ \
	\
	SAMPLED(READ, "read") /* wappa_transfer; returns the bytes read */ \
	SAMPLED(WRITE, "write") /* wappa_transfer */ \
	SAMPLED(SEEK_DATA, "seek_data") /* u64 offset, as is the next; returns the offset */ \
	SAMPLED(SEEK_HOLE, "seek_hole") \
	TIMED(FALLOCATE, "fallocate") /* wappa_range, with the WAPPA_FALLOC_ bits */ \
	SAMPLED(MAP, "map") /* wappa_extent, as are the next two: the question, then the answer */ \
	SAMPLED(RESERVE, "reserve") \
	SAMPLED(ALLOCATE, "allocate") \
	SAMPLED(UNRESERVE, "unreserve") /* wappa_range, as are the next two */ \
	SAMPLED(WRITTEN, "written") /* the detail may point to a wappa_buffer of wappa_checksums */ \
	SAMPLED(WRITE_FAILED, "write_failed") \
	TIMED(COPY_FILE_RANGE, "copy_file_range") /* wappa_copy; returns the bytes copied */ \
	OWN(CACHING) /* u64 handle; returns a WAPPA_CACHE_ value */ \
	OWN(POLL) /* u64 handle; returns the EPOLL bits */ \
	OWN(BACKING_FILE) /* wappa_backing_file; returns whether there is one */ \
	SAMPLED(CHECKSUMS, "checksums") /* wappa_transfer, whose length counts wappa_checksums */ \
	OWN(MISMATCH) /* wappa_range: the block, and the length and the CRC that it has */ \
	SAMPLED(OVERWRITE, "overwrite") /* wappa_range */ \
	SAMPLED(WRITE_INLINE, "write_inline") /* wappa_transfer; returns whether it is kept */ \
	TIMED(SHARE_RANGE, "share_range") /* wappa_copy */

#define WAPPA_ENUMERATOR(op, ...) WAPPA_##op,
enum wappa_op { WAPPA_CALLS(WAPPA_ENUMERATOR, WAPPA_ENUMERATOR, WAPPA_ENUMERATOR) WAPPA_OPS };

enum {
	WAPPA_FEATURE_XATTRS = 1,
	WAPPA_FEATURE_INODE_FLAGS = 2,
	WAPPA_FEATURE_WHITEOUT = 4,
	WAPPA_FEATURE_FLUSH = 8,
	WAPPA_FEATURE_ACCESS = 16,
	WAPPA_FEATURE_LOCKS = 32,
	WAPPA_FEATURE_EXPORT = 64,
	WAPPA_FEATURE_COPY_ON_WRITE = 256,
	WAPPA_FEATURE_OPEN_FILES = 512,
	WAPPA_FEATURE_BACKING_FILES = 1024,
	WAPPA_FEATURE_OWN_TIMES = 2048,
	WAPPA_FEATURE_FLOCK = 4096,
};

/* What the host can do. It says so in the features of wappa_start, before they become a result. */
enum { WAPPA_HOST_CHECKSUMS = 1, WAPPA_HOST_RECOVERY = 2, WAPPA_HOST_REPORTS = 4 };

/* What a file system has no code for, and whether it is declared untrusted. */
enum { WAPPA_LACKS_CHANGES = 1, WAPPA_LACKS_DATA_WRITES = 2, WAPPA_LACKS_TRUST = 4 };
/* In the same word: whether its source is a directory, and whether it may be a list of them. */
enum { WAPPA_ON_DIRECTORY = 8, WAPPA_ON_DIRECTORIES = 16 };

enum {
	WAPPA_CACHE_AS_CONFIGURED,
	WAPPA_CACHE_KEEP,
	WAPPA_CACHE_REFRESH,
	WAPPA_CACHE_NONE,
	WAPPA_CACHE_NONSEEKABLE,
};

/* The first bits of wappa_changes.valid are those of the times, by their index. */
enum { WAPPA_ATIME, WAPPA_MTIME, WAPPA_CTIME, WAPPA_TIMES };
enum {
	WAPPA_SET_MODE = 8,
	WAPPA_SET_UID = 16,
	WAPPA_SET_GID = 32,
	WAPPA_SET_SIZE = 64,
	WAPPA_SET_FLAGS = 128,
};

enum {
	WAPPA_OPEN_READ = 1,
	WAPPA_OPEN_WRITE = 2,
	WAPPA_OPEN_APPEND = 4,
	WAPPA_OPEN_DIRECT = 8,
	WAPPA_OPEN_EXECUTE = 16,
	WAPPA_OPEN_ADMINISTERS = 32768,	/* only in an ioctl: the caller has CAP_SYS_ADMIN */
};

enum { WAPPA_RENAME_REPLACE, WAPPA_RENAME_NOREPLACE, WAPPA_RENAME_EXCHANGE };
enum { WAPPA_XATTR_EITHER, WAPPA_XATTR_CREATE, WAPPA_XATTR_REPLACE };
enum { WAPPA_LOCK_READ, WAPPA_LOCK_WRITE, WAPPA_LOCK_NONE };
enum { WAPPA_FALLOC_KEEP_SIZE = 1, WAPPA_FALLOC_PUNCH = 2, WAPPA_FALLOC_ZERO = 4 };
enum { WAPPA_HOLE, WAPPA_DELAYED, WAPPA_UNWRITTEN, WAPPA_DATA, WAPPA_INLINE };
enum { WAPPA_EXTENT_FRESH = 1, WAPPA_EXTENT_CHECKSUMS = 2, WAPPA_EXTENT_SHARED = 4 };
enum { WAPPA_MAX_INLINE_BYTES = 960 };
enum { WAPPA_IO_READ, WAPPA_IO_WRITE, WAPPA_IO_WRITE_THROUGH, WAPPA_IO_DESCRIBE };

/* DESCRIBE puts this in a transfer's data. The count is zero, so an older wappa.ko does nothing. */
struct wappa_device_state {
	u64 bytes, is_sparse;
};
enum { WAPPA_LOG_ERROR, WAPPA_LOG_WARNING, WAPPA_LOG_INFO };

#define WAPPA_FOREVER 0xffffffffffffffffULL
/* A wait for a lock has a timeout of one less. api/wappa/src/sys/mod.rs has that number. */

struct wappa_request {
	void *instance;
	void *args;
	u64 ino;
	s64 now;
	u32 op, uid, gid, pid;
};

/* With WAPPA_FEATURE_OPEN_FILES, a request whose op has this bit is the start of a longer one. */
enum { WAPPA_HAS_HANDLE = 0x10000 };

struct wappa_file_request {
	struct wappa_request request;
	u64 handle;
};

/* What the attempts at one call tell the later ones. */
struct wappa_mark {
	u64 chosen[2];			/* the last numbers that it had drawn at its last change */
	u32 is_set;			/* an attempt has changed something */
	u32 only_looks;			/* it may find its work done, but must not do it */
};

/* Once an instance has taken the offer of recovery, a request with this bit is longer still. */
enum { WAPPA_HAS_MARK = 0x20000 };

struct wappa_marked_request {
	struct wappa_file_request file;
	struct wappa_mark mark;
};

struct wappa_bytes {
	const void *data;
	size_t len;
};

struct wappa_buffer {
	void *data;
	size_t len;
};

/* The strings last as long as the module. */
struct wappa_description {
	struct wappa_bytes name, version;
	u32 needs_device;
	u32 lacks;
};

struct wappa_settings {
	struct wappa_bytes options;
	struct wappa_buffer message;	/* zeros, with one more after them */
	u32 read_only;
};

struct wappa_config {
	u64 max_file_bytes, entry_lifetime_ns, attr_lifetime_ns;
	s64 min_seconds, max_seconds;
	u32 mapped, features, block_bytes, magic;
	u8 uuid[16];
};

struct wappa_start {
	struct wappa_settings settings;
	struct wappa_bytes source, key;
	struct wappa_bytes state;	/* for a takeover */
	u64 cache_bytes, device_bytes;
	u32 sector_bytes;		/* zero if there is no device */
	void *instance;			/* a result, as is the next */
	struct wappa_config config;
};

struct wappa_record {
	u64 key, numbers[3];
	struct wappa_bytes bytes;
	u8 kind;
};

/* These are not exported, so that a module which uses them still loads beside an older wappa.ko. */
struct wappa_recovery_services {
	/* Returns how many changes follow that one, and points to those that it has and that fit. */
	long (*resume)(u64 sequence, struct wappa_bytes *changes, size_t count);
	void (*keep)(u64 sequence, const u8 *change, size_t len);
	void (*durable)(u64 sequence);
	bool (*is_restoring)(void);
	void (*put_record)(const struct wappa_record *record);
	void (*remove_record)(u64 key);
	/* NULL comes before the first and after the last. */
	const struct wappa_record *(*next_record)(const struct wappa_record *last);
};

/* A further bit of is_taken. Only a module that has set it gets the others, in is_resuming. */
enum { WAPPA_HAS_SHADOW = 2, WAPPA_AS_SHADOW = 2, WAPPA_NEEDS_CHECKPOINT = 4 };

struct wappa_recovery_offer {
	const struct wappa_recovery_services *services;
	u32 is_resuming;		/* the instance follows one that has panicked */
	u32 is_taken;			/* a result: this one can be recovered */
};

/* With WAPPA_HOST_RECOVERY, a wappa_start is the start of this. */
struct wappa_recoverable_start {
	struct wappa_start start;
	struct wappa_recovery_offer offer;
};

/* Like wappa_recovery_services, these are not exported. */
struct wappa_report_services {
	bool (*is_open)(void);
	bool (*wants_call)(void);
	/* Takes whole entries of a trace. With no bytes, it cuts the report short. */
	void (*append)(const u8 *bytes, size_t len);
};

/* With WAPPA_HOST_REPORTS, a wappa_recoverable_start is the start of this. */
struct wappa_reported_start {
	struct wappa_recoverable_start start;
	const struct wappa_report_services *services;
};

/* All are results of handing over. Accepting reads the pages. */
struct wappa_handover {
	struct wappa_buffer message;	/* as in the settings */
	struct wappa_buffer state;	/* a block in the instance's heap, for the host to free */
	u64 pages[6];			/* a ledger and a page table, whose layouts count as ABI */
};

struct wappa_statfs {
	u64 blocks, blocks_free, blocks_available, files, files_free;
};

struct wappa_attr {
	u64 ino, size, allocated;
	s64 times[WAPPA_TIMES], btime;
	u32 generation, mode, nlink, uid, gid, rdev, flags;
};

struct wappa_changes {
	u64 size;
	s64 times[WAPPA_TIMES];
	u32 valid, mode, uid, gid, flags;
};

struct wappa_xattr {
	struct wappa_bytes name, value;
	u32 mode;
};

struct wappa_query {
	struct wappa_bytes name;
	struct wappa_buffer value;
};

struct wappa_new_inode {
	struct wappa_xattr *xattrs;
	u32 xattr_count, mode, uid, gid, rdev, flags;
};

/* A name in the request's directory. Each operation reads only the fields that it needs. */
struct wappa_entry {
	struct wappa_bytes name, target;
	u64 linked;
	const struct wappa_new_inode *inode;
	struct wappa_attr *attr;
};

struct wappa_rename {
	struct wappa_bytes from, to;
	u64 to_dir;
	const struct wappa_new_inode *whiteout;
	u32 mode;
};

/* With WAPPA_HAS_MARK, a wappa_rename is the start of this. */
struct wappa_marked_rename {
	struct wappa_rename rename;
	u64 moved;			/* the inode that has the old name */
};

/* In a listing each is followed by its name, padded to eight bytes. */
struct wappa_dirent {
	u64 ino, next;
	u32 name_len, file_type;
};

struct wappa_listing {
	struct wappa_buffer entries;
	u64 handle, position;
	u32 more;			/* a result: the buffer ran out before the directory */
};

struct wappa_lock {
	u64 first, last, owner;
	u32 kind, pid;
};

struct wappa_ioctl {
	struct wappa_buffer data;
	u32 command;
	u16 open_flags;
	u8 may_change;			/* the caller's mount is writable, and cannot be frozen */
	u8 wants_change;		/* a result: the call has asked for that */
};

struct wappa_transfer {
	u64 offset;
	void *data;
	size_t len;
};

struct wappa_range {
	u64 offset, len, detail;
};

/* From a range of another file to an offset in the request's. */
struct wappa_copy {
	u64 from, from_offset, len, offset;
};

struct wappa_extent {
	u64 offset, len, address;
	u16 kind;
	u8 device, flags;
};

struct wappa_checksum {
	u32 crc, len;
};

struct wappa_closing {
	u64 handle, flags;
};

struct wappa_backing_file {
	u64 handle;
	u64 ino;			/* a result, as is the next */
	u32 directory;
};

struct wappa_process {
	u64 started, seen_ns;
	u8 name[16];
	u32 pid;
};

/* api/wappa/src/sys/kernel_socket.rs has this one. IPv4 takes the first four bytes. */
struct wappa_address {
	u8 ip[16];
	u32 scope;
	u16 port;
	bool is_v6;
};

/* For the stub. The entry point takes a wappa_request, and returns a result or -errno. */
typedef long (*wappa_rust_fn)(void *argument);
int wappa_register(u32 abi_version, void *module, wappa_rust_fn entry);
void wappa_unregister(void *module);

/* For Rust. Each acts on the mount whose call the current thread is in. */
void wappa_escape(void);
bool wappa_panicking(void);
void wappa_fail(const char *reason, size_t len);
void wappa_log(u32 level, const char *text, size_t len);

void *wappa_alloc(size_t size, size_t align, bool zeroed);
void wappa_free(void *memory, size_t size, size_t align);
void wappa_use_lasting_heap(bool lasting);

bool wappa_wait(const u32 *word, u32 expected, u64 timeout_ns);
bool wappa_idle(const u32 *word, u32 expected, u64 timeout_ns);
void wappa_wake(const u32 *word, bool all);
/* These two exist only on a kernel with lockdep. */
void wappa_lock_acquire(size_t lock, const char *name, size_t len, bool shared, bool tried);
void wappa_lock_release(size_t lock);
void *wappa_spawn(const char *name, size_t len, wappa_rust_fn run, void *argument);
void wappa_join(void *handle);

void wappa_caller_process(struct wappa_process *process);
bool wappa_caller_has_group(u32 gid);

u64 wappa_monotonic_ns(void);
s64 wappa_realtime_ns(void);
u64 wappa_random(void);
u32 wappa_cpu(void);
u32 wappa_cpus(void);
bool wappa_has_crc_instruction(void);

int wappa_device_transfer(u32 direction, const struct wappa_transfer *transfers, size_t count);
int wappa_device_flush(void);
bool wappa_trace_is_open(void);
void wappa_trace_append(const u8 *bytes, size_t len);
int wappa_device_discard(u64 offset, u64 len);

/* Only the wait sleeps for the network. The others return -errno, such as -EAGAIN. */
struct wappa_socket;
int wappa_socket_new(bool is_v6, struct wappa_socket **result);
int wappa_socket_accept(struct wappa_socket *socket, struct wappa_socket **result);
void wappa_socket_close(struct wappa_socket *socket);
int wappa_socket_connect(struct wappa_socket *socket, const struct wappa_address *address);
int wappa_socket_listen(struct wappa_socket *socket, const struct wappa_address *address,
			u32 backlog);
long wappa_socket_receive(struct wappa_socket *socket, void *data, size_t len);
long wappa_socket_send(struct wappa_socket *socket, const void *data, size_t len);
bool wappa_socket_wait(struct wappa_socket *socket, bool to_write, u64 timeout_ns);
int wappa_socket_set_nodelay(struct wappa_socket *socket, bool nodelay);
int wappa_socket_shutdown(struct wappa_socket *socket, bool reading, bool writing);
int wappa_socket_address(struct wappa_socket *socket, bool of_peer, struct wappa_address *result);

/* A backing directory takes the calls above, with the same arguments. */
u32 wappa_directory_count(void);
long wappa_directory_call(u32 index, u32 op, u64 ino, void *args);

/* Inode zero wakes those who wait in poll. */
void wappa_invalidate(u64 ino, const char *name, size_t len);

#endif
