//! Byte-range locks, which the server keeps for all clients.

use std::collections::HashMap;

use wappa::{Errno, Ino, Lock, LockKind, Result};

const MAX_LOCKS: usize = 1 << 16;

/// One session's locks. The ranges of one owner never overlap, and are adjacent only if they differ
/// in kind.
#[derive(Default)]
pub struct Locks {
    by_file: HashMap<Ino, Vec<Lock>>,
    count: usize,
}

fn overlap(a: &Lock, b: &Lock) -> bool {
    a.first <= b.last && b.first <= a.last
}

impl Locks {
    /// The locks that conflict with `wanted`, whoever owns them.
    pub fn against(&self, ino: Ino, wanted: Lock) -> impl Iterator<Item = Lock> {
        self.by_file.get(&ino).into_iter().flatten().copied().filter(move |held| {
            let kinds = [held.kind, wanted.kind];
            overlap(held, &wanted)
                && kinds.contains(&LockKind::Write)
                && !kinds.contains(&LockKind::Unlock)
        })
    }

    /// Replaces whatever the owner of `new` holds in its range. `new.last` must be at most
    /// `i64::MAX`.
    pub fn set(&mut self, ino: Ino, mut new: Lock) -> Result<()> {
        let (before, mut after) =
            (self.by_file.get(&ino).map_or(&[][..], Vec::as_slice), Vec::new());
        for &held in before {
            let is_near = held.first <= new.last + 1 && new.first <= held.last + 1;
            if held.owner != new.owner || !is_near {
                after.push(held);
            } else if held.kind == new.kind {
                (new.first, new.last) = (new.first.min(held.first), new.last.max(held.last));
            } else {
                let part = |first, last| Lock::new(held.kind, first, last, held.owner, held.pid);
                after.extend((held.first < new.first).then(|| part(held.first, new.first - 1)));
                after.extend((held.last > new.last).then(|| part(new.last + 1, held.last)));
            }
        }
        after.extend((new.kind != LockKind::Unlock).then_some(new));
        if self.count - before.len() + after.len() > MAX_LOCKS {
            return Err(Errno::ENOLCK);
        }
        self.clear(ino);
        if !after.is_empty() {
            self.count += after.len();
            self.by_file.insert(ino, after);
        }
        Ok(())
    }

    pub fn clear(&mut self, ino: Ino) {
        self.count -= self.by_file.remove(&ino).map_or(0, |locks| locks.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_has_the_kind_that_its_owner_last_gave_it() {
        let (mut rng, mut locks) = (fastrand::Rng::with_seed(1), Locks::default());
        let mut expected = [[LockKind::Unlock; 16]; 2];
        for _ in 0..5000 {
            let kind = [LockKind::Read, LockKind::Write, LockKind::Unlock][rng.usize(..3)];
            let (owner, first) = (rng.u64(..2), rng.u64(..16));
            let last = rng.u64(first..16);
            locks.set(Ino::ROOT, Lock::new(kind, first, last, owner, 0)).unwrap();
            expected[owner as usize][first as usize..=last as usize].fill(kind);

            let mut found = [[LockKind::Unlock; 16]; 2];
            for held in locks.against(Ino::ROOT, Lock::new(LockKind::Write, 0, 15, 9, 0)) {
                found[held.owner as usize][held.first as usize..=held.last as usize]
                    .fill(held.kind);
            }
            let runs = expected.iter().flat_map(|it| it.chunk_by(|a, b| a == b));
            let runs = runs.filter(|run| run[0] != LockKind::Unlock).count();
            assert_eq!((found, locks.count), (expected, runs));
        }
    }
}
