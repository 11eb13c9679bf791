//! A comparison, as people want to read it.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use serde_json::json;
use wappa::{Difference, Ino};

use crate::comparison::{Comparison, Origin};
use crate::listing::Node;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind<'a> {
    Removed,
    RenamedFrom(&'a Path),
    Added,
    Changed,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Change<'a> {
    pub path: &'a Path,
    kind: Kind<'a>,
    pub ino: Ino,
}

impl Comparison {
    /// In the order of their paths.
    pub fn changes(&self) -> Vec<Change<'_>> {
        let gone = self.old.iter().zip(self.successors()).filter(|it| it.1.is_none());
        let removed: Vec<_> = gone.map(|(node, _)| node).collect();
        let (mut changes, mut replaceable) = (Vec::new(), HashSet::new());
        replaceable.extend(removed.iter().map(|node| (&node.path, node.file_type as u8)));
        for (node, &origin) in self.new.iter().zip(&self.origins) {
            let mut note = |kind| changes.push(Change::new(node, kind));
            match origin {
                // This is how an editor saves a file.
                Origin::Added | Origin::Linked(_)
                    if replaceable.remove(&(&node.path, node.file_type as u8)) =>
                {
                    note(Kind::Changed);
                }
                Origin::Added | Origin::Linked(_) => note(Kind::Added),
                Origin::Moved(old) => note(Kind::RenamedFrom(&self.old[old].path)),
                Origin::Kept(_) => {}
            }
            if origin.old().is_some() && self.difference(node).is_some_and(|it| is_shown(node, it))
            {
                note(Kind::Changed);
            }
        }
        let removed =
            removed.iter().filter(|node| replaceable.contains(&(&node.path, node.file_type as u8)));
        changes.extend(removed.map(|node| Change::new(node, Kind::Removed)));
        changes.sort();
        changes
    }
}

/// A directory's time only repeats what its entries tell.
fn is_shown(node: &Node, it: Difference) -> bool {
    it.metadata || it.size || it.data.is_some() || it.mtime && !node.is_dir()
}

impl<'a> Change<'a> {
    fn new(node: &'a Node, kind: Kind<'a>) -> Change<'a> {
        let path = if node.path.as_os_str().is_empty() { Path::new(".") } else { &node.path };
        Change { path, kind, ino: node.ino }
    }

    pub fn as_json(&self) -> serde_json::Value {
        let mut object = json!({ "kind": self.word(), "path": self.path.to_string_lossy() });
        if let Kind::RenamedFrom(from) = self.kind {
            object["from"] = from.to_string_lossy().into();
        }
        object
    }

    fn word(&self) -> &'static str {
        match self.kind {
            Kind::Removed => "removed",
            Kind::RenamedFrom(_) => "renamed",
            Kind::Added => "added",
            Kind::Changed => "changed",
        }
    }
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:8} ", self.word())?;
        if let Kind::RenamedFrom(from) = self.kind {
            write!(f, "{} -> ", from.display())?;
        }
        write!(f, "{}", self.path.display())
    }
}
