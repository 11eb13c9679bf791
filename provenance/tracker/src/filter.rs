//! Keeps events out of the record unless they are relevant to the mount.
//!
//! The probes see every process, so events are first held in memory, with the process or channel
//! that they concern. When a process uses the mount, its command and those of its ancestors are
//! passed on. When it writes to the mount, its reads are passed on too, and so are, recursively,
//! the events of whatever wrote the data that it read.

use std::collections::{HashMap, HashSet};

use wappa::PrivateChange;
use wappa_provenance::event::{Action, Event, MAX_TEXT_BYTES, Object, Part, ProcessId, Writing};

/// When the held events exceed this, the least recently used half of the nodes is forgotten.
const MAX_HELD_BYTES: usize = 64 << 20;
const NODE_BYTES: usize = 256;
const MAX_FORGOTTEN: usize = 1 << 20;

#[derive(Default)]
pub struct Texts {
    pub program: Vec<u8>,
    pub directory: Vec<u8>,
    pub arguments: Vec<u8>,
}

/// Which of a process's events are relevant: only its command, or also its inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Relevance {
    Command,
    Inputs,
}

/// Identifies a node. Unlike pids and inode numbers, serials are never reused.
type Serial = u64;
/// The serial of a source that was forgotten. No node has it, so if such a source becomes relevant,
/// that counts as a loss.
const FORGOTTEN: Serial = 0;

/// A process or a channel, with the encoded events that are held for it.
#[derive(Default)]
struct Node {
    command: Vec<u8>,
    inputs: Vec<u8>,
    sources: Vec<Serial>,
    parent: Option<Serial>,
    /// Set for a process that was already running when the tracker began.
    late: Option<ProcessId>,
    has_own_program: bool,
    stdin: Option<Object>,
    /// Whether its standard output is on the mount. It is then relevant even if it writes nothing.
    is_redirected: bool,
    /// Whether it has mapped a file of the mount for writing, so that all it reads may go there.
    has_mapped: bool,
    /// Whether it forked or wrote before its first `exec`, and so passed on the inputs that it had
    /// inherited.
    has_passed_on: bool,
    is_known: bool,
    used_ns: u64,
}

#[derive(Default)]
pub struct Filter {
    nodes: HashMap<Serial, Node>,
    processes: HashMap<ProcessId, Serial>,
    channels: HashMap<Object, Serial>,
    forgotten: HashSet<Object>,
    forgotten_processes: HashSet<ProcessId>,
    last_serial: Serial,
    held_bytes: usize,
    /// The encoded events that have passed the filter, and are to be added to the record.
    pub passed: Vec<u8>,
    /// Relevant processes that began before the tracker, and must be looked up in `/proc`.
    pub preexisting: Vec<ProcessId>,
    pub has_lost: bool,
}

pub fn encode(event: &Event, out: &mut Vec<u8>) {
    let mut bytes = [0; PrivateChange::MAX_VALUE_BYTES];
    let len = event.encode(&mut bytes).unwrap_or(0);
    out.extend_from_slice(&bytes[..len]);
}

pub fn encode_exec(event: &Event, texts: &Texts, out: &mut Vec<u8>) {
    encode(event, out);
    let parts = [
        (Part::Program, &texts.program),
        (Part::Directory, &texts.directory),
        (Part::Arguments, &texts.arguments),
    ];
    for (part, text) in parts {
        for bytes in text.chunks(MAX_TEXT_BYTES) {
            encode(&Event { action: Action::Text { part, bytes }, name: &[], ..*event }, out);
        }
    }
}

impl Filter {
    pub fn take(&mut self, event: &Event) {
        let mut encoded = Vec::new();
        encode(event, &mut encoded);
        let serial = match event.action {
            Action::Fork { parent } => self.fork(parent, event),
            _ => self.process(event.process, event.at_ns),
        };
        match event.action {
            Action::Read { object: Object::File(_) } => {
                self.pass_with(serial, Relevance::Command, &encoded)
            }
            Action::Write { object: Object::File(_), how } => {
                self.node(serial).has_mapped |= how == Writing::Mapped;
                self.pass_with(serial, Relevance::Inputs, &encoded)
            }
            Action::Read { object } => match self.channels.get(&object).copied() {
                Some(channel) => self.hold_input(serial, channel, &encoded, event.at_ns),
                None if self.forgotten.contains(&object) => {
                    self.hold_input(serial, FORGOTTEN, &[], event.at_ns)
                }
                // No known process wrote it, but the command cannot be rerun without its input.
                None if self.node(serial).stdin == Some(object) => {
                    self.held_bytes += encoded.len();
                    self.node(serial).inputs.extend(encoded);
                }
                None => {}
            },
            Action::Write { object, how } => {
                self.pass_on(serial);
                let known = self.channels.get(&object).copied().filter(|_| how != Writing::Afresh);
                let channel = known.unwrap_or_else(|| self.add(Node::default()));
                self.channels.insert(object, channel);
                self.hold_input(channel, serial, &encoded, event.at_ns);
            }
            Action::Exit { .. } if self.node(serial).is_redirected => {
                self.pass_with(serial, Relevance::Inputs, &encoded)
            }
            _ => self.hold_command(serial, &encoded),
        }
        if self.node(serial).has_mapped {
            self.pass_with(serial, Relevance::Inputs, &[]);
        }
        if self.held_bytes > MAX_HELD_BYTES {
            self.forget_half();
        }
    }

