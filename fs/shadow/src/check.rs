//! What must hold of a finished draft. What a call expects beforehand, it checks as it reads.

use wappa::{Ino, Result};

use crate::change::{FIRST_PRIVATE_KEY, Run, split};
use crate::inode::{INODE, orphan_key};
use crate::names::{ENTRY, decode_entry};
use crate::space::Block;
use crate::{data::EXTENT, draft::Draft};

impl Draft<'_> {
    pub fn check(&self) -> Result<()> {
        for (&key, value) in self.done.items.range(..FIRST_PRIVATE_KEY) {
            let Some(value) = value else { continue };
            match split(key) {
                (ino, INODE, _) => self.check_inode(ino)?,
                (_, ENTRY, _) => _ = self.follow(decode_entry(key, value)?)?,
                (_, EXTENT, _) => _ = self.decode_extent(key, value)?,
                _ => {}
            }
        }
        self.check_runs(&self.done.claims, Block::Free)?;
        // Each owner of a shared block releases it.
        if self.may_share()? { Ok(()) } else { self.check_runs(&self.done.releases, Block::Used) }
    }

    fn check_inode(&self, ino: Ino) -> Result<()> {
        let attr = self.inode(ino)?.attr;
        let is_linked = attr.nlink > u32::from(attr.mode.is_dir());
        let is_orphan = attr.nlink == 0 && self.get(orphan_key(ino))?.is_some();
        require!(is_linked || is_orphan, "{ino:?} has too few links, and is no orphan");
        Ok(())
    }

    fn check_runs(&self, runs: &[Run], expected: Block) -> Result<()> {
        let (mut runs, mut end) = (runs.to_vec(), 0);
        runs.sort_unstable_by_key(|run| run.start);
        for run in runs {
            let is_as_expected = self.block_states(&run)?.iter().all(|&block| block == expected);
            require!(is_as_expected && end <= run.start, "not all of {run:?} is {expected:?}");
            end = run.end;
        }
        Ok(())
    }
}
