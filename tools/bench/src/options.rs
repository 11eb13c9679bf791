//! The command line, and the plan that follows from it.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use wappa_lab::Kernel;
use wappa_os::report;

use crate::program;
use crate::subject::{self, Kind, Source, Subject};
use crate::workloads::{self, SCRIPTS, Scale, Script, Workload};

/// The arguments of `wappa bench`.
#[derive(Debug, clap::Args)]
#[command(after_help = names_help())]
pub struct Options {
    /// Where wappafs runs. The kernel host is measured in the lab's guest, unless --device is given.
    #[arg(long, value_enum, default_value = "kernel")]
    pub(crate) host: Host,

    /// The guest's kernel [default: stable].
    #[arg(long, value_enum)]
    pub(crate) kernel: Option<Kernel>,

    /// Boot the guest for this clock only [default: both].
    #[arg(long, value_enum)]
    pub(crate) clock: Option<Clock>,

    /// Measure on this block device of this machine. It is erased, after a question.
    #[arg(long, value_name = "DEVICE")]
    pub(crate) device: Option<PathBuf>,

    /// Only these workloads and subjects; * stands for any part of a workload's name. Ratios are to the first subject.
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub(crate) only: Vec<String>,

    /// How many times each subject is measured.
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) rounds: u32,

    /// How much work to do [default: small in a guest, full with --device, large with --host direct, else medium].
    #[arg(long, value_enum)]
    pub(crate) scale: Option<Scale>,

    /// How many files lie in the directory during the upgrade workloads [default: by the scale].
    #[arg(long, value_name = "N")]
    pub(crate) files: Option<u64>,

    /// With --host direct, a fixed number of workers [default: the manager decides].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) workers: Option<u64>,

    /// With --host direct, the CPUs to pin the workers to.
    #[arg(long, value_name = "CPU,...", value_delimiter = ',')]
    pub(crate) pin: Vec<u32>,

    /// With --host fuse or direct, keep every CPU busy with a thread that only computes.
    #[arg(long)]
    pub(crate) busy: bool,

    /// Print one JSON object, with every sample.
    #[arg(long)]
    pub(crate) json: bool,

    /// Also save the table, the JSON and charts in this directory.
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,

    /// A tarball of Linux, for the workloads on a source tree [default: Debian's, through the lab].
    #[arg(long, value_name = "TARBALL")]
    pub(crate) source: Option<PathBuf>,

    /// With --host fuse, the server program of zipfs or objectfs [default: built from Wappa's source].
    #[arg(long, value_name = "PROGRAM")]
    pub(crate) server: Option<PathBuf>,

    /// In place of figures, show where each timed phase spends its time. Needs perf.
    #[arg(long, conflicts_with_all = ["json", "rounds", "out"])]
    pub(crate) profile: bool,

    /// Measure the main workloads on every host, beside the peers, and write them to this new web page.
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "wappa-report.html")]
    #[arg(conflicts_with_all = ["host", "clock", "files", "workers", "pin", "busy", "json", "out", "source", "server", "profile"])]
    pub(crate) report: Option<PathBuf>,

    /// The user has agreed to erase the device.
    #[arg(long, hide = true)]
    confirmed: bool,

    /// This is the run in a guest that was booted with that clock.
    #[arg(long, value_enum, hide = true)]
    pub(crate) booted_for: Option<Clock>,

    /// The source tree has been prepared in this directory.
    #[arg(long, hide = true)]
    pub(crate) prepared: Option<PathBuf>,

    /// This process does one part of a run, which is given in JSON.
    #[arg(long, hide = true)]
    pub(crate) job: Option<String>,
}

