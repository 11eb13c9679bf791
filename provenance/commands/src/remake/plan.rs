//! Which files are out of date, and in which order to make them.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use wappa_prov::{Gap, History, Lineage, Moment, Node, RunId, Standing, Subject, Version};

use super::incremental::{superseded_runs, writers};
use super::job::Job;
use super::recipe::{Input, Recipe};
use crate::text;

/// Files are dated by a coarser clock than the tracker's.
const CLOCK_SLACK_MS: u64 = 20;
const MAX_DEPTH: usize = 1000;

#[derive(Default)]
pub struct Plan {
    pub jobs: Vec<Job>,
    pub problems: Vec<Problem>,
    pub gaps: Vec<Gap>,
}

/// A file that is out of date but cannot be remade.
pub struct Problem {
    pub file: String,
    pub reason: String,
}

type Key = (u64, u32, u32);

fn key(version: &Version) -> Key {
    (version.ino, version.generation, version.number)
}

/// Why a version is being examined.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Target,
    /// It is an input of a version that was begun at that moment.
    Used(Moment),
    /// It has replaced such an input.
    Successor,
    /// It has been deleted, and a file that needs it is going to be remade.
    Missing,
}

/// What has become of an input.
#[derive(Default)]
struct FileStatus {
    has_changed: bool,
    /// When another version took its place.
    replaced: Option<Moment>,
    is_missing: bool,
}

struct Planner<'a, 'r> {
    history: &'a mut History<'r>,
    plan: Plan,
    /// For each version that has been examined, whether it is going to be remade.
    verdicts: HashMap<Key, bool>,
    /// The stack of versions that are being examined, to detect cycles.
    stack: Vec<Key>,
    /// The runs that went into the target.
    runs: BTreeSet<RunId>,
    /// Those of them whose results a later run has taken over.
    superseded: BTreeSet<RunId>,
}

impl Plan {
    pub fn of(history: &mut History, path: &Path) -> Result<Plan> {
        // The commands that made a fork's files would run in its source.
        history.ignore_copies();
        let lineage = history.why(path)?;
        let run = |node: &Node| if let Subject::Run(run) = node.subject { Some(run) } else { None };
        let runs = lineage.nodes.iter().filter_map(run).collect();
        let superseded = superseded_runs(history, &lineage);
        let (plan, verdicts, stack) = Default::default();
        let mut planner = Planner { history, plan, verdicts, stack, runs, superseded };
        lineage
            .roots
            .iter()
            .try_for_each(|&root| planner.visit(&lineage, root, Role::Target).map(drop))?;
        // Sources that are older than the record are no reason to doubt the plan.
        let gaps = lineage.gaps.into_iter().filter(|gap| *gap != Gap::Older).collect();
        Ok(Plan { gaps, ..planner.plan })
    }
}

impl Planner<'_, '_> {
    /// Returns whether the version is going to be made anew.
    fn visit(&mut self, lineage: &Lineage, node: usize, role: Role) -> Result<bool> {
        let Some(version) =
            lineage.nodes[node].version().filter(|it| !self.stack.contains(&key(it)))
        else {
            return Ok(false);
        };
        if let Some(&verdict) =
            self.verdicts.get(&key(version)).filter(|&&it| it || role != Role::Missing)
        {
            return Ok(verdict);
        }
        ensure!(
            self.stack.len() < MAX_DEPTH,
            "the file is over {MAX_DEPTH} steps from its sources; remake those first"
        );
        self.stack.push(key(version));
        let verdict = self.examine(
            lineage,
            &Recipe::of(self.history, lineage, node, version, &self.superseded),
            version,
            role,
        )?;
        self.stack.pop();
        self.verdicts.insert(key(version), verdict);
        Ok(verdict)
    }

