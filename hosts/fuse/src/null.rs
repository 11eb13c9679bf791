//! A server that does next to nothing, to measure what FUSE itself costs.
//!
//! It agrees with the kernel on what a file system with a disk would, and so gets the same requests. It
//! remembers only which names exist, and answers from one thread.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno as Os;
use wappa::{Config, Errno, Features, Result};

use crate::MountRequest;
use crate::abi::{Attr, AttrOut, CreateIn, EntryOut, InHeader, OpenOut};
use crate::calls::{Kind, op};
use crate::connection::{BUFFER_BYTES, mount};
use crate::pool::POLL_TIME;
use crate::reply::{Answer, Reply};
use crate::request::{self, Body};

const LIFETIME_SECONDS: u64 = 24 * 60 * 60;

/// Directories have odd numbers, as the root has, and files even ones.
#[derive(Default)]
struct Names {
    inodes: HashMap<(u64, Vec<u8>), u64>,
    made: u64,
}

/// Mounts on `dir`, and serves until that is unmounted. Empty files can be made, examined, renamed and
/// removed there, but not listed.
pub fn serve_null(dir: &Path) -> anyhow::Result<()> {
    let mut config = Config::default();
    config.features = Features::XATTRS | Features::EXPORT;
    let (device, _) = mount(&MountRequest::new("null", Path::new("none"), dir), &config)?;
    let (mut names, mut buffer) = (Names::default(), vec![0; BUFFER_BYTES]);
    let mut answer = Answer::with_capacity(BUFFER_BYTES);
    loop {
        let len = match next_request(&device, &mut buffer) {
            Err(Os::NODEV | Os::CONNABORTED) => return Ok(()),
            len => len?,
        };
        if let Some((header, body)) = request::parse(&buffer[..len])
            && !op::is(header.opcode, Kind::Silent)
        {
            let outcome = names.serve(&header, body, &mut answer);
            let body = answer.finish();
            Reply::new(&device, header.unique).send(outcome.map(|()| body));
        }
    }
}

fn next_request(device: &OwnedFd, buffer: &mut [u8]) -> Result<usize, Os> {
    let started = Instant::now();
    loop {
        match rustix::io::read(device, &mut *buffer) {
            Err(Os::AGAIN | Os::INTR | Os::NOENT) => {}
            outcome => return outcome,
        }
        if started.elapsed() > POLL_TIME {
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(device, PollFlags::IN)], None))?;
        }
    }
}

fn attr(ino: u64) -> Attr {
    let mode = if ino % 2 == 1 { libc::S_IFDIR | 0o755 } else { libc::S_IFREG | 0o644 };
    Attr { ino, mode, nlink: 1, ..Attr::default() }
}

/// Number zero stands for a name that does not exist.
fn entry(nodeid: u64) -> EntryOut {
    let (entry_valid, attr_valid) = (LIFETIME_SECONDS, LIFETIME_SECONDS);
    EntryOut { nodeid, entry_valid, attr_valid, attr: attr(nodeid), ..EntryOut::default() }
}

impl Names {
    fn serve(&mut self, header: &InHeader, mut body: Body, out: &mut Answer) -> Result<()> {
        let ino = header.nodeid;
        match header.opcode {
            op::LOOKUP => {
                out.put(&entry(self.inodes.get(&(ino, body.string()?.into())).map_or(0, |it| *it)))
            }
            op::GETATTR | op::SETATTR => out.put(&AttrOut {
                attr_valid: LIFETIME_SECONDS,
                attr: attr(ino),
                ..AttrOut::default()
            }),
            op::MKDIR => {
                let _mode_and_umask: [u32; 2] = body.take()?;
                out.put(&self.make(ino, body.string()?, true))
            }
            op::CREATE => {
                body.take::<CreateIn>()?;
                out.put(&self.make(ino, body.string()?, false))?;
                out.put(&OpenOut::default())
            }
            op::RENAME => {
                let to_dir = body.take()?;
                let moved = self.take(ino, body.string()?)?;
                self.inodes.insert((to_dir, body.string()?.into()), moved);
                Ok(())
            }
            op::UNLINK => self.take(ino, body.string()?).map(drop),
            op::GETXATTR => Err(Errno::ENODATA),
            op::RELEASE => Ok(()),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn make(&mut self, dir: u64, name: &[u8], is_dir: bool) -> EntryOut {
        self.made += 1;
        let ino = 2 * self.made + u64::from(is_dir);
        self.inodes.insert((dir, name.into()), ino);
        entry(ino)
    }

    fn take(&mut self, dir: u64, name: &[u8]) -> Result<u64> {
        self.inodes.remove(&(dir, name.into())).ok_or(Errno::ENOENT)
    }
}
