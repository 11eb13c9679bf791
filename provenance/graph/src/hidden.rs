//! Decides whether what the layer has hidden from this user could belong in an answer.
//!
//! The layer leaves a marker where another user's process has read or written a hidden file. An
//! answer can lack something in two ways: one of its runs has such a marker, or one of its files is
//! itself hidden by now, so that only this user's own events tell of it.

use std::collections::HashSet;

use rustc_hash::{FxHashMap, FxHashSet};
use wappa_provenance::event::ProcessId;

use crate::History;
use crate::graph::{Index, Location, Owner};
use crate::history::Direction;
use crate::record::{Access, Session};

#[derive(Default)]
pub struct Hidden<'a> {
    /// The names that hidden files have had.
    pub names: HashSet<Location<'a>>,
    /// The markers of the session that is being read.
    processes: FxHashSet<(ProcessId, Access)>,
    runs: FxHashSet<(Index, Access)>,
    /// The markers' offsets in the record, in order, by [`Access`].
    offsets: [Vec<usize>; 2],
}

impl Hidden<'_> {
    pub(crate) fn begin(&mut self, session: &Session) {
        self.processes.clear();
        for &(process, access, offset) in &session.markers {
            self.processes.insert((process, access));
            self.offsets[access as usize].push(offset);
        }
    }

    pub fn has_markers(&self) -> bool {
        self.offsets.iter().any(|offsets| !offsets.is_empty())
    }

    pub fn note_run(&mut self, process: ProcessId, run: Index) {
        for access in [Access::Read, Access::Write] {
            if self.processes.contains(&(process, access)) {
                self.runs.insert((run, access));
            }
        }
    }

    fn has_marker_between(&self, access: Access, from: usize, to: usize) -> bool {
        let offsets = &self.offsets[access as usize];
        offsets.get(offsets.partition_point(|&it| it < from)).is_some_and(|&it| it <= to)
    }
}

impl History<'_> {
    /// Whether root's answer could have more than `owners`, which were reached from `roots`.
    pub(crate) fn may_lack_hidden(
        &self,
        roots: &[Index],
        owners: &[Owner],
        direction: Direction,
    ) -> bool {
        let (graph, hidden) = (&self.graph, &self.graph.hidden);
        if !self.record.is_filtered || !hidden.has_markers() {
            return self.record.is_filtered;
        }
        // What a run must have done, or what must have been done to a file, to extend the answer.
        let (by_run, to_file) = match direction {
            Direction::Inputs => (Access::Read, Access::Write),
            Direction::Outputs => (Access::Write, Access::Read),
        };
        let file_of = |owner| match owner {
            Owner::Version(version) => Some(graph.versions[version as usize].file),
            _ => None,
        };
        let is_marked = |owner: &Owner| matches!(*owner, Owner::Run(run) if hidden.runs.contains(&(run, by_run)));
        let mut root_files = roots.iter().filter_map(|&it| file_of(graph.nodes[it as usize].owner));
        let files = owners.iter().filter_map(|&owner| file_of(owner));
        let gone = files.filter(|&file| !self.paths.exists(graph, file));
        owners.iter().any(is_marked)
            || direction == Direction::Outputs
                && root_files.any(|file| self.may_have_hidden_predecessor(file))
            || self.may_have_hidden_users(gone, to_file)
    }

    fn may_have_hidden_predecessor(&self, file: Index) -> bool {
        let file = &self.graph.files[file as usize];
        let mut names = file.locations.iter().chain(&file.last_lost).peekable();
        names.peek().is_none() && file.born.is_some()
            || names.any(|name| self.graph.hidden.names.contains(name))
    }

    /// Whether any hidden file was accessed so during the life of one of these files, which this
    /// user cannot reach any more.
    fn may_have_hidden_users(&self, files: impl Iterator<Item = Index>, access: Access) -> bool {
        let graph = &self.graph;
        let mut lives: FxHashMap<_, _> = files.map(|file| (file, (usize::MAX, 0))).collect();
        for step in &graph.steps {
            if let Some((first, last)) = lives.get_mut(&step.file) {
                (*first, *last) = (step.offset.min(*first), step.offset.max(*last));
            }
        }
        lives.into_iter().any(|(file, (first, last))| {
            let file = &graph.files[file as usize];
            let from = if file.born.is_some() { first } else { 0 };
            let to = if file.is_dead { last } else { usize::MAX };
            // If the record still gives it a name, then its removal is hidden, or the file is.
            !file.is_dead && !file.locations.is_empty()
                || graph.hidden.has_marker_between(access, from, to)
        })
    }
}
