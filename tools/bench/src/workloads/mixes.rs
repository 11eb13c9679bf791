//! Three servers' mixes of operations, after Filebench's varmail, fileserver and webserver.
//!
//! Each thread changes only its own files, so that it knows what they hold.

use std::ffi::CString;
use std::fs::File;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::fs::{Mode, OFlags};

use super::contents::Check;
use super::files::{self, Reader, in_parallel};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

const VARMAIL: Workload = Workload::durable("varmail", Unit::Operation);
const FILESERVER: Workload = Workload::durable("fileserver", Unit::Operation);
const WEBSERVER: Workload = Workload::durable("webserver", Unit::Operation);

pub const MAIL_SPOOL: Script = Script::new(&[&VARMAIL], mail_spool);
pub const FILE_SERVER: Script = Script::new(&[&FILESERVER], file_server);
pub const WEB_SERVER: Script = Script::new(&[&WEBSERVER], web_server);

const MESSAGE_BYTES: RangeInclusive<u64> = 1..=16 << 10;
const PAGE_BYTES: u64 = 16 << 10;
const PAGES: u64 = 1000;
const PAGES_PER_VISIT: u64 = 10;
const FILES_PER_DIRECTORY: u64 = 20;

struct Mix {
    workload: &'static Workload,
    threads: u64,
    files: u64,
    directories: u64,
    file_bytes: RangeInclusive<u64>,
    cycles: u64,
    /// Filebench counts each open, read, write, sync, close, stat and deletion.
    operations_per_cycle: u64,
    cycle: fn(&mut Worker, BorrowedFd) -> Result<()>,
}

fn mail_spool(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let mix = Mix {
        workload: &VARMAIL,
        threads: 16,
        files: 1000,
        directories: 1,
        file_bytes: MESSAGE_BYTES,
        cycles: sizes.cycles,
        operations_per_cycle: 13,
        cycle: |worker, dir| {
            let [replaced, extended, read] = worker.pick();
            worker.replace(dir, replaced)?.sync_all()?;
            let file = worker.read(dir, extended, OFlags::RDWR | OFlags::APPEND, Check::Sampled)?;
            worker.append(&file, extended, MESSAGE_BYTES)?;
            file.sync_all()?;
            drop(file);
            worker.read(dir, read, OFlags::RDONLY, Check::Sampled).map(drop)
        },
    };
    mix.run(trial, contents)
}

fn file_server(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let mix = Mix {
        workload: &FILESERVER,
        threads: 50,
        files: sizes.served_files,
        directories: sizes.served_files / FILES_PER_DIRECTORY,
        file_bytes: 1..=2 * sizes.served_file_bytes,
        cycles: 4 * sizes.cycles,
        operations_per_cycle: 11,
        cycle: |worker, dir| {
            let [replaced, extended, read, examined] = worker.pick();
            worker.replace(dir, replaced)?;
            let name = &worker.own[extended].name;
            let file = files::open(dir, name, OFlags::WRONLY | OFlags::APPEND)?;
            worker.append(&file, extended, MESSAGE_BYTES)?;
            drop(file);
            worker.read(dir, read, OFlags::RDONLY, Check::Sampled)?;
            let KnownFile { name, bytes, .. } = &worker.own[examined];
            let size = files::stat(dir, name)?.st_size;
            ensure!(size.cast_unsigned() == *bytes, "{name:?} has {size} bytes, not {bytes}");
            Ok(())
        },
    };
    mix.run(trial, contents)
}

