//! `wappa vm`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, FromArgMatches};
use wappa_lab::{Kernel, Kind, Lab, Payload, Project, VmOptions};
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
    let (lab, mut options) = (Lab::new()?, machine.options);
    let payload = match Project::find(Path::new("."))? {
        None => {
            let policies = sched::BUILT_IN.iter().filter(|_| options.kernel.has_sched_ext());
            let policies: Vec<_> = policies.map(|name| sched::crate_dir(&lab, name)).collect();
            let built_in =
                if has_headers(&lab, options.kernel)? { crate_dirs(&lab) } else { vec![] };
            let file_systems = [built_in, fs].concat();
            assemble(&lab, options.kernel, &file_systems, &[policies, sched].concat())?
        }
        // The built-in modules would take minutes at first, and slow down every run after that.
        Some(project) => {
            if !machine.has_chosen_kernel {
                options.kernel = project.kind.usual_kernel();
            }
            options.take_turns |= project.kind == Kind::Sched;
            options.shares.push(project.dir.clone());
            let has_module = !project.needs_std && has_headers(&lab, options.kernel)?;
            let own = has_module.then(|| project.build_modules(&lab, &options.kernel.into()));
            let own = own.transpose()?;
            let mut payload = assemble(&lab, options.kernel, &fs, &sched)?;
            own.into_iter().for_each(|modules| install(&mut payload, modules));
            match project.kind {
                Kind::Fs => drop(project.build_server(&lab, false)?),
                Kind::Sched => payload.helpers.push(sched::attach_program()?),
            }
            payload
        }
    };
    lab.run(&options, &payload)
}

/// Tells the user if there are none.
fn has_headers(lab: &Lab, kernel: Kernel) -> Result<bool> {
    let has_headers = lab.has_headers(kernel)?;
    if !has_headers {
        report::say(format_args!(
            "Debian has no headers for Linux {kernel}; only servers will run"
        ));
    }
    Ok(has_headers)
}

/// Builds what a guest needs for the built-in file systems.
pub fn payload(lab: &Lab, kernel: Kernel) -> Result<Payload> {
    assemble(lab, kernel, &crate_dirs(lab), &[])
}

/// Builds the modules of these crates, and the programs that go with them.
fn assemble(
    lab: &Lab,
    kernel: Kernel,
    file_systems: &[PathBuf],
    policies: &[PathBuf],
) -> Result<Payload> {
    let mut payload = Payload { wappa: Some(env::current_exe()?), ..Payload::default() };
    // These go first, so that a scheduler for the wrong kernel is refused at once.
    for dir in policies {
        let built_in = sched::BUILT_IN.iter().find(|name| dir == Path::new(name) && !dir.exists());
        let dir = built_in.map_or(dir.clone(), |name| sched::crate_dir(lab, name));
        install(&mut payload, lab.policy_modules(&dir, kernel)?);
    }
    for dir in file_systems {
        let mut built_in = BUILT_IN.iter().filter(|_| !dir.exists());
        let built_in = built_in.find(|it| dir == Path::new(it.declaration.name()));
        let dir = built_in.map_or(dir.clone(), |it| lab.source_dir().join(it.crate_dir));
        install(&mut payload, lab.file_system_modules(&dir, kernel)?);
    }
    if !policies.is_empty() {
        payload.helpers.push(sched::attach_program()?);
    }
    let records =
        |module: &PathBuf| module.ends_with("wappafs-prov.ko") || module.ends_with("dirfs-prov.ko");
    if payload.modules.iter().any(records) {
        payload.helpers.push(wappa_prov_commands::tracker_program()?);
    }
    payload.helpers.push(run::library()?);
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
