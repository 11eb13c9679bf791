//! Copying a tree into a new volume, with the calls that a host would make.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context as _, Result, anyhow, ensure};
use rustix::fs::Stat;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use wappa::{
    Context, Declaration, DeviceNumber, Errno, Features, FileSystem, FileType, Ino, InodeFlags,
    Mode, Mount, Name, NewInode, OpenFlags, SetAttr, Timestamp, XattrMode,
};
use wappa_os::process::own_context;
use wappa_os::report;

use super::survey::{ENTRY_BYTES, Survey};
use super::walk::{self, Entry, Identity, Visitor};
use crate::meter::Meter;

const CHUNK_BYTES: usize = 1 << 20;

struct Filler<'a> {
    fs: &'a dyn FileSystem,
    cx: Context<'a>,
    features: Features,
    /// The directories on the way down. They get their times last, as new names change those.
    dirs: Vec<(Ino, Stat, InodeFlags)>,
    /// The inodes that have further names. They stay referenced, and get their flags at the end.
    linked: BTreeMap<Identity, (Ino, InodeFlags)>,
    buffer: Vec<u8>,
    dropped_xattrs: usize,
    dropped_flags: usize,
    interrupted: Arc<AtomicBool>,
    meter: Meter,
    done_bytes: u64,
    total_bytes: u64,
}

pub fn fill(declaration: &Declaration, mount: &Mount, top: &Path, survey: &Survey) -> Result<()> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let cx = own_context();
    let fs = declaration.init(&cx, mount).and_then(|fs| wappa::streamed(fs, mount));
    let fs = fs.context("cannot open the new volume")?;
    let mut filler = Filler {
        fs: &*fs,
        cx,
        features: fs.config().features,
        dirs: Vec::new(),
        linked: BTreeMap::new(),
        buffer: vec![0; CHUNK_BYTES],
        dropped_xattrs: 0,
        dropped_flags: 0,
        interrupted,
        meter: Meter::new("copying"),
        done_bytes: 0,
        total_bytes: survey.cost_bytes(),
    };
    walk::walk(top, &mut filler)?;
    for (ino, flags) in std::mem::take(&mut filler.linked).into_values() {
        filler.set_flags(ino, flags).map_err(explain).context("cannot copy a file's flags")?;
    }
    fs.destroy(&cx).context("cannot finish the volume")?;
    let Filler { dropped_xattrs, dropped_flags, .. } = { filler };
    let losses = [("extended attributes or ACLs", dropped_xattrs), ("chattr flags", dropped_flags)];
    for (what, count) in losses.into_iter().filter(|&(_, count)| count > 0) {
        report::say(format!("{} keeps no {what}; left out {count}", declaration.name()));
    }
    Ok(())
}

impl Visitor for Filler<'_> {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        self.copy(entry).map_err(explain)
    }

    fn leave(&mut self) -> Result<()> {
        let (ino, stat, flags) = self.dirs.pop().context("it was never entered")?;
        self.restore(ino, &stat).and_then(|()| self.set_flags(ino, flags)).map_err(explain)?;
        if ino != Ino::ROOT {
            self.fs.forget(&self.cx, ino);
        }
        Ok(())
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Errno>() {
        Some(&Errno::ENOSPC) => anyhow!("the volume or its disk is full; try a larger --size"),
        Some(errno) => anyhow!("the new volume does not take it ({errno})"),
        None => error,
    }
}

