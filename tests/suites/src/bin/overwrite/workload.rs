//! System calls, each checked against a model.
//!
//! They are made so that the server answers, and not the kernel's caches: names are fresh, data is
//! direct, attributes are asked for anew, and a directory is listed after it has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::fs::{self as sys, AtFlags, FileType, OFlags, StatxFlags, XattrFlags};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

const DIRECTORIES: usize = 12;
/// With their names and attributes, these take more than the cache.
const FILES: usize = 250;
const MAX_OPEN: usize = 8;
const MAX_FILE_BYTES: usize = 24 << 10;
const MAX_WRITE_BYTES: usize = 6 << 10;
const MAX_XATTR_BYTES: usize = 1200;
const FITRIM: Opcode = opcode::read_write::<[u64; 3]>(b'X', 121);

#[derive(Default)]
struct Inode {
    names: Vec<PathBuf>,
    mode: u32,
    data: Vec<u8>,
    xattrs: BTreeMap<String, Vec<u8>>,
    /// It always is if it has no name.
    open: Option<File>,
}

pub struct Workload {
    root: PathBuf,
    files: Vec<Inode>,
    rng: Rng,
}

fn open(path: &Path, create: bool) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create_new(create).mode(0o600);
    options.custom_flags(OFlags::DIRECT.bits() as i32).open(path).context("open")
}

fn bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(1..=most)];
    rng.fill(&mut bytes);
    bytes
}

impl Inode {
    fn open(&mut self) -> Result<File> {
        self.open.take().map_or_else(|| open(&self.names[0], false), Ok)
    }

    fn write(&mut self, file: &File, rng: &mut Rng) -> Result<()> {
        let data = bytes(rng, MAX_WRITE_BYTES);
        let offset = rng.usize(..MAX_FILE_BYTES - data.len());
        self.data.resize(self.data.len().max(offset + data.len()), 0);
        self.data[offset..][..data.len()].copy_from_slice(&data);
        file.write_all_at(&data, offset as u64).context("write")
    }

    fn change_xattr(&mut self, file: &File, rng: &mut Rng) -> Result<()> {
        let name = format!("user.{}", rng.u8(..3));
        if self.xattrs.remove(&name).is_some() && rng.bool() {
            return sys::fremovexattr(file, &name).context("removexattr");
        }
        let value = self.xattrs.entry(name.clone()).or_insert(bytes(rng, MAX_XATTR_BYTES));
        sys::fsetxattr(file, &name, value, XattrFlags::empty()).context("setxattr")
    }

    fn compare(&self, file: &File) -> Result<()> {
        let anew = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let stat = sys::statx(file, "", anew, StatxFlags::BASIC_STATS).context("statx")?;
        let found = (u32::from(stat.stx_mode), stat.stx_nlink as usize, stat.stx_size as usize);
        let mode = FileType::RegularFile.as_raw_mode() | self.mode;
        let due = (mode, self.names.len(), self.data.len());
        ensure!(found == due, "mode, links and size are {found:?}, not {due:?}");
        ensure!((stat.stx_uid, stat.stx_gid) == (0, 0), "the owner is wrong");

        let mut buffer = vec![0; MAX_FILE_BYTES + 1];
        let len = file.read_at(&mut buffer, 0).context("read")?;
        ensure!(buffer[..len] == self.data, "the contents are wrong");
        let len = sys::flistxattr(file, &mut buffer[..]).context("listxattr")?;
        let mut listed = Vec::from_iter(str::from_utf8(&buffer[..len])?.split_terminator('\0'));
        listed.sort_unstable();
        ensure!(listed.iter().eq(self.xattrs.keys()), "the list of xattrs is wrong");
        for (name, value) in &self.xattrs {
            let len = sys::fgetxattr(file, name, &mut buffer[..]).context("getxattr")?;
            ensure!(buffer[..len] == *value, "an xattr is wrong");
        }
        Ok(())
    }
}

impl Workload {
    pub fn populate(root: &Path, rng: Rng) -> Result<Workload> {
        let mut workload = Workload { root: root.into(), files: Vec::new(), rng };
        (0..DIRECTORIES).try_for_each(|index| fs::create_dir(workload.directory(index)))?;
        (0..FILES).try_for_each(|_| workload.create())?;
        Ok(workload)
    }

    pub fn run(&mut self, steps: usize) -> Result<()> {
        (0..steps).try_for_each(|_| if self.rng.u8(..16) == 0 { self.sync() } else { self.step() })
    }

    pub fn run_without_sync(&mut self, steps: usize) -> Result<()> {
        (0..steps).try_for_each(|_| self.step())
    }

    pub fn sync(&self) -> Result<()> {
        File::open(&self.root)?.sync_all().context("fsync")
    }

