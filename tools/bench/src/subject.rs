//! The file systems that can be measured, and how each is formatted.

use anyhow::Result;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::device::Device;
use crate::options::Host;
use crate::program;

/// Below this size, mke2fs would give ext4 a smaller journal than it has on any real disk.
const SMALL_DEVICE_BYTES: u64 = 16 << 30;

#[derive(Debug, PartialEq)]
pub struct Subject {
    pub name: &'static str,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// With these mount options.
    Ext4(&'static str),
    Xfs,
    Btrfs,
    Tmpfs,
    /// A FUSE server that keeps only names.
    Null,
    Fuse2fs,
    /// Over ext4.
    Bindfs,
    /// Over ext4, with an empty lower layer.
    Overlayfs,
    /// libfuse's example, over ext4.
    PassthroughHp,
    /// Over ext4.
    Dirfs,
    FuseZip,
    Zipfs,
    Rclone,
    Objectfs,
    /// By this name, and with these mount options.
    Wappafs(&'static str, &'static str),
}

/// Where a subject's files come from. A workload runs on the subjects of one source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The workload writes them.
    Disk,
    Archive,
    Bucket,
}

pub const ORDERED: &str = "data=ordered";
pub const NO_STANDBY: &str = "standby=off";
const SHADOW_STANDBY: &str = "standby=shadow";
const WRITE_THROUGH: &str = "write_through";
/// With `--host fuse`, the workloads then use a direct mount without `wappa run`.
const DIRECT_MOUNT: &str = "host=direct";
const DEDICATED: &str = "wappafs-dedicated";
const ROUND_ROBIN: &str = "wappafs-round-robin";

pub static ALL: &[Subject] = &[
    Subject { name: "ext4", kind: Kind::Ext4(ORDERED) },
    Subject { name: "ext4-again", kind: Kind::Ext4(ORDERED) },
    Subject { name: "ext4-journal", kind: Kind::Ext4("data=journal") },
    Subject { name: "xfs", kind: Kind::Xfs },
    Subject { name: "btrfs", kind: Kind::Btrfs },
    Subject { name: "tmpfs", kind: Kind::Tmpfs },
    Subject { name: "null", kind: Kind::Null },
    Subject { name: "fuse2fs", kind: Kind::Fuse2fs },
    Subject { name: "bindfs", kind: Kind::Bindfs },
    Subject { name: "overlayfs", kind: Kind::Overlayfs },
    Subject { name: "passthrough_hp", kind: Kind::PassthroughHp },
    Subject { name: "dirfs", kind: Kind::Dirfs },
    Subject { name: "fuse-zip", kind: Kind::FuseZip },
    Subject { name: "zipfs", kind: Kind::Zipfs },
    Subject { name: "rclone", kind: Kind::Rclone },
    Subject { name: "objectfs", kind: Kind::Objectfs },
    Subject { name: "wappafs", kind: Kind::Wappafs("wappafs", "") },
    Subject { name: "wappafs-cow", kind: Kind::Wappafs("wappafs", "data=cow") },
    Subject { name: "wappafs-prov", kind: Kind::Wappafs("wappafs-prov", "") },
    Subject { name: "wappafs-through", kind: Kind::Wappafs("wappafs", WRITE_THROUGH) },
    Subject { name: "wappafs-direct", kind: Kind::Wappafs("wappafs", DIRECT_MOUNT) },
    Subject { name: "wappafs-alone", kind: Kind::Wappafs("wappafs", NO_STANDBY) },
    Subject { name: "wappafs-shadow", kind: Kind::Wappafs("wappafs", SHADOW_STANDBY) },
    Subject { name: DEDICATED, kind: Kind::Wappafs("wappafs", "") },
    Subject { name: ROUND_ROBIN, kind: Kind::Wappafs("wappafs", "") },
];

impl Subject {
    pub fn source(&self) -> Source {
        match self.kind {
            Kind::FuseZip | Kind::Zipfs => Source::Archive,
            Kind::Rclone | Kind::Objectfs => Source::Bucket,
            _ => Source::Disk,
        }
    }

    /// Whether the device holds an ext4, in which the subject has its directory, archive or spool.
    pub fn is_stacked(&self) -> bool {
        use Kind::{Bindfs, Dirfs, Overlayfs, PassthroughHp};
        matches!(self.kind, Bindfs | Overlayfs | PassthroughHp | Dirfs)
            || self.source() != Source::Disk
    }