    pub fn take_exec(&mut self, event: &Event, texts: &Texts) {
        let (serial, mut encoded) = (self.process(event.process, event.at_ns), Vec::new());
        encode_exec(event, texts, &mut encoded);
        let node = self.node(serial);
        (node.has_own_program, node.has_mapped, node.late) = (true, false, None);
        if let Action::Exec { streams: [stdin, stdout, _], .. } = event.action {
            node.stdin = stdin.map(|(object, _)| object);
            node.is_redirected = matches!(stdout, Some((Object::File(_), _)));
            // The reader of its pipe depends on it even if it writes nothing.
            if let Some((pipe @ Object::Pipe(_), _)) =
                stdout.filter(|it| !self.channels.contains_key(&it.0))
            {
                let channel = self.add(Node::default());
                self.channels.insert(pipe, channel);
                self.hold_input(channel, serial, &[], event.at_ns);
            }
        }
        self.hold_command(serial, &encoded);
    }

    /// Marks as relevant a process that appears in the layer's events.
    pub fn mark_relevant(&mut self, process: ProcessId, relevance: Relevance, at_ns: u64) {
        let serial = self.process(process, at_ns);
        self.pass_with(serial, relevance, &[]);
    }

    fn node(&mut self, serial: Serial) -> &mut Node {
        self.nodes.entry(serial).or_default()
    }

    fn add(&mut self, node: Node) -> Serial {
        (self.last_serial, self.held_bytes) = (self.last_serial + 1, self.held_bytes + NODE_BYTES);
        self.nodes.insert(self.last_serial, node);
        self.last_serial
    }

    fn process(&mut self, id: ProcessId, at_ns: u64) -> Serial {
        let known = self.processes.get(&id).copied();
        let serial = known.unwrap_or_else(|| {
            let sources =
                self.forgotten_processes.remove(&id).then_some(FORGOTTEN).into_iter().collect();
            self.add(Node { late: Some(id), sources, ..Node::default() })
        });
        self.processes.insert(id, serial);
        self.node(serial).used_ns = at_ns;
        serial
    }

    fn fork(&mut self, parent: ProcessId, event: &Event) -> Serial {
        let parent = self.process(parent, event.at_ns);
        self.pass_on(parent);
        let child =
            self.add(Node { parent: Some(parent), used_ns: event.at_ns, ..Node::default() });
        self.processes.insert(event.process, child);
        child
    }

    fn pass_on(&mut self, serial: Serial) {
        let node = self.node(serial);
        node.has_passed_on |= !node.has_own_program;
    }

    fn hold_command(&mut self, serial: Serial, encoded: &[u8]) {
        if self.node(serial).is_known {
            return self.passed.extend(encoded);
        }
        self.held_bytes += encoded.len();
        self.node(serial).command.extend(encoded);
    }

    fn hold_input(&mut self, serial: Serial, source: Serial, encoded: &[u8], at_ns: u64) {
        self.held_bytes += encoded.len() + size_of::<Serial>();
        let node = self.node(serial);
        node.inputs.extend(encoded);
        node.sources.push(source);
        node.used_ns = at_ns;
    }

    fn pass_with(&mut self, serial: Serial, relevance: Relevance, encoded: &[u8]) {
        let (mut unvisited, mut visited) = (vec![(serial, relevance)], HashSet::new());
        while let Some((serial, relevance)) = unvisited.pop() {
            let Some(node) = self.nodes.get_mut(&serial) else {
                self.has_lost |= relevance == Relevance::Inputs;
                continue;
            };
            if !std::mem::replace(&mut node.is_known, true) {
                self.passed.append(&mut node.command);
                self.preexisting.extend(node.late);
                unvisited.extend(node.parent.map(|parent| (parent, Relevance::Command)));
            }
            if relevance == Relevance::Inputs && visited.insert(serial) {
                self.passed.append(&mut node.inputs);
                let inherited = node.parent.filter(|_| node.has_passed_on || !node.has_own_program);
                unvisited.extend(
                    node.sources.drain(..).chain(inherited).map(|it| (it, Relevance::Inputs)),
                );
            }
        }
        self.passed.extend(encoded);
    }

