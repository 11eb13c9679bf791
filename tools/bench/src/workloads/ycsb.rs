//! LevelDB under the mixes of the Yahoo! Cloud Serving Benchmark.
//!
//! The driver is compiled when it is needed, so that `wappa` builds and runs without LevelDB.

use std::fs;

use anyhow::Result;

use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::program;
use crate::trial::Trial;

const DRIVER: &str = include_str!("ycsb.c");
const PREFIX: &str = "ycsb-";

const LOAD: Workload = Workload::durable("ycsb-load", Unit::Operation);
const A: Workload = Workload::durable("ycsb-a", Unit::Operation);
const B: Workload = Workload::durable("ycsb-b", Unit::Operation);
const C: Workload = Workload::durable("ycsb-c", Unit::Operation);
const D: Workload = Workload::durable("ycsb-d", Unit::Operation);
const E: Workload = Workload::durable("ycsb-e", Unit::Operation);
const F: Workload = Workload::durable("ycsb-f", Unit::Operation);

pub const LEVELDB: Script = Script::new(&[&LOAD, &A, &B, &C, &D, &E, &F], leveldb)
    .needing(Needs { programs: &["cc", "/usr/include/leveldb/c.h"], ..Needs::DIRECT_HOST });

fn leveldb(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let home = tempfile::tempdir()?;
    fs::write(home.path().join("ycsb.c"), DRIVER)?;
    let flags = "-O2 -Wall -Wextra -Werror -o ycsb ycsb.c -lleveldb -lm".split(' ');
    program::run(program::command("cc")?.args(flags).current_dir(&home))?;

    let (dir, records) = (trial.path().join("db"), sizes.requests / 5);
    let drive = |phase: &str, operations: u64| {
        let mut driver = std::process::Command::new(home.path().join("ycsb"));
        driver.arg(&dir).args([phase, &records.to_string(), &operations.to_string()]);
        program::run(&mut driver).map(drop)
    };
    // The mixes that add records come last. A scan of E's reads fifty on average.
    let (many, few) = (records * 2, records / 5);
    trial.time(&LOAD, records, |_| drive("load", records))?;
    for (mix, operations) in [(&A, many), (&B, many), (&C, many), (&F, many), (&D, many), (&E, few)]
    {
        if trial.includes(mix) {
            trial.time(mix, operations, |_| drive(&mix.name[PREFIX.len()..], operations))?;
        }
    }
    drive("check", records)
}
