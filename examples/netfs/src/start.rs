//! Beginning a session, and taking one over from an earlier version.

use alloc::{collections::BTreeSet, format, string::String, sync::Arc, vec::Vec};
use core::net::SocketAddr;
use core::num::NonZeroU16;
use core::time::Duration;

use serde::{Deserialize, Serialize};
use wappa::worker::{Bell, Worker};
use wappa::{Config, Errno, Failure, Features, Ino, Mount, State};

use crate::NetFs;
use crate::channel::{Channel, KEY_REJECTED, Key, OLD_VERSION};
use crate::link::{self, Link, Session};
use crate::wire::Hello;

const DEFAULT_TIMEOUT_SECONDS: u16 = 15;

/// Those of the exported file system's features that work through the network.
const FORWARDED: Features = Features::XATTRS
    .union(Features::INODE_FLAGS)
    .union(Features::WHITEOUT)
    .union(Features::ACCESS)
    .union(Features::EXPORT);

/// The state that an upgrade passes on. Open files, locks and references are not in it, since the
/// server keeps them.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub session: Session,
    pub config: Config,
    pub locked: Vec<Ino>,
}

impl State for Saved {
    const NAME: &str = "netfs";
    // Version 1 had no key, and could not reach this session's server.
    const VERSION: u32 = 2;
}

impl NetFs {
    pub(crate) fn begin(mount: &Mount) -> Result<NetFs, Failure> {
        let (server, (timeout, lifetime)) = (address(&mount.source)?, durations(mount)?);
        let (key, hello) = (key(mount)?, Hello::Begin { read_only: mount.read_only });
        let (channel, id, exported) = link::connect(&server, &key, &hello, timeout)
            .map_err(|errno| explain(errno, &server))?;
        let config =
            configure(&exported, lifetime).ok_or_else(|| explain(Errno::EPROTO, &server))?;
        let session = Session { server, id, timeout, last_number: 0 };
        NetFs::resume(mount, key, Saved { session, config, locked: Vec::new() }, Some(channel))
    }

    /// Builds the file system for a session that exists. After an upgrade there is no `channel`,
    /// and the first call or heartbeat connects. Until then the server knows nothing of the new
    /// version, so an upgrade that is abandoned has no effect on it.
    pub(crate) fn resume(
        mount: &Mount,
        key: Key,
        Saved { session, config, locked }: Saved,
        channel: Option<Channel>,
    ) -> Result<NetFs, Failure> {
        let link = Arc::new(Link::new(mount, key, session, channel));
        let for_worker = link.clone();
        let spawn =
            || Worker::spawn("netfs", &Bell::default(), move || Some(for_worker.heartbeat()));
        let heartbeat = mount.background.then(spawn).transpose()?.into();
        let mut files = BTreeSet::new();
        files.extend(locked);
        Ok(NetFs { link, config, options: mount.options.clone(), locked: files.into(), heartbeat })
    }
}

#[inline(never)]
fn address(source: &[u8]) -> Result<SocketAddr, Failure> {
    let text = String::from_utf8_lossy(source);
    text.parse().map_err(|_| {
        let message = format!("{text:?} is not an address; give one like 127.0.0.1:7450");
        Failure::new(Errno::EINVAL, message)
    })
}

#[inline(never)]
pub fn key(mount: &Mount) -> Result<Key, Failure> {
    Key::parse(&mount.key).ok_or_else(|| {
        let message = if mount.key.is_empty() {
            "netfs needs the server's key; mount with -o keyfile=FILE, a copy of the file that \
             netfs-export names when it starts"
        } else {
            "the key file does not hold 64 hexadecimal digits; copy the server's again"
        };
        Failure::new(Errno::EINVAL, message)
    })
}

/// Parses the options `timeout` and `lifetime`. The latter is how long the host may cache names and
/// attributes.
#[inline(never)]
fn durations(mount: &Mount) -> Result<(Duration, Duration), Failure> {
    let timeout = mount.options.parse("timeout", "a number of seconds from 1 to 65535")?;
    let timeout = timeout.map_or(DEFAULT_TIMEOUT_SECONDS, NonZeroU16::get);
    let lifetime: Option<u32> = mount.options.parse("lifetime", "a number of milliseconds")?;
    Ok((Duration::from_secs(timeout.into()), Duration::from_millis(lifetime.unwrap_or(0).into())))
}

fn configure(exported: &Config, lifetime: Duration) -> Option<Config> {
    let mut config = Config::default();
    // With `FLUSH`, a file's cached data has reached the server when `close` returns.
    config.features =
        exported.features & FORWARDED | Features::FLUSH | Features::LOCKS | Features::FLOCK;
    (config.entry_lifetime, config.attr_lifetime) = (Some(lifetime), Some(lifetime));
    config.max_file_bytes = config.max_file_bytes.min(exported.max_file_bytes);
    config.magic = u32::from_be_bytes(*b"WNET");
    config.block_bytes = exported.block_bytes;
    [512, 1024, 2048, 4096].contains(&config.block_bytes).then_some(config)
}

fn explain(errno: Errno, server: &SocketAddr) -> Failure {
    let message = match errno {
        Errno::EROFS => format!("{server} exports for reading only; mount with `-o ro`"),
        Errno::EBUSY => format!("{server} has too many clients; unmount one"),
        KEY_REJECTED => {
            format!("{server} has another key; copy its key file, or check the address")
        }
        OLD_VERSION => format!("{server} is an old netfs server, which has no key; upgrade it"),
        Errno::EPROTO | Errno::EOPNOTSUPP => {
            format!("{server} is not a netfs server of this version; check the address")
        }
        _ => format!("no answer from {server}: {errno}; check that netfs-export listens there"),
    };
    Failure::new(errno, message)
}
