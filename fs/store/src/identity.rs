//! Changing the UUID of a mounted volume.
//!
//! The kernel derives `f_fsid` and file handles from the UUID, and a host refuses a successor that
//! reports another. So the superblock first holds the new UUID beside the present one. It replaces
//! that at the unmount or, after a crash, at the next writable mount.

use wappa::Errno;

use crate::Store;
use crate::engine::Engine;
use crate::error::Result;
use crate::superblock::{Superblock, SuperblockBuffer};

impl Store {
    /// Serves [`FileSystem::set_uuid`](wappa::FileSystem::set_uuid).
    pub fn set_uuid(&self, uuid: [u8; 16]) -> wappa::Result<()> {
        let mut superblock = self.engine.superblock.lock();
        self.check_writable()?;
        if uuid == [0; 16] {
            return Err(Errno::EINVAL);
        }
        Ok(self.engine.amend_superblock(&mut superblock, |it| it.set_uuids(it.uuid, uuid))?)
    }

    /// Serves [`FileSystem::newest_uuid`](wappa::FileSystem::newest_uuid).
    pub fn newest_uuid(&self) -> [u8; 16] {
        *self.engine.newest_uuid.lock()
    }
}

impl Engine {
    /// Completes a change of the UUID, if the store is writable. Returns the UUID in effect.
    pub fn adopt_next_uuid(&self) -> Result<[u8; 16]> {
        let mut superblock = self.superblock.lock();
        let newest = superblock.newest_uuid();
        if newest != superblock.uuid && self.state.check_writable().is_ok() {
            self.amend_superblock(&mut superblock, |it| it.set_uuids(newest, newest))?;
        }
        Ok(superblock.uuid)
    }

    /// Durably changes the superblock, which goes on naming the same checkpoint and log.
    #[inline(never)]
    pub fn amend_superblock(
        &self,
        superblock: &mut SuperblockBuffer,
        change: impl FnOnce(&mut Superblock),
    ) -> Result<()> {
        let mut next = superblock.clone();
        next.change(change);
        next.write(&self.disk)
            .map_err(|error| self.state.fail("changing the superblock", error))?;
        *self.newest_uuid.lock() = next.newest_uuid();
        *superblock = next;
        Ok(())
    }
}
