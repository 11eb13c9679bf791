//! What was done to make one file, and from what.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use wappa_prov::{History, Lineage, RunId, Subject, Version};

use super::build_step::{BuildStep, enclosing_build};

/// How a version was made, including later changes in place, as by `ar` and then `ranlib`.
pub struct Recipe<'a> {
    /// The steps of the last build that changed the file, in order.
    pub steps: Vec<BuildStep<'a>>,
    /// For each input path, the last version that was read.
    pub inputs: BTreeMap<&'a Path, Input<'a>>,
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub node: usize,
    pub version: &'a Version,
    /// Whether it was an input before `by_node`, which then changed the file in place. That change
    /// may have been a manual edit.
    pub is_earlier: bool,
}

impl<'a> Recipe<'a> {
    /// What the `superseded` runs did is left out, so a file that only they wrote is a source.
    pub fn of(
        history: &History,
        lineage: &'a Lineage,
        node: usize,
        own: &'a Version,
        superseded: &BTreeSet<RunId>,
    ) -> Recipe<'a> {
        let (mut by_node, mut unvisited) = (BTreeMap::new(), vec![(node, own)]);
        while let Some((node, version)) = unvisited.pop() {
            if by_node.contains_key(&node) {
                continue;
            }
            let (build_step, sources) = trace(lineage, node, version);
            let is_own_past = |(_, it): &(usize, &Version)| {
                it.ino == version.ino || it.paths.iter().any(|path| own.paths.contains(path))
            };
            let (past, sources): (Vec<_>, Vec<_>) = sources.into_iter().partition(is_own_past);
            unvisited.extend(past);
            by_node.insert(node, (build_step, sources));
        }

        let mut recipe = Recipe { steps: Vec::new(), inputs: BTreeMap::new() };
        let (mut writers, mut is_earlier) = (Vec::new(), false);
        let counts = |step: &BuildStep| step.writers.iter().any(|run| !superseded.contains(run));
        for (build_step, sources) in by_node.into_values().rev().filter(|(it, _)| counts(it)) {
            writers.extend(&build_step.writers);
            is_earlier |= !recipe.steps.is_empty() && enclosing_build(history, &writers).is_none();
            for (node, version) in sources {
                let (Some(path), input) =
                    (version.paths.first(), Input { node, version, is_earlier })
                else {
                    continue;
                };
                let last = recipe.inputs.entry(path).or_insert(input);
                if last.node < node && !is_earlier {
                    *last = input;
                }
            }
            if !is_earlier {
                recipe.steps.insert(0, build_step);
            }
        }
        recipe
    }
}

/// The runs that made a version, and the versions that they had read.
fn trace<'a>(
    lineage: &'a Lineage,
    node: usize,
    output: &'a Version,
) -> (BuildStep<'a>, Vec<(usize, &'a Version)>) {
    let mut build_step =
        BuildStep { output, writers: Vec::new(), runs: Vec::new(), was_typed: false };
    let direct = &lineage.nodes[node].inputs;
    let (mut sources, mut seen, mut unvisited) = (Vec::new(), BTreeSet::new(), direct.clone());
    while let Some(index) = unvisited.pop() {
        match &lineage.nodes[index].subject {
            _ if !seen.insert(index) => continue,
            Subject::Version(source) => {
                sources.push((index, source));
                continue;
            }
            Subject::Run(run) => {
                build_step.runs.push(*run);
                build_step.writers.extend(direct.contains(&index).then_some(run));
            }
            Subject::Terminal => build_step.was_typed = true,
            _ => {}
        }
        unvisited.extend(&lineage.nodes[index].inputs);
    }
    (build_step, sources)
}
