//! The attributes of inodes and of the volume.

use std::time::Duration;

use rustix::fs::StatxFlags;
use wappa::{Attr, Name, Result, SetAttr, Timestamp};
use wappa_core::SetAttrOptions;

use super::Call;
use super::data::as_lost_write;
use crate::abi::{self, AttrOut, EntryOut, GetattrIn, structures};

structures! {
    StatxTime = fuse_sx_time since 39 { tv_sec: i64, tv_nsec: u32, _pad: u32 }
    Statx = fuse_statx since 39 {
        mask: u32, blksize: u32, _attributes: u64, nlink: u32, uid: u32, gid: u32, mode: u16,
        _pad: u16, ino: u64, size: u64, blocks: u64, _attributes_mask: u64, atime: StatxTime,
        btime: StatxTime, ctime: StatxTime, mtime: StatxTime, rdev_major: u32, rdev_minor: u32,
        _rest: [u64; 15]
    }
    StatxOut = fuse_statx_out since 39 {
        attr_valid: u64, attr_valid_nsec: u32, _flags: u32, _spare: [u64; 2], stat: Statx
    }
    SetattrIn = fuse_setattr_in {
        valid: u32, _pad: u32, fh: u64, size: u64, _lock_owner: u64, atime: i64, mtime: i64,
        ctime: i64, atimensec: u32, mtimensec: u32, ctimensec: u32, mode: u32, _unused: u32,
        uid: u32, gid: u32, _rest: u32
    }
    StatfsOut = fuse_kstatfs {
        blocks: u64, bfree: u64, bavail: u64, files: u64, ffree: u64, bsize: u32, namelen: u32,
        frsize: u32, _rest: [u32; 7]
    }
}

/// A century stands for "until invalidated".
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
const SECTOR_BYTES: u64 = 512;
const PREFERRED_IO_BYTES: u32 = 4096;

fn lifetime(lifetime: Option<Duration>) -> (u64, u32) {
    let lifetime = lifetime.unwrap_or(FOREVER).min(FOREVER);
    (lifetime.as_secs(), lifetime.subsec_nanos())
}

fn encode(attr: &Attr) -> abi::Attr {
    let [atime, mtime, ctime] = [attr.atime, attr.mtime, attr.ctime].map(Timestamp::to_parts);
    abi::Attr {
        ino: attr.ino.0,
        size: attr.size,
        blocks: attr.allocated.div_ceil(SECTOR_BYTES),
        atime: atime.0,
        mtime: mtime.0,
        ctime: ctime.0,
        atimensec: atime.1,
        mtimensec: mtime.1,
        ctimensec: ctime.1,
        mode: attr.mode.bits(),
        nlink: attr.nlink,
        uid: attr.uid,
        gid: attr.gid,
        rdev: attr.rdev.0,
        blksize: PREFERRED_IO_BYTES,
        _flags: 0,
    }
}

fn decode(set: &SetattrIn) -> SetAttr {
    let given = |bit| set.valid & bit != 0;
    let time = |bit, seconds, nanos| given(bit).then(|| Timestamp::from_parts(seconds, nanos));
    let mut changes = SetAttr::default();
    changes.permissions = given(abi::FATTR_MODE).then_some(set.mode as u16 & 0o7777);
    changes.uid = given(abi::FATTR_UID).then_some(set.uid);
    changes.gid = given(abi::FATTR_GID).then_some(set.gid);
    changes.size = given(abi::FATTR_SIZE).then_some(set.size);
    changes.atime = time(abi::FATTR_ATIME, set.atime, set.atimensec);
    changes.mtime = time(abi::FATTR_MTIME, set.mtime, set.mtimensec);
    changes.ctime = time(abi::FATTR_CTIME, set.ctime, set.ctimensec);
    changes
}

