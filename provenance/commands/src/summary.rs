//! An answer on one screen: the sources, the commands, and then the other files, each list folded.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Write};
use std::iter::successors;
use std::path::{Path, PathBuf};

use wappa_prov::{History, Lineage, Node, RunId, Standing, Subject, Version};

use crate::fold::fold;
use crate::remake::is_build;
use crate::{Answer, Out, children, text};

const MAX_FILE_LINES: usize = 16;
const MAX_INTERMEDIATE_LINES: usize = 4;
const MAX_COMMANDS: usize = 8;
const MAX_STARTED_COMMANDS: usize = 2;
const MAX_PROGRAMS: usize = 6;

/// For each path, its last version in the answer.
type Files<'a> = BTreeMap<&'a Path, &'a Version>;

pub fn write(answer: &Answer, out: &mut Out) -> io::Result<()> {
    let lineage = answer.lineage;
    if let Some(&root) = lineage.roots.first() {
        match text::label(answer.history, &lineage.nodes[root].subject) {
            (name, Some(note)) => writeln!(out, "{name}  [{note}]")?,
            (name, None) => writeln!(out, "{name}")?,
        }
    }
    let sources = if answer.is_impact { BTreeSet::new() } else { sources(answer.whole) };
    let (sources, made): (Files, Files) =
        files(answer).into_iter().partition(|(_, it)| sources.contains(&key(it)));
    let (gone, made): (Files, Files) = made.into_iter().partition(|(_, it)| is_gone(it));
    section(out, "Sources", file_lines(&sources, MAX_FILE_LINES))?;
    section(out, "Commands", command_lines(answer))?;
    if answer.is_impact {
        section(out, "Results", file_lines(&made, MAX_FILE_LINES))?;
    } else {
        section(out, "Intermediate files", file_lines(&made, MAX_INTERMEDIATE_LINES))?;
    }
    if !gone.is_empty() {
        write!(out, "Left out: {}. ", text::count(gone.len(), "deleted file"))?;
    }
    writeln!(out, "`--format tree` shows every step; --path, --depth and --since narrow it.")
}

fn section(out: &mut Out, title: &str, lines: Vec<String>) -> io::Result<()> {
    if !lines.is_empty() {
        writeln!(out, "{title}:")?;
    }
    lines.iter().try_for_each(|line| writeln!(out, "  {line}"))
}

fn is_gone(version: &Version) -> bool {
    !matches!(version.standing, Standing::Current | Standing::Rewritten)
}

fn key(version: &Version) -> (u64, u32, u32) {
    (version.ino, version.generation, version.number)
}

/// The files that are asked for, without the one that was asked about and without scratch files.
fn files<'a>(answer: &Answer<'a>) -> Files<'a> {
    let listed: BTreeSet<_> = answer.scope.files(answer.lineage).into_iter().collect();
    let mut versions: Vec<_> = answer.lineage.nodes.iter().filter_map(Node::version).collect();
    versions.sort_by_key(|version| version.moment);
    let named = versions.into_iter().filter_map(|it| Some((it.paths.first()?.as_path(), it)));
    named.filter(|(path, _)| listed.contains(path)).collect()
}

/// The files that went into a node, as far as it takes to tell one from several.
#[derive(Clone, Copy, PartialEq)]
enum Origin<'a> {
    Nothing,
    Only(Option<&'a PathBuf>),
    Several,
}

/// The versions that no other file went into. A file that was edited, or replaced by an edited copy,
/// is still a source.
fn sources(lineage: &Lineage) -> BTreeSet<(u64, u32, u32)> {
    let own = |node| match Node::version(node) {
        Some(version) if version.standing != Standing::Scratch => {
            Origin::Only(version.paths.first())
        }
        _ => Origin::Nothing,
    };
    let mut origins: Vec<_> = lineage.nodes.iter().map(own).collect();
    let outputs = children(lineage, true);
    let mut changed: Vec<_> = (0..origins.len()).collect();
    while let Some(input) = changed.pop() {
        for &output in &outputs[input] {
            let merged = match (origins[output], origins[input]) {
                (only, Origin::Nothing) | (Origin::Nothing, only) => only,
                (own, other) if own == other => own,
                _ => Origin::Several,
            };
            if std::mem::replace(&mut origins[output], merged) != merged {
                changed.push(output);
            }
        }
    }
    let alone = lineage.nodes.iter().zip(origins).filter(|(_, it)| *it != Origin::Several);
    alone.filter_map(|(node, _)| node.version().map(key)).collect()
}

