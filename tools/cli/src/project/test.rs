//! `wappa test`. It goes from the quickest check to the slowest, and stops at the first failure.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use wappa::Declaration;
use wappa_lab::{Facts, Kernel, Kind, Lab, Payload, Project, VmOptions};
use wappa_os::report;
use wappa_server::source;

use crate::mount::Host;
use crate::{run, sched};

const TRY_MOUNT: &str = include_str!("try-mount.sh");
const TRY_POLICY: &str = include_str!("try-policy.sh");

/// A part of `wappa crashtest`, which takes seconds.
const EXPLORATION: [&str; 2] = ["--depth=1", "--long=10"];

/// For each trial on a host, which takes seconds unless the code hangs.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// Try it only on this host. Only `kernel` needs the guest [default: all].
    #[arg(long = "host", value_enum, value_name = "HOST")]
    hosts: Vec<Host>,
    /// The guest's kernel [default: stable, or latest for a scheduler].
    #[arg(long)]
    kernel: Option<Kernel>,
    /// Mount a copy of this image or directory, which something else has made, or this address.
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// The options to mount or start it with, separated by commas.
    #[arg(short, long, value_name = "OPTS")]
    options: Vec<String>,
}

struct Trial {
    lab: Lab,
    project: Project,
    kernel: Kernel,
    options: String,
    image: Option<PathBuf>,
    /// The parts of `image`, if that is a list of directories.
    directories: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let project = Project::around(Path::new("."))?;
    let kernel = args.kernel.unwrap_or(project.kind.usual_kernel());
    let given = args.image.as_deref();
    let list = given.filter(|it| !it.exists());
    let directories =
        list.and_then(|it| source::directories(it, Declaration::MAX_DIRECTORIES).ok());
    let directories = directories.unwrap_or_default();
    let image = given.map(|image| source::absolute(image, &directories)).transpose()?;
    let (lab, options) = (Lab::new()?, args.options.join(","));
    let trial = Trial { lab, project, kernel, options, image, directories };
    let is_possible = |host| host != Host::Kernel || !trial.project.needs_std;
    let is_chosen =
        |host: &&Host| args.hosts.is_empty() && is_possible(**host) || args.hosts.contains(host);
    let hosts: Vec<_> = Host::value_variants().iter().filter(is_chosen).copied().collect();
    if trial.project.kind == Kind::Sched {
        ensure!(
            hosts.contains(&Host::Kernel),
            "a policy runs only in the kernel; leave out --host"
        );
        ensure!(kernel.has_sched_ext(), "that kernel has no sched_ext; leave out --kernel");
    }

    if hosts.contains(&Host::Kernel) {
        step("the build for the kernel", || trial.project.check(&trial.lab).map(|()| true))?;
    }
    step("cargo test", || trial.project.passes_own_tests(&trial.lab))?;
    match trial.project.kind {
        Kind::Fs => trial.file_system(&hosts),
        Kind::Sched => step("a start in the guest", || trial.policy()),
    }
}

fn step(name: &str, passes: impl FnOnce() -> Result<bool>) -> Result<()> {
    let passed = passes().with_context(|| format!("{name} failed"))?;
    ensure!(passed, "{name} failed; see above");
    Ok(report::print([format!("passed: {name}")])?)
}

impl Trial {
    fn file_system(&self, hosts: &[Host]) -> Result<()> {
        let server = self.project.build_server(&self.lab, false)?;
        let facts = self.project.facts(&self.lab)?;
        match &self.image {
            Some(image) if facts.needs_device || facts.max_directories > 0 => {
                ensure!(
                    image.exists() || !self.directories.is_empty(),
                    "there is no {}; give --image one that exists",
                    image.display()
                );
            }
            None if facts.needs_device && facts.is_read_only => {
                bail!("{} cannot make an image of its own; give --image FILE", facts.name)
            }
            _ => {}
        }
        if facts.needs_device && self.image.is_none() {
            step("the crash explorer", || {
                let mut explorer = Command::new(self.lab.crashtest_program(&self.project.dir)?);
                succeeds(explorer.args(EXPLORATION).arg(format!("--options={}", self.options)))
            })?;
        }
        hosts.iter().try_for_each(|&host| {
            let name = host.to_possible_value().map(|it| it.get_name().to_owned());
            let name = name.unwrap_or_default();
            step(&format!("a mount on the {name} host"), || {
                self.mount(host, &name, &server, &facts)
            })
        })
    }

    fn mount(&self, host: Host, host_name: &str, server: &Path, facts: &Facts) -> Result<bool> {
        let wappa = if host == Host::Kernel { "wappa".into() } else { env::current_exe()? };
        let storage = match facts {
            Facts { needs_device: true, .. } => "device",
            Facts { max_directories: 1, .. } => "directory",
            Facts { max_directories: 2.., .. } => "directories",
            _ => "other",
        };
        let words = [host_name, &self.project.name, &facts.name, storage, &self.options];
        let mut command = script(TRY_MOUNT, &words);
        command.extend([
            wappa.into(),
            server.into(),
            self.image.clone().unwrap_or_default().into(),
        ]);
        if host == Host::Kernel {
            return self.in_guest(command, Vec::new());
        } else if host == Host::Direct {
            // Building this must not count against the trial's time.
            run::library()?;
        }
        let mut timeout = Command::new("timeout");
        timeout.args(["--verbose", "--kill-after=10", &TRIAL_TIMEOUT.as_secs().to_string()]);
        succeeds(timeout.args(command))
    }

    fn policy(&self) -> Result<bool> {
        let command = script(TRY_POLICY, &[&self.project.name, &self.options]);
        self.in_guest(command, vec![sched::attach_program()?])
    }

    fn in_guest(&self, command: Vec<OsString>, helpers: Vec<PathBuf>) -> Result<bool> {
        let modules = self.project.build_modules(&self.lab, &self.kernel.into())?.into();
        let mut machine = VmOptions::new(command);
        (machine.kernel, machine.timeout) = (self.kernel, Some(TRIAL_TIMEOUT));
        machine.take_turns = self.project.kind == Kind::Sched;
        machine.shares.push(self.project.dir.clone());
        let image = self.image.as_deref().filter(|image| image.exists());
        machine.shares.extend(
            image
                .and_then(|it| if it.is_dir() { Some(it) } else { it.parent() })
                .map(PathBuf::from),
        );
        machine.shares.extend(self.directories.iter().cloned());
        let payload = Payload { wappa: Some(env::current_exe()?), helpers, modules };
        Ok(self.lab.run(&machine, &payload)? == 0)
    }
}

fn script(text: &str, arguments: &[&str]) -> Vec<OsString> {
    ["sh", "-c", text, "wappa test"].iter().chain(arguments).map(OsString::from).collect()
}

fn succeeds(command: &mut Command) -> Result<bool> {
    let status = command.stdin(Stdio::null()).status();
    Ok(status.with_context(|| format!("cannot run {}", command.get_program().display()))?.success())
}
