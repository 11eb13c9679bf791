//! How many references there are to each inode.
//!
//! Each answer that names an inode to the kernel adds one, and `FORGET` takes some away. At zero the file system
//! hears `forget`, during which nobody may use the inode: it is marked busy, and whoever wants a new
//! reference waits. A lookup may also have found the inode just before it was forgotten, and so
//! hold a result that the file system has since let go of. A clock of forgets detects that, and the
//! lookup is then repeated under the new reference.
//!
//! The counts lie in the op log, and a crash may leave one too high but never too low. Each has the
//! request that last raised it, whose second attempt then does not.
//!
//! The direct transport's references are *pins*. They die with the server, and the transport
//! restores them from its open files.

use std::collections::{HashMap, hash_map::Entry};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use wappa::sync::{Condvar, Mutex, MutexGuard};
use wappa::{Attr, Ino, Result};

use crate::RESENT;

pub const SHARDS: usize = 32;

/// For each inode, its count and that request.
type Counts = wappa_oplog::Table<2>;

/// Who gets the references that a request takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// The kernel, which gives them back with `FORGET`.
    Kernel,
    /// The direct transport.
    Direct,
}

/// One reference, as the table counts it.
#[derive(Clone, Copy)]
pub enum Claim {
    /// By the answer to the request with this id.
    Kernel(u64),
    Pin,
}

pub struct References {
    shards: [Shard; SHARDS],
    /// The number of forgets that have ended.
    clock: AtomicU64,
}

struct Shard {
    table: Mutex<Table>,
    no_longer_busy: Condvar,
}

struct Table {
    held: Counts,
    pins: HashMap<Ino, u32>,
    /// Inodes with no references, on which a call is running.
    busy: Vec<Ino>,
    /// The clock at the end of this table's last forget.
    last_forget: u64,
}

impl Table {
    /// In a full table the inode goes uncounted, and so is not forgotten before the unmount.
    fn add(&mut self, ino: Ino, claim: Claim) {
        let Claim::Kernel(id) = claim else {
            return *self.pins.entry(ino).or_default() += 1;
        };
        self.held.update(ino.0, |entry| {
            let [count, by] = entry.unwrap_or_default();
            let is_repeated = by ^ id == RESENT && id > by;
            Some([count + u64::from(!is_repeated || count == 0), id])
        });
    }

    /// Returns whether those were the holder's last.
    fn remove(&mut self, ino: Ino, claim: Claim, count: u64) -> bool {
        let mut held = 0;
        match (claim, self.pins.entry(ino)) {
            (Claim::Pin, Entry::Occupied(mut pins)) if *pins.get() > 1 => *pins.get_mut() -= 1,
            (Claim::Pin, Entry::Occupied(pins)) => held = pins.remove().into(),
            (Claim::Pin, Entry::Vacant(_)) => {}
            (Claim::Kernel(_), _) => {
                self.held.update(ino.0, |entry| {
                    [held, _] = entry?;
                    (held > count).then(|| [held - count, 0])
                });
            }
        }
        (1..=count).contains(&held)
    }

    fn has(&self, ino: Ino) -> bool {
        self.pins.contains_key(&ino) || self.held.get(ino.0).is_some()
    }
}

impl References {
    pub fn new(counts: impl Fn(usize) -> Counts) -> References {
        let shards = std::array::from_fn(|shard| Shard {
            table: Table {
                held: counts(shard),
                pins: HashMap::new(),
                busy: Vec::new(),
                last_forget: 0,
            }
            .into(),
            no_longer_busy: Condvar::new(),
        });
        References { shards, clock: 0.into() }
    }

    /// Adds a reference to an inode that was just made, or that is referenced already.
    pub fn hold(&self, ino: Ino, claim: Claim) {
        self.when_idle(ino).add(ino, claim);
    }

