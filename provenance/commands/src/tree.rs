//! An answer as a tree.

use std::collections::VecDeque;
use std::io::{self, Write};

use crate::{Answer, Out, children, text};

/// A node at this depth is continued as a separate tree.
const MAX_DEPTH: usize = 24;

pub fn write(answer: &Answer, out: &mut Out) -> io::Result<()> {
    let (nodes, children) = (&answer.lineage.nodes, children(answer.lineage, answer.is_impact));
    let mut is_shown = vec![false; nodes.len()];
    let mut roots: VecDeque<_> = answer.lineage.roots.iter().copied().collect();
    if answer.is_impact {
        // Show an earlier version of the file only if something depends on it.
        roots.retain(|root| {
            answer.lineage.roots.first() == Some(root) || !children[*root].is_empty()
        });
    }
    while let Some(root) = roots.pop_front() {
        if is_shown[root] {
            continue;
        }
        // A stack of nodes, each with its depth and whether it is its parent's last child.
        let (mut unvisited, mut margin) = (vec![(root, 0, true)], Vec::new());
        while let Some((node, depth, is_last)) = unvisited.pop() {
            margin.truncate(depth);
            margin.iter().skip(1).try_for_each(|part: &&str| out.write_all(part.as_bytes()))?;
            let branch = if depth == 0 {
                ""
            } else if is_last {
                "└─ "
            } else {
                "├─ "
            };
            margin.push(if is_last { "   " } else { "│  " });

            let (label, note) = text::label(answer.history, &nodes[node].subject);
            let note = match &children[node][..] {
                [_, ..] if is_shown[node] => Some("see above".into()),
                [_, ..] if depth == MAX_DEPTH => {
                    roots.push_back(node);
                    Some("see below".into())
                }
                below => {
                    is_shown[node] = true;
                    let last = below.last();
                    unvisited
                        .extend(below.iter().rev().map(|it| (*it, depth + 1, Some(it) == last)));
                    note
                }
            };
            match note {
                Some(note) => writeln!(out, "{branch}{label}  [{note}]")?,
                None => writeln!(out, "{branch}{label}")?,
            }
        }
    }
    Ok(())
}
