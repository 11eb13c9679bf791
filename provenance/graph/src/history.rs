//! The queries.

use std::fs;
use std::io::{self, Error, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wappa_provenance::event::{Kind, Object, Seen};

use crate::control::not_found;
use crate::graph::{Graph, Index, NONE, Owner};
use crate::paths::Paths;
use crate::{Gap, Lineage, Moment, Node, Record, RunId, Standing, Subject, Version};

/// The dependency graph of a record. Its queries take a path on the same mount, and follow symbolic
/// links.
pub struct History<'a> {
    pub(crate) record: &'a Record,
    pub(crate) graph: Graph<'a>,
    pub(crate) paths: Paths,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Inputs,
    Outputs,
}

impl<'a> History<'a> {
    pub(crate) fn new(record: &'a Record) -> History<'a> {
        History { record, graph: Graph::of(&record.events), paths: Paths::default() }
    }

    /// Makes later answers end at a file that came with a copy of a subvolume, and not go on to its
    /// original.
    pub fn ignore_copies(&mut self) {
        self.graph.copies.are_ignored = true;
    }

    /// What went into the file as it is now.
    pub fn why(&mut self, path: impl AsRef<Path>) -> io::Result<Lineage> {
        let (file, _) = self.find(path.as_ref())?;
        self.trace(&[self.graph.current(file).node], Direction::Inputs)
    }

    /// What any version of the file went into. The files that had its name before count as its
    /// versions, since that is how editors save.
    pub fn impact(&mut self, path: impl AsRef<Path>) -> io::Result<Lineage> {
        let (file, _) = self.find(path.as_ref())?;
        let versions = self.with_predecessors(file).flat_map(|file| self.graph.versions_of(file));
        self.trace(&versions.map(|it| it.node).collect::<Vec<_>>(), Direction::Outputs)
    }

    /// What went into the files below a directory that were written while recording.
    pub fn why_all(&mut self, dir: impl AsRef<Path>) -> io::Result<Lineage> {
        let (_, dir) = self.find(dir.as_ref())?;
        let graph = &self.graph;
        let is_written = |&file: &Index| {
            graph.files[file as usize].kind == Kind::File && graph.current(file).unix_ms.is_some()
        };
        let mut files: Vec<_> = (0..graph.files.len() as Index).filter(is_written).collect();
        self.paths.learn(graph, self.record, files.iter().copied())?;
        let is_below = |file| self.paths.of(graph, file).iter().any(|path| path.starts_with(&dir));
        files.retain(|&file| self.paths.exists(graph, file) && is_below(file));
        let roots: Vec<_> = files.into_iter().map(|file| graph.current(file).node).collect();
        let mut lineage = self.trace(&roots, Direction::Inputs)?;
        // A hidden file may lie below the directory.
        if self.record.is_filtered && !lineage.gaps.contains(&Gap::Hidden) {
            lineage.gaps.push(Gap::Hidden);
        }
        Ok(lineage)
    }

    /// The file, and those that had its name before it.
    pub(crate) fn with_predecessors(&self, file: Index) -> impl Iterator<Item = Index> {
        let predecessor = |&file: &Index| Some(self.graph.files[file as usize].predecessor);
        std::iter::successors(Some(file), move |file| predecessor(file).filter(|&it| it != NONE))
    }

    /// The file at `path`, and its canonical path.
    pub(crate) fn find(&mut self, path: &Path) -> io::Result<(Index, PathBuf)> {
        let real = path.canonicalize().map_err(|error| not_found(path, error))?;
        let (metadata, control) = (fs::metadata(&real)?, &mut *self.record.control.borrow_mut());
        let shown = path.display();
        if metadata.dev() != control.device {
            let message = format!("{shown} is not on the mount at {}", control.top.display());
            return Err(Error::new(ErrorKind::CrossesDevices, message));
        }
        let Some(&Some(id)) = control.identify(&[metadata.ino()])?.first() else {
            let message = format!("you may not read {shown}, and so not its provenance either");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        };
        let file = self.graph.file(id);
        self.paths.begin_at(&mut self.graph, &control.top, &real)?;
        if !metadata.is_dir() && metadata.nlink() == 1 {
            self.paths.know(file, &real);
        }
        Ok((file, real))
    }

    fn trace(&mut self, roots: &[Index], direction: Direction) -> io::Result<Lineage> {
        let graph = &self.graph;
        let reached = match direction {
            Direction::Inputs => graph.upstream(roots),
            Direction::Outputs => graph.downstream(roots),
        };

        // Merge all the nodes of one owner into one, and number these in order of appearance.
        let mut numbers = [graph.versions.len(), graph.runs.len(), graph.channels.len()]
            .map(|len| vec![NONE; len]);
        let (mut owners, mut merged) = (Vec::new(), vec![NONE; graph.nodes.len()]);
        for &node in &reached {
            let owner = graph.nodes[node as usize].owner;
            let number = match owner {
                Owner::Version(index) => &mut numbers[0][index as usize],
                Owner::Run(index) => &mut numbers[1][index as usize],
                Owner::Channel(index) => &mut numbers[2][index as usize],
            };
            if *number == NONE {
                *number = owners.len() as Index;
                owners.push(owner);
            }
            merged[node as usize] = *number;
        }

        let files = owners.iter().filter_map(|owner| match *owner {
            Owner::Version(version) => Some(graph.versions[version as usize].file),
            _ => None,
        });
        self.paths.learn(graph, self.record, files)?;
        let describe = |&owner| Node { subject: self.subject(owner), inputs: Vec::new() };
        let mut nodes: Vec<_> = owners.iter().map(describe).collect();
        for &node in &reached {
            let own = merged[node as usize];
            let inputs = graph.inputs(node).map(|input| merged[input as usize]);
            let inputs = inputs.filter(|&input| input != NONE && input != own);
            nodes[own as usize].inputs.extend(inputs.map(|input| input as usize));
        }
        for node in &mut nodes {
            node.inputs.sort_unstable();
            node.inputs.dedup();
        }
        let since = reached.iter().map(|&node| graph.nodes[node as usize].moment).min();
        let mut gaps = self.gaps(&owners, since, direction);
        gaps.extend(self.may_lack_hidden(roots, &owners, direction).then_some(Gap::Hidden));
        let roots = roots.iter().map(|&root| merged[root as usize] as usize).collect();
        Ok(Lineage { nodes, roots, gaps })
    }

    fn subject(&self, owner: Owner) -> Subject {
        let (graph, paths) = (&self.graph, &self.paths);
        let index = match owner {
            Owner::Run(run) => return Subject::Run(RunId(run)),
            Owner::Channel(channel) => {
                return match graph.channels[channel as usize].object {
                    Object::Pipe(_) => Subject::Pipe,
                    Object::Terminal => Subject::Terminal,
                    _ => Subject::Elsewhere,
                };
            }
            Owner::Version(index) => index,
        };
        let version = &graph.versions[index as usize];
        let file = &graph.files[version.file as usize];
        Subject::Version(Version {
            ino: file.ino,
            generation: file.generation.unwrap_or(0),
            number: version.number,
            paths: paths.of(graph, version.file),
            standing: match paths.exists(graph, version.file) {
                true if file.version == index => Standing::Current,
                true => Standing::Rewritten,
                false if file.sole_user.is_some() => Standing::Scratch,
                false => Standing::Deleted,
            },
            written_ms: graph.written_ms(index),
            moment: Moment(graph.nodes[version.node as usize].moment),
            file: version.file,
        })
    }

    /// Lists why an answer may be incomplete. `since` is the earliest moment in the answer.
    fn gaps(&self, owners: &[Owner], since: Option<Index>, direction: Direction) -> Vec<Gap> {
        let (graph, record) = (&self.graph, self.record);
        let (mut has_runs, mut has_untracked, mut has_unseen_start, mut has_older) =
            (false, false, false, false);
        for owner in owners {
            match *owner {
                Owner::Run(run) => {
                    let run = &graph.runs[run as usize];
                    has_runs = true;
                    has_untracked |= run.is_untracked;
                    has_unseen_start |= run.command.as_ref().is_none_or(|it| it.seen == Seen::Late);
                }
                Owner::Version(it) => has_older |= graph.written_ms(it).is_none(),
                Owner::Channel(_) => {}
            }
        }
        let is_after = |last_gap: Option<Index>| last_gap.is_some() && last_gap >= since;
        let is_untracked = match direction {
            Direction::Inputs if has_runs => has_untracked,
            Direction::Inputs => !record.has_tracker,
            Direction::Outputs => {
                has_untracked || is_after(graph.last_gaps.untracked) || !record.has_tracker
            }
        };
        let gaps = [
            (Gap::Untracked, is_untracked),
            (Gap::Lost, is_after(graph.last_gaps.loss)),
            (Gap::Dropped, record.lacks_start && (has_older || has_unseen_start)),
            (Gap::Older, has_older),
            (Gap::Interrupted, is_after(graph.last_gaps.start)),
        ];
        Gap::those_that_hold(gaps)
    }
}