impl Options {
    /// The mount options that give `subject` its workers, for so many clients.
    pub(crate) fn worker_options(&self, subject: &Subject, clients: u64) -> Vec<String> {
        let workers = subject.workers_for(clients).or(self.workers);
        let cpus: Vec<_> = self.pin.iter().map(u32::to_string).collect();
        let pin = (!cpus.is_empty()).then(|| format!("pin={}", cpus.join(":")));
        workers.map(|workers| format!("workers={workers}")).into_iter().chain(pin).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Host {
    /// A kernel module.
    Kernel,
    /// A server process.
    Fuse,
    /// A server process, with the workloads under `wappa run`.
    Direct,
    /// This process, with no mount. It measures how wappafs scales with files and threads.
    None,
}

impl Host {
    pub fn is_server(self) -> bool {
        matches!(self, Host::Fuse | Host::Direct)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    /// One emulated CPU, on which a nanosecond is one instruction.
    Icount,
    /// Real time.
    Wall,
}

/// What the volumes lie on.
#[derive(Clone, Copy)]
pub enum Medium<'a> {
    RamDisk,
    LoopFile,
    Device { path: &'a Path, is_confirmed: bool },
}

/// Options that are checked, with their defaults filled in.
pub struct Plan<'a> {
    pub options: &'a Options,
    pub medium: Medium<'a>,
    pub scale: Scale,
    pub subjects: Vec<&'static Subject>,
    pub workloads: Vec<&'static Workload>,
}

impl<'a> Plan<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let (medium, scale) = match (&options.device, options.host) {
            (Some(path), _) => {
                (Medium::Device { path, is_confirmed: options.confirmed }, Scale::Full)
            }
            (None, Host::Kernel) => (Medium::RamDisk, Scale::Small),
            (None, Host::Fuse | Host::None) => (Medium::LoopFile, Scale::Medium),
            (None, Host::Direct) => (Medium::LoopFile, Scale::Large),
        };
        let scale = options.scale.unwrap_or(if in_guest() { Scale::Small } else { scale });
        let (subjects, workloads) = choose(options.host, &options.only)?;
        let mut plan = Self { options, medium, scale, subjects, workloads };
        if options.host == Host::None {
            let is_plain = options.only.is_empty() && options.scale.is_none() && !options.profile;
            ensure!(
                is_plain && options.device.is_none(),
                "--host none takes only --rounds, --json and --out"
            );
        } else if !plan.needs_guest()
            && plan.workloads.iter().copied().eq(suitable(options.host, Source::Disk))
        {
            plan.leave_out_the_uninstalled();
        }
        if options.host == Host::Direct {
            ensure!(!options.profile, "--profile cannot follow --host direct; run it under perf");
        } else {
            let has_no_worker_options = options.workers.is_none() && options.pin.is_empty();
            ensure!(
                has_no_worker_options,
                "only the direct host has --workers and --pin; add --host direct"
            );
        }
        ensure!(
            !options.busy || options.host.is_server(),
            "--busy is for the servers; add --host fuse or --host direct"
        );
        ensure!(
            plan.needs_guest() || (options.kernel.is_none() && options.clock.is_none()),
            "--kernel and --clock are for the guest, and this run boots none; leave them out"
        );
        ensure!(
            !matches!(medium, Medium::RamDisk) || scale == Scale::Small,
            "the guest's RAM disk is too small for this --scale; give a --device"
        );
        ensure!(
            options.server.is_none() || (options.host == Host::Fuse && plan.example().is_some()),
            "--server is for zipfs and objectfs with --host fuse; leave it out"
        );
        Ok(plan)
    }

    pub fn needs_guest(&self) -> bool {
        matches!(self.medium, Medium::RamDisk) && !in_guest()
    }

    /// All the subjects have the same.
    pub fn source(&self) -> Source {
        self.subjects.first().map_or(Source::Disk, |subject| subject.source())
    }

    pub fn example(&self) -> Option<&'static str> {
        self.subjects.iter().find_map(|subject| subject.example())
    }

    pub fn includes(&self, workload: &Workload) -> bool {
        self.workloads.contains(&workload)
    }

    pub fn scripts(&self) -> impl Iterator<Item = &'static Script> {
        SCRIPTS.iter().filter(|script| script.workloads.iter().any(|it| self.includes(it)))
    }

    fn leave_out_the_uninstalled(&mut self) {
        for script in self.scripts().collect::<Vec<_>>() {
            if let Some(missing) =
                script.needs.programs.iter().find(|it| program::find(it).is_err())
            {
                if self.options.job.is_none() {
                    report::say(format_args!(
                        "leaving out what needs {missing}, which is not installed"
                    ));
                }
                self.workloads.retain(|workload| !script.workloads.contains(workload));
            }
        }
    }
}

fn in_guest() -> bool {
    env::var_os("WAPPA_VM").is_some()
}

fn suitable(host: Host, source: Source) -> impl Iterator<Item = &'static Workload> {
    let scripts = SCRIPTS.iter().filter(move |it| host == Host::Direct || !it.needs.direct_host);
    let scripts = scripts.filter(move |it| it.needs.source == source);
    scripts.flat_map(|script| script.workloads.iter().copied())
}

/// That of the first subject named, or else of the first workload.
fn source_of(only: &[String]) -> Source {
    let of_subject = |name| Some(subject::ALL.iter().find(|it| it.name == name)?.source());
    let of_workload = |name| {
        let has_it = |script: &&Script| script.workloads.iter().any(|it| fits(name, it.name));
        Some(SCRIPTS.iter().find(has_it)?.needs.source)
    };
    let mut names = only.iter().map(String::as_str);
    let found = names.clone().find_map(of_subject).or_else(|| names.find_map(of_workload));
    found.unwrap_or(Source::Disk)
}

