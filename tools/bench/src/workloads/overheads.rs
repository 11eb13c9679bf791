//! What `wappa run` itself costs a program, beside a peer that runs without it.

use std::hint::black_box;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::fs::OFlags;
use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};

use super::{Contents, Needs, Script, Sizes, Unit, Workload, files};
use crate::trial::Trial;

const GETPPID: Workload = Workload::plain("getppid", Unit::Operation);
const SPAWN: Workload = Workload::plain("spawn", Unit::Operation);
const OPEN_CLOSE: Workload = Workload::plain("open-close", Unit::Operation);
const FIRST_SPAWN: Workload = Workload::plain("first-spawn", Unit::Operation);

pub const OVERHEADS: Script =
    Script::new(&[&GETPPID, &SPAWN, &OPEN_CLOSE, &FIRST_SPAWN], overheads)
        .needing(Needs::DIRECT_HOST);

const OPEN_FILES: u64 = 10_000;

fn overheads(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (calls, spawns) = (sizes.empty_files * 20, sizes.empty_files / 100);
    trial.time(&GETPPID, calls, |_| {
        (0..calls).for_each(|_| _ = black_box(getppid()));
        Ok(())
    })?;
    trial.time(&SPAWN, spawns, |_| (0..spawns).try_for_each(|_| spawn()))?;

    let (dir, names) = (trial.dir()?, files::names("file", OPEN_FILES)?);
    names.iter().try_for_each(|name| files::create(&dir, name).map(drop))?;
    trial.time(&OPEN_CLOSE, calls, |dir| {
        (0..calls).try_for_each(|_| files::open(dir, &names[0], OFlags::RDONLY).map(drop))
    })?;

    if trial.includes(&FIRST_SPAWN) {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let open = names.iter().map(|name| files::open(&dir, name, OFlags::RDONLY));
        let _open = open.collect::<Result<Vec<_>>>()?;
        trial.time(&FIRST_SPAWN, 1, |_| spawn())?;
    }
    Ok(())
}

fn spawn() -> Result<()> {
    ensure!(Command::new("/bin/true").status()?.success(), "true has failed");
    Ok(())
}
