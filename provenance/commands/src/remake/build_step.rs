//! Derives, from the processes that wrote a file, a command that writes it again.
//!
//! The writer is often a subprocess, such as the assembler, and the command to rerun is the
//! ancestor that set it up, such as the compiler driver. Going too far up would rerun a whole
//! script, so each step to a parent needs evidence.

use std::iter::successors;

use anyhow::{Context, Result, bail, ensure};
use wappa_prov::{Command, History, Run, RunId, Stream, Version};

use super::job::{Job, Output, Pipeline, Stage};
use crate::text;

/// The runs that produced one version of a file.
pub struct BuildStep<'a> {
    pub output: &'a Version,
    pub writers: Vec<RunId>,
    /// The writers, and all that fed them through pipes and files elsewhere.
    pub runs: Vec<RunId>,
    pub was_typed: bool,
}

fn ancestors(history: &History, run: RunId) -> impl Iterator<Item = RunId> {
    successors(Some(run), |&run| history.run(run).parent)
}

fn is_within(history: &History, run: RunId, stages: &[RunId]) -> bool {
    ancestors(history, run).any(|it| stages.contains(&it))
}

fn common_ancestor(history: &History, runs: &[RunId]) -> Option<RunId> {
    ancestors(history, *runs.first()?)
        .find(|&it| runs.iter().all(|&run| is_within(history, run, &[it])))
}

/// Whether a run looks like a finished build such as `make`, and not like an interactive shell.
pub fn is_build(run: Run) -> bool {
    run.status.is_some()
        && run.command.is_some_and(|it| {
            !it.is_older_than_tracker
                && (it.arguments.len() > 1 || run.has_read_files && !run.has_read_stdin)
        })
}

/// The closest common ancestor of `runs`, if it is a build.
pub fn enclosing_build(history: &History, runs: &[RunId]) -> Option<RunId> {
    common_ancestor(history, runs).filter(|&run| is_build(history.run(run)))
}

/// Like [`enclosing_build`], but with an error that says why nothing can be rerun.
fn enclosing(history: &History, runs: &[RunId]) -> Result<RunId> {
    if let Some(run) = enclosing_build(history, runs) {
        return Ok(run);
    }
    runs.last().map_or(Ok(()), |&run| rerunnable(history.run(run)).map(drop))?;
    bail!(
        "it needs several commands, or data from outside the mount, and no one command set that up"
    )
}

fn check_own(run: &Run) -> Result<()> {
    let is_own = run.uid == rustix::process::geteuid().as_raw();
    ensure!(is_own, "`{}` was run by user {}, not by you", text::short_command(run), run.uid);
    Ok(())
}

fn is_remake(command: &Command) -> bool {
    command.arguments.windows(2).any(|words| words == ["prov", "remake"])
}

/// The command of a run, if the caller may run it again.
fn rerunnable(run: Run) -> Result<Command> {
    let short_command = text::short_command(&run);
    check_own(&run)?;
    let Some(command) = run.command.filter(|command| command.is_whole) else {
        bail!(
            "the tracker did not record how `{short_command}` began; make it once under `wappa prov track`"
        );
    };
    ensure!(!is_remake(&command), "`{short_command}` made it, and would only come back here");
    ensure!(run.status.is_some(), "`{short_command}`, which made it, is still running");
    Ok(command)
}

fn has_failed(run: &Run) -> bool {
    run.status.is_some_and(|status| !status.success())
}

fn is_failure_of_a_remake(history: &History, run: RunId) -> bool {
    let is_failed_remake =
        |run: Run| has_failed(&run) && run.command.as_ref().is_some_and(is_remake);
    has_failed(&history.run(run))
        && ancestors(history, run).skip(1).any(|it| is_failed_remake(history.run(it)))
}

