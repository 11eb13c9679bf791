//! The dependency graph that is built from the events.
//!
//! A node is one state of a file, of a process, or of a channel outside the mount such as a pipe.
//! Once something depends on a node, the node is sealed, and any further input goes to a new node
//! that depends on the sealed one. Edges are thus only added to nodes that nothing depends on yet,
//! so the graph has no cycles.
//!
//! `contents` handles reads and writes, `names` handles directory entries, `copies` handles
//! subvolumes, and `processes` handles the tracker's events.

mod contents;
mod copies;
mod names;
mod processes;
mod reach;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;
use wappa_provenance::event::{Action, Event, FileId, Kind, Object, ProcessId, Seen};

use crate::hidden::Hidden;
use crate::record::{event_at, sessions};

/// An index into one of the graph's lists. A record has far fewer than 2³² events.
pub type Index = u32;
pub const NONE: Index = Index::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Version(Index),
    Run(Index),
    Channel(Index),
}

pub struct Node {
    pub owner: Owner,
    /// The sequence number of the event that created the node.
    pub moment: Index,
    last_edge: Index,
    is_sealed: bool,
}

struct Edge {
    input: Index,
    earlier: Index,
}

/// A directory entry: the directory's index in `files`, and a name in it.
pub type Location<'a> = (Index, &'a [u8]);

pub struct File<'a> {
    /// For a directory that events mention only as a parent, `generation` is not known.
    pub ino: u64,
    pub generation: Option<u32>,
    pub kind: Kind,
    pub locations: Vec<Location<'a>>,
    pub last_lost: Option<Location<'a>>,
    pub is_dead: bool,
    pub born: Option<Index>,
    /// The run that created the file, as long as no other run has touched it.
    pub sole_user: Option<Index>,
    /// The file that had its name before it.
    pub predecessor: Index,
    pub version: Index,
    writing: Option<Box<contents::Writing>>,
}

pub struct Version {
    pub file: Index,
    pub node: Index,
    pub number: u32,
    pub earlier: Index,
    /// The version in another subvolume that it is a copy of.
    original: Index,
    /// Whether this version builds on the earlier one's contents. It does not after a truncation to
    /// zero.
    pub keeps_earlier: bool,
    /// Whether nothing has been written to it yet.
    is_blank: bool,
    /// When it was last written, or `None` if that was before the record begins.
    pub unix_ms: Option<i64>,
}

pub struct Run<'a> {
    pub pid: u32,
    pub uid: u32,
    pub name: &'a [u8],
    pub unix_ms: i64,
    pub parent: Index,
    pub command: Option<Box<Command<'a>>>,
    pub status: Option<u32>,
    pub has_read_files: bool,
    pub has_read_stdin: bool,
    pub is_untracked: bool,
}

pub struct Command<'a> {
    pub seen: Seen,
    /// By [`Part`](wappa_provenance::event::Part).
    pub texts: [Vec<u8>; 3],
    /// Standard input, output and error. Each has the name that its file had at the `exec`, and
    /// whether it appends.
    pub streams: [Option<(Object, Option<Location<'a>>, bool)>; 3],
}

struct Process {
    run: Index,
    node: Index,
    /// The files that it has opened for execution. They are the only inputs that its next program
    /// inherits.
    programs: Vec<Index>,
}

pub struct Channel {
    pub object: Object,
    node: Index,
    mappers: Vec<Index>,
    /// The process that got this pipe as standard output, until something is written. A reader
    /// depends on it even if it never writes, since empty output is a result too.
    silent: Option<Index>,
}

pub struct Move<'a> {
    pub moment: Index,
    pub run: Index,
    pub from: Option<Location<'a>>,
}

/// An event that the layer recorded, with the run, file and directories that it concerns.
pub struct Step {
    pub offset: usize,
    pub run: Index,
    pub file: Index,
    pub dirs: [Index; 2],
}

/// For each kind of gap in the record, the moment at which it last occurred.
#[derive(Default)]
pub struct LastGaps {
    pub start: Option<Index>,
    pub loss: Option<Index>,
    pub untracked: Option<Index>,
}

