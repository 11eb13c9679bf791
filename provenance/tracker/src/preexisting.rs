//! Reads from `/proc` the command of a process that was already running when the tracker began.

use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use wappa_provenance::event::{Action, Event, ProcessId, Seen};

use crate::filter::{Texts, encode_exec};

const MAX_ARGUMENT_BYTES: usize = 4096;

/// Adds the process's command to `out`, dated `at_ns`, if it still runs.
pub fn describe(process: ProcessId, at_ns: u64, out: &mut Vec<u8>) -> Option<()> {
    let path = |name| format!("/proc/{}/{name}", process.pid);
    let link = |name| fs::read_link(path(name)).ok().map(|it| it.into_os_string().into_vec());
    let mut texts = Texts {
        program: link("exe")?,
        directory: link("cwd")?,
        arguments: fs::read(path("cmdline")).ok()?,
    };
    texts.arguments.truncate(MAX_ARGUMENT_BYTES);
    let (uid, name) = (fs::metadata(path("")).ok()?.uid(), fs::read(path("comm")).ok()?);

    // Read the start time last. If it matches, the pid was not reused while the above was read.
    let stat = fs::read(path("stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let started = str::from_utf8(after_name).ok()?.split(' ').nth(20)?.parse();
    (started == Ok(process.started)).then(|| {
        let action = Action::Exec { streams: [None; 3], seen: Seen::Late };
        let (unix_ms, name) = (crate::unix_ms(at_ns), name.trim_ascii_end());
        encode_exec(&Event { at_ns, unix_ms, process, uid, name, action }, &texts, out);
    })
}
