//! One subject's trial, as a workload sees it: a directory, sizes, contents and a stopwatch.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cpu::Stopwatch;
use crate::device::Device;
use crate::direct::DirectMount;
use crate::inputs::Inputs;
use crate::options::{Host, Plan};
use crate::profile::Profile;
use crate::results::{Sample, Timeline};
use crate::subject::{Kind, NO_STANDBY, Source, Subject};
use crate::volume::Volume;
use crate::workloads::{Contents, Sources, Workload};

pub struct Trial<'a> {
    plan: &'a Plan<'a>,
    subject: &'static Subject,
    device: &'a Device,
    interrupted: &'a AtomicBool,
    volume: Volume<'a>,
    inputs: &'a Inputs<'a>,
    /// Where the scripts work.
    dir: PathBuf,
    samples: Vec<Sample>,
}

impl<'a> Trial<'a> {
    /// Runs the plan's workloads with a new volume for each script.
    pub fn run(
        plan: &'a Plan,
        subject: &'static Subject,
        device: &'a Device,
        contents: &Contents,
        inputs: &'a Inputs<'a>,
        interrupted: &'a AtomicBool,
    ) -> Result<Vec<Sample>> {
        let volume = Volume::create(subject, device, plan.options.host, inputs)?;
        let is_written = subject.source() == Source::Disk;
        let dir = if is_written { volume.top().join("work") } else { volume.top() };
        let mut trial =
            Self { plan, subject, device, interrupted, volume, inputs, dir, samples: Vec::new() };
        for (index, script) in plan.scripts().enumerate() {
            if index > 0 {
                trial.volume.renew()?;
            }
            if is_written {
                fs::create_dir(&trial.dir)?;
                trial.remount_for(1, "")?;
            }
            (script.run)(&mut trial, plan.scale.sizes(), contents)?;
        }
        trial.volume.unmount()?;
        Ok(trial.samples)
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
        self.inputs.sources()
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
        has_standby && matches!(self.plan.options.host, Host::Fuse | Host::Direct)
    }

    /// bindfs 1.14 ignores a call that sets only one of a file's times, as tar's does.
    pub fn keeps_times(&self) -> bool {
        self.subject.kind != Kind::Bindfs
    }

    pub fn can_list(&self) -> bool {
        self.subject.kind != Kind::Null
    }

    pub fn files(&self) -> Option<u64> {
        self.plan.options.files
    }

    /// Makes everything durable and every cache cold.
    pub fn remount(&mut self) -> Result<()> {
        self.volume.remount()
    }

    /// Remounts with the workers that the subject has for so many clients. On the direct host that
    /// and `option` last until the script ends.
    pub fn remount_for(&mut self, clients: u64, option: &str) -> Result<()> {
        self.volume.direct_options = self.plan.options.worker_options(self.subject, clients);
        self.volume.direct_options.push(option.to_owned());
        self.remount()
    }

    /// Remounts the bucket so that each request to it is delayed, until the script ends.
    pub fn remount_delayed(&mut self) -> Result<()> {
        self.volume.is_delayed = true;
        self.remount()
    }

    /// Adds the number of workers to the sample that `step` takes, which must not remount.
    pub fn watching_workers(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Some(direct) = self.volume.direct() else { return step(self) };
        let counts = direct.watch(|| step(self))?;
        self.samples.last_mut().into_iter().for_each(|sample| sample.staffing = Some(counts));
        Ok(())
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
        self.count(workload, |dir| work(dir).map(|()| amount))
    }

    /// Like [`Self::time`], for `work` that returns its amount.
    pub fn count(
        &mut self,
        workload: &'static Workload,
        work: impl FnOnce(BorrowedFd) -> Result<u64>,
    ) -> Result<()> {
        ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
        let wanted = self.plan.includes(workload);
        let profile = (wanted && self.plan.options.profile).then(Profile::start).transpose()?;
        let (dir, before, direct) = (self.dir()?, self.device.traffic()?, self.volume.direct());
        let requests = || direct.as_ref().map(DirectMount::requests).transpose();
        let earlier_requests = requests()?;
        let cpu = self.plan.options.host.is_server().then(Stopwatch::start).transpose()?;

        let started = Instant::now();
        let amount = work(dir.as_fd()).context(workload.name)?;
        drop(dir);
        let mut seconds = started.elapsed().as_secs_f64();
        // The clock stops for this, since the counters end with the mount.
        let requests = requests()?.zip(earlier_requests).map(|(now, earlier)| now.since(earlier));
        if workload.settles {
            let started = Instant::now();
            self.volume.settle().context(workload.name)?;
            seconds += started.elapsed().as_secs_f64();
            self.volume.reap()?;
        }
        let cpu_seconds = cpu.map(|cpu| cpu.elapsed()).transpose()?.map(|it| it.as_secs_f64());

        let traffic = before.zip(self.device.traffic()?).filter(|_| workload.settles);
        let traffic = traffic.map(|(before, after)| after.since(before));
        if let Some(profile) = profile {
            let each = seconds * 1e9 / amount as f64;
            let (name, unit) = (workload.name, workload.unit.name());
            profile.show(&format!("{name} on {}: {each:.2} ns per {unit}", self.subject.name))?;
        }
        if wanted {
            let sample = Sample::new(workload, self.subject, amount, seconds);
            self.samples.push(Sample { traffic, cpu_seconds, requests, ..sample });
        }
        self.volume.resume()
    }
}
