//! The FUSE protocol's numbers and structures, as `linux/fuse.h` has them. A structure that only one
//! handler uses stands beside that handler, and the opcodes are in the table of requests.
//!
//! A field whose name starts with an underscore is one that we neither read nor set. Each opcode
//! and structure carries the protocol version from which the header has it in this form, for the
//! test that compares them.

#[cfg(test)]
mod tests;
#[cfg(test)]
pub use tests::Layout;

pub const MAJOR_VERSION: u32 = 7;
pub const MINOR_VERSION: u32 = 40;
/// Linux 5.14.
pub const OLDEST_MINOR_VERSION: u32 = 34;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// Constants that the preprocessor cannot see, since the header has them in an `enum`.
macro_rules! enumerators {
    ($($name:ident = $value:literal $(since $minor:literal)?,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        const ENUMERATORS: &[(&str, u32, u32)] = &[$((stringify!($name), $value, 0 $(+ $minor)?)),*];
    };
}

macro_rules! structures {
    ($($name:ident = $c_name:ident $(since $minor:literal)? { $($field:ident: $type:ty),* })*) => {
        $(
            #[derive(Clone, Copy, Default)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type),*
            }
        )*

        #[cfg(test)]
        pub const STRUCTURES: &[crate::abi::Layout] = &[$(crate::abi::Layout {
            name: stringify!($c_name),
            since: 0 $(+ $minor)?,
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}
pub(crate) use structures;

constants! {
    FUSE_ASYNC_READ: u64 = 1 << 0;
    FUSE_POSIX_LOCKS: u64 = 1 << 1;
    FUSE_EXPORT_SUPPORT: u64 = 1 << 4;
    FUSE_BIG_WRITES: u64 = 1 << 5;
    FUSE_DONT_MASK: u64 = 1 << 6;
    FUSE_FLOCK_LOCKS: u64 = 1 << 10;
    FUSE_HAS_IOCTL_DIR: u64 = 1 << 11;
    FUSE_AUTO_INVAL_DATA: u64 = 1 << 12;
    FUSE_DO_READDIRPLUS: u64 = 1 << 13;
    FUSE_READDIRPLUS_AUTO: u64 = 1 << 14;
    FUSE_ASYNC_DIO: u64 = 1 << 15;
    FUSE_WRITEBACK_CACHE: u64 = 1 << 16;
    FUSE_PARALLEL_DIROPS: u64 = 1 << 18;
    FUSE_POSIX_ACL: u64 = 1 << 20;
    FUSE_MAX_PAGES: u64 = 1 << 22;
    FUSE_CACHE_SYMLINKS: u64 = 1 << 23;
    FUSE_NO_OPENDIR_SUPPORT: u64 = 1 << 24;
    FUSE_HANDLE_KILLPRIV_V2: u64 = 1 << 28;
    FUSE_SETXATTR_EXT: u64 = 1 << 29;
    FUSE_INIT_EXT: u64 = 1 << 30;
    FUSE_SECURITY_CTX: u64 = 1 << 32;
    FUSE_DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
    FUSE_PASSTHROUGH: u64 = 1 << 37;
    FUSE_NO_EXPORT_SUPPORT: u64 = 1 << 38;
    FUSE_HAS_RESEND: u64 = 1 << 39;

    FUSE_UNIQUE_RESEND: u64 = 1 << 63;

    FATTR_MODE: u32 = 1 << 0;
    FATTR_UID: u32 = 1 << 1;
    FATTR_GID: u32 = 1 << 2;
    FATTR_SIZE: u32 = 1 << 3;
    FATTR_ATIME: u32 = 1 << 4;
    FATTR_MTIME: u32 = 1 << 5;
    FATTR_FH: u32 = 1 << 6;
    FATTR_ATIME_NOW: u32 = 1 << 7;
    FATTR_CTIME: u32 = 1 << 10;
    FATTR_KILL_SUIDGID: u32 = 1 << 11;

    FOPEN_DIRECT_IO: u32 = 1 << 0;
    FOPEN_KEEP_CACHE: u32 = 1 << 1;
    FOPEN_NONSEEKABLE: u32 = 1 << 2;
    FOPEN_CACHE_DIR: u32 = 1 << 3;
    FOPEN_PASSTHROUGH: u32 = 1 << 7;

    FUSE_GETATTR_FH: u32 = 1 << 0;
    FUSE_READ_LOCKOWNER: u32 = 1 << 1;
    FUSE_WRITE_CACHE: u32 = 1 << 0;
    FUSE_WRITE_KILL_SUIDGID: u32 = 1 << 2;
    FUSE_FSYNC_FDATASYNC: u32 = 1 << 0;
    FUSE_POLL_SCHEDULE_NOTIFY: u32 = 1 << 0;
    FUSE_IOCTL_DIR: u32 = 1 << 4;
    FUSE_SETXATTR_ACL_KILL_SGID: u32 = 1 << 0;
}

enumerators! {
    FUSE_NOTIFY_POLL = 1,
    FUSE_NOTIFY_INVAL_INODE = 2,
    FUSE_NOTIFY_INVAL_ENTRY = 3,
    FUSE_NOTIFY_STORE = 4,
    FUSE_NOTIFY_RESEND = 7 since 40,
    FUSE_MAX_NR_SECCTX = 31 since 38,
}

structures! {
    InHeader = fuse_in_header {
        len: u32, opcode: u32, unique: u64, nodeid: u64, uid: u32, gid: u32, pid: u32, _rest: u32
    }
    OutHeader = fuse_out_header { len: u32, error: i32, unique: u64 }
    InitIn = fuse_init_in since 36 {
        major: u32, minor: u32, max_readahead: u32, flags: u32, flags2: u32, _rest: [u32; 11]
    }
    InitOut = fuse_init_out since 40 {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16,
        congestion_threshold: u16, max_write: u32, time_gran: u32, max_pages: u16,
        _map_alignment: u16, flags2: u32, max_stack_depth: u32, _rest: [u32; 6]
    }
    Attr = fuse_attr {
        ino: u64, size: u64, blocks: u64, atime: i64, mtime: i64, ctime: i64, atimensec: u32,
        mtimensec: u32, ctimensec: u32, mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32,
        blksize: u32, _flags: u32
    }
    GetattrIn = fuse_getattr_in { getattr_flags: u32, _pad: u32, fh: u64 }
    AttrOut = fuse_attr_out { attr_valid: u64, attr_valid_nsec: u32, _pad: u32, attr: Attr }
    EntryOut = fuse_entry_out {
        nodeid: u64, generation: u64, entry_valid: u64, attr_valid: u64, entry_valid_nsec: u32,
        attr_valid_nsec: u32, attr: Attr
    }
    CreateIn = fuse_create_in { flags: u32, mode: u32, umask: u32, _open_flags: u32 }
    ExtHeader = fuse_ext_header since 38 { size: u32, r#type: u32 }
    Secctx = fuse_secctx since 36 { size: u32, _pad: u32 }
    OpenOut = fuse_open_out since 40 { fh: u64, open_flags: u32, backing_id: i32 }
    BackingMap = fuse_backing_map since 40 { fd: i32, _flags: u32, _pad: u64 }
    ReleaseIn = fuse_release_in { fh: u64, _flags: u32, _release_flags: u32, _lock_owner: u64 }
    ReadIn = fuse_read_in {
        fh: u64, offset: u64, size: u32, read_flags: u32, _lock_owner: u64, flags: u32, _pad: u32
    }
    InvalInodeOut = fuse_notify_inval_inode_out { ino: u64, off: i64, len: i64 }
    StoreOut = fuse_notify_store_out { nodeid: u64, offset: u64, size: u32, _pad: u32 }
    InvalEntryOut = fuse_notify_inval_entry_out { parent: u64, namelen: u32, _flags: u32 }
}
