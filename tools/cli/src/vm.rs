//! `wappa vm`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, FromArgMatches};
use wappa_lab::{Arch, Headers, Kind, Lab, Payload, Project, VmOptions};
use wappa_os::exit_status::OWN_FAILURE;
use wappa_os::report;

use crate::file_systems::{BUILT_IN, crate_dirs};
use crate::{run, sched};

#[derive(clap::Args)]
pub struct Args {
    /// Also build and install the module of this file system crate, or of a built-in one.
    #[arg(long, value_name = "CRATE_DIR")]
    fs: Vec<PathBuf>,
    /// Likewise for a scheduler. It needs `--kernel latest`.
    #[arg(long, value_name = "CRATE_DIR")]
    sched: Vec<PathBuf>,
    #[command(flatten)]
    machine: Machine,
}

/// The lab's options, and whether the kernel among them is the user's choice.
struct Machine {
    options: VmOptions,
    has_chosen_kernel: bool,
}

pub fn run(args: Args) -> ExitCode {
    ExitCode::from(boot(args).unwrap_or_else(|error| {
        report::error(&error);
        OWN_FAILURE
    }))
}

fn boot(Args { fs, sched, machine }: Args) -> Result<u8> {
    let (lab, mut options) = (Lab::new()?.for_arch(machine.options.arch), machine.options);
    let project = Project::find(Path::new("."))?;
    if let Some(project) = project.as_ref().filter(|_| !machine.has_chosen_kernel) {
        options.kernel = project.kind.usual_kernel();
    }
    // A failure to make the guest must not pass for missing headers.
    lab.prepare(&options)?;
    let headers = match &options.installed_kernel {
        Some(kernel) => kernel.headers(),
        None => Ok(options.kernel.into()),
    };
    let headers = match headers.and_then(|it| it.require_usable(&lab).map(|()| it)) {
        Ok(headers) => Some(headers),
        Err(reason) if fs.is_empty() && sched.is_empty() => {
            report::say(format_args!("{reason:#}; only servers will run"));
            None
        }
        Err(reason) => return Err(reason),
    };
    let mut payload = match &headers {
        None => programs(&lab)?,
        // The built-in modules would take minutes at first, and slow down every run after that.
        Some(headers) if project.is_some() => assemble(&lab, headers, &fs, &sched)?,
        Some(headers) => {
            let has_policies = options.arch == Arch::Amd64 && options.kernel.has_sched_ext();
            let policies = sched::BUILT_IN.iter().filter(|_| has_policies);
            let policies: Vec<_> = policies.map(|name| sched::crate_dir(&lab, name)).collect();
            assemble(&lab, headers, &[crate_dirs(&lab), fs].concat(), &[policies, sched].concat())?
        }
    };
    if let Some(project) = project {
        add_project(&lab, &project, headers.as_ref(), &mut options, &mut payload)?;
    }
    lab.run(&options, &payload)
}

fn add_project(
    lab: &Lab,
    project: &Project,
    headers: Option<&Headers>,
    options: &mut VmOptions,
    payload: &mut Payload,
) -> Result<()> {
    options.take_turns |= project.kind == Kind::Sched;
    options.shares.push(project.dir.clone());
    if let Some(headers) = headers.filter(|_| !project.needs_std) {
        install(payload, project.build_modules(lab, headers)?);
    }
    match project.kind {
        Kind::Fs => drop(project.build_server(lab, false)?),
        Kind::Sched => payload.helpers.push(sched::attach_program()?),
    }
    Ok(())
}

/// Builds what a guest needs for the built-in file systems.
pub fn payload(lab: &Lab, headers: impl Into<Headers>) -> Result<Payload> {
    assemble(lab, &headers.into(), &crate_dirs(lab), &[])
}

/// What every guest gets.
fn programs(lab: &Lab) -> Result<Payload> {
    let helpers = has_helpers(lab).then(run::library).transpose()?.into_iter().collect();
    Ok(Payload { wappa: Some(lab.guest_program()?), helpers, modules: Vec::new() })
}

/// The helpers exist only for x86-64.
fn has_helpers(lab: &Lab) -> bool {
    lab.arch() == Arch::Amd64 && lab.arch().is_native()
}

/// Builds the modules of these crates, and the programs that go with them.
fn assemble(
    lab: &Lab,
    headers: &Headers,
    file_systems: &[PathBuf],
    policies: &[PathBuf],
) -> Result<Payload> {
    let mut payload = programs(lab)?;
    // These go first, so that a scheduler for the wrong kernel is refused at once.
    for dir in policies {
        let built_in = sched::BUILT_IN.iter().find(|name| dir == Path::new(name) && !dir.exists());
        let dir = built_in.map_or(dir.clone(), |name| sched::crate_dir(lab, name));
        install(&mut payload, lab.policy_modules(&dir, headers.clone())?);
    }
    for dir in file_systems {
        let mut built_in = BUILT_IN.iter().filter(|_| !dir.exists());
        let built_in = built_in.find(|it| dir == Path::new(it.declaration.name()));
        let dir = built_in.map_or(dir.clone(), |it| lab.source_dir().join(it.crate_dir));
        install(&mut payload, lab.file_system_modules(&dir, headers.clone())?);
    }
    if !policies.is_empty() {
        payload.helpers.push(sched::attach_program()?);
    }
    let records =
        |module: &PathBuf| module.ends_with("wappafs-prov.ko") || module.ends_with("dirfs-prov.ko");
    if has_helpers(lab) && payload.modules.iter().any(records) {
        payload.helpers.push(wappa_prov_commands::tracker_program()?);
    }
    Ok(payload)
}

/// A later module takes the place of an earlier one with its name, so the user's replace Wappa's.
fn install(payload: &mut Payload, modules: [PathBuf; 2]) {
    for module in modules {
        payload.modules.retain(|earlier| earlier.file_name() != module.file_name());
        payload.modules.push(module);
    }
}

impl FromArgMatches for Machine {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let has_chosen_kernel = matches.value_source("kernel") == Some(ValueSource::CommandLine);
        Ok(Self { options: VmOptions::from_arg_matches(matches)?, has_chosen_kernel })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.options.update_from_arg_matches(matches)
    }
}

impl clap::Args for Machine {
    fn augment_args(command: Command) -> Command {
        VmOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        VmOptions::augment_args_for_update(command)
    }
}
