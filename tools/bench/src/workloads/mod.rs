//! The workloads and their sizes.
//!
//! Workloads that need the same files are steps of one *script*. To add one, write its step, give
//! it a [`Workload`] and list that in the script.
//!
//! A step prepares all that it can before the clock starts. While the clock runs it makes only
//! cheap checks, and afterwards it checks everything that it wrote.

mod ageing;
mod contents;
mod crash;
mod data;
mod databases;
mod files;
mod latency;
mod mixes;
mod names;
mod transfers;
mod tree;
mod upgrade;

use std::sync::LazyLock;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use self::{contents::Contents, files::side_by_side, tree::Sources};
use crate::turn::Turn;

pub static SCRIPTS: LazyLock<Vec<Script>> = LazyLock::new(|| {
    vec![
        names::EMPTY_FILES,
        names::SMALL_FILES,
        names::SMALL_FILES_ON_THREADS,
        data::LOG,
        data::LARGE_FILE,
        data::UNSYNCED_FILE,
        mixes::MAIL_SPOOL,
        mixes::FILE_SERVER,
        mixes::WEB_SERVER,
        tree::UNPACKED,
        tree::CLONED,
        databases::REDIS,
        databases::ROCKSDB,
        latency::script(),
        transfers::script(),
        ageing::AGEING,
        upgrade::UNDER_LOAD,
        crash::KILLED,
    ]
});

pub fn all() -> impl Iterator<Item = &'static Workload> {
    SCRIPTS.iter().flat_map(|script| script.workloads.iter().copied())
}

/// The names, for people.
pub fn overview() -> String {
    let transfers = transfers::script().workloads;
    let names = all().filter(|workload| !transfers.contains(workload)).map(|it| it.name);
    names.chain([transfers::PATTERN]).collect::<Vec<_>>().join(", ")
}

type Steps = fn(&mut Turn, &Sizes, &Contents) -> Result<()>;

pub struct Script {
    pub workloads: &'static [&'static Workload],
    /// Starts in an empty directory of a new volume that was just mounted.
    pub run: Steps,
    pub needs: Needs,
}

impl Script {
    const fn new(workloads: &'static [&'static Workload], run: Steps) -> Self {
        Self { workloads, run, needs: Needs::programs(&[], &[]) }
    }

    const fn needing(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }
}

pub struct Needs {
    pub programs: &'static [&'static str],
    /// The Debian packages of those that the guest lacks.
    pub packages: &'static [&'static str],
    pub sources: bool,
}

impl Needs {
    const fn programs(programs: &'static [&str], packages: &'static [&str]) -> Self {
        Self { programs, packages, sources: false }
    }
}

/// One row of the table.
#[derive(Debug, PartialEq)]
pub struct Workload {
    pub name: &'static str,
    pub unit: Unit,
    /// Whether its time includes making everything durable and all deferred work.
    pub settles: bool,
}

impl Workload {
    pub const fn durable(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, settles: true }
    }

    const fn plain(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, settles: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Operation,
    Byte,
    /// One operation, whose time is a percentile of many.
    Latency,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Operation | Self::Latency => "operation",
            Self::Byte => "byte",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    /// For an emulated guest.
    Small,
    /// For a loop device.
    Medium,
    /// For a real disk of at least 32 GiB.
    Full,
}

pub struct Sizes {
    pub device_bytes: u64,
    empty_files: u64,
    /// In the directory during upgrades.
    idle_files: u64,
    small_files: u64,
    appends: u64,
    large_file_bytes: u64,
    /// Small enough that the kernel does not start writing it back.
    unsynced_bytes: u64,
    direct_reads: u64,
    /// How often a pass over cached things is made, to fill enough time.
    passes: u64,
    /// Of varmail. The other mixes have a multiple.
    cycles: u64,
    served_files: u64,
    /// Their mean size.
    served_file_bytes: u64,
    /// In all the threads' files together.
    transfer_bytes: u64,
    many_threads: u64,
    /// To a database.
    requests: u64,
    crashes: u64,
    /// A pattern for tar.
    source_part: &'static str,
}

impl Scale {
    pub fn sizes(self) -> &'static Sizes {
        match self {
            Self::Small => &Sizes {
                device_bytes: 512 << 20,
                empty_files: 4000,
                idle_files: 4000,
                small_files: 500,
                appends: 500,
                large_file_bytes: 16 << 20,
                unsynced_bytes: 8 << 20,
                direct_reads: 2000,
                passes: 2,
                cycles: 160,
                served_files: 500,
                served_file_bytes: 16 << 10,
                transfer_bytes: 4 << 20,
                many_threads: 4,
                requests: 2000,
                crashes: 5,
                source_part: "*/arch/riscv",
            },
            Self::Medium => &Sizes {
                device_bytes: 2 << 30,
                empty_files: 5000,
                idle_files: 400_000,
                small_files: 4000,
                appends: 1000,
                large_file_bytes: 512 << 20,
                unsynced_bytes: 128 << 20,
                direct_reads: 10_000,
                passes: 5,
                cycles: 1600,
                served_files: 10_000,
                served_file_bytes: 16 << 10,
                transfer_bytes: 64 << 20,
                many_threads: 8,
                requests: 50_000,
                crashes: 100,
                source_part: "*/fs",
            },
            Self::Full => &Sizes {
                device_bytes: 32 << 30,
                empty_files: 800_000,
                idle_files: 400_000,
                small_files: 100_000,
                appends: 10_000,
                large_file_bytes: 4 << 30,
                unsynced_bytes: 512 << 20,
                direct_reads: 100_000,
                passes: 2,
                cycles: 32_000,
                served_files: 10_000,
                served_file_bytes: 128 << 10,
                transfer_bytes: 4 << 30,
                many_threads: 40,
                requests: 1_000_000,
                crashes: 300,
                source_part: "*",
            },
        }
    }
}
