//! The things that a server program does.

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use wappa::Declaration;
use wappa_os::logging::{self, Destination};
use wappa_os::report;
use wappa_volume::fsck::{self, FsckArgs, FsckStatus};
use wappa_volume::grow::{self, GrowArgs};
use wappa_volume::inspect::{self, InspectArgs};
use wappa_volume::mkfs::{self, MkfsArgs};
use wappa_volume::replay::{self, ReplayArgs};
use wappa_volume::tune::{self, TuneArgs};

use crate::{MountArgs, is_detached, mount, server, succession};

/// Formats, checks or serves one file system.
#[derive(Debug, PartialEq, clap::Parser)]
pub enum Job {
    /// Format an image file or a device.
    Mkfs(MkfsArgs),
    /// Check a volume, mounted or not.
    Fsck(FsckArgs),
    /// Enlarge a volume, mounted or not.
    Grow(GrowArgs),
    /// Change a volume's label, UUID or format, mounted or not.
    Tune(TuneArgs),
    /// Describe an unmounted volume, or one of its inodes.
    Inspect(InspectArgs),
    /// Mount a volume through FUSE.
    Mount(MountArgs),
    /// Run a recorded mount or a recovery's report again.
    Replay(ReplayArgs),
    /// Serve a mount for the supervisor on standard input.
    #[command(hide = true)]
    Serve {
        /// Only `wappa` has more than one file system to choose from.
        #[arg(long)]
        fs: Option<String>,
    },
}

impl Job {
    /// Does the job, and reports a failure on standard error.
    ///
    /// A mount in the background runs the current program again with the same arguments, and
    /// expects it to arrive here. That runs it once more, as `serve --fs NAME`.
    pub fn run(&self, declaration: &Declaration) -> ExitCode {
        let log = if is_detached() { Destination::SystemLog } else { Destination::StandardError };
        logging::start(declaration.name(), log);
        let outcome = match self {
            Job::Mkfs(args) => mkfs::run(declaration, args).map(|()| ExitCode::SUCCESS),
            Job::Fsck(args) => fsck::run(declaration, args).map(ExitCode::from),
            Job::Grow(args) => grow::run(declaration, args).map(|()| ExitCode::SUCCESS),
            Job::Tune(args) => tune::run(declaration, args).map(|()| ExitCode::SUCCESS),
            Job::Inspect(args) => inspect::run(declaration, args).map(|()| ExitCode::SUCCESS),
            Job::Mount(args) => mount::run(declaration, args),
            Job::Replay(args) => replay::run(declaration, args),
            Job::Serve { .. } if succession::is_asked_for() => succession::main(),
            Job::Serve { .. } => server::main(declaration).map(|()| ExitCode::SUCCESS),
        };
        outcome.unwrap_or_else(|error| self.fail(&error))
    }

    /// Reports why the job could not be done, and returns the status for that.
    pub fn fail(&self, error: &anyhow::Error) -> ExitCode {
        report::error(error);
        match self {
            Job::Fsck(_) => FsckStatus::Failed.into(),
            _ => ExitCode::FAILURE,
        }
    }

    /// The arguments that give this job to a server program.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let flag = |given: bool, name: &str| given.then(|| OsString::from(name));
        let valued = |name: &str, value: &OsStr| [name.as_ref(), value].join(OsStr::new("="));
        let size = |bytes: Option<u64>| bytes.map(|bytes| format!("--size={bytes}").into());
        let (name, options, operands) = match self {
            Job::Mkfs(args) => {
                let label = args.label.as_ref().map(|label| valued("--label", label));
                let from = args.from.as_ref().map(|path| valued("--from", path.as_ref()));
                let options = args.options.as_ref().map(|list| valued("--options", list.as_ref()));
                let force = flag(args.force, "--force");
                let format = args.format.map(|version| format!("--format={version}").into());
                (
                    "mkfs",
                    vec![size(args.size), label, format, from, options, force],
                    vec![&args.image],
                )
            }
            Job::Grow(args) => ("grow", vec![size(args.size)], vec![&args.image]),
            Job::Fsck(args) => (
                "fsck",
                vec![flag(args.repair, "--repair"), flag(args.data, "--data")],
                vec![&args.image],
            ),
            Job::Tune(args) => {
                let label = args.label.as_ref().map(|label| valued("--label", label));
                let uuid = args.uuid.map(|uuid| format!("--uuid={uuid}").into());
                (
                    "tune",
                    vec![flag(args.upgrade_format, "--upgrade-format"), label, uuid],
                    vec![&args.volume],
                )
            }
            Job::Inspect(args) => {
                let inode = args.inode.map(|number| format!("--inode={number}").into());
                ("inspect", vec![inode, flag(args.json, "--json")], vec![&args.image])
            }
            Job::Mount(args) => {
                let options = valued("--options", args.options.join(",").as_ref());
                let foreground = flag(args.foreground, "--foreground");
                let record = args.record.as_ref().map(|path| valued("--record", path.as_ref()));
                ("mount", vec![Some(options), foreground, record], vec![&args.image, &args.dir])
            }
            Job::Replay(args) => {
                let image = args.image.as_ref().map(|path| valued("--image", path.as_ref()));
                (
                    "replay",
                    vec![image, flag(args.list, "--list"), flag(args.gdb, "--gdb")],
                    vec![&args.trace],
                )
            }
            Job::Serve { .. } => ("serve", vec![], vec![]),
        };
        let mut arguments = vec![name.into()];
        arguments.extend(options.into_iter().flatten());
        arguments.push("--".into());
        arguments.extend(operands.into_iter().map(OsString::from));
        arguments
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn a_job_survives_the_trip_through_a_command_line() {
        let lines: [&[&str]; 8] = [
            &["x", "tune", "--upgrade-format", "--label=-a", "--uuid=random", "i"],
            &["x", "grow", "--size", "1T", "i"],
            &["x", "mkfs", "--format=1", "--from=-d", "-o", "data=cow,commit=1", "i"],
            &["x", "replay", "--image", "i", "--gdb", "t"],
            &["x", "replay", "--list", "t"],
            &["x", "mkfs", "--size", "4 GB", "--label=-ü =", "--force", "--", "-a b"],
            &["x", "fsck", "--repair", "--data", "a\nb"],
            &["x", "mount", "-o", "ro,commit=3", "--foreground", "--record=-t", "none", "a,b"],
        ];
        for line in lines {
            let job = Job::try_parse_from(line).unwrap();
            let again = Job::try_parse_from([vec!["x".into()], job.to_arguments()].concat());
            assert_eq!(again.unwrap(), job);
        }
    }
}
