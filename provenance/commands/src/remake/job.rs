//! The steps of a remake: showing them as a shell would read them, and running them.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{self, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use wappa_prov::Command;

use crate::text;

#[derive(PartialEq)]
pub enum Job {
    Run(Pipeline),
    Move { from: PathBuf, to: PathBuf },
}

#[derive(PartialEq)]
pub struct Pipeline {
    pub stages: Vec<Stage>,
    pub stdin: Option<PathBuf>,
    pub output: Option<Output>,
}

#[derive(PartialEq)]
pub struct Output {
    pub path: PathBuf,
    pub appends: bool,
}

#[derive(PartialEq)]
pub struct Stage {
    pub command: Command,
    /// Which of its streams are the pipeline's output.
    pub to_stdout: bool,
    pub to_stderr: bool,
    pub pipes_stderr: bool,
    /// The exit status of the recorded run. For `diff` and `grep`, a status other than zero can be
    /// normal.
    pub usual_status: Option<ExitStatus>,
}

impl Job {
    pub fn run(&self) -> Result<()> {
        let outcome = match self {
            Job::Run(pipeline) => pipeline.run(),
            Job::Move { from, to } => Ok(fs::rename(from, to)?),
        };
        outcome.with_context(|| format!("`{self}` failed, and nothing more was run"))
    }
}

impl Pipeline {
    fn run(&self) -> Result<()> {
        let mut stdin =
            self.stdin.as_ref().map(File::open).transpose()?.map_or_else(Stdio::null, Stdio::from);
        let create = |it: &Output| {
            File::options()
                .write(true)
                .create(true)
                .append(it.appends)
                .truncate(!it.appends)
                .open(&it.path)
        };
        let output = self.output.as_ref().map(create).transpose()?;
        let mut children = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            let Command { program, arguments, directory, .. } = &stage.command;
            let mut command = process::Command::new(directory.join(program));
            if let Some((name, arguments)) = arguments.split_first() {
                command.arg0(name).args(arguments);
            }
            command.env(super::REMAKING_VARIABLE, "1").current_dir(directory).stdin(stdin);
            stdin = Stdio::null();
            if index + 1 < self.stages.len() {
                let (reader, writer) = io::pipe()?;
                if stage.pipes_stderr {
                    command.stderr(writer.try_clone()?);
                }
                command.stdout(writer);
                stdin = reader.into();
            }
            if let Some(output) = output.as_ref().filter(|_| stage.to_stdout) {
                command.stdout(output.try_clone()?);
            }
            if let Some(output) = output.as_ref().filter(|_| stage.to_stderr) {
                command.stderr(output.try_clone()?);
            }
            children.push(
                command
                    .spawn()
                    .with_context(|| format!("cannot run {}", text::visible(program)))?,
            );
        }
        let statuses =
            children.iter_mut().map(process::Child::wait).collect::<io::Result<Vec<_>>>()?;
        self.stages.iter().zip(statuses).try_for_each(|(stage, status)| {
            let is_harmless = status.success() || status.signal() == Some(Signal::PIPE.as_raw());
            ensure!(is_harmless || stage.usual_status == Some(status), "{status}");
            Ok(())
        })
    }
}

fn path(path: &Path) -> String {
    text::quoted(text::nearby(path))
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let pipeline = match self {
            Job::Run(pipeline) => pipeline,
            Job::Move { from, to } => return write!(f, "mv {} {}", path(from), path(to)),
        };
        for (index, stage) in pipeline.stages.iter().enumerate() {
            write!(f, "{}{stage}", if index == 0 { "" } else { " | " })?;
            if let Some(stdin) = pipeline.stdin.as_ref().filter(|_| index == 0) {
                write!(f, " < {}", path(stdin))?;
            }
            if let Some(output) =
                pipeline.output.as_ref().filter(|_| stage.to_stdout || stage.to_stderr)
            {
                let (stream, arrow) = (
                    if stage.to_stdout { "" } else { "2" },
                    if output.appends { ">>" } else { ">" },
                );
                write!(f, " {stream}{arrow} {}", path(&output.path))?;
            }
            if stage.pipes_stderr || stage.to_stdout && stage.to_stderr {
                f.write_str(" 2>&1")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Command { program, arguments, directory, .. } = &self.command;
        let mut words = arguments.clone();
        // A program can be started under any name, and what is shown must be what is run.
        if let Some(name) =
            words.first_mut().filter(|it| Path::new(it).file_name() != program.file_name())
        {
            *name = program.into();
        }
        match (path(directory), text::words(&words)) {
            (directory, words) if directory == "." => f.write_str(&words),
            (directory, words) => write!(f, "(cd {directory} && {words})"),
        }
    }
}
