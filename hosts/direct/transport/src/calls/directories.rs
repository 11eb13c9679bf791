//! Open directories. The handle only keeps one alive, and finds it again after it has been moved.

use std::ops::ControlFlow::{Break, Continue};

use wappa::{Access, Errno, Handle, Ino, OpenFlags};
use wappa_ring::{Answer, Error, Place, Result};

use super::walk::PATH_BYTES;
use super::{Call, require};
use crate::handles::Opened;

impl Call<'_> {
    pub(super) fn open_directory(&mut self, at: Place, key: u64) -> Result<Answer> {
        let pin = match self.examine(at)? {
            Ok(pin) => pin,
            Err(lacking) => return Ok(Answer::Absent(self.lease(lacking))),
        };
        require(pin.attr.mode.is_dir())?;
        self.check_access(&pin.attr, Access::READ)?;
        self.check_unwatched(pin.attr.ino)?;
        let dir = Opened::new(key, pin.attr.ino, Handle(0), OpenFlags::empty(), false);
        self.transport.add_handle(self.client, dir).map_err(|_| Error::Declined)?;
        let attr = pin.keep();
        Ok(Answer::Opened { attr, lease: self.lease(attr.ino), may_park: false })
    }

    pub(super) fn locate_directory(&mut self, dir: &Opened) -> Result<Answer> {
        self.request.lock_tree_shared();
        require(dir.is_directory() && self.fs.getattr(self.cx, dir.ino)?.nlink > 0)?;
        let (mut ino, mut path) = (dir.ino, b".".to_vec());
        while ino != Ino::ROOT {
            let parent = self.fs.parent(self.cx, ino)?;
            path = [self.name_in(parent, ino)?, path].join(&b'/');
            require(path.len() < PATH_BYTES)?;
            ino = parent;
        }
        self.client.ring.data(self.ticket.slot).copy_from(0, &path);
        Ok(Answer::Read { len: path.len() as u32, is_at_end: true, lease: None })
    }

    fn name_in(&self, dir: Ino, wanted: Ino) -> Result<Vec<u8>> {
        let mut found = None;
        self.request.open_and_list(dir, 0, &mut |name, ino, _, _| {
            found = (ino == wanted).then(|| name.to_vec());
            if found.is_some() { Break(()) } else { Continue(()) }
        })?;
        Ok(found.ok_or(Errno::ENOENT)?)
    }
}
