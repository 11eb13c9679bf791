//! Recognizes an incremental tool, such as `rustc`, that keeps results from one run to the next.
//!
//! By the record alone, a kept result is out of date: the run that wrote it had read older sources.
//! But the tool has since seen both the result and the new sources, and has chosen to keep it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use wappa_prov::{History, Lineage, Moment, RunId, Subject};

/// The runs that wrote the version at `node`, each with its own node.
pub fn writers(lineage: &Lineage, node: usize) -> impl Iterator<Item = (usize, RunId)> {
    lineage.nodes[node].inputs.iter().filter_map(|&input| match lineage.nodes[input].subject {
        Subject::Run(run) => Some((input, run)),
        _ => None,
    })
}

/// The runs whose results a later run of the same program has taken over. That run has read one of
/// the results, and all of the earlier run's sources that still exist, some in a newer version.
pub fn superseded_runs(history: &History, lineage: &Lineage) -> BTreeSet<RunId> {
    let mut superseded = BTreeSet::new();
    for (node, later) in lineage.nodes.iter().enumerate() {
        let Subject::Run(later) = later.subject else { continue };
        let name = history.run(later).name;
        let is_earlier_run =
            |&(_, run): &(usize, RunId)| run < later && history.run(run).name == name;
        let read = files_read(lineage, node).flat_map(|input| writers(lineage, input));
        let earlier: BTreeSet<_> = read.filter(is_earlier_run).collect();
        if earlier.is_empty() {
            continue;
        }
        let is_tool = |run| history.run(run).name == name;
        let new = last_read(lineage, files_read(lineage, node));
        for (earlier_node, run) in earlier {
            let sources = files_read(lineage, earlier_node)
                .filter(|&input| !writers(lineage, input).any(|(_, run)| is_tool(run)));
            let old = last_read(lineage, sources);
            if old.keys().all(|path| new.contains_key(path) || !path.exists())
                && old.iter().any(|(path, old)| new.get(path).is_some_and(|new| new > old))
            {
                superseded.insert(run);
            }
        }
    }
    superseded
}

fn files_read(lineage: &Lineage, run_node: usize) -> impl Iterator<Item = usize> {
    let inputs = lineage.nodes[run_node].inputs.iter().copied();
    inputs.filter(|&input| lineage.nodes[input].version().is_some())
}

/// For each path, the moment of its last version among `nodes`.
fn last_read(lineage: &Lineage, nodes: impl Iterator<Item = usize>) -> BTreeMap<&Path, Moment> {
    let mut versions: Vec<_> = nodes.filter_map(|node| lineage.nodes[node].version()).collect();
    versions.sort_by_key(|version| version.moment);
    versions.into_iter().filter_map(|it| Some((it.paths.first()?.as_path(), it.moment))).collect()
}
