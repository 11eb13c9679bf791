//! The open files on which programs wait in `poll`. They lie in the op log, since a program that
//! waits sends no request that a successor could learn of it from.

use std::collections::BTreeSet;

use wappa::sync::Mutex;
use wappa::{Errno, Ino, Result};
use wappa_oplog::{OpLog, Table};

const TABLE: usize = 35;

pub struct Pollers(Mutex<State>);

struct State {
    /// For each open file, its inode and the kernel's handle for waking it.
    table: Table<2>,
    by_inode: BTreeSet<[u64; 2]>,
}

impl Pollers {
    pub fn new(log: &OpLog) -> Pollers {
        let table = log.table(TABLE);
        let by_inode = table.iter().map(|(_, entry)| entry).collect();
        Pollers(State { table, by_inode }.into())
    }

    pub fn add(&self, file: u64, ino: Ino, kernel_handle: u64) -> Result<()> {
        let (mut state, entry) = (self.0.lock(), [ino.0, kernel_handle]);
        state
            .table
            .insert(file, entry)
            .then(|| _ = state.by_inode.insert(entry))
            .ok_or(Errno::ENOMEM)
    }

    pub fn remove(&self, file: u64) {
        let mut state = self.0.lock();
        if let Some(entry) = state.table.get(file) {
            state.table.remove(file);
            state.by_inode.remove(&entry);
        }
    }

    /// The kernel's handles for one inode's files, or for all.
    pub fn handles(&self, ino: Option<Ino>) -> Vec<u64> {
        let (first, last) = ino.map_or((0, u64::MAX), |ino| (ino.0, ino.0));
        self.0.lock().by_inode.range([first, 0]..=[last, u64::MAX]).map(|entry| entry[1]).collect()
    }
}
