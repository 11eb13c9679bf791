//! Runs of programs.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use wappa_provenance::event::{Object, Seen};

use crate::History;
use crate::graph::{Index, NONE};

/// Identifies a run within one [`History`]. Ids are ordered by when their runs began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RunId(pub(crate) Index);

/// One program from its start to its end. It includes the children that the program forked, until
/// they `exec`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// Its process.
    pub pid: u32,
    /// Its user.
    pub uid: u32,
    /// What `ps` called it.
    pub name: OsString,
    /// When it was first seen, in milliseconds since 1970.
    pub started_ms: i64,
    /// The run that started it.
    pub parent: Option<RunId>,
    /// How it was started. Only the tracker records this, and only root and the run's own user may
    /// see it.
    pub command: Option<Command>,
    /// How it ended, if the tracker saw that.
    pub status: Option<ExitStatus>,
    /// Whether it read any file of the mount.
    pub has_read_files: bool,
    /// Whether it read from a standard input that is not a file of the mount.
    pub has_read_stdin: bool,
}

/// How a program was started. Its environment is not recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// The program's file; for a script, the interpreter's. It may be relative to `directory`.
    pub program: PathBuf,
    /// The arguments, from the program's own name on.
    pub arguments: Vec<OsString>,
    /// The working directory.
    pub directory: PathBuf,
    /// Whether this is exactly how it began: nothing was truncated, and the tracker was already
    /// running.
    pub is_whole: bool,
    /// Whether it was running already when the tracker began.
    pub is_older_than_tracker: bool,
}

/// What a program got as its standard input, output or error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// A file of the mount.
    File {
        /// Its inode's number.
        ino: u64,
        /// The name that it had then.
        path: Option<PathBuf>,
        /// Whether it was opened with `O_APPEND`.
        appends: bool,
    },
    /// A pipe. Both ends have the same number.
    Pipe(u64),
    /// A file outside the mount, with a number of its own.
    Elsewhere(u64),
    /// A terminal, as standard input.
    Terminal,
    /// Anything else.
    Other,
}

fn text(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).into()
}

impl History<'_> {
    /// Describes a run of this history's.
    pub fn run(&self, id: RunId) -> Run {
        let run = &self.graph.runs[id.0 as usize];
        let command = run.command.as_ref().map(|it| (&it.texts, it.seen));
        let command = command.filter(|([.., arguments], _)| !arguments.is_empty());
        Run {
            pid: run.pid,
            uid: run.uid,
            name: text(run.name),
            started_ms: run.unix_ms,
            parent: (run.parent != NONE).then_some(RunId(run.parent)),
            command: command.map(|([program, directory, arguments], seen)| Command {
                program: text(program).into(),
                arguments: (arguments.strip_suffix(&[0]).unwrap_or(arguments))
                    .split(|&byte| byte == 0)
                    .map(text)
                    .collect(),
                directory: text(directory).into(),
                is_whole: seen == Seen::Whole,
                is_older_than_tracker: seen == Seen::Late,
            }),
            status: run.status.map(|status| ExitStatus::from_raw(status as i32)),
            has_read_files: run.has_read_files,
            has_read_stdin: run.has_read_stdin,
        }
    }

    /// The standard input, output and error with which a run began.
    pub fn streams(&mut self, id: RunId) -> io::Result<[Stream; 3]> {
        let Some(command) = &self.graph.runs[id.0 as usize].command else {
            return Ok([const { Stream::Other }; 3]);
        };
        let dirs = command.streams.iter().filter_map(|stream| Some(stream.as_ref()?.1?.0));
        self.paths.learn(&self.graph, self.record, dirs)?;
        Ok(command.streams.map(|stream| match stream {
            Some((Object::File(file), location, appends)) => {
                let path = location.and_then(|location| self.paths.at(&self.graph, location));
                Stream::File { ino: file.ino, path, appends }
            }
            Some((Object::Pipe(number), ..)) => Stream::Pipe(number),
            Some((Object::Elsewhere(number), ..)) => Stream::Elsewhere(number),
            Some((Object::Terminal, ..)) => Stream::Terminal,
            None => Stream::Other,
        }))
    }
}
