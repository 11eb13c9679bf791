//! The requests that were in flight at several deaths. The supervisor lists them, and the next
//! server reads the list once, before it serves.

use std::collections::HashMap;

use crate::memory::Region;

/// The id, the treatment and the checksum.
const RECORD_WORDS: usize = 3;
const MAX_SUSPECTS: usize = 128;
pub const WORDS: usize = MAX_SUSPECTS * RECORD_WORDS;

/// What a server does with such a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It serves it while no other suspect runs, so that a further death shows which is the cause.
    Isolate,
    /// It fails it with `EIO`, and does not call the file system.
    Fail,
}

/// The list.
pub struct Suspects(pub(crate) Region);

impl Suspects {
    /// Replaces the list. If it is too long, the first entries are kept.
    pub fn set(&self, suspects: &[(u64, Treatment)]) {
        for (index, at) in (0..WORDS).step_by(RECORD_WORDS).enumerate() {
            match suspects.get(index) {
                Some(&(id, how)) => self.0.store(at, &[id, (how == Treatment::Fail).into()]),
                None => self.0.erase(at),
            }
        }
    }

    /// By the request's id.
    pub fn get(&self) -> HashMap<u64, Treatment> {
        let read = |at| {
            let mut record = [0; 2];
            self.0.load(at, &mut record).then_some(match record {
                [id, 0] => (id, Treatment::Isolate),
                [id, _] => (id, Treatment::Fail),
            })
        };
        (0..WORDS).step_by(RECORD_WORDS).filter_map(read).collect()
    }
}
