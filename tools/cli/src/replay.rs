//! `wappa replay`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use wappa_lab::Lab;
use wappa_os::report;
use wappa_sched::Declaration;
use wappa_sched_replay::Recording;
use wappa_server::Job;
use wappa_volume::replay::ReplayArgs;

use crate::file_systems::Choice;

static POLICIES: [&Declaration; 4] =
    [&wfq::SCHEDULER, &shinjuku::SCHEDULER, &locality::SCHEDULER, &arbiter::SCHEDULER];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: ReplayArgs,
    /// The file system to run: a built-in one, a server program or a crate [default: the recorded one]
    #[arg(long, value_name = "NAME|PATH")]
    fs: Option<PathBuf>,
    /// The policy to run, for a scheduler's recording [default: the recorded one, if built in]
    #[arg(long, value_name = "CRATE_DIR", conflicts_with_all = ["fs", "list"])]
    sched: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.sched.is_some() || Recording::is_at(&args.job.trace) {
        return replay_policy(args).map(|()| ExitCode::SUCCESS);
    }
    let choice = match args.fs {
        Some(fs) => Choice { fs },
        None if args.job.list => Choice { fs: "wappafs".into() },
        None => {
            // A trace may come from anywhere, so it never chooses a program.
            let name = args.job.file_system()?;
            let choice = Choice { fs: name.clone().into() };
            ensure!(
                choice.built_in().is_some(),
                "the trace is of {name:?}; give its crate or its server program with --fs"
            );
            choice
        }
    };
    Ok(choice.run(&Job::Replay(args.job)))
}

fn replay_policy(Args { job, fs, sched }: Args) -> Result<()> {
    ensure!(
        fs.is_none() && job.image.is_none() && !job.gdb,
        "--fs, --image and --gdb are for a file system's trace; leave them out"
    );
    let recording = Recording::open(&job.trace)?;
    if job.list {
        return Ok(report::print(recording.lines())?);
    }
    if let Some(crate_dir) = sched {
        let program = Lab::new()?.policy_replay_program(&crate_dir)?;
        let error = Command::new(&program).arg(&job.trace).exec();
        return Err(error).with_context(|| format!("cannot run {}", program.display()));
    }
    let name = recording.policy();
    let policy = POLICIES.iter().find(|policy| policy.name() == name);
    let policy = policy
        .with_context(|| format!("the recording is of {name:?}; give its crate with --sched"))?;
    wappa_sched_replay::run(recording, policy)
}
