//! Prints an answer for Graphviz. Arrows point in the direction of the data flow.

use std::io::{self, Write};

use wappa_prov::Subject;

use crate::{Answer, Out, text};

/// Graphviz would take a backslash for an escape, and an ampersand for the start of an entity.
fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;")
}

pub fn write(answer: &Answer, out: &mut Out) -> io::Result<()> {
    let lineage = answer.lineage;
    writeln!(out, "digraph provenance {{\n  rankdir=LR;")?;
    if !lineage.gaps.is_empty() {
        let lines: String =
            lineage.gaps.iter().map(|gap| format!(r"This may be incomplete: {gap}.\l")).collect();
        writeln!(out, "  label=\"{lines}\";")?;
    }
    for (index, node) in lineage.nodes.iter().enumerate() {
        let shape = match node.subject {
            Subject::Version(_) => "note",
            Subject::Run(_) => "box, style=rounded",
            _ => "plaintext",
        };
        let (label, note) = text::label(answer.history, &node.subject);
        let note = note.map(|note| format!(r"\n{}", escaped(&note))).unwrap_or_default();
        writeln!(out, "  n{index} [shape={shape}, label=\"{}{note}\"];", escaped(&label))?;
        node.inputs.iter().try_for_each(|input| writeln!(out, "  n{input} -> n{index};"))?;
    }
    lineage.roots.iter().try_for_each(|root| writeln!(out, "  n{root} [penwidth=2];"))?;
    writeln!(out, "}}")
}