impl Filler<'_> {
    fn copy(&mut self, entry: &Entry) -> Result<()> {
        self.advance(ENTRY_BYTES)?;
        let (fs, cx, stat) = (self.fs, &{ self.cx }, &entry.stat);
        let Some(&(dir, ..)) = self.dirs.last() else {
            self.dirs.push((Ino::ROOT, *stat, entry.flags()?));
            return self.copy_xattrs(entry, Ino::ROOT);
        };
        let name = Name::new(entry.name.to_bytes())?;
        if let Some(&(ino, _)) = self.linked.get(&walk::identity(stat)) {
            return Ok(fs.link(cx, ino, dir, name).map(drop)?);
        }
        let mode = Mode::from_bits(stat.st_mode).context("it is of an unknown type")?;
        let mut new = NewInode::new(mode, stat.st_uid, stat.st_gid);
        // Every number that Linux gives out lies in the low half, in the same encoding.
        new.rdev = DeviceNumber(stat.st_rdev as u32);
        let made = match mode.file_type() {
            FileType::Directory => fs.mkdir(cx, dir, name, &new),
            FileType::Symlink => fs.symlink(cx, dir, name, &new, entry.target()?.to_bytes()),
            _ => fs.mknod(cx, dir, name, &new),
        };
        let ino = made?.ino;
        if mode.file_type() == FileType::Regular && stat.st_size > 0 {
            self.copy_data(entry, ino)?;
        }
        self.copy_xattrs(entry, ino)?;
        if mode.is_dir() {
            self.dirs.push((ino, *stat, entry.flags()?));
            return Ok(());
        }
        self.restore(ino, stat)?;
        if stat.st_nlink > 1 {
            self.linked.insert(walk::identity(stat), (ino, entry.flags()?));
        } else {
            self.set_flags(ino, entry.flags()?)?;
            fs.forget(cx, ino);
        }
        Ok(())
    }

    fn copy_data(&mut self, entry: &Entry, ino: Ino) -> Result<()> {
        let (fs, cx, size) = (self.fs, &{ self.cx }, entry.stat.st_size as u64);
        ensure!(size <= fs.config().max_file_bytes, Errno::EFBIG);
        let file = entry.file.context("it is not open")?;
        let handle = fs.open(cx, ino, OpenFlags::WRITE)?;
        let mut end = 0;
        while let Some(run) = entry.data_from(end)? {
            for offset in run.clone().step_by(CHUNK_BYTES) {
                let len = (run.end - offset).min(CHUNK_BYTES as u64);
                let chunk = &mut self.buffer[..len as usize];
                file.read_exact_at(chunk, offset)?;
                fs.write(cx, ino, offset, chunk)?;
                self.advance(len)?;
            }
            end = run.end;
        }
        if end < size {
            let mut changes = SetAttr::default();
            changes.size = Some(size);
            fs.setattr(cx, ino, &changes)?;
        }
        if self.features.contains(Features::FLUSH) {
            fs.flush(cx, ino, handle)?;
        }
        fs.release(cx, ino, handle, OpenFlags::WRITE);
        Ok(())
    }

    fn copy_xattrs(&mut self, entry: &Entry, ino: Ino) -> Result<()> {
        let xattrs = entry.xattrs(&mut self.buffer)?;
        if !self.features.contains(Features::XATTRS) {
            self.dropped_xattrs += xattrs.len();
            return Ok(());
        }
        for xattr in xattrs {
            self.fs.setxattr(&self.cx, ino, &xattr.name, &xattr.value, XattrMode::Either)?;
        }
        Ok(())
    }

    fn restore(&self, ino: Ino, stat: &Stat) -> Result<()> {
        let mut changes = SetAttr::default();
        changes.atime = Some(Timestamp::from_parts(stat.st_atime, stat.st_atime_nsec as u32));
        changes.mtime = Some(Timestamp::from_parts(stat.st_mtime, stat.st_mtime_nsec as u32));
        // The others were made with these.
        if ino == Ino::ROOT {
            changes.permissions = Some(stat.st_mode as u16 & 0o7777);
            (changes.uid, changes.gid) = (Some(stat.st_uid), Some(stat.st_gid));
        }
        Ok(self.fs.setattr(&self.cx, ino, &changes).map(drop)?)
    }

    /// This comes last, since an immutable inode takes no other change.
    fn set_flags(&mut self, ino: Ino, flags: InodeFlags) -> Result<()> {
        if !self.features.contains(Features::INODE_FLAGS) {
            self.dropped_flags += flags.iter().count();
        } else if !flags.is_empty() {
            let mut changes = SetAttr::default();
            changes.flags = Some(flags);
            self.fs.setattr(&self.cx, ino, &changes)?;
        }
        Ok(())
    }

    fn advance(&mut self, bytes: u64) -> Result<()> {
        ensure!(!self.interrupted.load(Relaxed), "interrupted");
        self.done_bytes += bytes;
        self.meter.show(self.done_bytes, self.total_bytes);
        Ok(())
    }
}
