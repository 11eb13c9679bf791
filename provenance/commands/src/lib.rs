//! The `wappa prov` commands. All but `track` and `untrack` use only the public interface of
//! `wappa-prov`.

mod dot;
mod fold;
mod gaps;
mod json;
mod log;
mod remake;
mod scope;
mod summary;
mod sync;
mod text;
mod track;
mod tree;
mod w3c;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use wappa_prov::{History, Lineage, Record};

use self::scope::Scope;
pub use self::track::{await_tracker, tracker_program};

/// A subcommand of `wappa prov`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the inputs and programs that made a file.
    Why(Query),
    /// Show what a file has gone into.
    Impact(Query),
    /// List what was done to a file, or below a directory.
    Log(log::Args),
    /// Draw what made a file, or all the files below a directory.
    Graph(Query),
    /// Rerun the commands behind a file whose inputs have changed.
    Remake(remake::Args),
    /// Bring a copy of a directory up to date from the record.
    Sync(sync::Args),
    /// Start following processes, pipes and files elsewhere, and return once that runs.
    Track(track::Args),
    /// Stop that.
    Untrack(track::Args),
}

/// The arguments of `why`, `impact` and `graph`.
#[derive(clap::Args)]
pub struct Query {
    /// A file on a wappafs-prov mount.
    path: PathBuf,
    /// The default is tree for a short answer and summary for a long one, and for `graph` dot.
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// The same as --format json.
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The sources and the commands, with the rest folded.
    Summary,
    Tree,
    Json,
    /// W3C PROV-JSON.
    ProvJson,
    /// For Graphviz.
    Dot,
}

/// A lineage, with what it takes to print it.
struct Answer<'a> {
    history: &'a History<'a>,
    lineage: &'a Lineage,
    /// Whether it leads from the roots to their outputs.
    is_impact: bool,
    scope: &'a Scope,
    /// The lineage before the scope narrowed it.
    whole: &'a Lineage,
}

/// An answer whose tree would be longer is summarized, unless a format is given.
const MAX_TREE_LINES: usize = 16;

/// For each node, those that lie one step further from the roots.
fn children(lineage: &Lineage, is_impact: bool) -> Vec<Vec<usize>> {
    let nodes = &lineage.nodes;
    if !is_impact {
        return nodes.iter().map(|node| node.inputs.clone()).collect();
    }
    let (mut outputs, mut is_root) = (vec![Vec::new(); nodes.len()], vec![false; nodes.len()]);
    lineage.roots.iter().for_each(|&root| is_root[root] = true);
    for (index, node) in nodes.iter().enumerate().filter(|(index, _)| !is_root[*index]) {
        node.inputs.iter().for_each(|&input| outputs[input].push(index));
    }
    outputs
}

/// Runs `command`, which prints to standard output.
pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Why(query) | Command::Impact(query) | Command::Graph(query) => {
            answer(command, query)
        }
        Command::Log(args) => log::run(args),
        Command::Remake(args) => remake::run(args),
        Command::Sync(args) => sync::run(args),
        Command::Track(args) => track::start(args),
        Command::Untrack(args) => track::stop(args),
    }
}

fn answer(command: &Command, query: &Query) -> Result<()> {
    let (path, record) = (&query.path, Record::read(&query.path)?);
    let (is_impact, is_graph) =
        (matches!(command, Command::Impact(_)), matches!(command, Command::Graph(_)));
    ensure!(
        is_graph || !path.is_dir(),
        "{} is a directory; name a file, or use `wappa prov graph` or `log`",
        path.display()
    );
    let mut history = record.history();
    let whole = match () {
        () if is_impact => history.impact(path)?,
        () if path.is_dir() => history.why_all(path)?,
        () => history.why(path)?,
    };
    let (scope, narrowed) = (&query.scope, query.scope.narrow(&whole, is_impact));
    let lineage = narrowed.as_ref().unwrap_or(&whole);
    let answer = Answer { history: &history, lineage, is_impact, scope, whole: &whole };
    let tree_lines = 1 + lineage.nodes.iter().map(|node| node.inputs.len()).sum::<usize>();
    let usual = match () {
        () if is_graph => Format::Dot,
        () if tree_lines > MAX_TREE_LINES => Format::Summary,
        () => Format::Tree,
    };
    print(|out| match if query.json { Format::Json } else { query.format.unwrap_or(usual) } {
        Format::Summary => summary::write(&answer, out).and_then(|()| gaps::write(&answer, out)),
        Format::Tree => tree::write(&answer, out).and_then(|()| gaps::write(&answer, out)),
        Format::Json => json::write(&answer, out),
        Format::ProvJson => w3c::write(&answer, out),
        Format::Dot => dot::write(&answer, out),
    })
}

type Out<'a> = BufWriter<io::StdoutLock<'a>>;

/// Runs `write` on buffered standard output. A closed pipe, as with `| head`, is not an error.
fn print(write: impl FnOnce(&mut Out) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}
