//! Who is at the other end of a socket, as the kernel tells it.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use wappa::Caller;

pub const MAX_GROUPS: usize = 1024;
/// From Linux 6.5 on.
const SO_PEERPIDFD: libc::c_int = 77;
/// From Linux 6.16 on.
const SO_PASSRIGHTS: libc::c_int = 83;

#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    /// Its capabilities count for nothing here: what the permissions refuse is declined.
    pub caller: Caller,
    pub groups: Vec<u32>,
    /// False if it has a read-only view of the mount.
    pub may_write: bool,
}

impl Peer {
    /// Fails for a process that sees the mount with this number under other ids, or not at all, and
    /// for one that fails `check`.
    pub fn of(
        socket: &OwnedFd,
        device: &str,
        check: impl FnOnce(Caller) -> io::Result<()>,
    ) -> io::Result<Peer> {
        let (mut ids, mut groups) = ([0; 3], [0; MAX_GROUPS]);
        option(socket, libc::SO_PEERCRED, &mut ids)?;
        let ([pid, uid, gid], count) = (ids, option(socket, libc::SO_PEERGROUPS, &mut groups)?);
        let users = |process: &str| fs::read_link(format!("/proc/{process}/ns/user"));
        if users(&pid.to_string())? != users("self")? {
            return Err(io::Error::other("it is in another user namespace"));
        }
        let caller = Caller::new(uid, gid, pid);
        check(caller)?;
        let mounts = fs::read(format!("/proc/{pid}/mountinfo"))?;
        let may_write =
            may_write(&String::from_utf8_lossy(&mounts), device).filter(|_| is_alive(socket));
        let may_write = may_write.ok_or_else(|| io::Error::other("it has no plain view"))?;
        Ok(Peer { caller, groups: groups[..count].into(), may_write })
    }
}

/// Nobody knows through which of its mounts of the device a client came, so the strictest counts.
/// A mount within one hides files that the server would find.
fn may_write(mountinfo: &str, device: &str) -> Option<bool> {
    let (mut views, mut parents, mut options) = (Vec::new(), Vec::new(), Vec::new());
    for fields in mountinfo.lines().map(|line| Vec::from_iter(line.split(' '))) {
        let [id, parent, number, _, _, of_mount, .., of_volume] = fields[..] else { return None };
        parents.push(parent);
        if number == device {
            views.push(id);
            options.extend(of_mount.split(',').chain(of_volume.split(',')));
        }
    }
    let is_plain = !options.contains(&"idmapped") && !parents.iter().any(|it| views.contains(it));
    (!views.is_empty() && is_plain).then(|| !options.contains(&"ro"))
}

/// Reads a socket's option, and returns how many words it has. `rustix` knows few of these.
#[expect(unsafe_code)]
fn option(socket: &OwnedFd, name: libc::c_int, words: &mut [u32]) -> io::Result<usize> {
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(words) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and any bits are numbers.
    match unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, name, words.as_mut_ptr().cast(), &mut len)
    } {
        0 => Ok(len as usize / size_of::<u32>()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether the process that connected still has its id, so that `/proc` has told of no other.
#[expect(unsafe_code)]
fn is_alive(socket: &OwnedFd) -> bool {
    let mut fd = [0];
    option(socket, SO_PEERPIDFD, &mut fd).is_ok_and(|_| {
        // SAFETY: the kernel has just made it for us.
        let process = unsafe { OwnedFd::from_raw_fd(fd[0].cast_signed()) };
        poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    })
}

/// Keeps peers from sending descriptors, whose closing could take as long as they like. A listener
/// passes that on.
#[expect(unsafe_code)]
pub fn refuse_descriptors(socket: &OwnedFd) {
    let (fd, off) = (socket.as_raw_fd(), 0u32);
    // SAFETY: the kernel reads the four bytes of `off`.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, SO_PASSRIGHTS, (&raw const off).cast(), 4) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strictest_view_counts() {
        let line = |device, of_mount, of_volume| {
            format!(
                "36 35 {device} / /a\\040b {of_mount} shared:1 - fuse.x x {of_volume},user_id=0\n"
            )
        };
        let plain = line("0:7", "rw,noatime", "rw") + &line("0:70", "ro", "ro");
        assert_eq!(may_write(&plain, "0:7"), Some(true));
        assert_eq!(may_write(&plain, "0:8"), None);
        let covered = plain.clone() + "40 36 0:9 / /a/secret ro - tmpfs x ro\n";
        assert_eq!(may_write(&covered, "0:7"), None);
        for (of_mount, of_volume, expected) in
            [("ro", "rw", Some(false)), ("rw", "ro", Some(false)), ("rw,idmapped", "rw", None)]
        {
            assert_eq!(may_write(&(line("0:7", of_mount, of_volume) + &plain), "0:7"), expected);
        }
    }
}
