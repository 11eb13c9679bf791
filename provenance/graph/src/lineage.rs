//! The answer to a query: a part of the graph, with each run as one node.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::RunId;
use crate::graph::Index;

/// Versions of files, runs of programs, and what went from which to which.
///
/// A run that read a file and later wrote it is one node here, so these edges can form a loop. The
/// nodes that are included were chosen by the order in which things happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lineage {
    /// They refer to each other by their indices.
    pub nodes: Vec<Node>,
    /// The versions that were asked about.
    pub roots: Vec<usize>,
    /// Why something may be missing. It is empty if the answer is complete.
    pub gaps: Vec<Gap>,
}

/// Something that took part.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// What it is.
    pub subject: Subject,
    /// What went into it. For a version, that is runs and perhaps the version before.
    pub inputs: Vec<usize>,
}

/// What a node stands for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Subject {
    /// A file of the mount, as it was for a time.
    Version(Version),
    /// A program; see [`History::run`](crate::History::run).
    Run(RunId),
    /// A pipe.
    Pipe,
    /// A file outside the mount.
    Elsewhere,
    /// What was typed.
    Terminal,
}

/// A file of the mount, between one rewrite and the next.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Version {
    /// The inode's number.
    pub ino: u64,
    /// The inode's generation.
    pub generation: u32,
    /// It counts from one, at the start of the record.
    pub number: u32,
    /// The file's absolute paths, or the last that it had. It is empty if none is known.
    pub paths: Vec<PathBuf>,
    /// What has become of it.
    pub standing: Standing,
    /// When it was written, in milliseconds since 1970, unless that was before the record.
    pub written_ms: Option<i64>,
    /// When it was begun.
    pub moment: Moment,
    pub(crate) file: Index,
}

/// A point in one [`History`](crate::History). Unlike a time, it orders any two events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub(crate) Index);

/// What has become of a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// It is what the file holds.
    Current,
    /// The file has been written since.
    Rewritten,
    /// The file has no name any more.
    Deleted,
    /// One run made the file, used it and deleted it.
    Scratch,
}

/// A reason why an answer may be incomplete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gap {
    /// The tracker was not running.
    Untracked,
    /// Events came faster than they could be stored.
    Lost,
    /// The oldest events made room for new ones.
    Dropped,
    /// A file is older than the record.
    Older,
    /// Recording has stopped and started again.
    Interrupted,
    /// The user may not read some files.
    Hidden,
}

impl Gap {
    pub(crate) fn those_that_hold<const N: usize>(gaps: [(Gap, bool); N]) -> Vec<Gap> {
        gaps.into_iter().filter_map(|(gap, holds)| holds.then_some(gap)).collect()
    }

    /// One word for it, which does not change.
    pub fn name(self) -> &'static str {
        match self {
            Gap::Untracked => "untracked",
            Gap::Lost => "lost",
            Gap::Dropped => "dropped",
            Gap::Older => "older",
            Gap::Interrupted => "interrupted",
            Gap::Hidden => "hidden",
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Gap::Untracked => {
                "pipes and commands were not tracked; root can run `wappa prov track`"
            }
            Gap::Lost => "events were lost, under load or on a full volume",
            Gap::Dropped => "the oldest events were dropped; mount with a larger history=",
            Gap::Older => "some of the files are older than the record",
            Gap::Interrupted => "recording has since been interrupted, as by an unmount",
            Gap::Hidden => "files that you may not read are left out",
        })
    }
}

impl Node {
    /// The version, if it is one.
    pub fn version(&self) -> Option<&Version> {
        if let Subject::Version(version) = &self.subject { Some(version) } else { None }
    }
}

impl Lineage {
    /// The paths of the files in it, in order, without the roots and scratch files.
    pub fn files(&self) -> Vec<&Path> {
        fn paths(node: &Node) -> impl Iterator<Item = &std::ffi::OsStr> {
            node.version()
                .filter(|it| it.standing != Standing::Scratch)
                .into_iter()
                .flat_map(|it| &it.paths)
                .map(|path| path.as_os_str())
        }
        let own: BTreeSet<_> =
            self.roots.iter().flat_map(|&root| paths(&self.nodes[root])).collect();
        let mut files: Vec<_> =
            self.nodes.iter().flat_map(paths).filter(|it| !own.contains(it)).collect();
        files.sort_unstable();
        files.dedup();
        files.into_iter().map(Path::new).collect()
    }
}