fn file_lines(files: &Files, limit: usize) -> Vec<String> {
    let paths: Vec<_> = files.keys().copied().collect();
    let groups = fold(&paths, limit);
    let (shown, rest) = groups.split_at(groups.len().min(limit));
    let lines = shown.iter().map(|group| {
        let name = text::visible(text::nearby(&group.path));
        match group.files {
            [only] if files[only].standing == Standing::Current => name,
            [only] => format!("{name}  [since {}]", text::standing(files[only])),
            all => format!("{name}/  [{} files]", all.len()),
        }
    });
    let more = rest.iter().map(|group| group.files.len()).sum();
    lines.chain((more > 0).then(|| format!("and {}", text::count(more, "more file")))).collect()
}

/// The answer's runs, the nearest first.
fn runs(answer: &Answer) -> Vec<RunId> {
    let (lineage, children) = (answer.lineage, children(answer.lineage, answer.is_impact));
    let (mut runs, mut is_seen) = (Vec::new(), vec![false; children.len()]);
    let mut unvisited: VecDeque<_> = lineage.roots.iter().copied().collect();
    while let Some(node) = unvisited.pop_front() {
        if !std::mem::replace(&mut is_seen[node], true) {
            unvisited.extend(&children[node]);
            if let Subject::Run(run) = lineage.nodes[node].subject {
                runs.push(run);
            }
        }
    }
    runs
}

/// The command that a person gave: the outermost build above the run, or else the run itself.
fn outermost(history: &History, run: RunId) -> RunId {
    let parent = |&run: &RunId| history.run(run).parent.filter(|&it| is_build(history.run(it)));
    successors(Some(run), parent).last().unwrap_or(run)
}

/// The runs of one command line, and the runs that those started.
#[derive(Default)]
struct Command {
    /// How many other commands are nearer to the file.
    rank: usize,
    runs: BTreeSet<RunId>,
    started: Vec<RunId>,
}

fn command_lines(answer: &Answer) -> Vec<String> {
    let (history, mut commands) = (answer.history, BTreeMap::<String, Command>::new());
    for run in runs(answer) {
        let (top, rank) = (outermost(history, run), commands.len());
        let command = commands.entry(text::short_command(&history.run(top)));
        let command = command.or_insert(Command { rank, ..Command::default() });
        command.runs.insert(top);
        command.started.extend((run != top).then_some(run));
    }
    let mut commands: Vec<_> = commands.into_iter().collect();
    commands.sort_by_key(|(_, command)| command.rank);

    let mut lines = Vec::new();
    for (line, Command { runs, started, .. }) in commands.iter().take(MAX_COMMANDS) {
        let last = runs.last().and_then(|&run| text::label(history, &Subject::Run(run)).1);
        let times = (runs.len() > 1).then(|| format!("{} times, last as ", runs.len()));
        lines.push(format!(
            "$ {line}  [{}{}]",
            times.unwrap_or_default(),
            last.unwrap_or_default()
        ));
        lines.extend(started_lines(history, started));
    }
    if let Some(more @ 1..) = commands.len().checked_sub(MAX_COMMANDS) {
        lines.push(format!("and {}", text::count(more, "more command")));
    }
    lines
}

/// The command lines of a few runs, or only the programs of many.
fn started_lines(history: &History, runs: &[RunId]) -> Vec<String> {
    let runs = runs.iter().map(|&run| history.run(run));
    if runs.len() <= MAX_STARTED_COMMANDS {
        return runs.map(|run| format!("  $ {}", text::short_command(&run))).collect();
    }
    let mut programs = BTreeMap::<String, usize>::new();
    runs.for_each(|run| *programs.entry(text::quoted(run.name)).or_default() += 1);
    let program = |(name, runs)| if runs == 1 { name } else { format!("{name} ({runs} times)") };
    let programs = text::some_of(programs.into_iter().map(program).collect(), MAX_PROGRAMS);
    vec![format!("  which ran {programs}")]
}
