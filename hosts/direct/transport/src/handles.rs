//! The files that clients have open. Each has a pin, and an entry in the op log from which a
//! successor restores both.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::*};

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wappa::sync::RwLock;
use wappa::{Context, Errno, Features, FileSystem, Handle, Ino, OpenFlags};
use wappa_core::{Core, Request};
use wappa_ring::handshake::handle_key;
use wappa_ring::{Error, Result};

use crate::Transport;
use crate::client::Client;
use crate::watches;

/// With the parked ones. A client that wants more uses the kernel, and its limits.
const MAX_HANDLES_EACH: usize = 16 << 10;

const NO_ATIME: u64 = 1 << 31;

pub struct Opened {
    pub key: u64,
    pub ino: Ino,
    pub handle: Handle,
    pub flags: OpenFlags,
    pub no_atime: bool,
    /// Whether it is still open. Whoever uses it holds this shared, since a client may close it at
    /// any moment and the inode's number may then go to someone else's file.
    pub is_open: RwLock<bool>,
    /// Whether its close has been declined, for a watcher's sake.
    pub was_kept: AtomicBool,
    /// Why a cached write was lost, or zero.
    lost: AtomicI32,
}

impl Opened {
    pub fn new(key: u64, ino: Ino, handle: Handle, flags: OpenFlags, no_atime: bool) -> Opened {
        Opened {
            key,
            ino,
            handle,
            flags,
            no_atime,
            is_open: true.into(),
            was_kept: false.into(),
            lost: 0.into(),
        }
    }

    /// Fails for good once a cached write has.
    #[inline]
    pub fn check(&self) -> wappa::Result<()> {
        match self.lost.load(Relaxed) {
            0 => Ok(()),
            code => Err(Errno::new(code)),
        }
    }

    /// A directory has no flags, and the file system has not opened it.
    pub fn is_directory(&self) -> bool {
        self.flags.is_empty()
    }

    pub fn release(&self, fs: &dyn FileSystem, cx: &Context) {
        if !self.is_directory() {
            fs.release(
                cx,
                self.ino,
                self.handle,
                self.flags & (OpenFlags::READ | OpenFlags::WRITE),
            );
        }
    }

    fn encode(&self) -> [u64; 3] {
        let lost = u64::from(self.lost.load(Relaxed).unsigned_abs());
        let flags = u64::from(self.flags.bits()) | if self.no_atime { NO_ATIME } else { 0 };
        [self.ino.0, self.handle.0, lost << 32 | flags]
    }

    fn decode(key: u64, [ino, handle, rest]: [u64; 3]) -> Opened {
        let flags = OpenFlags::from_bits_truncate(rest as u32);
        let lost = ((rest >> 32) as i32).into();
        Opened { lost, ..Opened::new(key, Ino(ino), Handle(handle), flags, rest & NO_ATIME != 0) }
    }
}

impl Client {
    #[inline]
    pub fn handle(&self, number: u32) -> Option<Arc<Opened>> {
        self.handles.lock().as_ref()?.get(&number).cloned()
    }

    /// How many handles it has that are not parked.
    pub fn open_files(&self) -> usize {
        let is_used =
            |file: &&Arc<Opened>| self.ring.parking(file.ino).load(Relaxed) != file.key as u32;
        self.handles.lock().iter().flat_map(HashMap::values).filter(is_used).count()
    }

    /// Whether it has the file open for writing. One that has ended may not have been released yet.
    pub fn writes(&self, ino: Ino) -> bool {
        let is_writer =
            |file: &Arc<Opened>| file.ino == ino && file.flags.contains(OpenFlags::WRITE);
        let mut socket = [PollFd::new(&self.socket, PollFlags::empty())];
        self.handles.lock().iter().flat_map(HashMap::values).any(is_writer)
            && poll(&mut socket, Some(&Timespec::default())) == Ok(0)
    }

