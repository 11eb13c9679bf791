//! From the processes that wrote a file to a command that writes it again.
//!
//! The writer is often a helper, such as the assembler, and the command is the ancestor that set it
//! up. Climbing too far would rerun a whole script, so each step up needs evidence.

use std::fmt;
use std::fs::File;
use std::iter::successors;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use anyhow::{Context, Result, bail, ensure};
use wappa_prov::{Command, History, Run, RunId, Stream, Version};

use crate::prov::text;

/// How one version came about.
pub struct Making<'a> {
    pub output: &'a Version,
    pub writers: Vec<RunId>,
    /// The writers, and all that fed them through pipes and files elsewhere.
    pub runs: Vec<RunId>,
}

/// A pipeline with its redirections.
#[derive(PartialEq)]
pub struct Job {
    stages: Vec<Command>,
    stdin: Option<PathBuf>,
    /// With whether it is appended to.
    stdout: Option<(PathBuf, bool)>,
}

fn ancestors(history: &History, run: RunId) -> impl Iterator<Item = RunId> {
    successors(Some(run), |&run| history.run(run).parent)
}

fn is_within(history: &History, run: RunId, ancestor: RunId) -> bool {
    ancestors(history, run).any(|it| it == ancestor)
}

fn common_ancestor(history: &History, runs: &[RunId]) -> Option<RunId> {
    ancestors(history, *runs.first()?)
        .find(|&it| runs.iter().all(|&run| is_within(history, run, it)))
}

fn check_own(run: &Run) -> Result<()> {
    let is_own = run.uid == rustix::process::geteuid().as_raw();
    ensure!(is_own, "`{}` was run by user {}, not by you", text::brief(run), run.uid);
    Ok(())
}

/// The command of a run, if the caller may run it again.
fn rerunnable(run: Run) -> Result<Command> {
    let brief = text::brief(&run);
    check_own(&run)?;
    let Some(command) = run.command.filter(|command| command.is_whole) else {
        bail!(
            "the tracker did not record how `{brief}` began; make it once under `wappa prov track`"
        );
    };
    let is_remake = command.arguments.windows(2).any(|words| words == ["prov", "remake"]);
    ensure!(!is_remake, "`{brief}` made it, and would only come back here");
    ensure!(run.status.is_some(), "`{brief}`, which made it, is still running");
    Ok(command)
}

impl Making<'_> {
    /// Whether somebody's shell or editor wrote it. It is then a source, whatever those had read.
    pub fn is_by_hand(&self, history: &History) -> bool {
        let is_session = |run: Run| {
            run.command.is_some_and(|it| it.is_older_than_tracker || run.status.is_none())
        };
        self.writers.iter().any(|&run| is_session(history.run(run)))
    }

    /// What wrote it, and then what moved it into place.
    pub fn jobs(&self, history: &mut History) -> Result<Vec<Job>> {
        self.writers.iter().try_for_each(|&run| check_own(&history.run(run)))?;
        let mut stages = self.pipeline(history)?;
        if !self.runs.iter().all(|&run| stages.iter().any(|&stage| is_within(history, run, stage)))
        {
            stages = vec![enclosing(history, &self.runs)?];
        }
        if let [first, .., last] | [first @ last] = stages[..]
            && let Some(parent) = history.run(first).parent
            && history.streams(first)?[0] == Stream::Elsewhere
            && history.streams(parent)?[0] != Stream::Elsewhere
        {
            stages = vec![enclosing(history, &[parent, last])?];
        }
        let is_outside =
            |&&run: &&RunId| !stages.iter().any(|&stage| is_within(history, run, stage));
        let movers: Vec<_> = self.output.moved_by.iter().filter(is_outside).copied().collect();
        let mut jobs = vec![self.job(history, &stages)?];
        for mover in movers {
            jobs.push(self.job(history, &[mover])?);
        }
        Ok(jobs)
    }

    /// The command that wrote, after those that were piped into it.
    fn pipeline(&self, history: &mut History) -> Result<Vec<RunId>> {
        let mut last = match common_ancestor(history, &self.writers) {
            Some(writer) if self.writers.contains(&writer) => writer,
            _ => enclosing(history, &self.writers)?,
        };
        while let Some(parent) =
            history.run(last).parent.filter(|&it| self.is_driver(history.run(it)))
        {
            last = parent;
        }
        let mut stages = vec![last];
        while let [pipe @ Stream::Pipe(_), _] = history.streams(stages[0])?
            && let Some(feeder) = self.feeder(history, &pipe)?.filter(|it| !stages.contains(it))
        {
            stages.insert(0, feeder);
        }
        Ok(stages)
    }

    /// Whether a run was told to make the output and only started others, as `gcc -o` does. A script
    /// or `make` reads what it is to do.
    fn is_driver(&self, run: Run) -> bool {
        let names_output = |command: &Command| {
            let is_output = |word| self.output.paths.contains(&command.directory.join(word));
            command.arguments.iter().skip(1).any(is_output)
        };
        !run.has_read_files && rerunnable(run).is_ok_and(|command| names_output(&command))
    }

    /// The first run whose standard output was the pipe, among ours and their ancestors.
    fn feeder(&self, history: &mut History, pipe: &Stream) -> Result<Option<RunId>> {
        let mut candidates: Vec<_> =
            self.runs.iter().flat_map(|&run| ancestors(history, run)).collect();
        candidates.sort_unstable();
        for run in candidates {
            if history.streams(run)?[1] == *pipe {
                return Ok(Some(run));
            }
        }
        Ok(None)
    }

    fn job(&self, history: &mut History, stages: &[RunId]) -> Result<Job> {
        let commands =
            stages.iter().map(|&run| rerunnable(history.run(run))).collect::<Result<_>>()?;
        let (first, last) = stages.first().zip(stages.last()).context("no command made it")?;
        let stdin = match history.streams(*first)? {
            [Stream::File { path, .. }, _] => {
                Some(path.context("the name of its input is not known")?)
            }
            _ => None,
        };
        let stdout = match history.streams(*last)? {
            [_, Stream::File { ino, path, appends }] if ino == self.output.ino => {
                Some((path.context("the name that it was written under is not known")?, appends))
            }
            _ => None,
        };
        Ok(Job { stages: commands, stdin, stdout })
    }
}

