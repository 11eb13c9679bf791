//! How the tools reach the supervisor of a mount.
//!
//! The supervisor listens on the abstract Unix socket `wappa/MAJOR:MINOR/RANDOM`, which a tool finds in
//! `/proc/net/unix`. The random part keeps others from taking the name first, and a tool trusts only a
//! peer that runs as the mount's owner.
//!
//! The supervisor sends each new connection its status, as lines of `key=value` and an empty line. Root
//! and the owner may then announce an unmount, or ask for an upgrade in a line of JSON, which is
//! answered with another. When the supervisor has released the image, it sends them a last line: `ok`,
//! or what went wrong.
//!
//! The socket and those tools' connections outlive a supervisor. A tool that it was greeting as it died
//! connects again.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, mem};

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::epoll;
use rustix::net::sockopt::socket_peercred;
use serde::{Deserialize, Serialize};
use wappa_oplog::{Held, Notes};
use wappa_os::process::own_context;
use wappa_os::{mount_table, report};

use crate::link::{DIED, readable};
use crate::succession::Phase;
use crate::supervisor::Supervisor;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// Running out of descriptors fails every `accept` at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);
const MAX_REQUEST_BYTES: u64 = 64 << 10;
const CONNECT_ATTEMPTS: usize = 5;
const NOTE_BYTES: u64 = 64;
const SUCCESS: &str = "ok";
const UNMOUNTING: &str = "unmounting\n";

fn name_prefix(device: &str) -> String {
    format!("wappa/{device}/")
}

/// A request to replace the server.
#[derive(Serialize, Deserialize)]
pub struct Upgrade {
    /// The absolute path of the server program.
    pub program: OsString,
    /// Which of its file systems, if it has several.
    pub name: Option<OsString>,
    /// How long the drain may take, and then the takeover.
    pub timeout: Duration,
}

/// An upgrade that succeeded.
#[derive(Serialize, Deserialize)]
pub struct Upgraded {
    /// When the pause began, by the monotonic clock.
    pub started_ns: u64,
    /// How long no request was served.
    pub pause_us: u64,
}

/// A tool's end of a connection.
pub struct Server {
    stream: BufReader<UnixStream>,
    status: String,
}

impl Server {
    /// Connects to the live server of `mount`, if it has one.
    pub fn of(mount: &mount_table::Entry) -> Result<Option<Server>> {
        // `procfs` fails on the whole list if any socket's name is not UTF-8.
        let sockets = fs::read("/proc/net/unix").context("cannot list the servers")?;
        let sockets = String::from_utf8_lossy(&sockets);
        let dir = mount.dir.display();
        let stuck = || anyhow!("the server of {dir} does not answer; `umount -f` cuts it off");
        let prefix = name_prefix(&mount.device);
        let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        let names = BTreeSet::from_iter(names.filter(|name| name.starts_with(&prefix)));
        for name in names.into_iter().flat_map(|name| [name; CONNECT_ATTEMPTS]) {
            let address = SocketAddr::from_abstract_name(name);
            let Ok(stream) = address.and_then(|it| UnixStream::connect_addr(&it)) else { continue };
            if Some(socket_peercred(&stream)?.uid.as_raw()) == mount.fuse_owner
                && let Some(server) = Server::greeted(stream).map_err(|_| stuck())?
            {
                return Ok(Some(server));
            }
        }
        Ok(None)
    }

    /// Reads the status. Returns `None` if the mount has ended, in which case the supervisor hangs up.
    fn greeted(stream: UnixStream) -> io::Result<Option<Server>> {
        stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let (mut stream, mut status) = (BufReader::new(stream), String::new());
        while !status.ends_with("\n\n") {
            match stream.read_line(&mut status) {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        stream.get_ref().set_read_timeout(None)?;
        Ok(Some(Server { stream, status }))
    }

    /// The status at the time of connecting, as lines of `key=value`.
    pub fn status(&self) -> &str {
        &self.status
    }

    /// The value of `key` in that status.
    pub fn field(&self, key: &str) -> Option<&str> {
        self.status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
    }

    /// Whether both lead to the same mount, whose supervisor may have changed in between.
    pub fn is_of_same_mount(&self, other: &Server) -> bool {
        let name =
            |it: &Server| Some(it.stream.get_ref().peer_addr().ok()?.as_abstract_name()?.to_vec());
        name(self) == name(other)
    }

    /// Asks for an upgrade, and waits for its outcome.
    pub fn upgrade(mut self, upgrade: &Upgrade) -> Result<Upgraded> {
        let mut line = serde_json::to_string(upgrade)? + "\n";
        // If the supervisor has hung up, the missing answer shows it.
        let _ = self.stream.get_ref().write_all(mem::take(&mut line).as_bytes());
        let _ = self.stream.read_line(&mut line);
        let answer = serde_json::from_str::<Result<Upgraded, String>>(&line);
        let user = rustix::process::geteuid();
        let may_ask = user.is_root() || socket_peercred(self.stream.get_ref())?.uid == user;
        let silence = match may_ask {
            true => "its supervisor died meanwhile; `wappa status` shows which version runs",
            false => "only root and the mount's owner may upgrade it",
        };
        answer.map_err(|_| anyhow!(silence))?.map_err(anyhow::Error::msg)
    }

    /// Has the supervisor kill a server that hangs, now and for as long as this connection lasts.
    /// An earlier release's supervisor hangs up instead, so [`wait`](Self::wait) needs another one.
    pub fn announce_unmount(&mut self) {
        let _ = self.stream.get_ref().write_all(UNMOUNTING.as_bytes());
        let _ = self.stream.read_line(&mut String::new());
    }

    /// Waits for the server to end, and fails unless it made everything durable.
    pub fn wait(mut self) -> Result<()> {
        let mut last = String::new();
        self.stream.read_to_string(&mut last)?;
        match last.trim_end() {
            SUCCESS => Ok(()),
            last if last.is_empty() || last.starts_with(DIED) => {
                bail!("the server died before its final sync; check the volume with `wappa fsck`")
            }
            failure => bail!("{failure}"),
        }
    }
}

/// The part of the supervisor's end that the next supervisor gets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Socket {
    socket: Held<UnixListener>,
    /// The trusted tools, by their descriptors.
    notes: Notes,
}

impl Socket {
    pub fn bind(device: &str) -> io::Result<Socket> {
        let name = format!("{}{:016x}", name_prefix(device), own_context().random());
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Socket { socket: socket.into(), notes: Notes::new(NOTE_BYTES)? })
    }
}