/// Naming no subject means the usual ones, and naming no workload means all.
fn choose(host: Host, only: &[String]) -> Result<(Vec<&'static Subject>, Vec<&'static Workload>)> {
    let is_named = |workload: &&Workload| only.iter().any(|name| fits(name, workload.name));
    let source = source_of(only);
    let mut chosen: Vec<_> = suitable(host, source).filter(is_named).collect();
    let mut subjects = Vec::new();
    for name in only.iter().filter(|name| chosen.iter().all(|workload| !fits(name, workload.name)))
    {
        let needs_direct_host = suitable(Host::Direct, source).any(|it| fits(name, it.name));
        ensure!(!needs_direct_host, "{name} is for the direct host; add --host direct");
        let subject = subject::ALL.iter().find(|subject| subject.name == name);
        ensure!(
            subject.is_none_or(|subject| subject.source() == source)
                && workloads::all().all(|workload| !fits(name, workload.name)),
            "{name} does not go with the other names; measure disks, archives and buckets apart"
        );
        let Some(subject) = subject else {
            bail!("there is no workload or subject {name:?}; `wappa bench --help` lists them");
        };
        ensure!(
            subject.suits(host) || subject.suits(Host::Fuse),
            "{name} has workers; add --host direct"
        );
        ensure!(subject.suits(host), "{name} runs through FUSE; add --host fuse");
        ensure!(
            !subjects.contains(&subject),
            "{name} is named twice; to check the instrument, use --only ext4,ext4-again"
        );
        subjects.push(subject);
    }
    if chosen.is_empty() {
        chosen.extend(suitable(host, source));
    }
    if subjects.is_empty() {
        subjects
            .extend(subject::ALL.iter().filter(|it| it.source() == source && it.is_usual(host)));
        ensure!(
            subjects.iter().all(|it| it.suits(host)),
            "these workloads run through FUSE; add --host fuse"
        );
    }
    ensure!(
        subjects.iter().all(|it| it.kind != Kind::Null)
            || chosen.iter().all(|it| workloads::FOR_NULL.contains(it)),
        "null keeps only names; add some of {}",
        workloads::FOR_NULL.map(|it| it.name).join(",")
    );
    Ok((subjects, chosen))
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let tail = name.strip_prefix(start);
    tail.is_some_and(|tail| (0..=tail.len()).any(|skipped| fits(rest, &tail[skipped..])))
}

fn names_help() -> String {
    let subjects: Vec<_> = subject::ALL.iter().map(|subject| subject.name).collect();
    format!("Workloads: {}\nSubjects: {}", workloads::overview(), subjects.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(only: &str) -> Result<(Vec<&'static str>, Vec<&'static str>)> {
        let only: Vec<_> = only.split_terminator(',').map(str::to_owned).collect();
        let (subjects, workloads) = choose(Host::Kernel, &only)?;
        Ok((
            subjects.iter().map(|it| it.name).collect(),
            workloads.iter().map(|it| it.name).collect(),
        ))
    }

    #[test]
    fn each_kind_of_name_narrows_only_its_own_kind() {
        let (usual, every) = chosen("").unwrap();
        assert_eq!(usual, ["ext4", "wappafs"]);
        assert_eq!(chosen("stat,create").unwrap(), (usual, vec!["create", "stat"]));
        assert_eq!(
            chosen("r*-write-4k*d").unwrap().1,
            ["rand-write-4k-cached", "rand-write-4k-cold"]
        );
        assert_eq!(chosen("xfs,ext4").unwrap(), (vec!["xfs", "ext4"], every));
    }

    #[test]
    fn a_name_brings_the_others_of_its_source() {
        let archive = (vec!["fuse-zip", "zipfs"], vec!["archive-read"]);
        assert_eq!(chosen("archive-read").unwrap(), archive);
        assert_eq!(chosen("fuse-zip,zipfs").unwrap(), archive);
        assert_eq!(chosen("*").unwrap(), chosen("").unwrap());
    }

    #[test]
    fn a_name_that_cannot_be_used_is_refused() {
        let direct = [("ycsb-*", "direct"), ("wappafs-dedicated", "direct")];
        let others = [("creat", "--help"), ("bindfs", "fuse"), ("xfs,xfs", "twice")];
        let refusal = choose(Host::Fuse, &["null".into(), "list".into()]).unwrap_err();
        assert!(refusal.to_string().contains("create,new-stat"), "{refusal}");
        let sources = [("ext4,zipfs", "apart"), ("zipfs,create", "apart"), ("bucket-*", "fuse")];
        for (only, remedy) in others.into_iter().chain(direct).chain(sources) {
            assert!(chosen(only).unwrap_err().to_string().contains(remedy), "{only}");
        }
    }
}