    /// The key for a new handle, if it may have one with this number.
    pub fn vacant_key(&self, number: u32) -> Result<u64> {
        let is_vacant = self.handles.lock().as_ref().is_some_and(|handles| {
            number != 0 && handles.len() < MAX_HANDLES_EACH && !handles.contains_key(&number)
        });
        is_vacant.then(|| handle_key(self.number, number)).ok_or(Error::Declined)
    }
}

impl Transport {
    /// The client and the file that a key stands for.
    pub(crate) fn handle(&self, key: u64) -> Option<(Arc<Client>, Arc<Opened>)> {
        let client = self.clients.get((key >> 32) as u32)?;
        client.handle(key as u32).map(|file| (client, file))
    }

    /// The inode's pin is the handle's if this succeeds.
    pub(crate) fn add_handle(
        &self,
        client: &Client,
        file: Opened,
    ) -> std::result::Result<(), Opened> {
        let mut handles = client.handles.lock();
        let number = file.key as u32;
        match handles.as_mut().filter(|handles| !handles.contains_key(&number)) {
            Some(handles) if self.handle_table.add(file.key, file.encode()) => {
                self.pool.place(file.ino, client.home());
                handles.insert(number, Arc::new(file));
                Ok(())
            }
            _ => Err(file),
        }
    }

    pub(crate) fn restore_handles(&self, core: &Core) {
        for (key, entry) in self.handle_table.entries() {
            if watches::is_key_of_mark(key) {
                self.restore_mark(entry);
                continue;
            }
            let (client, file) = (self.clients.get((key >> 32) as u32), Opened::decode(key, entry));
            let ino = file.ino;
            match client.map(|client| self.add_handle(&client, file)) {
                Some(Ok(())) => core.pin(ino),
                _ => self.handle_table.remove(key),
            }
        }
    }

    pub(crate) fn note_lost_write(&self, file: &Opened, errno: Errno) {
        log::error!("a cached write to inode {} is lost: {errno}", file.ino.0);
        file.lost.store(errno.code(), Relaxed);
        self.handle_table.replace(file.key, file.encode());
    }

    /// `is_open` is the file's, held exclusively.
    pub(crate) fn close(
        &self,
        request: &Request,
        client: &Client,
        file: &Opened,
        is_open: &mut bool,
    ) -> wappa::Result<()> {
        if !std::mem::take(is_open) {
            return Ok(());
        }
        let (fs, cx) = (request.fs, &request.side_context(client.peer.caller));
        if file.flags.contains(OpenFlags::WRITE) {
            self.recall_cache(fs, file.ino);
        }
        let flushed =
            match request.core.config.features.contains(Features::FLUSH) && !file.is_directory() {
                true => fs.flush(cx, file.ino, file.handle),
                false => Ok(()),
            };
        request.releasing(file.ino, || {
            // After a death the file system had better miss a release than hear of it twice.
            self.handle_table.remove(file.key);
            client.handles.lock().as_mut().and_then(|handles| handles.remove(&(file.key as u32)));
            self.pool.displace(file.ino);
            file.release(fs, cx);
            request.unpin(file.ino);
        });
        file.check().and(flushed)
    }

    /// Closes the handles of an inode that clients have parked, so that they do not keep it alive.
    /// Its leases have been recalled.
    pub(crate) fn close_parked(&self, request: &Request, ino: Ino) {
        for client in self.clients.all().iter() {
            let (cell, number) = (client.ring.parking(ino), client.ring.parking(ino).load(SeqCst));
            let parked = (number != 0).then(|| client.handle(number)).flatten();
            if let Some(file) = parked.filter(|it| it.ino == ino && it.flags == OpenFlags::READ)
                && let Some(mut is_open) = file.is_open.try_write()
                && cell.compare_exchange(number, 0, SeqCst, SeqCst).is_ok()
            {
                let _ = self.close(request, client, &file, &mut is_open);
            }
        }
    }

    /// Closes all that a client has left.
    pub(crate) fn close_all(&self, request: &Request, client: &Client) {
        let handles = client.handles.lock().take().unwrap_or_default();
        for file in handles.values() {
            let _ = self.close(request, client, file, &mut file.is_open.write());
        }
    }
}
