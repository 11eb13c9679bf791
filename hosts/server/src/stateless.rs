//! What the supervisor holds for a [stateless](wappa::Declaration::stateless) file system, and
//! passes to each of its servers.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use wappa::Mount;
use wappa::host::Records;
use wappa_backing::{FileStore, StoreClient};
use wappa_oplog::{Held, OpLog, RecordTables};
use wappa_os::process::own_context;

use crate::child::Child;
use crate::link::Order;

/// The supervisor's side.
#[derive(Serialize, Deserialize)]
pub struct Holdings {
    directories: Vec<Held>,
    /// The mount's id, its records and its file store, unless no server will have a successor.
    for_restarts: Option<(u64, Held, FileStore)>,
}

impl Holdings {
    pub fn new(directories: &[PathBuf], may_restart: bool) -> Result<Holdings> {
        let open = |dir: &PathBuf| {
            wappa_backing::open(dir)
                .map(Held::from)
                .with_context(|| format!("cannot open {}", dir.display()))
        };
        let for_restarts = may_restart.then(|| {
            let records = OpLog::new()?.as_fd().try_clone_to_owned()?;
            anyhow::Ok((own_context().random().max(1), records.into(), FileStore::start()?))
        });
        Ok(Holdings {
            directories: directories.iter().map(open).collect::<Result<_>>()?,
            for_restarts: for_restarts.transpose().context("cannot prepare for recovery")?,
        })
    }

    /// Goes on with what an earlier supervisor has saved.
    pub fn resume(&self) -> Result<()> {
        Ok(self.for_restarts.iter().try_for_each(|(_, _, store)| store.resume())?)
    }

    /// Passes all of it to a server that has had no order yet.
    pub fn pass_to(&self, server: &Child) {
        if let Some((id, records, store)) = &self.for_restarts {
            server.order(&Order::Restarts { id: *id }, &[records.as_fd(), store.as_fd()]);
        }
        self.directories.iter().for_each(|dir| server.order(&Order::Directory, &[dir.as_fd()]));
    }
}

/// A server's side.
#[derive(Default)]
pub struct Inheritance {
    id: u64,
    pub records: Option<Arc<dyn Records>>,
    store: Option<Arc<OwnedFd>>,
    directories: Vec<OwnedFd>,
}

impl Inheritance {
    pub fn add_restarts(&mut self, id: u64, files: Vec<OwnedFd>) -> Result<()> {
        let [records, store] = files.try_into().ok().context("the records are missing")?;
        let records = RecordTables::new(&OpLog::adopt(records)?);
        (self.id, self.records, self.store) =
            (id, Some(Arc::new(records) as _), Some(store.into()));
        Ok(())
    }

    pub fn add_directory(&mut self, files: Vec<OwnedFd>) {
        self.directories.extend(files);
    }

    /// Gives the file system its part.
    pub fn equip(&mut self, mount: &mut Mount) -> Result<()> {
        mount.id = self.id;
        for (dir, index) in self.directories.drain(..).zip(0..) {
            let store = self.store.clone().map(|socket| StoreClient::new(socket, index));
            mount.directories.push(wappa_backing::serve(dir, store)?);
        }
        Ok(())
    }
}