fn web_server(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let mix = Mix {
        workload: &WEBSERVER,
        threads: 100,
        files: PAGES,
        directories: PAGES / FILES_PER_DIRECTORY,
        file_bytes: PAGE_BYTES..=PAGE_BYTES,
        cycles: 2 * sizes.cycles,
        operations_per_cycle: 3 * PAGES_PER_VISIT + 3,
        cycle: |worker, dir| {
            for _ in 0..PAGES_PER_VISIT {
                let number = worker.random.u64(..PAGES);
                let name = path(number, PAGES / FILES_PER_DIRECTORY)?;
                let page = files::open(dir, &name, OFlags::RDONLY)?;
                worker.reader.whole(&page, number, PAGE_BYTES, Check::Sampled)?;
            }
            let log = files::open(dir, c"log", OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?;
            files::write(&log, worker.contents, 0, 0..PAGE_BYTES)
        },
    };
    mix.run(trial, contents)?;
    let logged = files::open(trial.dir()?, c"log", OFlags::RDONLY)?.metadata()?.len();
    let visits = mix.cycles / mix.threads * mix.threads;
    ensure!(logged == visits * PAGE_BYTES, "the log of {visits} visits has {logged} bytes");
    Ok(())
}

fn path(number: u64, directories: u64) -> Result<CString> {
    Ok(CString::new(format!("{}/file-{number:08}", number % directories))?)
}

impl Mix {
    fn run(&self, trial: &mut Trial, contents: &Contents) -> Result<()> {
        let name = self.workload.name;
        let mut workers = self.populate(&trial.dir()?, contents)?;
        // Reading everything once settles the access times, as on a server that is in use.
        check(trial, &mut workers).with_context(|| format!("before {name}"))?;
        trial.sync()?;

        let cycles = self.cycles / self.threads;
        trial.time(self.workload, cycles * self.threads * self.operations_per_cycle, |dir| {
            in_parallel(&mut workers, |worker| {
                (0..cycles).try_for_each(|_| (self.cycle)(worker, dir))
            })
        })?;
        trial.remount()?;
        check(trial, &mut workers).with_context(|| format!("after {name}"))
    }

    fn populate<'a>(&'a self, dir: &File, contents: &'a Contents) -> Result<Vec<Worker<'a>>> {
        let new_worker = |seed| Worker {
            mix: self,
            own: Vec::new(),
            random: Rng::with_seed(seed),
            contents,
            reader: Reader::new(contents),
        };
        let mut workers: Vec<_> = (0..self.threads).map(new_worker).collect();
        for number in 0..self.directories {
            rustix::fs::mkdirat(dir, number.to_string(), Mode::RWXU)?;
        }
        for number in 0..self.files {
            let (worker, name) =
                (&mut workers[(number % self.threads) as usize], path(number, self.directories)?);
            let file = files::create(dir, &name)?;
            worker.own.push(KnownFile { name, number, bytes: 0 });
            worker.append(&file, worker.own.len() - 1, self.file_bytes.clone())?;
        }
        Ok(workers)
    }
}

fn check(trial: &Trial, workers: &mut [Worker]) -> Result<()> {
    let dir = trial.dir()?;
    for worker in workers {
        for index in 0..worker.own.len() {
            worker.read(dir.as_fd(), index, OFlags::RDONLY, Check::Everything)?;
        }
    }
    Ok(())
}

/// A file, and what it holds.
struct KnownFile {
    name: CString,
    /// Chooses its contents, and changes when it is replaced.
    number: u64,
    bytes: u64,
}

/// One thread's share of the work.
struct Worker<'a> {
    mix: &'a Mix,
    own: Vec<KnownFile>,
    random: Rng,
    contents: &'a Contents,
    reader: Reader<'a>,
}

impl Worker<'_> {
    fn pick<const N: usize>(&mut self) -> [usize; N] {
        [(); N].map(|()| self.random.usize(..self.own.len()))
    }

    fn replace(&mut self, dir: BorrowedFd, index: usize) -> Result<File> {
        let known = &mut self.own[index];
        files::unlink(dir, &known.name)?;
        (known.number, known.bytes) = (known.number + self.mix.files, 0);
        let file = files::create(dir, &known.name)?;
        self.append(&file, index, self.mix.file_bytes.clone()).map(|()| file)
    }

    fn append(&mut self, file: &File, index: usize, bytes: RangeInclusive<u64>) -> Result<()> {
        let known = &mut self.own[index];
        let start = known.bytes;
        known.bytes += self.random.u64(bytes);
        files::write(file, self.contents, known.number, start..known.bytes)
    }

    fn read(&mut self, dir: BorrowedFd, index: usize, flags: OFlags, check: Check) -> Result<File> {
        let known = &self.own[index];
        let file = files::open(dir, &known.name, flags)?;
        self.reader.whole(&file, known.number, known.bytes, check).map(|()| file)
    }
}
