//! Cases and rounds.
//!
//! A *case* is one overwrite, and then every chance for harm: more calls, a commit and a checkpoint.
//! After it the server is killed, so that the next starts clean. But most overwrites of a stack or
//! a heap hit nothing, so there a server that has come through all that gets a few more. It counts
//! for one effect at most.
//!
//! A *round* is some servers with cases of one kind, after which the disk is checked. A wrong answer
//! ends the round and counts against its latest case, even if a later server gave it.

use std::path::Path;

use anyhow::{Context, Result};
use fastrand::Rng;

use crate::memory::{Kind, Memory};
use crate::tally::Counts;
use crate::volume::Volume;
use crate::workload::Workload;

const SERVERS_PER_ROUND: usize = 24;
const CASES_PER_SERVER: usize = 8;
const CALLS_BEFORE: usize = 5;
const CALLS_AFTER: usize = 4;

pub struct Trial {
    /// It has open files, and so is dropped first.
    workload: Workload,
    volume: Volume,
    rng: Rng,
}

struct Case {
    server: i32,
    overwrite: String,
    had_effect: bool,
}

impl Trial {
    pub fn new(dir: &Path, mut rng: Rng) -> Result<Trial> {
        let mut volume = Volume::format(dir)?;
        volume.mount()?;
        let workload = Workload::populate(&volume.mount_point(), rng.fork())?;
        Ok(Trial { workload, volume, rng })
    }

    /// Unless the counts are harmless, the trial is of no more use.
    pub fn round(&mut self, kind: Kind) -> Result<Counts> {
        let (mut counts, mut cases) = (Counts::default(), Vec::new());
        let answers = (0..SERVERS_PER_ROUND)
            .try_for_each(|_| self.wear_out(kind, &mut cases, &mut counts))
            .and_then(|()| self.workload.close_all())
            .and_then(|()| self.volume.unmount());
        if let Err(error) = &answers {
            let last = cases.last().with_context(|| format!("before any overwrite: {error:#}"))?;
            counts.wrong = 1;
            counts.failed_mounts = (!self.volume.is_alive()).into();
            eprintln!("wrong answer: {error:#}; it followed, in server {}:", last.server);
            let suspects = cases.iter().filter(|case| case.server == last.server);
            suspects.for_each(|case| eprintln!("    {}", case.overwrite));
            self.volume.last_deaths().iter().for_each(|death| eprintln!("    {death}"));
            self.volume.abort();
        }

        // After a wrong answer, the model no longer says what the disk should hold.
        let disk = self.volume.check().and_then(|()| match answers {
            Ok(()) => self.volume.mount().and_then(|()| self.workload.compare_all()),
            Err(_) => Ok(()),
        });
        if let Err(error) = disk {
            counts.damaged = 1;
            eprintln!("damaged disk: {error:#}; it followed:");
            cases.iter().for_each(|case| eprintln!("    {}", case.overwrite));
        }

        if let Some(last) = cases.last_mut() {
            last.had_effect |= !counts.is_harmless();
        }
        counts.cases = cases.len() as u64;
        counts.effects = cases.iter().filter(|case| case.had_effect).count() as u64;
        counts.absorbed = if kind == Kind::Log { counts.cases - counts.effects } else { 0 };
        Ok(counts)
    }

    /// Takes one server from its first calls to its death.
    fn wear_out(&mut self, kind: Kind, cases: &mut Vec<Case>, counts: &mut Counts) -> Result<()> {
        self.workload.run(CALLS_BEFORE)?;
        let server = self.volume.server()?;
        let mut memory = Memory::of(server.pid(), kind);
        if kind == Kind::Log {
            // Whatever goes into the log after this is needed.
            self.workload.sync()?;
            memory.iter_mut().for_each(Memory::pass_over_present_contents);
            self.workload.run_without_sync(CALLS_BEFORE)?;
        }
        let first = cases.len();
        for _ in 0..if matches!(kind, Kind::Stack | Kind::Heap) { CASES_PER_SERVER } else { 1 } {
            let done = memory.as_ref().ok().and_then(|memory| memory.overwrite(&mut self.rng));
            let Some(overwrite) = done else { break };
            cases.push(Case { server: server.pid(), overwrite, had_effect: false });
            self.give_chances(kind)?;
            if server.has_ended() {
                break;
            }
        }
        match cases[first..].last_mut() {
            Some(case) => case.had_effect = server.has_ended(),
            None => counts.unprovoked += u64::from(server.has_ended()),
        }
        server.kill();
        Ok(())
    }

    fn give_chances(&mut self, kind: Kind) -> Result<()> {
        let calls = if kind == Kind::Pages { 2 * CALLS_AFTER } else { CALLS_AFTER };
        self.workload.run_without_sync(self.rng.usize(..=calls))?;
        if kind != Kind::Log {
            if self.rng.bool() {
                self.workload.sync()?;
                self.workload.run_without_sync(1)?;
            }
            self.workload.checkpoint()?;
            // This must survive the kill.
            self.workload.run_without_sync(1)?;
        }
        Ok(())
    }
}
