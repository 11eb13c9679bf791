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
use super::files::{self, Reader, side_by_side};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::turn::Turn;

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
    cycle: fn(&mut Clerk, BorrowedFd) -> Result<()>,
}

fn mail_spool(turn: &mut Turn, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let mix = Mix {
        workload: &VARMAIL,
        threads: 16,
        files: 1000,
        directories: 1,
        file_bytes: MESSAGE_BYTES,
        cycles: sizes.cycles,
        operations_per_cycle: 13,
        cycle: |clerk, dir| {
            let [replaced, extended, read] = clerk.pick();
            clerk.replace(dir, replaced)?.sync_all()?;
            let file = clerk.read(dir, extended, OFlags::RDWR | OFlags::APPEND, Check::Spots)?;
            clerk.append(&file, extended, MESSAGE_BYTES)?;
            file.sync_all()?;
            drop(file);
            clerk.read(dir, read, OFlags::RDONLY, Check::Spots).map(drop)
        },
    };
    mix.run(turn, contents)
}

fn file_server(turn: &mut Turn, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let mix = Mix {
        workload: &FILESERVER,
        threads: 50,
        files: sizes.served_files,
        directories: sizes.served_files / FILES_PER_DIRECTORY,
        file_bytes: 1..=2 * sizes.served_file_bytes,
        cycles: 4 * sizes.cycles,
        operations_per_cycle: 11,
        cycle: |clerk, dir| {
            let [replaced, extended, read, examined] = clerk.pick();
            clerk.replace(dir, replaced)?;
            let name = &clerk.own[extended].name;
            let file = files::open(dir, name, OFlags::WRONLY | OFlags::APPEND)?;
            clerk.append(&file, extended, MESSAGE_BYTES)?;
            drop(file);
            clerk.read(dir, read, OFlags::RDONLY, Check::Spots)?;
            let Known { name, bytes, .. } = &clerk.own[examined];
            let size = files::stat(dir, name)?.st_size;
            ensure!(size.cast_unsigned() == *bytes, "{name:?} has {size} bytes, not {bytes}");
            Ok(())
        },
    };
    mix.run(turn, contents)
}

fn web_server(turn: &mut Turn, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let mix = Mix {
        workload: &WEBSERVER,
        threads: 100,
        files: PAGES,
        directories: PAGES / FILES_PER_DIRECTORY,
        file_bytes: PAGE_BYTES..=PAGE_BYTES,
        cycles: 2 * sizes.cycles,
        operations_per_cycle: 3 * PAGES_PER_VISIT + 3,
        cycle: |clerk, dir| {
            for _ in 0..PAGES_PER_VISIT {
                let number = clerk.random.u64(..PAGES);
                let name = path(number, PAGES / FILES_PER_DIRECTORY)?;
                let page = files::open(dir, &name, OFlags::RDONLY)?;
                clerk.reader.whole(&page, number, PAGE_BYTES, Check::Spots)?;
            }
            let log = files::open(dir, c"log", OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?;
            files::write(&log, clerk.contents, 0, 0..PAGE_BYTES)
        },
    };
    mix.run(turn, contents)?;
    let logged = files::open(turn.dir()?, c"log", OFlags::RDONLY)?.metadata()?.len();
    let visits = mix.cycles / mix.threads * mix.threads;
    ensure!(logged == visits * PAGE_BYTES, "the log of {visits} visits has {logged} bytes");
    Ok(())
}

fn path(number: u64, directories: u64) -> Result<CString> {
    Ok(CString::new(format!("{}/file-{number:08}", number % directories))?)
}

impl Mix {
    fn run(&self, turn: &mut Turn, contents: &Contents) -> Result<()> {
        let name = self.workload.name;
        let mut clerks = self.populate(&turn.dir()?, contents)?;
        // Reading everything once settles the access times, as on a server that is in use.
        check(turn, &mut clerks).with_context(|| format!("before {name}"))?;
        turn.sync()?;

        let cycles = self.cycles / self.threads;
        turn.time(self.workload, cycles * self.threads * self.operations_per_cycle, |dir| {
            side_by_side(&mut clerks, |clerk| {
                (0..cycles).try_for_each(|_| (self.cycle)(clerk, dir))
            })
        })?;
        turn.remount()?;
        check(turn, &mut clerks).with_context(|| format!("after {name}"))
    }

    fn populate<'a>(&'a self, dir: &File, contents: &'a Contents) -> Result<Vec<Clerk<'a>>> {
        let hire = |seed| Clerk {
            mix: self,
            own: Vec::new(),
            random: Rng::with_seed(seed),
            contents,
            reader: Reader::new(contents),
        };
        let mut clerks: Vec<_> = (0..self.threads).map(hire).collect();
        for number in 0..self.directories {
            rustix::fs::mkdirat(dir, number.to_string(), Mode::RWXU)?;
        }
        for number in 0..self.files {
            let (clerk, name) =
                (&mut clerks[(number % self.threads) as usize], path(number, self.directories)?);
            let file = files::create(dir, &name)?;
            clerk.own.push(Known { name, number, bytes: 0 });
            clerk.append(&file, clerk.own.len() - 1, self.file_bytes.clone())?;
        }
        Ok(clerks)
    }
}

fn check(turn: &Turn, clerks: &mut [Clerk]) -> Result<()> {
    let dir = turn.dir()?;
    for clerk in clerks {
        for index in 0..clerk.own.len() {
            clerk.read(dir.as_fd(), index, OFlags::RDONLY, Check::Everything)?;
        }
    }
    Ok(())
}

/// A file, and what it holds.
struct Known {
    name: CString,
    /// Chooses its contents, and changes when it is replaced.
    number: u64,
    bytes: u64,
}

/// One thread's share of the work.
struct Clerk<'a> {
    mix: &'a Mix,
    own: Vec<Known>,
    random: Rng,
    contents: &'a Contents,
    reader: Reader<'a>,
}

impl Clerk<'_> {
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
