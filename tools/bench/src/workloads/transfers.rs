//! Reading and overwriting whole files, in every combination of order, size of call, state of the
//! cache and number of threads. Each thread has a file of its own.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::contents::Check;
use super::files::{self, Reader, in_parallel};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

/// The names, in one line.
pub const PATTERN: &str = "{seq,rand}-{read,write}-{4k,32k,128k,1024k}-{cached,cold}[-many]";

const CALL_KIB: [usize; 4] = [4, 32, 128, 1024];

struct Case {
    workload: Workload,
    many: bool,
    writes: bool,
    random: bool,
    /// It starts after a remount, and what it writes is made durable.
    cold: bool,
    call_bytes: usize,
}

static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let case = |bits: usize| {
        let [cold, random, writes, many] = [2, 3, 4, 5].map(|bit| bits >> bit & 1 == 1);
        let kib = CALL_KIB[bits % 4];
        let name = format!(
            "{}-{}-{kib}k-{}{}",
            if random { "rand" } else { "seq" },
            if writes { "write" } else { "read" },
            if cold { "cold" } else { "cached" },
            if many { "-many" } else { "" },
        );
        let workload = Workload { name: name.leak(), unit: Unit::Byte, settles: writes && cold };
        Case { workload, many, writes, random, cold, call_bytes: kib << 10 }
    };
    (0..64).map(case).collect()
});

pub fn script() -> Script {
    Script::new(CASES.iter().map(|case| &case.workload).collect::<Vec<_>>().leak(), transfers)
}

/// One thread's file.
struct Share<'a> {
    name: CString,
    /// Chooses its contents, and changes when it is overwritten.
    number: u64,
    bytes: u64,
    reader: Reader<'a>,
}

fn transfers(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    for (many, threads) in [(false, 1), (true, sizes.many_threads)] {
        let wanted = |case: &&Case| case.many == many && trial.includes(&case.workload);
        let cases: Vec<_> = CASES.iter().filter(wanted).collect();
        if cases.is_empty() {
            continue;
        }
        let (bytes, mut shares) = ((sizes.transfer_bytes / threads) >> 20 << 20, Vec::new());
        for (number, name) in (0..).zip(files::names(&format!("of-{threads}"), threads)?) {
            files::write(&files::create(trial.dir()?, &name)?, contents, number, 0..bytes)?;
            shares.push(Share { name, number, bytes, reader: Reader::for_large_calls(contents) });
        }
        check(trial, &mut shares)?;
        for case in cases {
            case.run(trial, &mut shares, contents)?;
        }
    }
    Ok(())
}

/// Reads everything from the device, which also leaves it cached.
fn check(trial: &mut Trial, shares: &mut [Share]) -> Result<()> {
    trial.remount()?;
    shares.iter_mut().try_for_each(|share| {
        let file = files::open(trial.dir()?, &share.name, OFlags::RDONLY)?;
        share.reader.whole(&file, share.number, share.bytes, Check::Everything)
    })
}

impl Case {
    fn run(
        &'static self,
        trial: &mut Trial,
        shares: &mut [Share],
        contents: &Contents,
    ) -> Result<()> {
        let (threads, bytes) = (shares.len() as u64, shares[0].bytes);
        let mut offsets: Vec<_> = (0..bytes).step_by(self.call_bytes).collect();
        if self.random {
            fastrand::Rng::with_seed(0).shuffle(&mut offsets);
        }
        if self.cold {
            trial.remount()?;
        }
        let dir = trial.dir()?;
        let open = |share: &Share| files::open(&dir, &share.name, OFlags::RDWR).map(Some);
        let mut opened = shares.iter().map(open).collect::<Result<Vec<_>>>()?;
        drop(dir);

        let mut threads_work: Vec<_> = shares.iter_mut().zip(&mut opened).collect();
        trial.time(&self.workload, threads * bytes, |_| {
            in_parallel(&mut threads_work, |(share, opened)| {
                let file = opened.as_ref().context("the file is closed")?;
                share.number += if self.writes { threads } else { 0 };
                offsets.iter().try_for_each(|&offset| self.call(file, share, offset, contents))?;
                // Otherwise closing is not timed, because FUSE writes the file back then.
                if self.workload.settles {
                    file.sync_all()?;
                    **opened = None;
                }
                Ok(())
            })
        })?;
        drop(opened);
        if self.writes {
            check(trial, shares).with_context(|| format!("after {}", self.workload.name))?;
        }
        Ok(())
    }

    fn call(&self, file: &File, share: &mut Share, offset: u64, contents: &Contents) -> Result<()> {
        if self.writes {
            return Ok(
                file.write_all_at(contents.at(share.number, offset, self.call_bytes), offset)?
            );
        }
        let len = share.reader.part(file, share.number, offset, self.call_bytes, Check::Sampled)?;
        ensure!(len == self.call_bytes, "the read at {offset} gave only {len} bytes");
        Ok(())
    }
}
