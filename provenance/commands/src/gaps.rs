//! The lines below a tree or a summary that say what it may lack.

use std::collections::BTreeSet;
use std::io::{self, Write};

use wappa_prov::{Gap, Lineage, Subject};

use crate::{Answer, Out, text};

const MAX_NAMES: usize = 3;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "fish"];

pub fn write(answer: &Answer, out: &mut Out) -> io::Result<()> {
    let gaps = &answer.lineage.gaps;
    gaps.iter().try_for_each(|gap| writeln!(out, "This may be incomplete: {gap}."))?;
    if answer.is_impact || !gaps.contains(&Gap::Untracked) {
        return Ok(());
    }
    let Lineage { nodes, roots, .. } = answer.whole;
    let ends = nodes.iter().enumerate().filter(|(_, node)| node.inputs.is_empty());
    let names = ends.filter_map(|(index, node)| {
        let Subject::Run(id) = node.subject else { return None };
        let run = answer.history.run(id);
        // Further from the file, a shell has most likely written a source, as with `echo`.
        let is_suspect = !SHELLS.iter().any(|&shell| run.name == shell)
            || roots.iter().any(|&root| nodes[root].inputs.contains(&index));
        (run.command.is_none() && is_suspect).then(|| text::quoted(&run.name))
    });
    let names: BTreeSet<_> = names.collect();
    if names.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "No input of {} is known. It may have come through a pipe or a temporary file elsewhere.\n\
         Make the file again after `sudo wappa prov track DIR`, or with TMPDIR on this mount.",
        text::some_of(names.into_iter().collect(), MAX_NAMES)
    )
}
