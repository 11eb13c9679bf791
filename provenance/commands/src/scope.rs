//! `--depth`, `--since` and `--path`, which narrow an answer in every format.

use std::collections::{BTreeSet, VecDeque};
use std::path::{self, Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use clap::builder::{PathBufValueParser, TypedValueParser};
use wappa_prov::{Lineage, Node, Version};

use crate::children;

#[derive(clap::Args)]
pub struct Scope {
    /// Go at most this many commands away from the file.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Show only files written since then: an age such as 10m, or a date or time in UTC.
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<i64>,
    /// Show only this file, or those below this directory. It can be repeated.
    #[arg(long = "path", value_name = "PATH")]
    #[arg(value_parser = PathBufValueParser::new().try_map(resolve))]
    below: Vec<PathBuf>,
}

impl Scope {
    /// Whether the version is asked for. An answer also has the nodes that lead to those.
    pub fn selects(&self, version: &Version) -> bool {
        let is_below = |path: &PathBuf| self.below.iter().any(|top| path.starts_with(top));
        self.since.is_none_or(|since| version.written_ms >= Some(since))
            && (self.below.is_empty() || version.paths.iter().any(is_below))
    }

    /// Those of the lineage's files that are asked for.
    pub fn files<'a>(&self, lineage: &'a Lineage) -> Vec<&'a Path> {
        let mut files = lineage.files();
        if self.filters() {
            let versions = lineage.nodes.iter().filter_map(Node::version);
            let paths = versions.filter(|it| self.selects(it)).flat_map(|it| &it.paths);
            let selected: BTreeSet<_> = paths.map(PathBuf::as_path).collect();
            files.retain(|file| selected.contains(file));
        }
        files
    }

    fn filters(&self) -> bool {
        self.since.is_some() || !self.below.is_empty()
    }

    /// The part of `whole` that is asked for, or `None` if no option narrows it.
    pub fn narrow(&self, whole: &Lineage, is_impact: bool) -> Option<Lineage> {
        if self.depth.is_none() && !self.filters() {
            return None;
        }
        let children = children(whole, is_impact);
        let mut is_kept = within_depth(whole, &children, self.depth.unwrap_or(u32::MAX));
        if self.filters() {
            is_kept = self.leading_to_selected(whole, &children, &is_kept);
        }
        whole.roots.iter().for_each(|&root| is_kept[root] = true);

        let (mut part, mut numbers) = (whole.clone(), vec![None; whole.nodes.len()]);
        part.nodes.clear();
        for (index, node) in whole.nodes.iter().enumerate().filter(|(index, _)| is_kept[*index]) {
            numbers[index] = Some(part.nodes.len());
            part.nodes.push(node.clone());
        }
        for indices in part.nodes.iter_mut().map(|it| &mut it.inputs).chain([&mut part.roots]) {
            *indices = indices.iter().filter_map(|&index| numbers[index]).collect();
        }
        Some(part)
    }

    /// Which of the nodes within reach are selected, or lie on the way to one that is.
    fn leading_to_selected(
        &self,
        whole: &Lineage,
        children: &[Vec<usize>],
        is_reached: &[bool],
    ) -> Vec<bool> {
        let mut parents = vec![Vec::new(); children.len()];
        for (parent, children) in children.iter().enumerate() {
            children.iter().for_each(|&child| parents[child].push(parent));
        }
        let is_selected =
            |&it: &usize| whole.nodes[it].version().is_some_and(|it| self.selects(it));
        let mut unvisited: Vec<_> = (0..children.len()).filter(is_selected).collect();
        let mut is_kept = vec![false; children.len()];
        while let Some(node) = unvisited.pop() {
            if is_reached[node] && !std::mem::replace(&mut is_kept[node], true) {
                unvisited.extend(&parents[node]);
            }
        }
        is_kept
    }
}

/// Which nodes are at most `limit` steps from a root. A step leads from a file to the next file, by
/// way of any number of processes and pipes.
fn within_depth(lineage: &Lineage, children: &[Vec<usize>], limit: u32) -> Vec<bool> {
    let is_file = |node: usize| lineage.nodes[node].version().is_some();
    let mut is_reached = vec![false; children.len()];
    // The queue is ordered by depth, so a node is first reached by its shortest way.
    let mut unvisited: VecDeque<_> = lineage.roots.iter().map(|&root| (root, 0)).collect();
    while let Some((node, depth)) = unvisited.pop_front() {
        if std::mem::replace(&mut is_reached[node], true) {
            continue;
        }
        for &child in &children[node] {
            if !is_file(node) || is_file(child) {
                unvisited.push_front((child, depth));
            } else if depth < limit {
                unvisited.push_back((child, depth + 1));
            }
        }
    }
    is_reached
}

/// The path as the record would give it. It need not exist, since it may have been deleted.
fn resolve(path: PathBuf) -> std::io::Result<PathBuf> {
    let path = path::absolute(path)?;
    let real = |top: &Path| Some(top.canonicalize().ok()?.join(path.strip_prefix(top).ok()?));
    Ok(path.ancestors().find_map(real).unwrap_or(path.clone()))
}

/// Returns milliseconds since 1970.
pub fn parse_since(text: &str) -> Result<i64, &'static str> {
    let ago = |age| SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH);
    // The date may come without seconds, or without a time.
    let as_time = |rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok();
    let time = ["", ":00", " 00:00:00"].into_iter().find_map(as_time);
    let time = time.or_else(|| humantime::parse_duration(text).ok().map(ago));
    let time = time.ok_or("give an age such as 10m, or a time in UTC such as 2026-12-25T11:16")?;
    Ok(time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_millis() as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_an_age_or_is_written_as_the_answers_write_it() {
        let day_ms = 86_400_000;
        assert_eq!(parse_since("1970-01-02"), Ok(day_ms));
        assert_eq!(parse_since("1970-01-02 00:01"), Ok(day_ms + 60_000));
        assert_eq!(parse_since(&crate::text::time(day_ms + 7)), Ok(day_ms + 7));
        assert!(parse_since("2h").unwrap() < parse_since("1h").unwrap());
        assert_eq!(parse_since("1000years"), Ok(0));
        assert!(["", "5", "soon", "1970-13-01"].iter().all(|it| parse_since(it).is_err()));
    }
}