/// The supervisor's end. It is readable when a tool needs attention.
pub(crate) struct Listener {
    socket: UnixListener,
    notes: Notes,
    /// The tools that may ask for something, or be waiting for the last line.
    trusted: Vec<Tool>,
    /// An epoll instance for the socket and the connections.
    watcher: OwnedFd,
}

#[derive(Serialize, Deserialize)]
struct Tool {
    stream: Held<UnixStream>,
    is_unmounting: bool,
}

impl Tool {
    fn slot(&self) -> u64 {
        self.stream.as_raw_fd() as u64
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

impl Listener {
    pub fn new(Socket { socket, notes }: &Socket) -> io::Result<Listener> {
        let (socket, notes) = (socket.try_clone()?, notes.try_clone()?);
        let trusted: Vec<Tool> = notes.slots().filter_map(|slot| notes.get(slot)).collect();
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&watcher, &socket)?;
        trusted.iter().try_for_each(|tool| watch(&watcher, &tool.stream))?;
        Ok(Listener { socket, notes, trusted, watcher })
    }

    pub fn serve_tools(&mut self, supervisor: &mut Supervisor) {
        self.trusted.retain_mut(|tool| {
            let is_quiet =
                readable([tool.stream.as_fd()], Some(Duration::ZERO)).is_ok_and(|it| it == [false]);
            is_quiet || {
                // The next supervisor would not answer the request, so it has to hang up.
                self.notes.remove(tool.slot());
                answer(tool, supervisor).is_ok() && self.notes.put(tool.slot(), tool).is_ok()
            }
        });
        if supervisor.succession.phase == Phase::Retiring {
            return;
        }
        supervisor.is_being_unmounted = self.trusted.iter().any(|tool| tool.is_unmounting);
        match self.socket.accept().and_then(|(tool, _)| self.greet(tool, supervisor)) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                log::debug!("cannot answer a tool: {error}");
                std::thread::sleep(PAUSE_AFTER_ERROR);
            }
            _ => {}
        }
    }

    fn greet(&mut self, stream: UnixStream, supervisor: &mut Supervisor) -> io::Result<()> {
        let Some(status) = supervisor.status() else { return Ok(()) };
        supervisor.enter(Phase::Serving);
        stream.set_nonblocking(true)?;
        let (peer, text) = (socket_peercred(&stream)?.uid, format!("{status}\n"));
        if !peer.is_root() && peer != rustix::process::geteuid() {
            return (&stream).write_all(text.as_bytes());
        }
        let tool = Tool { stream: stream.into(), is_unmounting: false };
        watch(&self.watcher, &tool.stream)?;
        // If the next supervisor finds the connection, the tool must have its greeting.
        (&*tool.stream).write_all(text.as_bytes())?;
        self.notes.put(tool.slot(), &tool)?;
        self.trusted.push(tool);
        Ok(())
    }

    /// Sends the last line. The connections stay open until the process is gone.
    pub fn finish(self, outcome: &Result<()>) {
        let line = match outcome {
            Ok(()) => SUCCESS.to_owned(),
            Err(error) => report::one_line(&format!("{error:#}")),
        };
        for Tool { stream, .. } in self.trusted {
            // A tool that has left needs no answer.
            let _ = writeln!(&*stream, "{line}");
            mem::forget(stream);
        }
    }
}

fn watch(watcher: &OwnedFd, source: impl AsFd) -> io::Result<()> {
    Ok(epoll::add(watcher, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

/// Answers one request. Fails if the tool has hung up, or has sent only a part of the request.
fn answer(tool: &mut Tool, supervisor: &mut Supervisor) -> Result<()> {
    let (mut stream, mut line) = (&*tool.stream, String::new());
    BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
    if line == UNMOUNTING {
        (tool.is_unmounting, supervisor.is_being_unmounted) = (true, true);
        supervisor.watch();
        return Ok(stream.write_all(b"\n")?);
    }
    let outcome =
        supervisor.upgrade(&serde_json::from_str(&line)?).map_err(|error| format!("{error:#}"));
    if let Err(why) = &outcome {
        log::warn!("not upgraded: {why}");
    }
    Ok(stream.write_all((serde_json::to_string(&outcome)? + "\n").as_bytes())?)
}
