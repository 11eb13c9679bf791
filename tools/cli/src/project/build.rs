//! `wappa build`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use wappa_lab::{Headers, Kernel, Kind, Lab, Project};
use wappa_os::report;

use crate::mount::Host;

#[derive(clap::Args)]
pub struct Args {
    /// Build only what this host needs: the server, or the modules [default: all that can run it].
    #[arg(long = "host", value_enum, value_name = "HOST")]
    hosts: Vec<Host>,
    /// Build the module for this kernel of the guest [default: each that can run it].
    #[arg(long)]
    kernel: Vec<Kernel>,
    /// Build it for the kernel with these headers, such as /lib/modules/RELEASE/build, with no guest.
    #[arg(long, value_name = "DIR")]
    headers: Vec<PathBuf>,
    /// Leave the project's own code in the server unoptimized, for a debugger.
    #[arg(long)]
    debug: bool,
}

pub fn run(args: Args) -> Result<()> {
    let (project, lab) = (Project::around(Path::new("."))?, Lab::new()?);
    let show = |path: &Path| report::print([path.to_string_lossy()]);
    ensure!(
        project.kind == Kind::Fs || !args.debug,
        "a policy has no server for --debug; run its tests in the debugger"
    );

    let mut kernels: Vec<_> = args.kernel.into_iter().map(Headers::Guest).collect();
    kernels.extend(args.headers.into_iter().map(Headers::At));
    let is_for_kernel =
        args.hosts.contains(&Host::Kernel) || args.hosts.is_empty() && !project.needs_std;
    ensure!(
        project.kind == Kind::Fs || is_for_kernel,
        "a policy runs only in the kernel; leave out --host"
    );
    if kernels.is_empty() && is_for_kernel {
        let fitting = Kernel::ALL.into_iter().filter(|it| project.kind.runs_on(*it));
        kernels.extend(fitting.map(Headers::Guest));
    }
    // The modules go first, as the kernel's rules are the stricter.
    for headers in &kernels {
        let [_host, module] = project.build_modules(&lab, headers)?;
        show(&module)?;
    }
    let is_for_server =
        args.hosts.is_empty() || args.hosts.iter().any(|&host| host != Host::Kernel);
    if project.kind == Kind::Fs && is_for_server {
        show(&project.build_server(&lab, args.debug)?)?;
    }
    Ok(())
}
