//! Seccomp, Landlock and security modules do not see direct calls. So a process gets the direct path
//! only if none of them confines it more than the server.

use std::{fs, io};

use rustix::process::{getegid, geteuid};
use wappa::Caller;

/// What `/proc` tells of that.
#[derive(Clone, Default)]
pub struct Confinement {
    filters: u32,
    /// An ordinary process has to set this before it can take Landlock's rules.
    has_no_new_privs: bool,
    label: String,
    cgroup: String,
}

impl Confinement {
    pub fn of(pid: u32) -> io::Result<Confinement> {
        let read = |file| {
            fs::read(format!("/proc/{pid}/{file}"))
                .map(|it| String::from_utf8_lossy(&it).into_owned())
        };
        let status = read("status")?;
        let number =
            |key| status.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok());
        let filters = number("Seccomp_filters:").unwrap_or(0);
        Ok(Confinement {
            filters,
            has_no_new_privs: number("NoNewPrivs:") != Some(0),
            // With no security module the read fails.
            label: read("attr/current").unwrap_or_default(),
            cgroup: if filters > 0 { read("cgroup")? } else { String::new() },
        })
    }

    /// Fails if the caller is more confined than this. Only the listener's own user and group can have
    /// the [proof](wappa_ring::handshake::Address::proof).
    pub fn check(&self, caller: Caller, has_proof: bool) -> io::Result<()> {
        let is_owner = (caller.uid, caller.gid) == (geteuid().as_raw(), getegid().as_raw());
        match self.excess(&Confinement::of(caller.pid)?, is_owner, has_proof) {
            Some(what) => Err(io::Error::other(format!("it may be confined by {what}"))),
            None => Ok(()),
        }
    }

    fn excess(&self, other: &Confinement, is_owner: bool, has_proof: bool) -> Option<&'static str> {
        // Filters cannot be compared. The same count in the same cgroup means a shared container.
        if other.filters > 0 && (other.filters, &other.cgroup) != (self.filters, &self.cgroup) {
            Some("seccomp")
        } else if !has_proof && (is_owner || other.has_no_new_privs) {
            Some("Landlock")
        } else if other.label != self.label && !is_unconfined(&other.label) {
            Some("a security module")
        } else {
            None
        }
    }
}

/// By AppArmor's label, or SELinux's.
fn is_unconfined(label: &str) -> bool {
    label.trim_end() == "unconfined" || label.split(':').nth(2) == Some("unconfined_t")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_server_shares_may_confine_a_client() {
        let free = Confinement::default();
        let filtered =
            |filters, cgroup: &str| Confinement { filters, cgroup: cgroup.into(), ..free.clone() };
        let labelled = |label: &str| Confinement { label: label.into(), ..free.clone() };
        let container = filtered(1, "/a");
        for (server, client, expected) in [
            (&container, free.clone(), None),
            (&container, filtered(1, "/a"), None),
            (&container, filtered(2, "/a"), Some("seccomp")),
            (&container, filtered(1, "/b"), Some("seccomp")),
            (&free, container.clone(), Some("seccomp")),
            (&free, labelled("unconfined\n"), None),
            (&free, labelled("unconfined_u:unconfined_r:unconfined_t:s0"), None),
            (&free, labelled("unconfined_u:system_r:httpd_t:s0"), Some("a security module")),
            (&free, labelled("/opt/unconfined (enforce)\n"), Some("a security module")),
            (&labelled("docker (enforce)"), labelled("docker (enforce)"), None),
        ] {
            assert_eq!(server.excess(&client, true, true), expected, "{}", client.label);
        }
        let restricted = Confinement { has_no_new_privs: true, ..free.clone() };
        assert_eq!(free.excess(&restricted, true, true), None);
        assert_eq!(free.excess(&free, false, false), None);
        assert_eq!(free.excess(&free, true, false), Some("Landlock"));
        assert_eq!(free.excess(&restricted, false, false), Some("Landlock"));
    }
}