impl Call<'_> {
    pub(super) fn attr_out(&self, attr: &Attr) -> AttrOut {
        let expires_at_once = self.is_shared() || self.keeps_watching(attr);
        let (attr_valid, attr_valid_nsec) = match expires_at_once {
            true => (0, 0),
            false => lifetime(self.core().config.attr_lifetime),
        };
        AttrOut { attr_valid, attr_valid_nsec, _pad: 0, attr: encode(attr) }
    }

    /// Says what a name stands for. The caller must have counted a reference to it.
    pub(super) fn entry_out(&self, attr: &Attr) -> EntryOut {
        let (nodeid, generation) = (attr.ino.0, attr.generation.into());
        let AttrOut { attr_valid, attr_valid_nsec, attr, .. } = self.attr_out(attr);
        let (entry_valid, entry_valid_nsec) = lifetime(self.core().config.entry_lifetime);
        EntryOut {
            nodeid,
            generation,
            entry_valid,
            attr_valid,
            entry_valid_nsec,
            attr_valid_nsec,
            attr,
        }
    }

    /// Says that a name stands for nothing, in a way that the kernel may cache unless a direct
    /// client could make it.
    pub(super) fn absent(&self) -> EntryOut {
        if self.is_shared() {
            return EntryOut::default();
        }
        let (entry_valid, entry_valid_nsec) = lifetime(self.core().config.entry_lifetime);
        EntryOut { entry_valid, entry_valid_nsec, ..EntryOut::default() }
    }

    pub(super) fn getattr(&self, request: GetattrIn) -> Result<AttrOut> {
        if request.getattr_flags & abi::FUSE_GETATTR_FH == 0 {
            return Ok(self.attr_out(&self.attr()?));
        }
        self.admit_write(request.fh)
    }

    pub(super) fn statx(&self) -> Result<StatxOut> {
        let attr = self.attr()?;
        let AttrOut { attr_valid, attr_valid_nsec, attr: basic, .. } = self.attr_out(&attr);
        let time = |time: Timestamp| {
            let (tv_sec, tv_nsec) = time.to_parts();
            StatxTime { tv_sec, tv_nsec, _pad: 0 }
        };
        let stat = Statx {
            mask: (StatxFlags::BASIC_STATS | StatxFlags::BTIME).bits(),
            blksize: basic.blksize,
            nlink: basic.nlink,
            uid: basic.uid,
            gid: basic.gid,
            mode: basic.mode as u16,
            ino: basic.ino,
            size: basic.size,
            blocks: basic.blocks,
            atime: time(attr.atime),
            btime: time(attr.btime),
            ctime: time(attr.ctime),
            mtime: time(attr.mtime),
            rdev_major: rustix::fs::major(basic.rdev.into()),
            rdev_minor: rustix::fs::minor(basic.rdev.into()),
            ..Statx::default()
        };
        Ok(StatxOut { attr_valid, attr_valid_nsec, stat, ..StatxOut::default() })
    }

    pub(super) fn setattr(&self, set: &SetattrIn) -> Result<Attr> {
        let changes = decode(set);
        // Where the VFS would have cleared the setuid bit for `chown(-1, -1)`, a write or a
        // `fallocate`, FUSE sends a request with nothing else in it.
        let is_empty = SetAttr::default() == without_ctime(changes);
        // A write-through may follow, which must not take the space of earlier cached writes.
        if is_empty && self.caches_writes() {
            self.write_back_if_low_after(0);
        }
        let how = SetAttrOptions {
            drops_privileges: is_empty || set.valid & abi::FATTR_KILL_SUIDGID != 0,
            is_touch: set.valid & abi::FATTR_ATIME_NOW != 0,
        };
        let is_writeback = set.valid == abi::FATTR_MTIME | abi::FATTR_CTIME | abi::FATTR_FH;
        let outcome = self.request.setattr(self.ino, changes, how);
        if is_writeback { outcome.map_err(as_lost_write) } else { outcome }
    }

    pub(super) fn readlink(&self) -> Result<Vec<u8>> {
        self.fs.readlink(self.cx, self.ino).inspect(|_| self.request.note_access(self.ino, false))
    }

    pub(super) fn statfs(&self) -> Result<StatfsOut> {
        let (usage, block_bytes) = (self.request.statfs()?, self.core().config.block_bytes);
        Ok(StatfsOut {
            blocks: usage.blocks,
            bfree: usage.blocks_free,
            bavail: usage.blocks_available,
            files: usage.files,
            ffree: usage.files_free,
            bsize: block_bytes,
            frsize: block_bytes,
            namelen: Name::MAX_BYTES as u32,
            ..StatfsOut::default()
        })
    }
}

fn without_ctime(mut changes: SetAttr) -> SetAttr {
    changes.ctime = None;
    changes
}