    /// A trim begins with one. This one covers only the superblock, and so discards nothing.
    pub fn checkpoint(&self) -> Result<()> {
        let (root, mut range) = (File::open(&self.root)?, [0u64, 4096, 0]);
        // SAFETY: `FITRIM` reads and writes a start, a length and a least length, of 64 bits each.
        unsafe { ioctl(root, Updater::<FITRIM, _>::new(&mut range)) }.context("trim")
    }

    pub fn close_all(&mut self) -> Result<()> {
        for inode in &mut self.files {
            inode.open.take().map_or(Ok(()), |file| inode.compare(&file))?;
        }
        self.files.retain(|inode| !inode.names.is_empty());
        Ok(())
    }

    pub fn compare_all(&self) -> Result<()> {
        ensure!(fs::read_dir(&self.root)?.count() == DIRECTORIES, "the root's listing is wrong");
        (0..DIRECTORIES).try_for_each(|index| self.compare_listing(&self.directory(index)))?;
        let compare =
            |it: &Inode| it.names.iter().try_for_each(|name| it.compare(&open(name, false)?));
        self.files.iter().try_for_each(compare)
    }

    fn step(&mut self) -> Result<()> {
        match self.rng.u8(..16) {
            0..3 if self.files.len() < FILES => self.create(),
            3 => self.make_others(),
            _ => self.use_file(),
        }
    }

    fn create(&mut self) -> Result<()> {
        let name = self.fresh_name();
        let file = open(&name, true)?;
        let mut inode = Inode { names: vec![name], mode: 0o600, ..Inode::default() };
        inode.write(&file, &mut self.rng)?;
        inode.change_xattr(&file, &mut self.rng)?;
        self.files.push(inode);
        Ok(())
    }

    fn make_others(&mut self) -> Result<()> {
        let (dir, target) = (self.fresh_name(), self.fresh_name());
        let link = dir.join("link");
        fs::create_dir(&dir).context("mkdir")?;
        symlink(&target, &link).context("symlink")?;
        ensure!(fs::read_link(&link).context("readlink")? == target, "a link's target is wrong");
        ensure!(!link.try_exists().context("lookup")?, "a name exists that was never made");
        let refusal = sys::rmdir(&dir);
        ensure!(refusal == Err(rustix::io::Errno::NOTEMPTY), "rmdir has given {refusal:?}");
        fs::remove_file(&link).context("unlink")?;
        fs::remove_dir(&dir).context("rmdir")?;
        self.compare_listing(dir.parent().unwrap_or(&dir))
    }

    fn use_file(&mut self) -> Result<()> {
        let held =
            Vec::from_iter((0..self.files.len()).filter(|&it| self.files[it].open.is_some()));
        let index = self.rng.choice(&held).copied().filter(|_| self.rng.u8(..3) == 0);
        let index = index.unwrap_or(self.rng.usize(..self.files.len()));
        let (name, mut inode) = (self.fresh_name(), self.files.swap_remove(index));
        let (file, rng) = (inode.open()?, &mut self.rng);
        match (rng.u8(..12), inode.names.len()) {
            (0, _) => {
                inode.data.resize(rng.usize(..MAX_FILE_BYTES), 0);
                file.set_len(inode.data.len() as u64).context("truncate")?;
            }
            (1, _) => {
                inode.mode = rng.u32(..0o1000);
                file.set_permissions(Permissions::from_mode(inode.mode)).context("chmod")?;
            }
            (2 | 3, _) => inode.change_xattr(&file, rng)?,
            (4, 1..) => {
                fs::hard_link(&inode.names[0], &name).context("link")?;
                inode.names.push(name);
            }
            (5, 1..) => {
                fs::rename(&inode.names[0], &name).context("rename")?;
                inode.names[0] = name;
            }
            (6..9, 1..) => fs::remove_file(inode.names.swap_remove(0)).context("unlink")?,
            _ => inode.write(&file, rng)?,
        }
        inode.compare(&file)?;
        inode.open = (held.len() < MAX_OPEN && rng.bool()).then_some(file);
        if inode.open.is_some() || !inode.names.is_empty() {
            self.files.push(inode);
        }
        Ok(())
    }

    fn compare_listing(&self, dir: &Path) -> Result<()> {
        let listed = fs::read_dir(dir).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
        let mut listed: Vec<_> = listed.context("readdir")?;
        listed.sort_unstable();
        let names = self.files.iter().flat_map(|inode| &inode.names);
        let due = BTreeSet::from_iter(names.filter(|name| name.parent() == Some(dir)));
        ensure!(listed.iter().eq(due), "a listing is wrong");
        Ok(())
    }

    fn directory(&self, index: usize) -> PathBuf {
        self.root.join(index.to_string())
    }

    fn fresh_name(&mut self) -> PathBuf {
        let (index, len) = (self.rng.usize(..DIRECTORIES), self.rng.usize(12..100));
        self.directory(index).join(String::from_iter((0..len).map(|_| self.rng.alphanumeric())))
    }
}