    /// Adds a reference to the inode that `find` finds by name.
    pub fn hold_found(
        &self,
        claim: Claim,
        find: impl Fn() -> Result<Attr>,
        forget: impl Fn(Ino),
    ) -> Result<Attr> {
        let mut started = self.clock.load(SeqCst);
        let mut found = find()?;
        loop {
            let mut table = self.when_idle(found.ino);
            table.add(found.ino, claim);
            if table.last_forget <= started {
                return Ok(found);
            }
            drop(table);
            started = self.clock.load(SeqCst);
            match find() {
                Ok(again) if again.ino == found.ino => return Ok(again),
                other => {
                    self.take_away(found.ino, claim, 1, &forget);
                    found = other?;
                }
            }
        }
    }

    /// Adds a reference to `ino` if `examine` succeeds. The number need not be in use.
    pub fn hold_numbered(
        &self,
        ino: Ino,
        claim: Claim,
        examine: impl FnOnce() -> Result<Attr>,
        forget: impl Fn(Ino),
    ) -> Result<Attr> {
        let mut table = self.when_idle(ino);
        if table.has(ino) {
            table.add(ino, claim);
            drop(table);
            return examine().inspect_err(|_| self.take_away(ino, claim, 1, forget));
        }
        let attr = self.while_busy(&mut table, ino, examine)?;
        table.add(ino, claim);
        Ok(attr)
    }

    /// Takes `count` of the kernel's references away, and calls `forget` if no others are left.
    pub fn release(&self, ino: Ino, count: u64, forget: impl FnOnce(Ino)) {
        self.take_away(ino, Claim::Kernel(0), count, forget);
    }

    /// Likewise for one pin.
    pub fn unpin(&self, ino: Ino, forget: impl FnOnce(Ino)) {
        self.take_away(ino, Claim::Pin, 1, forget);
    }

    /// Whether the kernel refers to the inode, and how many pins it has.
    pub fn holders(&self, ino: Ino) -> (bool, u32) {
        let table = self.shard(ino).table.lock();
        (table.held.get(ino.0).is_some(), table.pins.get(&ino).copied().unwrap_or(0))
    }

    pub fn kernel_count(&self, ino: Ino) -> u64 {
        self.shard(ino).table.lock().held.get(ino.0).map_or(0, |[count, _]| count)
    }

    fn take_away(&self, ino: Ino, claim: Claim, count: u64, forget: impl FnOnce(Ino)) {
        let mut table = self.shard(ino).table.lock();
        if table.remove(ino, claim, count) && !table.has(ino) {
            self.let_go(&mut table, ino, || forget(ino));
        }
    }

    /// Calls `forget` if the inode has no references.
    pub fn unless_held(&self, ino: Ino, forget: impl FnOnce()) {
        let mut table = self.when_idle(ino);
        if !table.has(ino) {
            self.let_go(&mut table, ino, forget);
        }
    }

    pub fn is_held_by_others(&self, ino: Ino, id: u64) -> bool {
        self.when_idle(ino).held.get(ino.0).is_some_and(|[_, by]| by & !RESENT != id)
    }

    /// Waits for the forgets that are running, which may be freeing space.
    pub fn await_forgets(&self) {
        for shard in &self.shards {
            let busy = shard.table.lock().busy.clone();
            busy.into_iter().for_each(|ino| drop(self.when_idle(ino)));
        }
    }

    pub fn count(&self) -> usize {
        self.shards.iter().map(|shard| shard.table.lock().held.iter().count()).sum()
    }

    /// The inodes that the kernel refers to.
    pub fn list(&self) -> Vec<Ino> {
        let of = |shard: &Shard| Vec::from_iter(shard.table.lock().held.iter().map(|it| Ino(it.0)));
        self.shards.iter().flat_map(of).collect()
    }

    fn let_go(&self, table: &mut MutexGuard<Table>, ino: Ino, forget: impl FnOnce()) {
        // The mount itself refers to the root.
        if ino != Ino::ROOT {
            self.while_busy(table, ino, forget);
            table.last_forget = self.clock.fetch_add(1, SeqCst) + 1;
        }
    }

    fn shard(&self, ino: Ino) -> &Shard {
        &self.shards[ino.0 as usize % SHARDS]
    }

