//! Reads from `/proc` the command of a process that was already running when the tracker began.

use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use procfs::process::Process;
use wappa_provenance::event::{Action, Event, ProcessId, Seen};

use crate::filter::{Texts, encode_exec};

const MAX_ARGUMENT_BYTES: usize = 4096;

/// Adds the process's command to `out`, dated `at_ns`, if it still runs.
pub fn describe(process: ProcessId, at_ns: u64, out: &mut Vec<u8>) -> Option<()> {
    let running = Process::new(process.pid.try_into().ok()?).ok()?;
    // The accessors of `procfs` for these files want UTF-8, which arguments and names need not be.
    let read = |name| {
        let mut bytes = Vec::new();
        running.open_relative(name).ok()?.read_to_end(&mut bytes).ok().map(|_| bytes)
    };
    let mut texts = Texts {
        program: running.exe().ok()?.into_os_string().into_vec(),
        directory: running.cwd().ok()?.into_os_string().into_vec(),
        arguments: read("cmdline")?,
    };
    texts.arguments.truncate(MAX_ARGUMENT_BYTES);
    let (uid, name) = (running.uid().ok()?, read("comm")?);

    // Another start time means that the pid has been reused.
    (running.stat().ok()?.starttime == process.started).then(|| {
        let action = Action::Exec { streams: [None; 3], seen: Seen::Late };
        let (unix_ms, name) = (crate::unix_ms(at_ns), name.trim_ascii_end());
        encode_exec(&Event { at_ns, unix_ms, process, uid, name, action }, &texts, out);
    })
}
