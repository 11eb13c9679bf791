//! The renames of a file.

use std::io;
use std::iter::successors;
use std::path::PathBuf;

use crate::graph::{self, Index};
use crate::paths::MAX_DEPTH;
use crate::{History, Moment, RunId, Version};

/// A rename of a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    /// Who did it.
    pub by: RunId,
    /// The old path. Its directory is given by the path that it has now.
    pub from: Option<PathBuf>,
}

impl History<'_> {
    /// The renames of a version's file after a moment, in order.
    pub fn moves(&mut self, version: &Version, after: Moment) -> io::Result<Vec<Move>> {
        let moves = || later_moves(&self.graph, version.file, after);
        self.paths.learn(&self.graph, self.record, moves().filter_map(|it| Some(it.from?.0)))?;
        let path = |it: &graph::Move| self.paths.at(&self.graph, it.from?);
        Ok(moves().map(|it| Move { by: RunId(it.run), from: path(it) }).collect())
    }

    /// Whether a directory above a version's file is known to have been renamed after a moment.
    pub fn has_directory_moved(&self, version: &Version, after: Moment) -> bool {
        let above = |&file: &Index| Some(self.graph.files[file as usize].locations.first()?.0);
        let mut dirs = successors(Some(version.file), above).skip(1).take(MAX_DEPTH);
        dirs.any(|dir| later_moves(&self.graph, dir, after).next().is_some())
    }
}

fn later_moves<'g>(
    graph: &'g graph::Graph,
    file: Index,
    after: Moment,
) -> impl Iterator<Item = &'g graph::Move<'g>> {
    graph.moves.get(&file).into_iter().flatten().filter(move |it| it.moment > after.0)
}
