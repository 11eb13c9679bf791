//! Sorts mount options into those of Linux, of the server and of the file system.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::fs::{major, minor, statvfs};
use rustix::mount::MountFlags;
use wappa::Options;
use wappa_os::{report, size};

const ATIME: MountFlags =
    MountFlags::NOATIME.union(MountFlags::RELATIME).union(MountFlags::STRICTATIME);

/// The option that sets each flag, and the one that clears it.
const FLAGS: [(&str, &str, MountFlags); 12] = [
    ("ro", "rw", MountFlags::RDONLY),
    ("nosuid", "suid", MountFlags::NOSUID),
    ("nodev", "dev", MountFlags::NODEV),
    ("noexec", "exec", MountFlags::NOEXEC),
    ("nosymfollow", "symfollow", MountFlags::NOSYMFOLLOW),
    ("sync", "async", MountFlags::SYNCHRONOUS),
    ("dirsync", "nodirsync", MountFlags::DIRSYNC),
    ("lazytime", "nolazytime", MountFlags::LAZYTIME),
    ("noatime", "atime", MountFlags::NOATIME),
    ("nodiratime", "diratime", MountFlags::NODIRATIME),
    ("relatime", "norelatime", MountFlags::RELATIME),
    ("strictatime", "nostrictatime", MountFlags::STRICTATIME),
];

/// Splits lists of options at the commas that are not within double quotes, as mount(8) does.
pub fn split_options(lists: &[String]) -> impl Iterator<Item = &str> {
    lists.iter().flat_map(|list| {
        let mut is_quoted = false;
        list.split(move |character| {
            is_quoted ^= character == '"';
            character == ',' && !is_quoted
        })
    })
}

/// What replaces a server that dies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standby {
    On,
    Off,
    /// Always the shadow first, which checks the dead server's calls.
    Shadow,
}

/// What followed `-o`.
#[derive(Debug)]
pub struct MountOptions {
    /// The flags that every Linux file system takes.
    pub flags: MountFlags,
    /// The flags whose opposites were given, such as `NOSUID` for `suid`.
    pub cleared: MountFlags,
    /// SELinux's options, such as `context=`, which are for the kernel on every host.
    pub labels: Vec<String>,
    /// `allow_other`: whether an ordinary user's FUSE mount is open to other users.
    pub allow_other: bool,
    /// `file_handles`: whether a FUSE mount has them even on a kernel where they break overlayfs.
    pub(crate) file_handles: bool,
    /// `write_through`: whether the kernel caches no writes to a FUSE mount.
    pub(crate) write_through: bool,
    /// `cache=SIZE`: how much a server's file system may cache.
    pub cache_bytes: Option<u64>,
    /// `standby=on|off|shadow`.
    pub(crate) standby: Option<Standby>,
    /// `deadline=SECONDS`: how long a server may hang before it is killed, or zero for no limit.
    pub(crate) deadline: Option<Duration>,
    /// `reports=DIR`: where recoveries are reported.
    pub(crate) reports: Option<PathBuf>,
    /// `host=direct`, with that host's own options.
    pub(crate) direct: Option<wappa_direct::Options>,
    /// The other options, which belong to the file system.
    pub own: Options,
}

impl MountOptions {
    /// Sorts lists of options that commas separate. Of two that conflict, the later counts.
    pub fn parse(lists: &[String]) -> Result<MountOptions> {
        let (mut flags, mut allow_other, mut cache_bytes) = (MountFlags::empty(), false, None);
        let (mut standby, mut deadline, mut reports, mut own) = (None, None, None, Vec::new());
        let (mut labels, mut file_handles, mut cleared) = (Vec::new(), false, MountFlags::empty());
        let mut write_through = false;
        let host = split_options(lists).filter(|option| option.starts_with("host=")).last();
        let is_direct = host == Some("host=direct");
        let mut direct = is_direct.then(wappa_direct::Options::default);
        for option in split_options(lists) {
            let known = FLAGS.iter().find(|(set, clear, _)| option == *set || option == *clear);
            if let Some(&(set, _, flag)) = known {
                if option == set && ATIME.contains(flag) {
                    flags.remove(ATIME);
                }
                flags.set(flag, option == set);
                cleared.set(flag, option != set);
                continue;
            }
            let bad = |advice: &str| anyhow!("bad mount option {option:?}: {advice}");
            match option.split_once('=').unwrap_or((option, "")) {
                // mount(8) takes these for any file system, and none changes what ours do.
                ("" | "defaults" | "silent" | "loud" | "mand" | "nomand", "") => {}
                ("iversion" | "noiversion" | "seclabel", "") => {}
                ("context" | "fscontext" | "defcontext" | "rootcontext", _) => {
                    labels.push(option.to_owned());
                }
                ("allow_other", "") => allow_other = true,
                ("file_handles", "") => file_handles = true,
                ("write_through", "") => write_through = true,
                ("cache", value) => cache_bytes = Some(size::parse(value).map_err(bad)?),
                ("standby", "on") => standby = Some(Standby::On),
                ("standby", "off") => standby = Some(Standby::Off),
                ("standby", "shadow") => standby = Some(Standby::Shadow),
                ("standby", _) => return Err(bad("give on, off or shadow")),
                ("deadline", value) => {
                    let is_sane = |&seconds: &f64| seconds == 0.0 || (0.1..1e6).contains(&seconds);
                    let seconds = value.parse().ok().filter(is_sane).map(Duration::from_secs_f64);
                    deadline = Some(seconds.ok_or_else(|| bad("give 0.1 seconds or more, or 0"))?);
                }
                ("reports", "") => return Err(bad("name a directory")),
                ("reports", dir) => reports = Some(dir.into()),
                ("host", "fuse" | "direct") => {}
                ("host", _) => return Err(bad("give fuse or direct")),
                (name, value) => match direct.as_mut().map(|direct| direct.set(name, value)) {
                    Some(Ok(true)) => {}
                    Some(Err(advice)) => return Err(bad(&advice)),
                    _ => own.push(option),
                },
            }
        }
        let own = Options::new(own.join(","));
        Ok(MountOptions {
            flags,
            cleared,
            labels,
            allow_other,
            file_handles,
            write_through,
            cache_bytes,
            standby,
            deadline,
            reports,
            direct,
            own,
        })
    }

