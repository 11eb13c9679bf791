//! Damages blocks of file data in an image, mounts it, and reads every file in every way.
//!
//! A read must give the right bytes, or fail if it touches a damaged block. The seed alone decides
//! the damage, so a reader in another process knows it too. It needs root, and `wappa` on the `PATH`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ptr, slice};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use fastrand::Rng;
use rustix::fs::{FallocateFlags, MemfdFlags, OFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::mount::{MountFlags, UnmountFlags};

const BLOCK: usize = 4096;
/// The name and the length of each file that has blocks of its own.
const FILES: [(&str, usize); 5] = [
    ("short", 1500),
    ("appended", 5 * BLOCK + 77),
    ("overwritten", 8 * BLOCK),
    ("preallocated", 4 * BLOCK),
    ("cloned", 12 * BLOCK),
];
/// It shares the blocks of the last file.
const CLONE: &str = "clone";

#[derive(Parser)]
enum Action {
    /// Tries so many images. Each is `image`, damaged in another way.
    Run { host: Host, image: PathBuf, dir: PathBuf, images: u64 },
    /// Reads the files of one image.
    Read { dir: PathBuf, seed: u64 },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Host {
    Kernel,
    Fuse,
    Direct,
}

/// A file's index in `FILES`, and a block of that file.
type Place = (usize, usize);

#[repr(align(4096))]
struct Aligned([u8; 12 * BLOCK]);

fn contents(file: usize) -> Vec<u8> {
    let mut bytes = vec![0; FILES[file].1];
    Rng::with_seed(file as u64).fill(&mut bytes);
    bytes
}

fn damaged_places(seed: u64) -> Vec<Place> {
    let mut rng = Rng::with_seed(seed);
    let count = rng.usize(1..=4);
    let places = FILES.iter().enumerate();
    let places = places.flat_map(|(file, it)| (0..it.1.div_ceil(BLOCK)).map(move |at| (file, at)));
    rng.choose_multiple(places, count)
}

fn wappa(args: &[&str], paths: &[&Path]) -> Result<()> {
    let output = Command::new("wappa").args(args).args(paths).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

impl Host {
    /// The kernel host needs no program, which an emulator would take long to start.
    fn while_mounted(
        self,
        image: &Path,
        dir: &Path,
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match self {
            Host::Kernel => rustix::mount::mount(image, dir, "wappafs", MountFlags::empty(), None)?,
            Host::Fuse => wappa(&["mount", "--host", "fuse"], &[image, dir])?,
            Host::Direct => wappa(&["mount", "--host", "direct"], &[image, dir])?,
        }
        let outcome = run();
        match self {
            Host::Kernel => rustix::mount::unmount(dir, UnmountFlags::empty())?,
            _ => wappa(&["umount"], &[dir])?,
        }
        outcome
    }
}

/// Each file gets its checksums by another path.
fn make_files(dir: &Path) -> Result<()> {
    for (index, (name, len)) in FILES.into_iter().enumerate() {
        let (mut file, bytes) = (File::create(dir.join(name))?, contents(index));
        match name {
            "overwritten" => file.write_all_at(&vec![1; len], 0).and_then(|()| file.sync_all())?,
            "preallocated" => rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?,
            _ => {}
        }
        for piece in bytes.chunks(if name == "appended" { 3000 } else { len }) {
            file.write_all(piece)?;
            file.sync_all()?;
        }
    }
    fs::copy(dir.join("cloned"), dir.join(CLONE))?;
    Ok(())
}

/// Where each block of each file lies in the image, and the bytes that the file has there.
fn find_blocks(image: &Path) -> Result<HashMap<Place, (u64, Vec<u8>)>> {
    let (image, mut found) = (fs::read(image)?, HashMap::new());
    for (file, (name, _)) in FILES.iter().enumerate() {
        for (index, bytes) in contents(file).chunks(BLOCK).enumerate() {
            let copies = image.chunks(BLOCK).enumerate().filter(|(_, it)| it.starts_with(bytes));
            let copies = Vec::from_iter(copies.map(|(block, _)| (block * BLOCK) as u64));
            ensure!(copies.len() == 1, "block {index} of {name} lies at {copies:?}");
            found.insert((file, index), (copies[0], bytes.to_vec()));
        }
    }
    Ok(found)
}

/// A flipped bit, a sector of zeros, noise, or a write that was meant for another place.
fn damage(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut damaged = bytes.to_vec();
    let at = rng.usize(..bytes.len());
    match rng.u8(..4) {
        0 => damaged[at] ^= 1 << rng.u8(..8),
        1 => damaged[at / 512 * 512..].iter_mut().take(512).for_each(|byte| *byte = 0),
        2 => rng.fill(&mut damaged),
        _ => damaged.copy_from_slice(&contents(FILES.len() - 1)[1..=bytes.len()]),
    }
    damaged
}

fn run(host: Host, image: &Path, dir: &Path, images: u64) -> Result<()> {
    wappa(&["mkfs", "--force", "--size", "16M"], &[image])?;
    host.while_mounted(image, dir, || make_files(dir))?;
    let (blocks, program) = (find_blocks(image)?, env::current_exe()?);
    let write = |places: &[Place], change: &mut dyn FnMut(&[u8]) -> Vec<u8>| {
        let image = File::options().write(true).open(image)?;
        for (offset, bytes) in places.iter().map(|place| &blocks[place]) {
            image.write_all_at(&change(bytes), *offset)?;
        }
        image.sync_all()
    };
    for seed in 0..images {
        let (places, mut rng) = (damaged_places(seed), Rng::with_seed(!seed));
        write(&places, &mut |bytes| damage(&mut rng, bytes))?;
        let read = || match host {
            Host::Direct => {
                wappa(&["run", "--"], &[&program, "read".as_ref(), dir, seed.to_string().as_ref()])
            }
            _ => read_files(dir, seed),
        };
        host.while_mounted(image, dir, read).with_context(|| format!("image {seed}"))?;
        write(&places, &mut <[u8]>::to_vec)?;
    }
    wappa(&["fsck", "--data"], &[image])?;
    println!("{images} damaged images gave no wrong byte");
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Cached,
    Direct,
    Mapped,
    Spliced,
}

impl Way {
    /// Leaves the bytes at the start of `buffer`, and returns their number.
    fn read(self, file: &File, range: Range<usize>, buffer: &mut [u8]) -> io::Result<usize> {
        let mut offset = range.start as u64;
        if matches!(self, Way::Cached | Way::Direct) {
            return file.read_at(&mut buffer[..range.len()], offset);
        }
        let copy = File::from(rustix::fs::memfd_create("copy", MemfdFlags::CLOEXEC)?);
        let len = match self {
            Way::Spliced => rustix::fs::sendfile(&copy, file, Some(&mut offset), range.len())?,
            _ => write_mapped(file, range, &copy)?,
        };
        copy.read_exact_at(&mut buffer[..len], 0).map(|()| len)
    }
}

/// The kernel touches the mapping, so a failed fault gives `EFAULT` and no signal.
fn write_mapped(file: &File, range: Range<usize>, to: &File) -> io::Result<usize> {
    let (len, flags) = (range.end, MapFlags::SHARED);
    // SAFETY: the mapping is new and nobody changes the file. Only the kernel reads the slice.
    unsafe {
        let start = rustix::mm::mmap(ptr::null_mut(), len, ProtFlags::READ, flags, file, 0)?;
        let written = rustix::io::write(to, &slice::from_raw_parts(start.cast(), len)[range]);
        rustix::mm::munmap(start, len)?;
        Ok(written.map_err(|errno| if errno == Errno::FAULT { Errno::IO } else { errno })?)
    }
}

fn read_files(dir: &Path, seed: u64) -> Result<()> {
    let (places, mut rng) = (damaged_places(seed), Rng::with_seed(seed));
    let mut buffer = Box::new(Aligned([0; _]));
    let names = FILES.iter().map(|file| file.0).enumerate().chain([(FILES.len() - 1, CLONE)]);
    for (index, name) in names {
        let way = [Way::Cached, Way::Direct, Way::Mapped, Way::Spliced][rng.usize(..4)];
        let flags = if way == Way::Direct { OFlags::DIRECT } else { OFlags::empty() };
        let file =
            File::options().read(true).custom_flags(flags.bits() as i32).open(dir.join(name))?;
        let right = contents(index);
        // Each block alone comes last, when a client of the direct host reads the image itself.
        let mut ranges = Vec::from_iter((0..8).map(|_| {
            let start = rng.usize(..right.len());
            start..rng.usize(start + 1..=right.len())
        }));
        ranges.extend((0..right.len()).step_by(BLOCK).map(|at| at..right.len().min(at + BLOCK)));
        for mut range in ranges {
            if way == Way::Direct {
                range = range.start / BLOCK * BLOCK..range.end.next_multiple_of(BLOCK);
            }
            let wanted = &right[range.start..range.end.min(right.len())];
            let mut blocks = range.start / BLOCK..range.end.div_ceil(BLOCK);
            let is_damaged = blocks.any(|block| places.contains(&(index, block)));
            let what = format!("{way:?} read of {range:?} of {name}, with damage at {places:?}");
            match way.read(&file, range, &mut buffer.0) {
                Ok(len) => {
                    ensure!(wanted.starts_with(&buffer.0[..len]), "{what}: wrong bytes");
                    ensure!(len == wanted.len() || is_damaged && len > 0, "{what}: {len} bytes");
                }
                Err(error) => {
                    let is_eio = Errno::from_io_error(&error) == Some(Errno::IO);
                    ensure!(is_damaged && is_eio, "{what}: {error}");
                }
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    match Action::parse() {
        Action::Run { host, image, dir, images } => run(host, &image, &dir, images),
        Action::Read { dir, seed } => read_files(&dir, seed),
    }
}
