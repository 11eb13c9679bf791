//! One subject's turn, as a workload sees it: a directory, sizes, contents and a stopwatch.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::device::Device;
use crate::options::{Host, Plan};
use crate::profile::Profile;
use crate::results::{Sample, Timeline};
use crate::subject::{Kind, NO_STANDBY, Subject};
use crate::volume::Volume;
use crate::workloads::{Contents, Sources, Workload};

pub struct Turn<'a> {
    plan: &'a Plan<'a>,
    subject: &'static Subject,
    device: &'a Device,
    interrupted: &'a AtomicBool,
    volume: Volume<'a>,
    sources: Option<&'a Sources>,
    /// Where the scripts work.
    dir: PathBuf,
    samples: Vec<Sample>,
}

impl<'a> Turn<'a> {
    /// Runs the plan's workloads with a new volume for each script.
    pub fn take(
        plan: &'a Plan,
        subject: &'static Subject,
        device: &'a Device,
        contents: &Contents,
        sources: Option<&'a Sources>,
        interrupted: &'a AtomicBool,
    ) -> Result<Vec<Sample>> {
        let volume = Volume::create(subject, device, plan.options.host)?;
        let dir = volume.top().join("work");
        let mut turn =
            Self { plan, subject, device, interrupted, volume, sources, dir, samples: Vec::new() };
        for (index, script) in plan.scripts().enumerate() {
            if index > 0 {
                turn.volume.renew()?;
            }
            fs::create_dir(&turn.dir)?;
            turn.remount()?;
            (script.run)(&mut turn, plan.scale.sizes(), contents)?;
        }
        turn.volume.unmount()?;
        Ok(turn.samples)
    }

    /// Opens the script's directory. Like any file, it must be closed before a remount and before
    /// a workload that settles.
    pub fn dir(&self) -> Result<File> {
        File::open(&self.dir).with_context(|| format!("cannot open {}", self.dir.display()))
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn includes(&self, workload: &Workload) -> bool {
        self.plan.includes(workload)
    }

    pub fn sources(&self) -> Result<&'a Sources> {
        self.sources.context("the script has not asked for a source tree")
    }

    pub fn device_bytes(&self) -> u64 {
        self.device.bytes()
    }

    pub fn note_latency(&mut self, workload: &'static Workload, seconds: f64) {
        let sample = Sample::new(workload, self.subject, 1, seconds);
        self.samples.extend(self.includes(workload).then_some(sample));
    }

    /// Adds to the last sample.
    pub fn note_timeline(&mut self, timeline: Timeline) {
        if let Some(sample) = self.samples.last_mut() {
            sample.timeline = Some(timeline);
        }
    }

    /// What `wappa upgrade` calls the subject, if it is one of Wappa's.
    pub fn upgradable(&self) -> Option<&'static str> {
        if let Kind::Wappafs(name, _) = self.subject.kind { Some(name) } else { None }
    }

    /// Whether the subject has a server that is replaced when it dies.
    pub fn is_recoverable(&self) -> bool {
        let has_standby = matches!(self.subject.kind, Kind::Wappafs(_, it) if it != NO_STANDBY);
        has_standby && self.plan.options.host == Host::Fuse
    }

    pub fn files(&self) -> Option<u64> {
        self.plan.options.files
    }

    /// Makes everything durable and every cache cold.
    pub fn remount(&mut self) -> Result<()> {
        self.volume.remount()
    }

    /// Makes everything durable, so that a timed phase does not pay for its preparation.
    pub fn sync(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(self.dir()?)?)
    }

    /// Times `work`, which is given the script's directory and does `amount` of operations or bytes.
    ///
    /// The work is done even if the plan leaves it out, because later steps build on it.
    pub fn time(
        &mut self,
        workload: &'static Workload,
        amount: u64,
        work: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> Result<()> {
        ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
        let wanted = self.plan.includes(workload);
        let profile = (wanted && self.plan.options.profile).then(Profile::start).transpose()?;
        let (dir, before) = (self.dir()?, self.device.traffic()?);

        let started = Instant::now();
        work(dir.as_fd()).context(workload.name)?;
        drop(dir);
        if workload.settles {
            self.volume.settle().context(workload.name)?;
        }
        let seconds = started.elapsed().as_secs_f64();

        let traffic = before.zip(self.device.traffic()?).filter(|_| workload.settles);
        let traffic = traffic.map(|(before, after)| after.since(before));
        if let Some(profile) = profile {
            let each = seconds * 1e9 / amount as f64;
            let (name, unit) = (workload.name, workload.unit.name());
            profile.show(&format!("{name} on {}: {each:.2} ns per {unit}", self.subject.name))?;
        }
        if wanted {
            self.samples
                .push(Sample { traffic, ..Sample::new(workload, self.subject, amount, seconds) });
        }
        self.volume.resume()
    }
}