    /// Whether it keeps its files only while it is mounted.
    pub fn is_volatile(&self) -> bool {
        matches!(self.kind, Kind::Tmpfs | Kind::Null)
    }

    /// Its file system's name, if it is one of Wappa's.
    pub fn file_system(&self) -> Option<&'static str> {
        match self.kind {
            Kind::Wappafs(name, _) => Some(name),
            Kind::Dirfs | Kind::Zipfs | Kind::Objectfs => Some(self.name),
            _ => None,
        }
    }

    /// Its crate in Wappa's source tree, if it is not built in.
    pub fn example(&self) -> Option<&'static str> {
        match self.kind {
            Kind::Zipfs => Some("examples/zipfs"),
            Kind::Objectfs => Some("examples/objectfs"),
            _ => None,
        }
    }

    /// The Debian package that the guest lacks for it.
    pub fn package(&self) -> Option<&'static str> {
        (self.kind == Kind::FuseZip).then_some("fuse-zip")
    }

    pub fn suits(&self, host: Host) -> bool {
        let has_server =
            matches!(self.kind, Kind::Wappafs(_, SHADOW_STANDBY | WRITE_THROUGH | DIRECT_MOUNT));
        let uses_fuse = has_server
            || self.source() == Source::Bucket
            || matches!(self.kind, Kind::Null | Kind::Fuse2fs | Kind::Bindfs | Kind::PassthroughHp);
        match host {
            Host::Direct => self.source() == Source::Disk,
            _ if self.workers_for(1).is_some() => false,
            Host::Fuse => true,
            Host::Kernel | Host::None => !uses_fuse,
        }
    }

    /// The fixed number of workers for this many clients, if the subject runs without the load manager.
    pub fn workers_for(&self, clients: u64) -> Option<u64> {
        match self.name {
            DEDICATED => Some(clients),
            ROUND_ROBIN => Some(clients.div_ceil(2)),
            _ => None,
        }
    }

    /// Whether it runs on its source's workloads when the user names no subject.
    pub fn is_usual(&self, host: Host) -> bool {
        match self.kind {
            Kind::Fuse2fs | Kind::Bindfs => host == Host::Fuse && self.check_installed().is_ok(),
            _ => matches!(self.name, "ext4" | "wappafs") || self.source() != Source::Disk,
        }
    }

    pub fn check_installed(&self) -> Result<()> {
        let programs: &[&str] = match self.kind {
            Kind::Ext4(_) | Kind::Overlayfs | Kind::Dirfs | Kind::Zipfs | Kind::Objectfs => {
                &["mkfs.ext4"]
            }
            Kind::Xfs => &["mkfs.xfs"],
            Kind::Btrfs => &["mkfs.btrfs"],
            Kind::Fuse2fs | Kind::Bindfs | Kind::PassthroughHp | Kind::FuseZip | Kind::Rclone => {
                &["mkfs.ext4", self.name]
            }
            Kind::Tmpfs | Kind::Null | Kind::Wappafs(..) => &[],
        };
        programs.iter().try_for_each(|name| program::find(name).map(drop))
    }

    /// Makes an empty volume. Nothing is discarded, which would take the pages of a RAM disk or the
    /// blocks of a loop file away, and nothing is left to be initialised after mounting.
    pub fn format(&self, device: &Device) -> Result<()> {
        let (mut mkfs, mut options) = match self.kind {
            Kind::Tmpfs | Kind::Null => return Ok(()),
            Kind::Wappafs(..) => (program::wappa()?, "mkfs --force".to_owned()),
            Kind::Xfs => (program::command("mkfs.xfs")?, "-q -f -K".to_owned()),
            Kind::Btrfs => (program::command("mkfs.btrfs")?, "-q -f -K".to_owned()),
            _ => (
                program::command("mkfs.ext4")?,
                // Only recovery reads a journal's old bytes, so it need not be zeroed.
                "-q -F -b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=1".to_owned(),
            ),
        };
        let is_ext4 = matches!(self.kind, Kind::Ext4(_) | Kind::Fuse2fs) || self.is_stacked();
        if is_ext4 && device.bytes() < SMALL_DEVICE_BYTES {
            options += " -T default -J size=128";
        }
        program::run(mkfs.args(options.split(' ')).arg(device.path())).map(drop)
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.name.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for &'static Subject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        ALL.iter().find(|it| it.name == name).ok_or_else(|| de::Error::custom("no such subject"))
    }
}
