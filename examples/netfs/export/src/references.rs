//! Each session's inode references, open files and byte-range locks.
//!
//! Clients never see the file system's handles. They get numbers that are valid only in their own
//! session, so no client can close another's file, or close a file twice.

use std::collections::{HashMap, VecDeque};

use netfs::wire::{MAX_ITEMS, Removal, SessionId};
use wappa::{Errno, Handle, Ino, Lock, OpenFlags, Result};

use crate::locks::Locks;

const MAX_OPEN: usize = 1 << 16;
/// The most removals that are queued for one client. Beyond that, the client learns of a removal
/// only when it next looks the name up.
const MAX_REMOVALS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub enum Opened {
    File(Handle, OpenFlags),
    Directory(Handle),
}

#[derive(Default)]
pub struct References(HashMap<SessionId, SessionReferences>);

#[derive(Default)]
pub struct SessionReferences {
    inodes: HashMap<Ino, HashMap<Handle, Opened>>,
    open_count: usize,
    locks: Locks,
    last_number: u64,
    /// Removals that have yet to be sent to the client.
    removals: VecDeque<Removal>,
}

impl References {
    pub fn of(&mut self, session: SessionId) -> &mut SessionReferences {
        self.0.entry(session).or_default()
    }

    /// Whether any session refers to the inode. The root always counts as held.
    pub fn is_held(&self, ino: Ino) -> bool {
        ino == Ino::ROOT || self.0.values().any(|own| own.inodes.contains_key(&ino))
    }

    /// Removes a session, and returns each inode that it referred to, with its open files.
    pub fn remove(&mut self, session: SessionId) -> Vec<(Ino, Vec<Opened>)> {
        let inodes = self.0.remove(&session).unwrap_or_default().inodes.into_iter();
        inodes.map(|(ino, opened)| (ino, opened.into_values().collect())).collect()
    }

    /// A lock that conflicts with `wanted`. For another session's lock, the owner and pid are given
    /// as zero, since they mean nothing on the asker's machine.
    pub fn conflict(&self, asker: SessionId, ino: Ino, wanted: Lock) -> Option<Lock> {
        self.0.iter().find_map(|(&session, own)| {
            let mut locks = own.locks.against(ino, wanted);
            if session == asker {
                locks.find(|held| held.owner != wanted.owner)
            } else {
                locks.next().map(|held| Lock::new(held.kind, held.first, held.last, 0, 0))
            }
        })
    }

    pub fn set_lock(&mut self, session: SessionId, ino: Ino, lock: Lock) -> Result<()> {
        if self.conflict(session, ino, lock).is_some() {
            return Err(Errno::EAGAIN);
        }
        self.of(session).locks.set(ino, lock)
    }

    pub fn announce(&mut self, removal: &Removal, remover: SessionId) {
        for (_, own) in self.0.iter_mut().filter(|(session, _)| **session != remover) {
            if own.inodes.contains_key(&removal.ino) && own.removals.len() < MAX_REMOVALS {
                own.removals.push_back(removal.clone());
            }
        }
    }

    pub fn take_removals(&mut self, session: SessionId) -> Vec<Removal> {
        let Some(SessionReferences { removals, .. }) = self.0.get_mut(&session) else {
            return Vec::new();
        };
        removals.drain(..removals.len().min(MAX_ITEMS)).collect()
    }
}

impl SessionReferences {
    pub fn hold(&mut self, ino: Ino) {
        self.inodes.entry(ino).or_default();
    }

    /// Drops the reference to an inode. Returns its files that were still open, or `None` if there
    /// was no reference.
    pub fn drop_reference(&mut self, ino: Ino) -> Option<Vec<Opened>> {
        let opened = self.inodes.remove(&ino)?;
        self.open_count -= opened.len();
        self.locks.clear(ino);
        Some(opened.into_values().collect())
    }

    pub fn check_room(&self) -> Result<()> {
        if self.open_count < MAX_OPEN { Ok(()) } else { Err(Errno::EMFILE) }
    }

    /// Registers an open file, and returns the handle that the client gets for it.
    pub fn add(&mut self, ino: Ino, opened: Opened) -> Handle {
        self.last_number += 1;
        self.open_count += 1;
        self.inodes.entry(ino).or_default().insert(Handle(self.last_number), opened);
        Handle(self.last_number)
    }

    pub fn get(&self, ino: Ino, number: Handle) -> Result<Opened> {
        self.inodes.get(&ino).and_then(|opened| opened.get(&number)).copied().ok_or(Errno::EBADF)
    }

    pub fn take(&mut self, ino: Ino, number: Handle) -> Result<Opened> {
        let opened = self.inodes.get_mut(&ino).and_then(|opened| opened.remove(&number));
        opened.ok_or(Errno::EBADF).inspect(|_| self.open_count -= 1)
    }
}
