//! How wappafs and the store scale, with no host in the way: in this process, on a simulated disk,
//! with the cache that a server would have.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use std::{iter, thread};

use anyhow::{Result, anyhow};
use wappa::{Caller, Context, FileSystem, FileType, Format, Ino, Mode, Mount, Name, NewInode};
use wappa::{Checksum, Completion, Rename, Span, SyncLevel};
use wappa_os::report;
use wappa_testkit::SimDisk;

use crate::results::{Row, Sample};
use crate::subject::{Kind, Subject};
use crate::workloads::{Unit, Workload, in_parallel};

const DISK_BYTES: u64 = 64 << 30;
const FILES_PER_DIRECTORY: u64 = 1000;
const CYCLES: u64 = 200_000;
const FILES_WRITTEN: u64 = 20_000;
const BLOCKS_PER_FILE: u64 = 8;
const BLOCK_BYTES: u64 = 4096;
/// How many cycles run in one directory before another is chosen.
const CYCLES_PER_DIRECTORY: u64 = 100;

static SPREAD: Workload = Workload::durable("directories-of-1000", Unit::Operation);
static TOGETHER: Workload = Workload::durable("one-directory", Unit::Operation);
static THREADS: Workload = Workload::durable("own-directories", Unit::Operation);
static WRITERS: Workload = Workload::durable("own-files", Unit::Operation);

/// Works in the directories, each of which has so many files, and returns how many calls that took.
type Cycles = fn(&dyn FileSystem, &[Ino], u64) -> wappa::Result<u64>;

const fn variant(name: &'static str) -> Subject {
    Subject { name, kind: Kind::Wappafs("wappafs", "") }
}

static SIZES: [(Subject, u64); 2] =
    [(variant("100,000 files"), 100_000), (variant("1,000,000 files"), 1_000_000)];
/// Powers of two, up to the number of processors.
static THREAD_COUNTS: LazyLock<Vec<(Subject, u64)>> = LazyLock::new(|| {
    let most = thread::available_parallelism().map_or(2, usize::from).max(2) as u64;
    let counts = iter::successors(Some(1), |&count| (count < most).then(|| most.min(2 * count)));
    let name = |count| format!("{count} thread{}", if count == 1 { "" } else { "s" }).leak();
    counts.map(|count| (variant(name(count)), count)).collect()
});

pub fn measure(rounds: u32) -> Result<Vec<Row>> {
    let mut samples = Vec::new();
    for round in 0..rounds {
        report::say(format_args!("round {} of {rounds}", round + 1));
        let in_order = |subjects: &'static [(Subject, u64)]| {
            let mut subjects = Vec::from_iter(subjects);
            if round % 2 == 1 {
                subjects.reverse();
            }
            subjects
        };
        for (size, files) in in_order(&SIZES) {
            let directories = files / FILES_PER_DIRECTORY;
            samples.push(time((&SPREAD, name_files), size, directories, FILES_PER_DIRECTORY, 1)?);
            samples.push(time((&TOGETHER, name_files), size, 1, *files, 1)?);
        }
        for (threading, threads) in in_order(&THREAD_COUNTS) {
            for work in [(&THREADS, name_files as Cycles), (&WRITERS, write_files)] {
                samples.push(time(work, threading, *threads, FILES_PER_DIRECTORY, *threads)?);
            }
        }
    }
    let subjects: Vec<_> =
        SIZES.iter().chain(&*THREAD_COUNTS).map(|(subject, _)| subject).collect();
    Ok(Row::summarise(&[&SPREAD, &TOGETHER, &THREADS, &WRITERS], &subjects, &samples, &[]))
}

fn context() -> Context<'static> {
    Context::current(Caller::default())
}

fn name(bytes: &[u8; 16]) -> wappa::Result<Name<'_>> {
    Name::new(bytes)
}

fn spelled(number: u64) -> [u8; 16] {
    std::array::from_fn(|digit| b'a' + (number >> (4 * digit) & 15) as u8)
}

fn new_inode(file_type: FileType) -> NewInode {
    NewInode::new(Mode::new(file_type, 0o700), 0, 0)
}

