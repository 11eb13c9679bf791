//! Turns opens, closes, reads and writes of the mount's files into edges.
//!
//! The layer records opens and closes, but not reads and writes. So a process is taken to read a
//! file when it opens it, and to write it as late as it could have: when the file is closed, or
//! when another process reads it. The tracker does see writes. If it saw any write to a file, then
//! a process that opened the file without writing is taken to have opened it for others, as a shell
//! does for a redirection.

use wappa::OpenFlags;

use super::{Graph, Index, NONE};

/// The most programs that count as possible writers of a file only because they inherited it. A log
/// file is inherited by thousands.
const MAX_INHERITORS: usize = 16;

/// A file that is open for writing.
#[derive(Default)]
pub struct Writing {
    opens: u32,
    writers: Vec<Writer>,
    was_seen_written: bool,
}

struct Writer {
    process: Index,
    was_seen_writing: bool,
    /// Whether it is a program that got the file as its standard output.
    is_inheritor: bool,
    /// The process's node at the time of its last write.
    last_written: Index,
    /// The edge that says that this open read the file. It is removed if the open turns out to
    /// truncate the file.
    read_edge: Index,
}

impl Graph<'_> {
    pub(super) fn open(&mut self, process: Index, file: Index, flags: OpenFlags) {
        self.add_pending_writes(file, |_| true);
        let mut read_edge = NONE;
        if flags.intersects(OpenFlags::READ | OpenFlags::EXECUTE) && !self.current(file).is_blank {
            self.read(process, file);
            read_edge = self.edges.len() as Index - 1;
        }
        if flags.contains(OpenFlags::EXECUTE) {
            let program = self.current(file).node;
            self.processes[process as usize].programs.push(program);
        }
        if flags.contains(OpenFlags::WRITE) {
            if !self.current(file).is_blank {
                self.new_version(file);
            }
            self.writing(file).opens += 1;
            self.add_writer(process, file).read_edge = read_edge;
        }
    }

    pub(super) fn close(&mut self, process: Index, file: Index, flags: OpenFlags) {
        if !flags.contains(OpenFlags::WRITE) {
            return;
        }
        if self.writing(file).opens == 0 {
            // It was opened before the record begins.
            self.add_writer(process, file);
        }
        let writing = self.writing(file);
        writing.opens = writing.opens.saturating_sub(1);
        if writing.opens == 0 {
            return self.end_writing(file);
        }
        self.add_pending_writes(file, |writer| writer.process == process);
        let writers = &mut self.writing(file).writers;
        if let Some(index) = writers.iter().position(|writer| writer.process == process) {
            writers.swap_remove(index);
        }
    }

    pub(super) fn truncate(&mut self, process: Index, file: Index, size: u64) {
        let is_just_opened = self.current(file).is_blank && self.is_being_written(file);
        if !is_just_opened {
            self.add_pending_writes(file, |_| true);
            self.new_version(file);
            self.write(process, file);
        }
        if size > 0 {
            return;
        }
        self.versions[self.files[file as usize].version as usize].keeps_earlier = false;
        let writers = self.files[file as usize].writing.iter().flat_map(|it| &it.writers);
        if let Some(own) = writers.rev().find(|writer| is_just_opened && writer.process == process)
            && let Some(edge) = self.edges.get_mut(own.read_edge as usize)
        {
            edge.input = NONE;
        }
    }

    pub(super) fn seen_reading(&mut self, process: Index, file: Index) {
        let writers = self.files[file as usize].writing.as_ref().map(|it| &it.writers[..]);
        let reads_its_own = matches!(writers, Some([only]) if only.process == process);
        if !reads_its_own {
            self.add_pending_writes(file, |_| true);
            self.read(process, file);
        }
    }

    pub(super) fn seen_writing(&mut self, process: Index, file: Index, goes_on: bool) {
        if goes_on {
            self.add_writer(process, file);
        }
        self.write(process, file);
        let (node, writing) = (self.processes[process as usize].node, self.writing(file));
        writing.was_seen_written = true;
        for writer in writing.writers.iter_mut().filter(|writer| writer.process == process) {
            (writer.was_seen_writing, writer.last_written) = (true, node);
        }
    }

    /// The process starts a program whose standard output is the file.
    pub(super) fn inherit(&mut self, process: Index, file: Index) {
        if let Some(writing) = &self.files[file as usize].writing
            && !writing.was_seen_written
            && writing.writers.len() < MAX_INHERITORS
        {
            let writers = &mut self.writing(file).writers;
            match writers.iter_mut().find(|writer| writer.process == process) {
                Some(opener) => opener.is_inheritor = true,
                None => self.add_writer(process, file).is_inheritor = true,
            }
        }
    }

    pub(super) fn end_all_writing(&mut self) {
        (0..self.files.len() as Index).for_each(|file| self.end_writing(file));
    }

    fn end_writing(&mut self, file: Index) {
        self.add_pending_writes(file, |_| true);
        self.files[file as usize].writing = None;
    }

    fn is_being_written(&self, file: Index) -> bool {
        self.files[file as usize].writing.is_some()
    }

    fn writing(&mut self, file: Index) -> &mut Writing {
        self.files[file as usize].writing.get_or_insert_default()
    }

    fn add_writer(&mut self, process: Index, file: Index) -> &mut Writer {
        let writers = &mut self.writing(file).writers;
        writers.push_mut(Writer {
            process,
            was_seen_writing: false,
            is_inheritor: false,
            last_written: NONE,
            read_edge: NONE,
        })
    }

    fn add_pending_writes(&mut self, file: Index, is_chosen: impl Fn(&Writer) -> bool) {
        let Some(mut writing) = self.files[file as usize].writing.take() else { return };
        let has_inheritors = writing.writers.iter().any(|writer| writer.is_inheritor);
        for writer in writing.writers.iter_mut().filter(|writer| is_chosen(writer)) {
            let may_have_written =
                !writing.was_seen_written && (writer.is_inheritor || !has_inheritors);
            let node = self.processes[writer.process as usize].node;
            if (writer.was_seen_writing || may_have_written) && writer.last_written != node {
                self.write(writer.process, file);
                writer.last_written = node;
            }
        }
        self.files[file as usize].writing = Some(writing);
    }

    fn read(&mut self, process: Index, file: Index) {
        let (process, input) = (process as usize, self.current(file).node);
        self.runs[self.processes[process].run as usize].has_read_files = true;
        self.processes[process].node = self.extend(self.processes[process].node, input);
    }

    pub(super) fn write(&mut self, process: Index, file: Index) {
        let current = self.current(file);
        if self.nodes[current.node as usize].is_sealed || current.unix_ms.is_none() {
            self.new_version(file);
        }
        let version = &mut self.versions[self.files[file as usize].version as usize];
        (version.is_blank, version.unix_ms) = (false, Some(self.unix_ms));
        let node = version.node;
        self.join(node, self.processes[process as usize].node);
    }
}
