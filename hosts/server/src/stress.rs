//! Constant syncing, so that the crashes which tests inject also hit commits and checkpoints.
//!
//! Only debug builds have this module. [`faults`] describes how a test asks for it.

use std::time::Duration;
use std::{io, thread};

use wappa::SyncLevel;
use wappa_oplog::faults;

use crate::server::Server;

const PAUSE: Duration = Duration::from_micros(100);

/// Starts the thread that syncs, if the test has asked for one.
pub fn start(server: &Server) -> io::Result<()> {
    let is_shadow = server.unfinished.as_ref().is_some_and(|it| it.is_shadow);
    if is_shadow || !(faults::asks_for("commit") || faults::asks_for("checkpoint")) {
        return Ok(());
    }
    let level = if faults::asks_for("commit") { SyncLevel::Durable } else { SyncLevel::Settled };
    let core = server.session.core.clone();
    let sync = move || {
        while core.sync(level).is_ok() {
            thread::sleep(PAUSE);
        }
    };
    thread::Builder::new().name("syncing".into()).spawn(sync).map(drop)
}