fn time(
    (workload, cycles): (&'static Workload, Cycles),
    subject: &'static Subject,
    directories: u64,
    files_each: u64,
    threads: u64,
) -> Result<Sample> {
    let (cx, disk) = (context(), SimDisk::new(DISK_BYTES));
    let mount = || -> Result<Mount> {
        let mut mount = Mount::new(vec![disk.clone()])?;
        mount.cache_bytes = wappa_os::memory::default_cache_bytes();
        Ok(mount)
    };
    let explain = |failure| anyhow!("{failure}");
    wappafs::FILE_SYSTEM.format(&cx, &mount()?, &Format::default()).map_err(explain)?;
    let fs = &*wappafs::FILE_SYSTEM.init(&cx, &mount()?).map_err(explain)?;

    let mut shares = vec![Vec::new(); threads as usize];
    let [dir, file] = [FileType::Directory, FileType::Regular].map(new_inode);
    for number in 0..directories {
        let dir = fs.mkdir(&cx, Ino::ROOT, name(&spelled(number))?, &dir)?.ino;
        for number in 0..files_each {
            fs.mknod(&cx, dir, name(&spelled(number))?, &file)?;
        }
        shares[(number % threads) as usize].push(dir);
    }
    fs.sync(&cx, SyncLevel::Settled)?;

    let (started, calls) = (Instant::now(), AtomicU64::new(0));
    in_parallel(&mut shares, |dirs| {
        calls.fetch_add(cycles(fs, dirs, files_each)?, Relaxed);
        Ok(())
    })?;
    fs.sync(&cx, SyncLevel::Settled)?;
    Ok(Sample::new(workload, subject, calls.into_inner(), started.elapsed().as_secs_f64()))
}

/// A cycle creates a file, looks up an old one, renames the new one and deletes it.
fn name_files(fs: &dyn FileSystem, dirs: &[Ino], files_each: u64) -> wappa::Result<u64> {
    let file = &new_inode(FileType::Regular);
    let (mut random, mut dir) = (fastrand::Rng::with_seed(0), Ino::ROOT);
    for cycle in 0..CYCLES {
        if cycle % CYCLES_PER_DIRECTORY == 0 {
            dir = dirs[random.usize(..dirs.len())];
        }
        let numbers =
            [random.u64(..files_each), files_each + 2 * cycle, files_each + 2 * cycle + 1];
        let (cx, [old, new, renamed]) = (context(), numbers.map(spelled));
        let ino = fs.mknod(&cx, dir, name(&new)?, file)?.ino;
        fs.lookup(&cx, dir, name(&old)?)?;
        fs.rename(&cx, &Rename::new(dir, name(&new)?, dir, name(&renamed)?))?;
        fs.unlink(&cx, dir, name(&renamed)?)?;
        fs.forget(&cx, ino);
    }
    Ok(4 * CYCLES)
}

/// A cycle creates a file, makes the calls with which a host appends blocks one by one, and deletes it.
/// No data moves.
fn write_files(fs: &dyn FileSystem, dirs: &[Ino], files_each: u64) -> wappa::Result<u64> {
    let (file, checksums) =
        (new_inode(FileType::Regular), [Checksum::of(&[0; BLOCK_BYTES as usize])]);
    for cycle in 0..FILES_WRITTEN {
        let (cx, new) = (context().with_checksums(&checksums), spelled(files_each + cycle));
        let ino = fs.mknod(&cx, dirs[0], name(&new)?, &file)?.ino;
        for span in (0..BLOCKS_PER_FILE).map(|block| Span::new(block * BLOCK_BYTES, BLOCK_BYTES)) {
            fs.reserve(&cx, ino, span)?;
            fs.allocate(&cx, ino, span)?;
            fs.written(&cx, ino, &Completion::new(span, span.end()))?;
        }
        fs.unlink(&cx, dirs[0], name(&new)?)?;
        fs.forget(&cx, ino);
    }
    Ok(FILES_WRITTEN * (2 + 3 * BLOCKS_PER_FILE))
}