    fn forget_half(&mut self) {
        let mut times: Vec<_> = self.nodes.values().map(|node| node.used_ns).collect();
        let middle = times.len() / 2;
        let threshold = *times.select_nth_unstable(middle).1;
        let bytes = |it: &Node| {
            NODE_BYTES + it.command.len() + it.inputs.len() + size_of_val(&it.sources[..])
        };
        // Also drop very large nodes, so that a busy but irrelevant process cannot grow without
        // bound.
        self.nodes.retain(|_, node| node.used_ns > threshold && bytes(node) < MAX_HELD_BYTES / 16);
        self.held_bytes = self.nodes.values().map(bytes).sum();
        if self.forgotten.len() + self.forgotten_processes.len() > MAX_FORGOTTEN {
            (self.forgotten, self.forgotten_processes) = Default::default();
        }
        let gone = self.processes.extract_if(|_, serial| !self.nodes.contains_key(serial));
        self.forgotten_processes.extend(gone.map(|(id, _)| id));
        let gone = self.channels.extract_if(|_, serial| !self.nodes.contains_key(serial));
        self.forgotten.extend(gone.map(|(object, _)| object));
    }
}

#[cfg(test)]
mod tests {
    use wappa_provenance::event::{FileId, Seen};

    use super::*;

    const FILE: Object = Object::File(FileId { ino: 9, generation: 1 });

    #[derive(Default)]
    struct Machine(Filter, u64);

    impl Machine {
        fn event(&mut self, pid: u32, action: Action<'static>) -> Event<'static> {
            self.1 += 1;
            Event {
                at_ns: self.1,
                unix_ms: 0,
                process: ProcessId { pid, started: 0 },
                uid: 0,
                name: &[],
                action,
            }
        }

        fn does(&mut self, pid: u32, action: Action<'static>) {
            let event = self.event(pid, action);
            self.0.take(&event);
        }

        fn starts(&mut self, parent: u32, pid: u32, command: &str) {
            self.does(pid, Action::Fork { parent: ProcessId { pid: parent, started: 0 } });
            let exec = self.event(pid, Action::Exec { streams: [None; 3], seen: Seen::Whole });
            self.0.take_exec(&exec, &Texts { arguments: command.into(), ..Texts::default() });
        }

        fn writes(&mut self, pid: u32, object: Object) {
            self.does(pid, Action::Write { object, how: Writing::Plain });
        }

        fn reads(&mut self, pid: u32, object: Object) {
            self.does(pid, Action::Read { object });
        }

        fn commands(&self) -> Vec<&str> {
            let texts =
                Event::all_in(&self.0.passed).filter_map(|event| match event.unwrap().action {
                    Action::Text { bytes, .. } => str::from_utf8(bytes).ok(),
                    _ => None,
                });
            std::collections::BTreeSet::from_iter(texts).into_iter().collect()
        }
    }

    #[test]
    fn only_what_feeds_the_mount_and_its_ancestors_pass() {
        let mut machine = Machine::default();
        machine.starts(1, 2, "shell");
        for (pid, command) in
            [(3, "feeder"), (4, "writer"), (5, "bystander"), (6, "whisperer"), (7, "reader")]
        {
            machine.starts(2, pid, command);
        }
        // Data that goes only to an ancestor, or to a process that only reads the mount, is not
        // relevant.
        machine.writes(6, Object::Pipe(2));
        [2, 7].into_iter().for_each(|pid| machine.reads(pid, Object::Pipe(2)));
        machine.writes(3, Object::Elsewhere(1));
        [4, 5].into_iter().for_each(|pid| machine.reads(pid, Object::Elsewhere(1)));
        assert!(machine.0.passed.is_empty());
        machine.reads(7, FILE);
        machine.writes(4, FILE);
        assert_eq!(machine.commands(), ["feeder", "reader", "shell", "writer"]);
        assert_eq!((machine.0.preexisting.len(), machine.0.has_lost), (1, false));
    }

    #[test]
    fn what_is_read_after_mapping_passes_without_waiting_for_the_close() {
        let mut machine = Machine::default();
        machine.starts(1, 2, "feeder");
        machine.starts(1, 3, "mapper");
        machine.writes(2, Object::Elsewhere(1));
        machine.does(3, Action::Write { object: FILE, how: Writing::Mapped });
        machine.reads(3, Object::Elsewhere(1));
        assert_eq!(machine.commands(), ["feeder", "mapper"]);
    }

    #[test]
    fn a_reused_id_is_another_process() {
        let mut machine = Machine::default();
        machine.starts(1, 2, "first");
        machine.starts(1, 2, "second");
        machine.writes(2, FILE);
        assert_eq!(machine.commands(), ["second"]);
    }

    #[test]
    fn memory_is_bounded_and_what_was_forgotten_counts_as_lost() {
        let mut machine = Machine::default();
        machine.writes(2, Object::Elsewhere(0));
        (1..400_000).for_each(|number| machine.writes(3, Object::Pipe(number)));
        assert!(machine.0.nodes.len() * NODE_BYTES <= MAX_HELD_BYTES);
        machine.reads(4, Object::Elsewhere(0));
        assert!(!machine.0.has_lost);
        machine.writes(4, FILE);
        assert!(std::mem::take(&mut machine.0.has_lost));
        machine.writes(2, FILE);
        assert!(machine.0.has_lost);
    }
}