    /// The first option that was given, of those that only a server takes.
    pub fn first_for_server(&self) -> Option<&'static str> {
        let given = [
            ("allow_other", self.allow_other),
            ("write_through", self.write_through),
            ("cache", self.cache_bytes.is_some()),
            ("standby=shadow", self.standby == Some(Standby::Shadow)),
            ("deadline", self.deadline.is_some()),
            ("reports", self.reports.is_some()),
            ("host", self.direct.is_some()),
        ];
        given.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
    }

    /// The options for the kernel host: the file system's own, and those that the host reads.
    pub fn for_kernel(&self) -> impl Iterator<Item = (&str, &str)> {
        let word = |standby| if standby == Standby::Off { "off" } else { "on" };
        self.own.iter().chain(self.standby.map(|standby| ("standby", word(standby))))
    }

    /// Adds `ro` for a device that is write-protected, and says so, as mount(8) does.
    pub fn adapt_to(&mut self, source: &Path) {
        let device = fs::metadata(source).ok().filter(|it| it.file_type().is_block_device());
        let flag = |number| {
            fs::read(format!("/sys/dev/block/{}:{}/ro", major(number), minor(number))).ok()
        };
        if !self.read_only() && device.and_then(|it| flag(it.rdev())).is_some_and(|it| it == b"1\n")
        {
            report::say(format!("{} is write-protected, mounting it read-only", source.display()));
            self.flags |= MountFlags::RDONLY;
        }
    }

    /// Adds the restrictions of the mounts that backing directories lie on, each unless its opposite
    /// was given. The mount is read-only if all of them are.
    pub fn inherit_from(&mut self, directories: &[PathBuf]) {
        // `statvfs` has the same values for these flags.
        let flags_of = |dir| statvfs(dir).map_or(0, |it| it.f_flag.bits() as u32);
        let flags = directories.iter().map(flags_of).map(MountFlags::from_bits_truncate);
        let limits = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        self.flags |= (flags.clone().collect::<MountFlags>() & limits) - self.cleared;
        self.flags |=
            flags.reduce(|a, b| a & b).unwrap_or(MountFlags::empty()) & MountFlags::RDONLY;
    }

    /// Adds `nosuid` and `nodev`, each unless its opposite was given.
    pub fn distrust(&mut self) {
        self.flags |= (MountFlags::NOSUID | MountFlags::NODEV) - self.cleared;
    }

    /// Whether nothing may be written.
    pub fn read_only(&self) -> bool {
        self.flags.contains(MountFlags::RDONLY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_sorted_and_the_last_counts() {
        let lists = ["ro,noatime,commit=3,,defaults", "rw,strictatime,cache=1M,nodev,odd"];
        let options = MountOptions::parse(&lists.map(String::from)).unwrap();
        assert_eq!(options.flags, MountFlags::STRICTATIME | MountFlags::NODEV);
        assert_eq!(options.cache_bytes, Some(1 << 20));
        assert_eq!(options.own, Options::new("commit=3,odd"));
    }

    #[test]
    fn a_quoted_comma_stays_in_its_option() {
        let label = r#"context="system_u:object_r:tmp_t:s0:c1,c2""#;
        let options = MountOptions::parse(&[format!("silent,{label},nosymfollow,odd")]).unwrap();
        assert_eq!((options.flags, options.labels), (MountFlags::NOSYMFOLLOW, vec![label.into()]));
        assert_eq!(options.own, Options::new("odd"));
    }
}
