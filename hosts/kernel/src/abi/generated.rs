// Generated from module/abi.h by `make snapshots`. Do not edit.

pub const ABI_VERSION: u32 = 1;
pub const FOREVER: u64 = 18446744073709551615;
pub const DESCRIBE: Op = 0;
pub const INIT: Op = 1;
pub const PREPARE: Op = 2;
pub const HAND_OVER: Op = 3;
pub const ACCEPT: Op = 4;
pub const TAKE_OVER: Op = 5;
pub const REMOUNT: Op = 6;
pub const DESTROY: Op = 7;
pub const DROP: Op = 8;
pub const SYNC: Op = 9;
pub const SETTLE: Op = 10;
pub const THAW: Op = 11;
pub const SHUTDOWN: Op = 12;
pub const STATFS: Op = 13;
pub const TRIM: Op = 14;
pub const SHRINK: Op = 15;
pub const COUNTERS: Op = 16;
pub const LOOKUP: Op = 17;
pub const MKNOD: Op = 18;
pub const MKDIR: Op = 19;
pub const SYMLINK: Op = 20;
pub const TMPFILE: Op = 21;
pub const LINK: Op = 22;
pub const UNLINK: Op = 23;
pub const RMDIR: Op = 24;
pub const RENAME: Op = 25;
pub const READDIR: Op = 26;
pub const PARENT: Op = 27;
pub const FORGET: Op = 28;
pub const GETATTR: Op = 29;
pub const SETATTR: Op = 30;
pub const READLINK: Op = 31;
pub const LISTXATTR: Op = 32;
pub const GETXATTR: Op = 33;
pub const SETXATTR: Op = 34;
pub const REMOVEXATTR: Op = 35;
pub const ACCESS: Op = 36;
pub const OPEN: Op = 37;
pub const OPENDIR: Op = 38;
pub const RELEASE: Op = 39;
pub const FLUSH: Op = 40;
pub const RELEASEDIR: Op = 41;
pub const FSYNC: Op = 42;
pub const FSYNCDIR: Op = 43;
pub const GETLK: Op = 44;
pub const SETLK: Op = 45;
pub const IOCTL: Op = 46;
pub const READ: Op = 47;
pub const WRITE: Op = 48;
pub const SEEK_DATA: Op = 49;
pub const SEEK_HOLE: Op = 50;
pub const FALLOCATE: Op = 51;
pub const MAP: Op = 52;
pub const RESERVE: Op = 53;
pub const ALLOCATE: Op = 54;
pub const UNRESERVE: Op = 55;
pub const WRITTEN: Op = 56;
pub const WRITE_FAILED: Op = 57;
pub const COPY_FILE_RANGE: Op = 58;
pub const CACHING: Op = 59;
pub const POLL: Op = 60;
pub const BACKING_FILE: Op = 61;
pub const CHECKSUMS: Op = 62;
pub const MISMATCH: Op = 63;
pub const OVERWRITE: Op = 64;
pub const WRITE_INLINE: Op = 65;
pub const SHARE_RANGE: Op = 66;
pub const OPS: Op = 67;
pub type Op = u32;
pub const FEATURE_XATTRS: BindgenTy1 = 1;
pub const FEATURE_INODE_FLAGS: BindgenTy1 = 2;
pub const FEATURE_WHITEOUT: BindgenTy1 = 4;
pub const FEATURE_FLUSH: BindgenTy1 = 8;
pub const FEATURE_ACCESS: BindgenTy1 = 16;
pub const FEATURE_LOCKS: BindgenTy1 = 32;
pub const FEATURE_EXPORT: BindgenTy1 = 64;
pub const FEATURE_COPY_ON_WRITE: BindgenTy1 = 256;
pub const FEATURE_OPEN_FILES: BindgenTy1 = 512;
pub const FEATURE_BACKING_FILES: BindgenTy1 = 1024;
pub const FEATURE_OWN_TIMES: BindgenTy1 = 2048;
pub const FEATURE_FLOCK: BindgenTy1 = 4096;
pub type BindgenTy1 = u32;
pub const HOST_CHECKSUMS: BindgenTy2 = 1;
pub const HOST_RECOVERY: BindgenTy2 = 2;
pub const HOST_REPORTS: BindgenTy2 = 4;
pub type BindgenTy2 = u32;
pub const LACKS_CHANGES: BindgenTy3 = 1;
pub const LACKS_DATA_WRITES: BindgenTy3 = 2;
pub const LACKS_TRUST: BindgenTy3 = 4;
pub type BindgenTy3 = u32;
pub const ON_DIRECTORY: BindgenTy4 = 8;
pub const ON_DIRECTORIES: BindgenTy4 = 16;
pub type BindgenTy4 = u32;
pub const CACHE_AS_CONFIGURED: BindgenTy5 = 0;
pub const CACHE_KEEP: BindgenTy5 = 1;
pub const CACHE_REFRESH: BindgenTy5 = 2;
pub const CACHE_NONE: BindgenTy5 = 3;
pub const CACHE_NONSEEKABLE: BindgenTy5 = 4;
pub type BindgenTy5 = u32;
pub const ATIME: BindgenTy6 = 0;
pub const MTIME: BindgenTy6 = 1;
pub const CTIME: BindgenTy6 = 2;
pub const TIMES: BindgenTy6 = 3;
pub type BindgenTy6 = u32;
pub const SET_MODE: BindgenTy7 = 8;
pub const SET_UID: BindgenTy7 = 16;
pub const SET_GID: BindgenTy7 = 32;
pub const SET_SIZE: BindgenTy7 = 64;
pub const SET_FLAGS: BindgenTy7 = 128;
pub type BindgenTy7 = u32;
pub const OPEN_READ: BindgenTy8 = 1;
pub const OPEN_WRITE: BindgenTy8 = 2;
pub const OPEN_APPEND: BindgenTy8 = 4;
pub const OPEN_DIRECT: BindgenTy8 = 8;
pub const OPEN_EXECUTE: BindgenTy8 = 16;
pub const OPEN_ADMINISTERS: BindgenTy8 = 32768;
pub type BindgenTy8 = u32;
pub const RENAME_REPLACE: BindgenTy9 = 0;
pub const RENAME_NOREPLACE: BindgenTy9 = 1;
pub const RENAME_EXCHANGE: BindgenTy9 = 2;
pub type BindgenTy9 = u32;
pub const XATTR_EITHER: BindgenTy10 = 0;
pub const XATTR_CREATE: BindgenTy10 = 1;
pub const XATTR_REPLACE: BindgenTy10 = 2;
pub type BindgenTy10 = u32;
pub const LOCK_READ: BindgenTy11 = 0;
pub const LOCK_WRITE: BindgenTy11 = 1;
pub const LOCK_NONE: BindgenTy11 = 2;
pub type BindgenTy11 = u32;
pub const FALLOC_KEEP_SIZE: BindgenTy12 = 1;
pub const FALLOC_PUNCH: BindgenTy12 = 2;
pub const FALLOC_ZERO: BindgenTy12 = 4;
pub type BindgenTy12 = u32;
pub const HOLE: BindgenTy13 = 0;
pub const DELAYED: BindgenTy13 = 1;
pub const UNWRITTEN: BindgenTy13 = 2;
pub const DATA: BindgenTy13 = 3;
pub const INLINE: BindgenTy13 = 4;
pub type BindgenTy13 = u32;
pub const EXTENT_FRESH: BindgenTy14 = 1;
pub const EXTENT_CHECKSUMS: BindgenTy14 = 2;
pub const EXTENT_SHARED: BindgenTy14 = 4;
pub type BindgenTy14 = u32;
pub const MAX_INLINE_BYTES: BindgenTy15 = 960;
pub type BindgenTy15 = u32;
pub const IO_READ: BindgenTy16 = 0;
pub const IO_WRITE: BindgenTy16 = 1;
pub const IO_WRITE_THROUGH: BindgenTy16 = 2;
pub const IO_DESCRIBE: BindgenTy16 = 3;
pub type BindgenTy16 = u32;
#[repr(C)]
pub struct DeviceState {
    pub bytes: u64,
    pub is_sparse: u64,
}
pub const LOG_ERROR: BindgenTy17 = 0;
pub const LOG_WARNING: BindgenTy17 = 1;
pub const LOG_INFO: BindgenTy17 = 2;
pub type BindgenTy17 = u32;
#[repr(C)]
pub struct Request {
    pub instance: *mut ::core::ffi::c_void,
    pub args: *mut ::core::ffi::c_void,
    pub ino: u64,
    pub now: i64,
    pub op: u32,
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
}
pub const HAS_HANDLE: BindgenTy18 = 65536;
pub type BindgenTy18 = u32;
#[repr(C)]
pub struct FileRequest {
    pub request: Request,
    pub handle: u64,
}
#[repr(C)]
pub struct Mark {
    pub chosen: [u64; 2usize],
    pub is_set: u32,
    pub only_looks: u32,
}
pub const HAS_MARK: BindgenTy19 = 131072;
pub type BindgenTy19 = u32;
#[repr(C)]
pub struct MarkedRequest {
    pub file: FileRequest,
    pub mark: Mark,
}
#[repr(C)]
pub struct Bytes {
    pub data: *const ::core::ffi::c_void,
    pub len: usize,
}
#[repr(C)]
pub struct Buffer {
    pub data: *mut ::core::ffi::c_void,
    pub len: usize,
}
#[repr(C)]
pub struct Description {
    pub name: Bytes,
    pub version: Bytes,
    pub needs_device: u32,
    pub lacks: u32,
}
#[repr(C)]
pub struct Settings {
    pub options: Bytes,
    pub message: Buffer,
    pub read_only: u32,
}
#[repr(C)]
pub struct Config {
    pub max_file_bytes: u64,
    pub entry_lifetime_ns: u64,
    pub attr_lifetime_ns: u64,
    pub min_seconds: i64,
    pub max_seconds: i64,
    pub mapped: u32,
    pub features: u32,
    pub block_bytes: u32,
    pub magic: u32,
    pub uuid: [u8; 16usize],
}
#[repr(C)]
pub struct Start {
    pub settings: Settings,
    pub source: Bytes,
    pub key: Bytes,
    pub state: Bytes,
    pub cache_bytes: u64,
    pub device_bytes: u64,
    pub sector_bytes: u32,
    pub instance: *mut ::core::ffi::c_void,
    pub config: Config,
}
#[repr(C)]
pub struct Record {
    pub key: u64,
    pub numbers: [u64; 3usize],
    pub bytes: Bytes,
    pub kind: u8,
}
#[repr(C)]
pub struct RecoveryServices {
    pub resume: ::core::option::Option<
        unsafe extern "C" fn(
            sequence: u64,
            changes: *mut Bytes,
            count: usize,
        ) -> ::core::ffi::c_long,
    >,
    pub keep:
        ::core::option::Option<unsafe extern "C" fn(sequence: u64, change: *const u8, len: usize)>,
    pub durable: ::core::option::Option<unsafe extern "C" fn(sequence: u64)>,
    pub is_restoring: ::core::option::Option<unsafe extern "C" fn() -> bool>,
    pub put_record: ::core::option::Option<unsafe extern "C" fn(record: *const Record)>,
    pub remove_record: ::core::option::Option<unsafe extern "C" fn(key: u64)>,
    pub next_record:
        ::core::option::Option<unsafe extern "C" fn(last: *const Record) -> *const Record>,
}
pub const HAS_SHADOW: BindgenTy20 = 2;
pub const AS_SHADOW: BindgenTy20 = 2;
pub const NEEDS_CHECKPOINT: BindgenTy20 = 4;
pub type BindgenTy20 = u32;
#[repr(C)]
pub struct RecoveryOffer {
    pub services: *const RecoveryServices,
    pub is_resuming: u32,
    pub is_taken: u32,
}
#[repr(C)]
pub struct RecoverableStart {
    pub start: Start,
    pub offer: RecoveryOffer,
}
#[repr(C)]
pub struct ReportServices {
    pub is_open: ::core::option::Option<unsafe extern "C" fn() -> bool>,
    pub wants_call: ::core::option::Option<unsafe extern "C" fn() -> bool>,
    pub append: ::core::option::Option<unsafe extern "C" fn(bytes: *const u8, len: usize)>,
}
#[repr(C)]
pub struct ReportedStart {
    pub start: RecoverableStart,
    pub services: *const ReportServices,
}
#[repr(C)]
pub struct Handover {
    pub message: Buffer,
    pub state: Buffer,
    pub pages: [u64; 6usize],
}
#[repr(C)]
pub struct Statfs {
    pub blocks: u64,
    pub blocks_free: u64,
    pub blocks_available: u64,
    pub files: u64,
    pub files_free: u64,
}
#[repr(C)]
pub struct Attr {
    pub ino: u64,
    pub size: u64,
    pub allocated: u64,
    pub times: [i64; 3usize],
    pub btime: i64,
    pub generation: u32,
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
    pub flags: u32,
}
#[repr(C)]
pub struct Changes {
    pub size: u64,
    pub times: [i64; 3usize],
    pub valid: u32,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub flags: u32,
}
#[repr(C)]
pub struct Xattr {
    pub name: Bytes,
    pub value: Bytes,
    pub mode: u32,
}
#[repr(C)]
pub struct Query {
    pub name: Bytes,
    pub value: Buffer,
}
#[repr(C)]
pub struct NewInode {
    pub xattrs: *mut Xattr,
    pub xattr_count: u32,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
    pub flags: u32,
}
#[repr(C)]
pub struct Entry {
    pub name: Bytes,
    pub target: Bytes,
    pub linked: u64,
    pub inode: *const NewInode,
    pub attr: *mut Attr,
}
#[repr(C)]
pub struct Rename {
    pub from: Bytes,
    pub to: Bytes,
    pub to_dir: u64,
    pub whiteout: *const NewInode,
    pub mode: u32,
}
#[repr(C)]
pub struct MarkedRename {
    pub rename: Rename,
    pub moved: u64,
}
#[repr(C)]
pub struct Dirent {
    pub ino: u64,
    pub next: u64,
    pub name_len: u32,
    pub file_type: u32,
}
#[repr(C)]
pub struct Listing {
    pub entries: Buffer,
    pub handle: u64,
    pub position: u64,
    pub more: u32,
}
#[repr(C)]
pub struct Lock {
    pub first: u64,
    pub last: u64,
    pub owner: u64,
    pub kind: u32,
    pub pid: u32,
}
#[repr(C)]
pub struct Ioctl {
    pub data: Buffer,
    pub command: u32,
    pub open_flags: u16,
    pub may_change: u8,
    pub wants_change: u8,
}
#[repr(C)]
pub struct Transfer {
    pub offset: u64,
    pub data: *mut ::core::ffi::c_void,
    pub len: usize,
}
#[repr(C)]
pub struct Range {
    pub offset: u64,
    pub len: u64,
    pub detail: u64,
}
#[repr(C)]
pub struct Copy {
    pub from: u64,
    pub from_offset: u64,
    pub len: u64,
    pub offset: u64,
}
#[repr(C)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    pub address: u64,
    pub kind: u16,
    pub device: u8,
    pub flags: u8,
}
#[repr(C)]
pub struct Checksum {
    pub crc: u32,
    pub len: u32,
}
#[repr(C)]
pub struct Closing {
    pub handle: u64,
    pub flags: u64,
}
#[repr(C)]
pub struct BackingFile {
    pub handle: u64,
    pub ino: u64,
    pub directory: u32,
}
#[repr(C)]
pub struct Process {
    pub started: u64,
    pub seen_ns: u64,
    pub name: [u8; 16usize],
    pub pid: u32,
}
