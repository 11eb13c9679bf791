//! Lets a [stateless](Declaration::stateless) file system start afresh under a mount that is in use.
//!
//! The host's inode numbers and handles outlive the file system, whose *own* ones do not. A table
//! joins the two, and holds the name under which each inode was found. After a restart an inode is
//! looked up by that name, and a file is opened again, when it is next needed. As far as it can, the
//! table gives the host the same number as the file system's own.
//!
//! ```text
//! layer       the calls that change the table
//! translated  the file system, behind the host's numbers and handles
//! table       the table
//! records     its copy outside the server, from which it is rebuilt after a crash
//! ```

mod layer;
mod records;
mod table;
#[cfg(test)]
mod tests;
mod translated;

use alloc::{boxed::Box, sync::Arc};

use serde::{Deserialize, Serialize};

use self::layer::Restartable;
pub use self::records::{Record, Records};
use self::table::Table;
use self::translated::Translated;
use crate::sync::Mutex;
use crate::{
    Context, Declaration, Failure, Features, FileSystem, Ino, Invalidate, Layered, Mount, Name,
    State, Takeover,
};

/// What an upgrade carries.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// Whether the file system has handed over a state of its own.
    has_own_state: bool,
    entries: table::Entries,
}

impl State for Saved {
    const NAME: &str = "wappa-restart";
    const VERSION: u32 = 1;
}

/// The table, until the file system has started.
pub struct Restart(Arc<Mutex<Table>>);

impl Restart {
    /// An empty table for the file system that is about to start on `mount`.
    #[inline(never)]
    pub fn new(mount: &mut Mount, records: Option<Arc<dyn Records>>) -> Restart {
        let table = Arc::new(Mutex::new(Table::new(records)));
        let host = mount.invalidate.clone();
        mount.invalidate = Arc::new(Invalidations { table: table.clone(), host });
        Restart(table)
    }

    /// Whether a file system behind such a table has made this state.
    pub fn has_made(takeover: &Takeover) -> bool {
        takeover.has::<Saved>()
    }

    /// Starts the successor in an upgrade.
    #[inline(never)]
    pub fn take_over(
        &self,
        declaration: &Declaration,
        cx: &Context,
        mount: &Mount,
        takeover: &Takeover,
    ) -> Result<Box<dyn FileSystem>, Failure> {
        let Saved { has_own_state, entries } = takeover.get()?;
        // A server's backing directories start afresh, whatever lies above them.
        let keeps_numbers = has_own_state && mount.directories.is_empty();
        self.0.lock().adopt(entries, keeps_numbers);
        if has_own_state {
            return declaration.take_over(cx, mount, takeover);
        }
        let fs = declaration.init(cx, mount)?;
        mount.pages.check_untouched().map(|()| fs)
    }

    /// Puts the table in front of a file system that has just started or taken over.
    #[inline(never)]
    pub fn wrap(self, declaration: &Declaration, fs: Box<dyn FileSystem>) -> Box<dyn FileSystem> {
        Box::new(Layered(self.layer(declaration, fs)))
    }

    /// Likewise after a crash, with the table as it stands in the records.
    pub fn recover(
        self,
        declaration: &Declaration,
        cx: &Context,
        fs: Box<dyn FileSystem>,
    ) -> Box<dyn FileSystem> {
        let renames = self.0.lock().load();
        let layer = self.layer(declaration, fs);
        renames.iter().for_each(|rename| layer.settle(cx, rename));
        Box::new(Layered(layer))
    }

    fn layer(self, declaration: &Declaration, fs: Box<dyn FileSystem>) -> Restartable {
        let numbers_last = fs.config().features.contains(Features::EXPORT);
        Restartable::new(Translated { fs, table: self.0, numbers_last }, declaration.hands_over())
    }
}

/// Passes the file system's invalidations on, under the host's numbers.
struct Invalidations {
    table: Arc<Mutex<Table>>,
    host: Arc<dyn Invalidate>,
}

impl Invalidations {
    fn number(&self, own: Ino) -> Ino {
        self.table.lock().host_number(own).unwrap_or(own)
    }
}

#[deny(clippy::missing_trait_methods, reason = "a call left out would not be forwarded")]
impl Invalidate for Invalidations {
    fn inode(&self, ino: Ino) {
        self.host.inode(self.number(ino));
    }

    fn entry(&self, dir: Ino, name: Name) {
        self.host.entry(self.number(dir), name);
    }

    fn readiness(&self, ino: Ino) {
        self.host.readiness(self.number(ino));
    }

    /// Unlike a needless invalidation, data for the wrong inode would do harm.
    fn fill(&self, own: Ino, offset: u64, data: &[u8]) {
        let ino = self.table.lock().unambiguous_number(own);
        ino.into_iter().for_each(|ino| self.host.fill(ino, offset, data));
    }
}
