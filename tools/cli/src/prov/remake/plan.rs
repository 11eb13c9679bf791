//! Which files are out of date, and in which order to make them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use wappa_prov::{Gap, History, Lineage, Standing, Subject, Version};

use super::job::{Job, Making};
use crate::prov::text;

/// Files are dated by a coarser clock than the tracker's.
const CLOCK_SLACK_MS: u64 = 20;
const MAX_DEPTH: usize = 1000;

#[derive(Default)]
pub struct Plan {
    pub jobs: Vec<Job>,
    /// What is out of date and cannot be made.
    pub problems: Vec<String>,
    pub gaps: Vec<Gap>,
}

struct Planner<'a, 'r> {
    history: &'a mut History<'r>,
    plan: Plan,
    /// Whether each version that has been looked at is going to be made anew.
    verdicts: HashMap<(u64, u32, u32), bool>,
    depth: usize,
}

/// A version with all that was done to it in place, as by `ar` and then `ranlib`.
struct Recipe<'a> {
    /// From the first to the last.
    makings: Vec<Making<'a>>,
    /// Of each other path, the last version that was read.
    inputs: BTreeMap<&'a Path, (usize, &'a Version)>,
}

impl Plan {
    pub fn of(history: &mut History, path: &Path) -> Result<Plan> {
        let lineage = history.why(path)?;
        let mut planner =
            Planner { history, plan: Plan::default(), verdicts: HashMap::new(), depth: 0 };
        lineage
            .roots
            .iter()
            .try_for_each(|&root| planner.visit(&lineage, root, false).map(drop))?;
        // Sources that are older than the record are no reason to doubt the plan.
        let gaps = lineage.gaps.into_iter().filter(|gap| *gap != Gap::Older).collect();
        Ok(Plan { gaps, ..planner.plan })
    }
}

impl<'a> Recipe<'a> {
    fn of(lineage: &'a Lineage, node: usize, own: &'a Version) -> Recipe<'a> {
        let (mut makings, mut inputs) = (BTreeMap::new(), BTreeMap::<&Path, _>::new());
        let mut unvisited = vec![(node, own)];
        while let Some((node, version)) = unvisited.pop() {
            if makings.contains_key(&node) {
                continue;
            }
            let (making, sources) = trace(lineage, node, version);
            makings.insert(node, making);
            for (index, source) in sources {
                if source.ino == version.ino || source.paths.iter().any(|it| own.paths.contains(it))
                {
                    unvisited.push((index, source));
                } else if let Some(path) = source.paths.first() {
                    let last = inputs.entry(path).or_insert((index, source));
                    *last = if last.0 < index { (index, source) } else { *last };
                }
            }
        }
        Recipe {
            makings: makings.into_values().filter(|it| !it.writers.is_empty()).collect(),
            inputs,
        }
    }
}

/// The runs that made a version, and the versions that they had read.
fn trace<'a>(
    lineage: &'a Lineage,
    node: usize,
    output: &'a Version,
) -> (Making<'a>, Vec<(usize, &'a Version)>) {
    let mut making = Making { output, writers: Vec::new(), runs: Vec::new() };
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
                making.runs.push(*run);
                making.writers.extend(direct.contains(&index).then_some(run));
            }
            _ => {}
        }
        unvisited.extend(&lineage.nodes[index].inputs);
    }
    (making, sources)
}

impl Planner<'_, '_> {
    /// Returns whether the version is going to be made anew.
    fn visit(&mut self, lineage: &Lineage, node: usize, is_needed: bool) -> Result<bool> {
        let Some(version) = lineage.nodes[node].version() else { return Ok(false) };
        let key = (version.ino, version.generation, version.number);
        if let Some(&verdict) = self.verdicts.get(&key).filter(|&&is_made| is_made || !is_needed) {
            return Ok(verdict);
        }
        ensure!(
            self.depth < MAX_DEPTH,
            "the file is over {MAX_DEPTH} steps from its sources; remake those first"
        );
        // While it is being looked at, a loop back to it ends here.
        self.verdicts.insert(key, is_needed);
        self.depth += 1;
        let verdict =
            self.examine(lineage, &Recipe::of(lineage, node, version), version, is_needed)?;
        self.depth -= 1;
        self.verdicts.insert(key, verdict);
        Ok(verdict)
    }

    fn examine(
        &mut self,
        lineage: &Lineage,
        recipe: &Recipe,
        version: &Version,
        is_needed: bool,
    ) -> Result<bool> {
        let is_target = self.depth == 1;
        if !is_target && !is_needed && recipe.makings.iter().any(|it| it.is_by_hand(self.history)) {
            return Ok(false);
        }
        let (mut is_stale, mut missing) = (is_needed, Vec::new());
        for (path, &(node, input)) in &recipe.inputs {
            if input.standing == Standing::Current {
                is_stale |= self.visit(lineage, node, false)? || is_newer(path, version);
            } else if path.exists() {
                let successor = self.history.why(path)?;
                successor
                    .roots
                    .iter()
                    .try_for_each(|&root| self.visit(&successor, root, false).map(drop))?;
                is_stale = true;
            } else {
                is_stale |= self.visit(lineage, node, false)?;
                missing.push(node);
            }
        }
        if !is_stale {
            return Ok(false);
        }
        let name = text::file(version.paths.first(), Some(version.ino));
        let mut jobs = recipe
            .makings
            .iter()
            .map(|making| making.jobs(self.history))
            .collect::<Result<Vec<_>>>();
        if recipe.makings.is_empty() {
            jobs = Err(anyhow::anyhow!("it is gone, and no command made it"));
        }
        let jobs = match jobs {
            Ok(jobs) => jobs,
            Err(why) => {
                self.plan.problems.push(format!("cannot remake {name}: {why:#}"));
                return Ok(false);
            }
        };
        for node in missing {
            if !self.visit(lineage, node, true)? {
                return Ok(false);
            }
        }
        for job in jobs.into_iter().flatten() {
            if !self.plan.jobs.contains(&job) {
                self.plan.jobs.push(job);
            }
        }
        Ok(true)
    }
}

/// Finds a change that came with no open, or while nothing was recorded.
fn is_newer(input: &Path, output: &Version) -> bool {
    let written = |ms: i64| UNIX_EPOCH + Duration::from_millis(ms.max(0) as u64 + CLOCK_SLACK_MS);
    let modified = input.metadata().and_then(|facts| facts.modified());
    modified.is_ok_and(|it| {
        it <= SystemTime::now() && output.written_ms.is_some_and(|ms| it > written(ms))
    })
}
