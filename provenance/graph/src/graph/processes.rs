//! Processes, and what passes between them outside the mount.
//!
//! A fork inherits what its parent has read. A new program does not, or else everything that `make`
//! or a shell starts would depend on all that those have ever read.

use wappa_provenance::event::{Action, Event, Object, ProcessId, Seen, Writing};

use super::{Channel, Command, Graph, Index, NONE, Owner, Process, Run, add};

impl<'a> Graph<'a> {
    pub(super) fn take_tracked(&mut self, event: &Event<'a>) {
        if let Action::Fork { parent } = event.action {
            let parent = self.process(&Event { process: parent, ..*event });
            return self.fork(parent, event.process);
        }
        let process = self.process(event);
        let run = &mut self.runs[self.processes[process as usize].run as usize];
        match event.action {
            Action::Exec { streams: given, seen } => {
                let streams = given.map(|it| {
                    it.map(|(object, appends)| (object, self.location_of(object), appends))
                });
                self.exec(process, event, Command { seen, texts: Default::default(), streams });
                match given[1] {
                    Some((Object::File(id), _)) => {
                        let file = self.file(id);
                        self.inherit(process, file);
                    }
                    Some((pipe @ Object::Pipe(_), _)) if !self.by_object.contains_key(&pipe) => {
                        let channel = self.channel(pipe, false);
                        self.channels[channel].silent = Some(process);
                    }
                    _ => {}
                }
            }
            Action::Text { part, bytes } if run.pid == event.process.pid => {
                run.command.iter_mut().for_each(|it| it.texts[part as usize].extend(bytes));
            }
            Action::Exit { status } => {
                // The programs that this process ran before have ended with it.
                let mut index = self.processes[process as usize].run;
                while let Some(run) =
                    self.runs.get_mut(index as usize).filter(|it| it.pid == event.process.pid)
                {
                    (run.status, index) = (Some(status), run.parent);
                }
            }
            Action::Read { object: Object::File(id) } => {
                let file = self.file(id);
                self.seen_reading(process, file);
            }
            Action::Write { object: Object::File(id), how } => {
                let file = self.file(id);
                self.seen_writing(process, file, how == Writing::Mapped);
            }
            Action::Read { object } => {
                let stdin = run.command.as_ref().and_then(|it| it.streams[0]);
                run.has_read_stdin |= stdin.is_some_and(|(stdin, ..)| stdin == object);
                self.receive(process, object);
            }
            Action::Write { object, how } => self.send(process, object, how),
            _ => {}
        }
    }

    /// Returns the event's process, and adds it if no event has mentioned it yet.
    pub(super) fn process(&mut self, event: &Event<'a>) -> Index {
        let Some(&process) = self.by_process.get(&event.process) else {
            let (run, node) = self.new_run(event, NONE);
            return self.new_process(event.process, run, node);
        };
        // Without the tracker, a change of the process's name is the only sign of a new program.
        let run = &mut self.runs[self.processes[process as usize].run as usize];
        if run.command.is_none() && !event.name.is_empty() {
            run.name = event.name;
        }
        process
    }

    fn new_process(&mut self, id: ProcessId, run: Index, node: Index) -> Index {
        let process = add(&mut self.processes, Process { run, node, programs: Vec::new() });
        self.by_process.insert(id, process);
        process
    }

    /// Adds a run, and returns its index and that of its first node.
    fn new_run(&mut self, event: &Event<'a>, parent: Index) -> (Index, Index) {
        let &Event { process, uid, name, unix_ms, .. } = event;
        let (pid, command, status) = (process.pid, None, None);
        let run = Run {
            pid,
            uid,
            name,
            unix_ms,
            parent,
            command,
            status,
            has_read_files: false,
            has_read_stdin: false,
            is_untracked: false,
        };
        let run = add(&mut self.runs, run);
        (run, self.new_node(Owner::Run(run)))
    }

    /// Until it starts a program, a child counts as part of its parent's run.
    fn fork(&mut self, parent: Index, child: ProcessId) {
        let Process { run, node: inherited, .. } = self.processes[parent as usize];
        let node = self.new_node(Owner::Run(run));
        self.join(node, inherited);
        self.new_process(child, run, node);
    }

    fn exec(&mut self, process: Index, event: &Event<'a>, command: Command<'a>) {
        let process = process as usize;
        if command.seen != Seen::Late {
            let (run, node) = self.new_run(event, self.processes[process].run);
            let programs = std::mem::take(&mut self.processes[process].programs);
            programs.into_iter().for_each(|program| self.join(node, program));
            (self.processes[process].run, self.processes[process].node) = (run, node);
        }
        let run = &mut self.runs[self.processes[process].run as usize];
        (run.command, run.uid) = (Some(command.into()), event.uid);
    }

    fn location_of(&mut self, object: Object) -> Option<super::Location<'a>> {
        let Object::File(id) = object else { return None };
        let file = self.file(id);
        // A file with no known name is given as its own index with an empty name.
        Some(self.files[file as usize].locations.last().copied().unwrap_or((file, &[])))
    }

    fn channel(&mut self, object: Object, afresh: bool) -> usize {
        if let Some(&channel) = self.by_object.get(&object).filter(|_| !afresh) {
            return channel as usize;
        }
        let node = self.new_node(Owner::Channel(self.channels.len() as Index));
        let channel =
            add(&mut self.channels, Channel { object, node, mappers: Vec::new(), silent: None });
        self.by_object.insert(object, channel);
        channel as usize
    }

    fn send(&mut self, process: Index, object: Object, how: Writing) {
        let channel = self.channel(object, how == Writing::Afresh);
        self.channels[channel].silent = None;
        self.flow_into(process, channel);
        if how == Writing::Mapped {
            self.channels[channel].mappers.push(process);
        }
    }

    fn flow_into(&mut self, process: Index, channel: usize) {
        let input = self.processes[process as usize].node;
        self.channels[channel].node = self.extend(self.channels[channel].node, input);
    }

    fn receive(&mut self, process: Index, object: Object) {
        let channel = self.channel(object, false);
        let Channel { mappers, silent, .. } = &self.channels[channel];
        for writer in mappers.clone().into_iter().chain(*silent) {
            self.flow_into(writer, channel);
        }
        let process = process as usize;
        self.processes[process].node =
            self.extend(self.processes[process].node, self.channels[channel].node);
    }
}
