use std::collections::BTreeSet;

use wappa_provenance::event::{Place, Writing};

use super::*;

const READ: u32 = 1;
const WRITE: u32 = 2;

#[derive(Default)]
struct Script {
    events: Vec<u8>,
    now: u64,
}

fn file(ino: u64) -> FileId {
    FileId { ino, generation: 0 }
}

fn process(pid: u32) -> ProcessId {
    ProcessId { pid, started: 0 }
}

impl Script {
    fn does(&mut self, pid: u32, action: Action) -> &mut Script {
        self.now += 1;
        let mut bytes = [0; 200];
        let event =
            Event { at_ns: self.now, unix_ms: 0, process: process(pid), uid: 0, name: &[], action };
        let len = event.encode(&mut bytes).unwrap();
        self.events.extend(&bytes[..len]);
        self
    }

    fn opens(&mut self, pid: u32, ino: u64, flags: u32) -> &mut Script {
        self.does(pid, Action::Open { file: file(ino), flags })
    }

    fn closes(&mut self, pid: u32, ino: u64) -> &mut Script {
        self.does(pid, Action::Close { file: file(ino), flags: WRITE })
    }

    fn rewrites(&mut self, pid: u32, ino: u64, flags: u32) -> &mut Script {
        self.opens(pid, ino, flags)
            .does(pid, Action::Truncate { file: file(ino), size: 0 })
            .closes(pid, ino)
    }

    fn writes(&mut self, pid: u32, object: Object) -> &mut Script {
        self.does(pid, Action::Write { object, how: Writing::Plain })
    }

    fn forks(&mut self, parent: u32, pid: u32) -> &mut Script {
        self.does(pid, Action::Fork { parent: process(parent) })
    }

    fn execs(&mut self, pid: u32) -> &mut Script {
        self.does(pid, Action::Exec { streams: [None; 3], seen: Seen::Whole })
    }

    /// The other inodes that `ino` depends on.
    fn why(&self, ino: u64) -> Vec<u64> {
        let mut graph = Graph::of(&self.events);
        let file = graph.by_ino[&ino];
        let inodes = graph.upstream(&[graph.current(file).node]).into_iter().filter_map(|node| {
            let Owner::Version(version) = graph.nodes[node as usize].owner else { return None };
            Some(graph.versions[version as usize].file).filter(|&other| other != file)
        });
        let files = BTreeSet::from_iter(inodes);
        BTreeSet::from_iter(
            files.into_iter().map(|it| std::mem::take(&mut graph.files[it as usize].ino)),
        )
        .into_iter()
        .collect()
    }
}

#[test]
fn a_file_depends_on_what_was_opened_before_it_was_closed() {
    let mut script = Script::default();
    script
        .opens(1, 10, READ)
        .opens(1, 20, WRITE)
        .opens(1, 11, READ)
        .closes(1, 20)
        .opens(1, 12, READ);
    assert_eq!(script.why(20), [10, 11]);
}

#[test]
fn an_append_keeps_the_past_and_a_rewrite_does_not() {
    let mut script = Script::default();
    script.opens(1, 10, READ).rewrites(1, 20, WRITE);
    script.opens(2, 11, READ).opens(2, 20, WRITE).closes(2, 20);
    script.opens(3, 20, READ).rewrites(3, 30, WRITE);
    script.opens(4, 12, READ).rewrites(4, 20, READ | WRITE);
    assert_eq!([script.why(30), script.why(20)], [vec![10, 11, 20], vec![12]]);
}

#[test]
fn a_close_that_comes_late_loses_nothing() {
    let mut script = Script::default();
    script
        .opens(1, 10, READ)
        .opens(1, 20, WRITE)
        .opens(2, 20, READ)
        .rewrites(2, 30, WRITE)
        .closes(1, 20);
    assert_eq!(script.why(30), [10, 20]);
}

#[test]
fn a_reused_inode_or_process_id_starts_afresh() {
    let mut script = Script::default();
    script.opens(1, 10, READ).rewrites(1, 20, WRITE);
    let reborn = FileId { ino: 20, generation: 1 };
    script.does(
        2,
        Action::Create {
            place: Place { dir: 1, name: b"a" },
            kind: Kind::File,
            target: &[],
            file: reborn,
        },
    );
    script.forks(9, 1).does(1, Action::Open { file: reborn, flags: WRITE });
    assert_eq!(script.why(20), []);
}

#[test]
fn a_fork_inherits_and_a_new_program_does_not() {
    let mut script = Script::default();
    script.opens(1, 10, READ).forks(1, 2).forks(1, 3).execs(3).opens(1, 11, READ);
    script.rewrites(2, 20, WRITE).rewrites(3, 30, WRITE);
    assert_eq!([script.why(20), script.why(30)], [vec![10], vec![]]);
}

#[test]
fn a_shell_that_only_opened_a_file_did_not_write_it() {
    let (mut script, pipe) = (Script::default(), Object::Pipe(1));
    script.opens(1, 10, READ).opens(1, 20, WRITE).forks(1, 2).execs(2).forks(1, 3).execs(3);
    script.opens(2, 11, READ).writes(2, pipe).does(3, Action::Read { object: pipe });
    script.writes(3, Object::File(file(20))).opens(2, 12, READ).writes(2, pipe).closes(1, 20);
    assert_eq!(script.why(20), [11]);
}

#[test]
fn no_record_makes_a_cycle() {
    for seed in 0..300 {
        let (mut rng, mut script) = (fastrand::Rng::with_seed(seed), Script::default());
        for _ in 0..200 {
            let (pid, ino, flags) = (rng.u32(..4), rng.u64(..5), rng.u32(..32));
            let object = [Object::File(file(ino)), Object::Pipe(ino), Object::Elsewhere(ino)]
                [rng.usize(..3)];
            let [from, to] = [0; 2].map(|_| Place { dir: rng.u64(..5), name: b"a" });
            let actions = [
                Action::Open { file: file(ino), flags },
                Action::Close { file: file(ino), flags },
                Action::Truncate { file: file(ino), size: rng.u64(..2) },
                Action::Create { place: to, kind: Kind::Symlink, target: &[], file: file(ino) },
                Action::Rename { from, to, file: file(ino), displaced: None },
                Action::Read { object },
                Action::Write {
                    object,
                    how: [Writing::Plain, Writing::Afresh, Writing::Mapped][rng.usize(..3)],
                },
                Action::Fork { parent: process(rng.u32(..4)) },
                Action::Exec { streams: [Some((object, false)); 3], seen: Seen::Whole },
            ];
            script.does(pid, rng.choice(actions).unwrap());
        }
        let graph = Graph::of(&script.events);
        for node in 0..graph.nodes.len() as Index {
            let inputs: Vec<_> = graph.inputs(node).collect();
            assert!(!graph.upstream(&inputs).contains(&node), "seed {seed}");
        }
    }
}
