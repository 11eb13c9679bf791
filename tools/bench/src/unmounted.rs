//! How wappafs and the store scale, with no host in the way: in this process, on a simulated disk,
//! with the cache that a server would have.

use std::sync::LazyLock;
use std::time::Instant;
use std::{iter, thread};

use anyhow::{Result, anyhow};
use wappa::{Caller, Context, FileSystem, FileType, Format, Ino, Mode, Mount, Name, NewInode};
use wappa::{Rename, SyncLevel};
use wappa_os::report;
use wappa_testkit::SimDisk;

use crate::results::{Row, Sample};
use crate::subject::{Kind, Subject};
use crate::workloads::{Unit, Workload, in_parallel};

const DISK_BYTES: u64 = 64 << 30;
const FILES_PER_DIRECTORY: u64 = 1000;
const CYCLES: u64 = 200_000;
/// A cycle creates a file, looks up an old one, renames the new one and deletes it.
const OPERATIONS_PER_CYCLE: u64 = 4;
/// How many cycles run in one directory before another is chosen.
const CYCLES_PER_DIRECTORY: u64 = 100;

static SPREAD: Workload = Workload::durable("directories-of-1000", Unit::Operation);
static TOGETHER: Workload = Workload::durable("one-directory", Unit::Operation);
static THREADS: Workload = Workload::durable("own-directories", Unit::Operation);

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
            samples.push(time(&SPREAD, size, files / FILES_PER_DIRECTORY, FILES_PER_DIRECTORY, 1)?);
            samples.push(time(&TOGETHER, size, 1, *files, 1)?);
        }
        for (threading, threads) in in_order(&THREAD_COUNTS) {
            samples.push(time(&THREADS, threading, *threads, FILES_PER_DIRECTORY, *threads)?);
        }
    }
    let subjects: Vec<_> =
        SIZES.iter().chain(&*THREAD_COUNTS).map(|(subject, _)| subject).collect();
    Ok(Row::summarise(&[&SPREAD, &TOGETHER, &THREADS], &subjects, &samples, &[]))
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

fn time(
    workload: &'static Workload,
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
    let [dir, file] = [FileType::Directory, FileType::Regular]
        .map(|file_type| NewInode::new(Mode::new(file_type, 0o700), 0, 0));
    for number in 0..directories {
        let dir = fs.mkdir(&cx, Ino::ROOT, name(&spelled(number))?, &dir)?.ino;
        for number in 0..files_each {
            fs.mknod(&cx, dir, name(&spelled(number))?, &file)?;
        }
        shares[(number % threads) as usize].push(dir);
    }
    fs.sync(&cx, SyncLevel::Settled)?;

    let started = Instant::now();
    in_parallel(&mut shares, |dirs| Ok(cycles(fs, dirs, files_each, &file)?))?;
    fs.sync(&cx, SyncLevel::Settled)?;
    let (amount, seconds) =
        (threads * CYCLES * OPERATIONS_PER_CYCLE, started.elapsed().as_secs_f64());
    Ok(Sample::new(workload, subject, amount, seconds))
}

fn cycles(
    fs: &dyn FileSystem,
    dirs: &[Ino],
    files_each: u64,
    file: &NewInode,
) -> wappa::Result<()> {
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
    Ok(())
}