impl BuildStep<'_> {
    /// Whether an interactive shell or an editor wrote the file. It then counts as a source file,
    /// whatever that program had read.
    pub fn is_by_hand(&self, history: &History) -> bool {
        let is_session = |run: Run| {
            run.command.is_some_and(|it| it.is_older_than_tracker || run.status.is_none())
        };
        self.was_typed || self.writers.iter().any(|&run| is_session(history.run(run)))
    }

    pub fn has_failed_in_a_remake(&self, history: &History) -> bool {
        self.runs.iter().any(|&run| is_failure_of_a_remake(history, run))
    }

    /// The command that wrote the file, followed by the rename that put it in place, if any.
    /// `is_first` says that no other job writes the file before these.
    pub fn jobs(&self, history: &mut History, is_first: bool) -> Result<Vec<Job>> {
        ensure!(!self.was_typed, "what was typed at a terminal went into it");
        self.writers.iter().try_for_each(|&run| check_own(&history.run(run)))?;
        ensure!(
            !history.has_directory_moved(self.output, self.output.moment),
            "its directory has been renamed, so its command would work elsewhere"
        );
        let stages = self.stages(history)?;
        let mut jobs = vec![Job::Run(self.pipeline(history, &stages, is_first)?)];

        let moves = history.moves(self.output, self.output.moment)?;
        for left in moves
            .iter()
            .filter_map(|it| it.from.as_ref())
            .filter(|it| !self.output.paths.contains(it))
        {
            ensure!(
                left.symlink_metadata().is_err(),
                "it was made as {}, which is now another file",
                text::visible(text::nearby(left))
            );
        }
        if let Some(first) = moves.into_iter().find(|it| !is_within(history, it.by, &stages)) {
            let (from, to) = first
                .from
                .zip(self.output.paths.first().cloned())
                .context("its earlier name is not known")?;
            jobs.extend((from != to).then_some(Job::Move { from, to }));
        }
        Ok(jobs)
    }

    /// The stages of the pipeline to rerun. The last is the command that wrote the file.
    fn stages(&self, history: &mut History) -> Result<Vec<RunId>> {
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
        while let [pipe @ Stream::Pipe(_), ..] = history.streams(stages[0])?
            && let Some(feeder) = self.feeder(history, &pipe)?.filter(|it| !stages.contains(it))
        {
            stages.insert(0, feeder);
        }
        if !self.runs.iter().all(|&run| is_within(history, run, &stages)) {
            stages = vec![enclosing(history, &self.runs)?];
        }
        while self.needs_outside_input(history, stages[0])? {
            let parent =
                history.run(stages[0]).parent.context("its input came from outside the mount")?;
            stages = vec![enclosing(history, &[parent, last])?];
        }
        Ok(stages)
    }

    /// Whether a run had the output among its arguments and only started other programs, as `gcc
    /// -o` does. A script or `make` does not qualify, since it reads its instructions from a file.
    fn is_driver(&self, run: Run) -> bool {
        let names_output = |command: &Command| {
            let is_output = |word| self.output.paths.contains(&command.directory.join(word));
            command.arguments.iter().skip(1).any(is_output)
        };
        !run.has_read_files && rerunnable(run).is_ok_and(|command| names_output(&command))
    }

    /// Among our runs and their ancestors, the first whose standard output was the pipe.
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

    /// Whether a stage read a standard input that cannot be opened again, such as a pipe.
    fn needs_outside_input(&self, history: &mut History, stage: RunId) -> Result<bool> {
        let [given, ..] = history.streams(stage)?;
        for &run in &self.runs {
            if history.run(run).has_read_stdin && history.streams(run)?[0] == given {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn pipeline(&self, history: &mut History, runs: &[RunId], is_first: bool) -> Result<Pipeline> {
        let mut pipeline = Pipeline { stages: Vec::new(), stdin: None, output: None };
        for &run in runs {
            let [stdin, stdout, stderr] = history.streams(run)?;
            if let (Stream::File { path, .. }, []) = (stdin, &pipeline.stages[..]) {
                pipeline.stdin = Some(path.context("the name of its input is not known")?);
            }
            let mut writes = [false; 2];
            for (stream, writes) in [&stdout, &stderr].into_iter().zip(&mut writes) {
                if let Stream::File { ino, path, appends } = stream
                    && *ino == self.output.ino
                {
                    ensure!(
                        !(*appends && is_first) || self.output.number == 1,
                        "its command would append to it again"
                    );
                    let path =
                        path.clone().context("the name that it was written under is not known")?;
                    (pipeline.output, *writes) =
                        (Some(Output { path, appends: *appends && !is_first }), true);
                }
            }
            let [to_stdout, to_stderr] = writes;
            let usual_status =
                history.run(run).status.filter(|_| !is_failure_of_a_remake(history, run));
            let pipes_stderr =
                matches!(stderr, Stream::Pipe(_)) && stderr == stdout && Some(&run) != runs.last();
            let command = rerunnable(history.run(run))?;
            pipeline.stages.push(Stage {
                command,
                to_stdout,
                to_stderr,
                pipes_stderr,
                usual_status,
            });
        }
        Ok(pipeline)
    }
}