/// The one command that started all the runs. An interactive shell is none.
fn enclosing(history: &History, runs: &[RunId]) -> Result<RunId> {
    let is_command =
        |&run: &RunId| rerunnable(history.run(run)).is_ok_and(|it| it.arguments.len() > 1);
    if let Some(run) = common_ancestor(history, runs).filter(is_command) {
        return Ok(run);
    }
    runs.last().map_or(Ok(()), |&run| rerunnable(history.run(run)).map(drop))?;
    bail!(
        "several commands made it, or a file elsewhere went into it, and no one command started them"
    )
}

impl Job {
    pub fn run(&self) -> Result<()> {
        let open = |path: &Path, options: &mut std::fs::OpenOptions| {
            options.open(path).with_context(|| format!("cannot open {}", text::visible(path)))
        };
        let mut stdin = match &self.stdin {
            Some(path) => open(path, File::options().read(true))?.into(),
            None => Stdio::null(),
        };
        let mut children = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            let stdout = match &self.stdout {
                _ if index + 1 < self.stages.len() => Stdio::piped(),
                Some((path, appends)) => open(
                    path,
                    File::options().write(true).create(true).append(*appends).truncate(!appends),
                )?
                .into(),
                None => Stdio::inherit(),
            };
            let mut command = process::Command::new(stage.directory.join(&stage.program));
            if let Some((name, arguments)) = stage.arguments.split_first() {
                command.arg0(name).args(arguments);
            }
            let child = command
                .env(super::MARK, "1")
                .current_dir(&stage.directory)
                .stdin(stdin)
                .stdout(stdout)
                .spawn();
            let mut child =
                child.with_context(|| format!("cannot run {}", text::visible(&stage.program)))?;
            stdin = child.stdout.take().map_or_else(Stdio::null, Stdio::from);
            children.push(child);
        }
        // As in a shell, the last one decides.
        let statuses =
            children.iter_mut().map(process::Child::wait).collect::<Result<Vec<_>, _>>()?;
        match statuses.last() {
            Some(status) if !status.success() => {
                bail!("`{self}` failed ({status}); nothing more was run")
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, stage) in self.stages.iter().enumerate() {
            let (directory, words) =
                (text::nearby(&stage.directory), text::words(&stage.arguments));
            f.write_str(if index == 0 { "" } else { " | " })?;
            // A program can be started under any name, and what is shown must be what is run.
            let name = stage.arguments.first().map(Path::new).and_then(Path::file_name);
            let words = match stage.arguments.split_first() {
                Some((_, rest)) if name != stage.program.file_name() => {
                    format!("{} {}", text::quoted(&stage.program), text::words(rest))
                }
                _ => words,
            };
            if directory == "." {
                f.write_str(&words)?;
            } else {
                write!(f, "(cd {} && {words})", text::quoted(directory))?;
            }
            if let Some(path) = self.stdin.as_ref().filter(|_| index == 0) {
                write!(f, " < {}", text::quoted(text::nearby(path)))?;
            }
        }
        match &self.stdout {
            Some((path, appends)) => {
                write!(
                    f,
                    " {} {}",
                    if *appends { ">>" } else { ">" },
                    text::quoted(text::nearby(path))
                )
            }
            None => Ok(()),
        }
    }
}
