//! The workloads.
//!
//! Workloads that need the same files are steps of one *script*. To add one, write its step, give
//! it a [`Workload`] and list that in the script.
//!
//! A step prepares all that it can before the clock starts. While the clock runs it makes only
//! cheap checks, and afterwards it checks everything that it wrote.

mod ageing;
mod archive;
mod client_group;
mod clients;
mod contents;
mod crash;
mod data;
mod databases;
mod files;
mod latency;
mod mixes;
mod names;
mod objects;
mod overheads;
mod scalefs;
mod shifting;
mod sizes;
mod transfers;
mod tree;
mod upgrade;
mod ycsb;

use std::sync::LazyLock;

use anyhow::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use self::names::FOR_NULL;
pub use self::objects::fill_bucket;
pub use self::sizes::{Scale, Sizes};
pub use self::{client_group::ClientTask, contents::Contents, files::in_parallel, tree::Sources};
use crate::subject::Source;
use crate::trial::Trial;

pub static SCRIPTS: LazyLock<Vec<Script>> = LazyLock::new(|| {
    vec![
        names::EMPTY_FILES,
        names::NEW_FILES,
        names::UNCACHED_FILES,
        names::TINY_FILES,
        names::SMALL_FILES,
        names::SMALL_FILES_ON_THREADS,
        data::LOG,
        data::LARGE_FILE,
        data::UNSYNCED_FILE,
        scalefs::SMALL_FILES,
        scalefs::LARGE_FILE,
        mixes::MAIL_SPOOL,
        mixes::FILE_SERVER,
        mixes::WEB_SERVER,
        tree::UNPACKED,
        tree::COPIED,
        tree::CLONED,
        databases::SQLITE,
        databases::REDIS,
        databases::ROCKSDB,
        ycsb::LEVELDB,
        latency::script(),
        transfers::script(),
        clients::script(),
        overheads::OVERHEADS,
        shifting::script(),
        ageing::AGEING,
        upgrade::UNDER_LOAD,
        crash::KILLED,
        archive::ZIPPED,
        objects::MANY_KEYS,
        objects::LARGE_OBJECT,
        objects::SMALL_OBJECTS,
    ]
});

pub fn all() -> impl Iterator<Item = &'static Workload> {
    SCRIPTS.iter().flat_map(|script| script.workloads.iter().copied())
}

/// The names, for people.
pub fn overview() -> String {
    let patterned = [transfers::script().workloads, clients::script().workloads].concat();
    let names = all().filter(|workload| !patterned.contains(workload)).map(|it| it.name);
    names.chain([transfers::PATTERN, clients::PATTERN]).collect::<Vec<_>>().join(", ")
}

type Steps = fn(&mut Trial, &Sizes, &Contents) -> Result<()>;

pub struct Script {
    pub workloads: &'static [&'static Workload],
    /// Starts in an empty directory of a new volume that was just mounted, or at the top of an archive
    /// or a bucket.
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
    /// Whether it runs only with `--host direct`.
    pub direct_host: bool,
    /// It runs on the subjects that have this source.
    pub source: Source,
}

impl Needs {
    const DIRECT_HOST: Self = Self { direct_host: true, ..Self::programs(&[], &[]) };

    const fn programs(programs: &'static [&str], packages: &'static [&str]) -> Self {
        Self { programs, packages, sources: false, direct_host: false, source: Source::Disk }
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

impl Serialize for Workload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.name.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for &'static Workload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        all().find(|it| it.name == name).ok_or_else(|| de::Error::custom("no such workload"))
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