    fn examine(
        &mut self,
        lineage: &Lineage,
        recipe: &Recipe,
        version: &Version,
        role: Role,
    ) -> Result<bool> {
        let is_by_hand = recipe.steps.iter().any(|it| it.is_by_hand(self.history));
        if is_by_hand && matches!(role, Role::Used(_) | Role::Successor) {
            return Ok(false);
        }
        let has_failed = recipe.steps.iter().any(|it| it.has_failed_in_a_remake(self.history));
        let (mut is_stale, mut missing, mut doubt) =
            (has_failed || role == Role::Missing, Vec::new(), None);
        for (path, input) in &recipe.inputs {
            let file_status = self.file_status(lineage, recipe, path, input, version)?;
            is_stale |= file_status.has_changed;
            missing.extend((file_status.is_missing && !input.is_earlier).then_some(input.node));
            if file_status.has_changed && input.is_earlier {
                doubt = Some(
                    "it was changed in place since it was made; delete it and make it yourself",
                );
            } else if matches!((file_status.replaced, role), (Some(replaced), Role::Used(used)) if replaced <= used)
            {
                doubt = Some(
                    "it was out of date when it was used, as a backup is; remake it by name if you want that",
                );
            }
        }
        if !is_stale {
            return Ok(false);
        }
        let jobs = match self.jobs(recipe, doubt) {
            Ok(jobs) => jobs,
            Err(why) => {
                let file = text::file(version.paths.first(), Some(version.ino));
                self.plan.problems.push(Problem { file, reason: format!("{why:#}") });
                return Ok(false);
            }
        };
        for node in missing {
            if !self.visit(lineage, node, Role::Missing)? {
                return Ok(false);
            }
        }
        for job in jobs {
            if !self.plan.jobs.contains(&job) {
                self.plan.jobs.push(job);
            }
        }
        Ok(true)
    }

    fn file_status(
        &mut self,
        lineage: &Lineage,
        recipe: &Recipe,
        path: &Path,
        input: &Input,
        output: &Version,
    ) -> Result<FileStatus> {
        // If the input has been renamed since, the command still uses its old name.
        let moves = self.history.moves(input.version, output.moment)?;
        let former = moves
            .first()
            .and_then(|it| it.from.as_deref())
            .filter(|it| *it != path && it.is_file());
        let (path, is_current) =
            (former.unwrap_or(path), input.version.standing == Standing::Current);
        if is_current && former.is_none() || !path.exists() {
            let is_made = self.visit(lineage, input.node, Role::Used(output.moment))?;
            let has_changed = is_made || is_newer(path, output);
            return Ok(FileStatus { has_changed, replaced: None, is_missing: !is_current });
        }
        let lineage = self.history.why(path)?;
        let successor =
            lineage.roots.first().and_then(|&root| Some((root, lineage.nodes[root].version()?)));
        // Stop at a cycle, which arises when a file was restored from its own backup.
        let Some((root, successor)) = successor.filter(|(_, it)| !self.stack.contains(&key(it)))
        else {
            return Ok(FileStatus::default());
        };
        if self.is_own_state(&lineage, root, recipe) {
            return Ok(FileStatus::default());
        }
        self.visit(&lineage, root, Role::Successor)?;
        let replaced = (successor.moment > output.moment).then_some(successor.moment);
        Ok(FileStatus { has_changed: true, replaced, is_missing: false })
    }

    /// Whether an input has a new version only because the recipe's program opens it for writing
    /// too, as it does a lock file. `node` is the new version.
    fn is_own_state(&self, lineage: &Lineage, mut node: usize, recipe: &Recipe) -> bool {
        let own: Vec<_> = recipe.steps.iter().flat_map(|step| &step.runs).collect();
        let name = |run: RunId| self.history.run(run).name;
        let is_same_tool =
            |run| self.runs.contains(&run) && own.iter().any(|&&it| name(it) == name(run));
        loop {
            if !writers(lineage, node).all(|(_, run)| is_same_tool(run)) {
                return false;
            }
            let mut inputs = lineage.nodes[node].inputs.iter();
            // The only version among a version's inputs is the one that it builds on.
            let Some(&earlier) = inputs.find(|&&it| lineage.nodes[it].version().is_some()) else {
                return false;
            };
            if writers(lineage, node).any(|(_, run)| own.contains(&&run)) {
                return true;
            }
            node = earlier;
        }
    }

    fn jobs(&mut self, recipe: &Recipe, doubt: Option<&'static str>) -> Result<Vec<Job>> {
        doubt.map_or(Ok(()), |doubt| Err(anyhow::Error::msg(doubt)))?;
        ensure!(!recipe.steps.is_empty(), "it is gone, and no command made it");
        let mut jobs = Vec::new();
        for build_step in &recipe.steps {
            jobs.extend(build_step.jobs(self.history, jobs.is_empty())?);
        }
        Ok(jobs)
    }
}

/// Compares modification times, to find a change that left no event because it needed no open or
/// happened while nothing was recorded.
fn is_newer(input: &Path, output: &Version) -> bool {
    let written = |ms: i64| UNIX_EPOCH + Duration::from_millis(ms.max(0) as u64 + CLOCK_SLACK_MS);
    let modified = input.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|it| {
        it <= SystemTime::now() && output.written_ms.is_some_and(|ms| it > written(ms))
    })
}
