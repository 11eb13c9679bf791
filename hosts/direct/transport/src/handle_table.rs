//! The open files in the op log, by [key](wappa_ring::handshake::handle_key), and the marks of
//! [watched inodes](crate::watches).

use wappa::sync::Mutex;
use wappa_oplog::Table;

/// Far fewer than the table could take, so that an open which has begun all but never finds it full.
const MAX_ENTRIES: usize = 128 << 10;

pub struct HandleTable {
    /// Each entry begins with its key. And how many this server has added.
    table: Mutex<(Table<4>, usize)>,
    salt: u64,
}

impl HandleTable {
    pub fn new(table: Table<4>, salt: u64) -> HandleTable {
        HandleTable { table: (table, 0).into(), salt: salt | 1 }
    }

    pub fn has_room(&self) -> bool {
        self.table.lock().1 < MAX_ENTRIES
    }

    /// Also for one that an earlier server has added.
    pub fn add(&self, key: u64, [a, b, c]: [u64; 3]) -> bool {
        let (table, count) = &mut *self.table.lock();
        let is_added = table.insert(self.scramble(key), [key, a, b, c]);
        *count += usize::from(is_added);
        is_added
    }

    pub fn replace(&self, key: u64, [a, b, c]: [u64; 3]) {
        self.table.lock().0.update(self.scramble(key), |entry| entry.map(|_| [key, a, b, c]));
    }

    pub fn remove(&self, key: u64) {
        let (table, count) = &mut *self.table.lock();
        table.remove(self.scramble(key));
        *count = count.saturating_sub(1);
    }

    pub fn entries(&self) -> Vec<(u64, [u64; 3])> {
        self.table.lock().0.iter().map(|(_, [key, entry @ ..])| (key, entry)).collect()
    }

    /// One to one, and zero only for zero.
    fn scramble(&self, key: u64) -> u64 {
        key.wrapping_mul(self.salt).rotate_left(32).wrapping_mul(self.salt)
    }
}
