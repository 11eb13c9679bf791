//! Clients that are processes of their own, and start together.
//!
//! A client prepares, prints an empty line, and waits for the end of its input, which is one pipe
//! for all of them. Then it works, and prints how many operations it made.

use std::io::{self, PipeWriter, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{clients, shifting};
use crate::job::Job;

/// What one client does, in its working directory.
#[derive(Serialize, Deserialize)]
pub enum ClientTask {
    Transfer(clients::Transfer),
    Reads(shifting::Reads),
}

impl ClientTask {
    pub fn run(self) -> Result<()> {
        let operations = match self {
            ClientTask::Transfer(transfer) => transfer.run()?,
            ClientTask::Reads(reads) => reads.run()?,
        };
        Ok(write!(io::stdout(), "{operations}")?)
    }
}

/// In a client: reports that it is prepared, and waits for the start.
pub fn await_start() -> Result<()> {
    writeln!(io::stdout())?;
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

pub struct ClientGroup {
    clients: Vec<Child>,
    gate: Option<PipeWriter>,
}

impl ClientGroup {
    /// Starts the clients, and returns when all are prepared. They have the preloaded library if this
    /// process has.
    pub fn prepare(dir: &Path, tasks: impl IntoIterator<Item = ClientTask>) -> Result<ClientGroup> {
        let (waiting, gate) = io::pipe()?;
        let mut group = ClientGroup { clients: Vec::new(), gate: Some(gate) };
        for task in tasks {
            let mut command = Command::new(env::current_exe()?);
            command.arg("bench").arg(Job::Client(task).argument()?).current_dir(dir);
            group.clients.push(command.stdin(waiting.try_clone()?).stdout(Stdio::piped()).spawn()?);
        }
        for output in group.clients.iter_mut().flat_map(|client| &mut client.stdout) {
            output.read_exact(&mut [0]).context("a client could not prepare")?;
        }
        Ok(group)
    }

    /// Lets them work until all have ended, and returns the sum of their operations.
    pub fn run(mut self) -> Result<u64> {
        self.gate = None;
        let finish = |client: Child| {
            let output = client.wait_with_output()?;
            ensure!(output.status.success(), "a client failed ({})", output.status);
            Ok(str::from_utf8(&output.stdout)?.parse::<u64>()?)
        };
        iter::from_fn(|| self.clients.pop()).map(finish).sum()
    }
}

impl Drop for ClientGroup {
    fn drop(&mut self) {
        // None is left, unless something failed.
        for client in &mut self.clients {
            let _ = client.kill().and_then(|()| client.wait());
        }
    }
}
