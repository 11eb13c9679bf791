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
    /// The nodes, which refer to each other by their indices in this list.
    pub nodes: Vec<Node>,
    /// The versions that were asked about.
    pub roots: Vec<usize>,
    /// Why something may be missing. It is empty if the answer is complete.
    pub gaps: Vec<Gap>,
}

/// A file version, a run or a channel in a [`Lineage`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// What it is.
    pub subject: Subject,
    /// The indices of its direct inputs. The inputs of a version are runs, and perhaps the previous
    /// version, or its original in another subvolume.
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
    /// Input that was typed at a terminal.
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
    /// The version's number. The file's first version in the record is 1.
    pub number: u32,
    /// The file's absolute paths, or the last that it had. It is empty if none is known.
    pub paths: Vec<PathBuf>,
    /// What has become of it.
    pub standing: Standing,
    /// When it was written, in milliseconds since 1970, or `None` if that was before the record
    /// begins.
    pub written_ms: Option<i64>,
    /// When this version came into being.
    pub moment: Moment,
    pub(crate) file: Index,
}

/// A point in one [`History`](crate::History). Unlike timestamps, the moments of two events are
/// never equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub(crate) Index);

/// What has become of a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// It is the file's present contents.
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
    /// The oldest events were dropped to make room for new ones.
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

    /// A one-word name for the gap, which stays the same in later releases.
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
    /// The sorted paths of the files in the lineage, without the roots and scratch files.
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