    fn when_idle(&self, ino: Ino) -> MutexGuard<'_, Table> {
        let shard = self.shard(ino);
        let mut table = shard.table.lock();
        while table.busy.contains(&ino) {
            shard.no_longer_busy.wait(&mut table);
        }
        table
    }

    fn while_busy<T>(
        &self,
        table: &mut MutexGuard<Table>,
        ino: Ino,
        call: impl FnOnce() -> T,
    ) -> T {
        table.busy.push(ino);
        let result = MutexGuard::unlocked(table, call);
        table.busy.retain(|&other| other != ino);
        self.shard(ino).no_longer_busy.notify_all();
        result
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use wappa::{Errno, FileType, Mode};

    use super::{Claim::Kernel, *};

    const FILE: Attr = Attr::new(Ino(7), Mode::new(FileType::Regular, 0));

    fn references() -> References {
        let log = wappa_oplog::OpLog::new().unwrap();
        References::new(|shard| log.table(shard))
    }

    fn never(ino: Ino) {
        panic!("{ino:?} was forgotten");
    }

    #[test]
    fn only_the_last_reference_forgets() {
        let (references, forgotten) = (references(), Cell::new(0));
        (0..3).for_each(|_| references.hold(FILE.ino, Kernel(2)));
        references.release(FILE.ino, 2, never);
        references.release(FILE.ino, 1, |_| forgotten.set(forgotten.get() + 1));
        references.release(FILE.ino, 1, never);
        assert_eq!(forgotten.get(), 1);
    }

    #[test]
    fn the_last_of_the_kernel_and_the_pins_forgets() {
        let (references, forgotten) = (references(), Cell::new(0));
        let forget = |_| forgotten.set(forgotten.get() + 1);
        [Claim::Pin, Kernel(2), Claim::Pin]
            .into_iter()
            .for_each(|claim| references.hold(FILE.ino, claim));
        assert_eq!(references.holders(FILE.ino), (true, 2));
        references.release(FILE.ino, 1, never);
        references.unpin(FILE.ino, never);
        references.unpin(FILE.ino, forget);
        [Claim::Pin, Kernel(4)].into_iter().for_each(|claim| references.hold(FILE.ino, claim));
        references.unpin(FILE.ino, never);
        references.release(FILE.ino, 1, forget);
        assert_eq!((forgotten.get(), references.holders(FILE.ino)), (2, (false, 0)));
    }

    #[test]
    fn a_second_attempt_takes_over_one_reference_of_the_first() {
        let (references, forgotten) = (references(), Cell::new(false));
        references.hold(FILE.ino, Kernel(2));
        (0..2).for_each(|_| references.hold(FILE.ino, Kernel(2 | RESENT)));
        references.release(FILE.ino, 1, never);
        references.release(FILE.ino, 1, |_| forgotten.set(true));
        assert!(forgotten.get());
    }

    #[test]
    fn a_lookup_that_a_forget_overtakes_is_repeated() {
        let (references, calls) = (references(), RefCell::new(Vec::new()));
        references.hold(FILE.ino, Kernel(2));
        let find = || {
            calls.borrow_mut().push("lookup");
            if calls.borrow().len() == 1 {
                references.release(FILE.ino, 1, |_| calls.borrow_mut().push("forget"));
            }
            Ok(FILE)
        };
        assert_eq!(references.hold_found(Kernel(4), find, never), Ok(FILE));
        assert_eq!(*calls.borrow(), ["lookup", "forget", "lookup"]);
        assert_eq!(references.count(), 1);
    }

    #[test]
    fn a_stale_number_is_neither_held_nor_forgotten() {
        let references = references();
        let outcome = references.hold_numbered(Ino(9), Kernel(2), || Err(Errno::ESTALE), never);
        assert_eq!((outcome, references.count()), (Err(Errno::ESTALE), 0));
    }

    #[test]
    fn a_held_inode_has_always_been_looked_up_since_it_was_last_forgotten() {
        let (references, known) = (references(), AtomicBool::new(false));
        let forget = |_| known.store(false, SeqCst);
        let find = || {
            known.store(true, SeqCst);
            Ok(FILE)
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..50_000 {
                        references.hold_found(Kernel(2), find, forget).unwrap();
                        assert!(known.load(SeqCst));
                        references.release(FILE.ino, 1, forget);
                    }
                });
            }
        });
    }
}
