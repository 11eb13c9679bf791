//! Translates the probes' reports into the record's events.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use wappa_provenance::event::{Action, Event, FileId, Object, ProcessId, Seen, Writing};

use crate::filter::{Filter, Texts};
use crate::probes::{self, Report};

/// The unit of [`ProcessId::started`].
const TICK_NS: u64 = 10_000_000;

pub struct Translator {
    /// The mount's device, encoded like [`probes::Object::device`].
    device: u32,
    /// A keyed hash that numbers the objects outside the mount without revealing their inodes.
    numbering: RandomState,
    /// For each pid with an `exec` in progress, the time of its reports and the texts so far.
    texts: HashMap<u32, (u64, Texts)>,
}

fn id(process: probes::Process) -> ProcessId {
    ProcessId { pid: process.pid, started: process.started_ns / TICK_NS }
}

impl Translator {
    pub fn new(device: u64) -> Translator {
        let device = rustix::fs::major(device) << 20 | rustix::fs::minor(device);
        Translator { device, numbering: RandomState::new(), texts: HashMap::new() }
    }

    fn object(&self, object: probes::Object) -> Option<Object> {
        let (ino, generation) = (object.ino, object.generation);
        match object.kind {
            probes::REGULAR if object.device == self.device => {
                Some(Object::File(FileId { ino, generation }))
            }
            probes::REGULAR => Some(Object::Elsewhere(self.numbering.hash_one(object))),
            probes::PIPE => Some(Object::Pipe(self.numbering.hash_one(object))),
            probes::TERMINAL => Some(Object::Terminal),
            _ => None,
        }
    }

    pub fn take(&mut self, report: &Report, text: &[u8], filter: &mut Filter) {
        let (process, objects) = (id(report.process), report.objects.map(|it| self.object(it)));
        let event = |action| {
            let name = report.name.split(|&byte| byte == 0).next().unwrap_or_default();
            Event {
                at_ns: report.at_ns,
                unix_ms: crate::unix_ms(report.at_ns),
                process,
                uid: report.uid,
                name,
                action,
            }
        };
        match (report.kind, objects[0]) {
            (probes::FORK, _) => filter.take(&event(Action::Fork { parent: id(report.parent) })),
            (probes::EXIT, _) => filter.take(&event(Action::Exit { status: report.detail as u32 })),
            (probes::READ, Some(object)) => filter.take(&event(Action::Read { object })),
            (probes::WRITE, Some(object)) => {
                let how = match report.detail {
                    probes::AFRESH => Writing::Afresh,
                    probes::MAPPED => Writing::Mapped,
                    _ => Writing::Plain,
                };
                filter.take(&event(Action::Write { object, how }));
            }
            (probes::PROGRAM, _) => self.texts(report).program = text.into(),
            (probes::DIRECTORY, _) => self.texts(report).directory = path_from_leaf(text),
            (probes::ARGUMENTS, _) => self.texts(report).arguments.extend(text),
            (probes::EXEC, _) => {
                let seen =
                    if report.detail & probes::IS_CUT == 0 { Seen::Whole } else { Seen::Cut };
                let streams =
                    std::array::from_fn(|fd| Some((objects[fd]?, report.detail >> fd & 1 != 0)));
                filter.take_exec(&event(Action::Exec { streams, seen }), self.texts(report));
                self.texts.remove(&process.pid);
            }
            _ => {}
        }
    }

    /// The texts of the report's `exec`. Discards those of an earlier `exec` whose final report was
    /// lost.
    fn texts(&mut self, report: &Report) -> &mut Texts {
        let (at_ns, texts) = self.texts.entry(report.process.pid).or_default();
        if std::mem::replace(at_ns, report.at_ns) != report.at_ns {
            *texts = Texts::default();
        }
        texts
    }
}

fn path_from_leaf(names: &[u8]) -> Vec<u8> {
    let names: Vec<_> = names.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty()).collect();
    [&b"/"[..], &names.join(&b'/')].concat()
}
