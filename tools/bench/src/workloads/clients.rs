//! Several processes read or overwrite 4 KiB at a time in random order, each in a file of its own
//! or all in one. Together they cover the same number of blocks, however many they are.

use std::ffi::CString;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, OFlags};
use serde::{Deserialize, Serialize};

use super::client_group::{self, ClientGroup, ClientTask};
use super::contents::{BLOCK_BYTES, Check};
use super::files::{self, Reader};
use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

/// The names, in one line.
pub const PATTERN: &str = "{read,write}-{private,shared}-{cached,cold}-x{1,2,4,6,8,10}";

const CLIENTS: [u64; 6] = [1, 2, 4, 6, 8, 10];
const BLOCK: u64 = BLOCK_BYTES as u64;

struct Case {
    workload: Workload,
    clients: u64,
    writes: bool,
    shared: bool,
    /// It starts after a remount, and what it writes is made durable.
    cold: bool,
}

static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let case = |bits: u8, clients| {
        let [cold, shared, writes] = [0, 1, 2].map(|bit| bits >> bit & 1 == 1);
        let name = format!(
            "{}-{}-{}-x{clients}",
            if writes { "write" } else { "read" },
            if shared { "shared" } else { "private" },
            if cold { "cold" } else { "cached" },
        );
        let workload =
            Workload { name: name.leak(), unit: Unit::Operation, settles: writes && cold };
        Case { workload, clients, writes, shared, cold }
    };
    (0..8).flat_map(|bits| CLIENTS.map(|clients| case(bits, clients))).collect()
});

pub fn script() -> Script {
    let workloads = CASES.iter().map(|case| &case.workload).collect::<Vec<_>>().leak();
    Script::new(workloads, every_case).needing(Needs::DIRECT_HOST)
}

fn every_case(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    for case in CASES.iter() {
        if trial.includes(&case.workload) {
            case.run(trial, sizes, contents)?;
        }
    }
    Ok(())
}

impl Case {
    fn run(&'static self, trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
        let sharers = if self.shared { self.clients } else { 1 };
        let blocks = sizes.transfer_bytes / BLOCK / self.clients;
        let file_bytes = blocks * sharers * BLOCK;
        let names = files::names("file", self.clients / sharers)?;
        for (number, name) in (0..).zip(&names) {
            files::write(&files::create(trial.dir()?, name)?, contents, number, 0..file_bytes)?;
        }
        trial.remount_for(self.clients, "")?;

        // Writers give each file the contents of another number.
        let renumbered = if self.writes { self.clients } else { 0 };
        let task = |client: u64| {
            ClientTask::Transfer(Transfer {
                seed: contents.seed(),
                name: names[(client / sharers) as usize].clone(),
                number: client / sharers,
                new_number: self.writes.then_some(client / sharers + renumbered),
                first_block: client % sharers,
                stride: sharers,
                blocks,
                cached_passes: (!self.cold).then_some(sizes.passes),
            })
        };
        let group = ClientGroup::prepare(trial.path(), (0..self.clients).map(task))?;
        trial.count(&self.workload, |_| group.run())?;

        trial.remount()?;
        for (number, name) in (renumbered..).zip(&names) {
            let file = files::open(trial.dir()?, name, OFlags::RDONLY)?;
            let checked = Reader::new(contents).whole(&file, number, file_bytes, Check::Everything);
            checked.with_context(|| format!("after {}", self.workload.name))?;
            files::unlink(trial.dir()?, name)?;
        }
        Ok(())
    }
}

/// One client's part.
#[derive(Serialize, Deserialize)]
pub struct Transfer {
    seed: u64,
    name: CString,
    number: u64,
    /// None for a reader.
    new_number: Option<u64>,
    first_block: u64,
    stride: u64,
    blocks: u64,
    /// None for one cold pass.
    cached_passes: Option<u64>,
}

impl Transfer {
    pub fn run(&self) -> Result<u64> {
        let contents = Contents::new(self.seed);
        let access = if self.new_number.is_some() { OFlags::RDWR } else { OFlags::RDONLY };
        let (file, mut reader) = (files::open(CWD, &self.name, access)?, Reader::new(&contents));
        let mut read = |offset| {
            let len = reader.part(&file, self.number, offset, BLOCK_BYTES, Check::Sampled)?;
            ensure!(len == BLOCK_BYTES, "the read at {offset} gave only {len} bytes");
            Ok(())
        };
        let offset = |index| (self.first_block + index * self.stride) * BLOCK;
        let mut offsets: Vec<_> = (0..self.blocks).map(offset).collect();
        if self.cached_passes.is_some() {
            offsets.iter().try_for_each(|&offset| read(offset))?;
        }
        fastrand::Rng::with_seed(self.number + self.first_block).shuffle(&mut offsets);

        client_group::await_start()?;
        let passes = self.cached_passes.unwrap_or(1);
        for &offset in (0..passes).flat_map(|_| &offsets) {
            match self.new_number {
                Some(number) => {
                    file.write_all_at(contents.at(number, offset, BLOCK_BYTES), offset)?
                }
                None => read(offset)?,
            }
        }
        if self.new_number.is_some() && self.cached_passes.is_none() {
            file.sync_all()?;
        }
        Ok(passes * self.blocks)
    }
}