#[derive(Default)]
pub struct Graph<'a> {
    pub nodes: Vec<Node>,
    edges: Vec<Edge>,
    pub files: Vec<File<'a>>,
    pub versions: Vec<Version>,
    pub runs: Vec<Run<'a>>,
    pub channels: Vec<Channel>,
    processes: Vec<Process>,
    pub steps: Vec<Step>,
    /// The renames of each file, oldest first.
    pub moves: FxHashMap<Index, Vec<Move<'a>>>,
    pub last_gaps: LastGaps,
    pub hidden: Hidden<'a>,
    pub copies: copies::Copies,

    by_ino: FxHashMap<u64, Index>,
    by_process: FxHashMap<ProcessId, Index>,
    by_object: FxHashMap<Object, Index>,
    /// For each name that is now free, the file that had it last.
    vacated: std::collections::HashMap<Location<'a>, Index>,
    moment: Index,
    unix_ms: i64,
}

/// Adds an item, and returns its index.
fn add<T>(list: &mut Vec<T>, item: T) -> Index {
    list.push(item);
    list.len() as Index - 1
}

impl<'a> Graph<'a> {
    pub fn of(events: &'a [u8]) -> Graph<'a> {
        let (mut graph, (sessions, is_whole)) = (Graph::default(), sessions(events));
        for (number, session) in sessions.iter().enumerate() {
            if number > 0 {
                graph.restart();
            }
            graph.hidden.begin(session);
            let mut tracked = session.tracked.iter().peekable();
            for &(at_ns, offset) in &session.order {
                let Some((event, _)) = event_at(events, offset) else { continue };
                while tracked.next_if(|stretch| stretch.end < at_ns).is_some() {}
                graph.take(&event, offset, tracked.peek().is_some_and(|it| it.start <= at_ns));
                graph.note_hidden_use(&event);
            }
        }
        graph.end_all_writing();
        if !is_whole {
            graph.last_gaps.loss = Some(graph.moment);
        }
        graph
    }

    fn restart(&mut self) {
        self.end_all_writing();
        self.by_process.clear();
        self.by_object.clear();
        self.moment += 1;
        self.last_gaps.start = Some(self.moment);
    }

    fn take(&mut self, event: &Event<'a>, offset: usize, is_tracked: bool) {
        (self.moment, self.unix_ms) = (self.moment + 1, event.unix_ms);
        match event.action {
            Action::Loss => self.last_gaps.loss = Some(self.moment),
            _ if event.action.is_from_tracker() => self.take_tracked(event),
            _ => {
                let process = self.process(event);
                let run = self.processes[process as usize].run;
                // A close may come after the tracker's last report, and the tracker learns nothing
                // from these two events, so they do not make a run untracked.
                if !is_tracked
                    && !matches!(event.action, Action::Close { .. } | Action::Touch { .. })
                {
                    self.runs[run as usize].is_untracked = true;
                    self.last_gaps.untracked = Some(self.moment);
                }
                let mut step = Step { offset, run, file: NONE, dirs: [NONE; 2] };
                self.take_call(event.action, process, &mut step);
                if let Some(file) = self.files.get_mut(step.file as usize) {
                    file.sole_user.take_if(|user| *user != run);
                }
                self.steps.push(step);
            }
        }
    }

    /// A marker has no time, so it counts for every run in which its process takes part.
    fn note_hidden_use(&mut self, event: &Event) {
        let id = if let Action::Fork { parent } = event.action { parent } else { event.process };
        if self.hidden.has_markers()
            && let Some(&process) = self.by_process.get(&id)
        {
            self.hidden.note_run(id, self.processes[process as usize].run);
        }
    }

    fn take_call(&mut self, action: Action<'a>, process: Index, step: &mut Step) {
        match action {
            Action::Open { file, .. }
            | Action::Close { file, .. }
            | Action::Truncate { file, .. }
            | Action::Touch { file } => step.file = self.file(file),
            _ => return self.take_naming(action, process, step),
        }
        let flags = wappa::OpenFlags::from_bits_retain;
        match action {
            Action::Open { flags: bits, .. } => self.open(process, step.file, flags(bits)),
            Action::Close { flags: bits, .. } => self.close(process, step.file, flags(bits)),
            Action::Truncate { size, .. } => self.truncate(process, step.file, size),
            _ => {}
        }
    }

    /// Returns the file with this identity, and adds it if no event has mentioned it yet.
    pub fn file(&mut self, id: FileId) -> Index {
        if let Some(&index) = self.by_ino.get(&id.ino)
            && *self.files[index as usize].generation.get_or_insert(id.generation) == id.generation
        {
            return index;
        }
        let file = self.new_file(id.ino, Some(id.generation), Kind::File);
        self.find_original(file);
        file
    }

    pub fn directory(&mut self, ino: u64) -> Index {
        match self.by_ino.get(&ino) {
            Some(&index) if !self.files[index as usize].is_dead => index,
            _ => self.new_file(ino, None, Kind::Directory),
        }
    }

    /// Adds a file, with a first version of unknown origin.
    fn new_file(&mut self, ino: u64, generation: Option<u32>, kind: Kind) -> Index {
        let file = File {
            ino,
            generation,
            kind,
            locations: Vec::new(),
            last_lost: None,
            is_dead: false,
            born: None,
            sole_user: None,
            predecessor: NONE,
            version: NONE,
            writing: None,
        };
        let index = add(&mut self.files, file);
        if let Some(earlier) = self.by_ino.insert(ino, index) {
            self.files[earlier as usize].is_dead = true;
        }
        let version = self.new_version(index);
        (version.unix_ms, version.is_blank) = (None, false);
        index
    }

    fn new_version(&mut self, file: Index) -> &mut Version {
        let (index, earlier) = (self.versions.len(), self.files[file as usize].version);
        let node = self.new_node(Owner::Version(index as Index));
        let number = self.versions.get(earlier as usize).map_or(1, |it| it.number + 1);
        let (keeps_earlier, unix_ms) = (earlier != NONE, Some(self.unix_ms));
        let version = Version {
            file,
            node,
            number,
            earlier,
            original: NONE,
            keeps_earlier,
            is_blank: true,
            unix_ms,
        };
        self.files[file as usize].version = add(&mut self.versions, version);
        &mut self.versions[index]
    }

    fn new_node(&mut self, owner: Owner) -> Index {
        add(&mut self.nodes, Node { owner, moment: self.moment, last_edge: NONE, is_sealed: false })
    }

    /// Adds an input to the node of a process or a channel. Returns the owner's current node, which
    /// is a new one if the old one was sealed.
    fn extend(&mut self, mut node: Index, input: Index) -> Index {
        self.nodes[input as usize].is_sealed = true;
        if self.nodes[node as usize].is_sealed {
            let earlier = node;
            node = self.new_node(self.nodes[earlier as usize].owner);
            self.join(node, earlier);
        }
        self.join(node, input);
        node
    }

    /// Adds an edge from `node`, which must not be sealed, to `input`.
    fn join(&mut self, node: Index, input: Index) {
        self.nodes[input as usize].is_sealed = true;
        let earlier = self.nodes[node as usize].last_edge;
        self.nodes[node as usize].last_edge = add(&mut self.edges, Edge { input, earlier });
    }

    pub fn current(&self, file: Index) -> &Version {
        &self.versions[self.files[file as usize].version as usize]
    }

    /// A file's versions, from the last to the first.
    pub fn versions_of(&self, file: Index) -> impl Iterator<Item = &Version> {
        std::iter::successors(Some(self.current(file)), |it| self.versions.get(it.earlier as usize))
    }

    /// What a node depends on directly, from the last to the first.
    pub fn inputs(&self, node: Index) -> impl Iterator<Item = Index> {
        let node = &self.nodes[node as usize];
        let edge = |index: Index| self.edges.get(index as usize);
        let edges = std::iter::successors(edge(node.last_edge), move |it| edge(it.earlier));
        let kept = match node.owner {
            Owner::Version(index) => {
                let version = &self.versions[index as usize];
                version.keeps_earlier.then_some(version.earlier).or(self.original(index))
            }
            _ => None,
        };
        let kept = kept.map(|it| self.versions[it as usize].node);
        edges.map(|edge| edge.input).filter(|&input| input != NONE).chain(kept)
    }
}
