//! The one declaration from which hosts and tools learn of a file system.

use alloc::{boxed::Box, format};

use crate::abilities::Abilities;
#[cfg(not(target_os = "none"))]
use crate::{Check, Fact, Format, Grow, Grown, Ino, Report};
use crate::{Context, Errno, Failure, FileSystem, Mount, Options, Takeover};

type Init = fn(&Context, &Mount) -> Result<Box<dyn FileSystem>, Failure>;
type TakeOver = fn(&Context, &Mount, &Takeover) -> Result<Box<dyn FileSystem>, Failure>;

/// Options from ordinary lines of fstab that any file system may ignore.
const CUSTOMARY_OPTIONS: [(&str, &str); 17] = [
    // mount(8) passes these to any file system.
    ("silent", ""),
    ("loud", ""),
    ("iversion", ""),
    ("noiversion", ""),
    // These are ext4's defaults, and `errors=remount-ro` is Debian's.
    ("acl", ""),
    ("user_xattr", ""),
    ("errors", "remount-ro"),
    ("barrier", ""),
    ("barrier", "1"),
    ("delalloc", ""),
    ("auto_da_alloc", ""),
    ("journal_checksum", ""),
    ("nodiscard", ""),
    ("noquota", ""),
    ("nogrpid", ""),
    ("sysvgroups", ""),
    ("dax", "never"),
];

impl Options {
    /// Whether any file system may ignore this name and value.
    #[doc(hidden)]
    pub fn is_customary(option: (&str, &str)) -> bool {
        CUSTOMARY_OPTIONS.contains(&option)
    }
}

/// What the tools do to a volume that is not mounted. A kernel module leaves that code out.
#[cfg(not(target_os = "none"))]
#[derive(Clone, Copy)]
struct Offline {
    format: fn(&Context, &Mount, &Format) -> Result<(), Failure>,
    check: fn(&Context, &Mount, &Check) -> Result<Report, Failure>,
    grow: fn(&Context, &Mount, &Grow) -> Result<Grown, Failure>,
    inspect: fn(&Context, &Mount, Option<Ino>) -> Result<Fact, Failure>,
}

/// A file system by name. A crate exports one as `pub static FILE_SYSTEM`.
#[derive(Clone, Copy)]
pub struct Declaration {
    name: &'static str,
    version: &'static str,
    needs_device: bool,
    max_directories: usize,
    is_stateless: bool,
    is_untrusted: bool,
    options: &'static [&'static str],
    abilities: fn() -> Abilities,
    init: Init,
    take_over: TakeOver,
    shadow: Option<Init>,
    #[cfg(not(target_os = "none"))]
    offline: Offline,
}

impl Declaration {
    /// The most that [`on_directories`](Self::on_directories) takes.
    pub const MAX_DIRECTORIES: usize = 64;

    /// Declares `F` under the type name that `mount -t` takes.
    pub const fn new<F: FileSystem>(name: &'static str, version: &'static str) -> Declaration {
        Declaration {
            name,
            version,
            needs_device: false,
            max_directories: 0,
            is_stateless: false,
            is_untrusted: false,
            options: &[],
            abilities: F::abilities,
            init: |cx, mount| Ok(Box::new(F::init(cx, mount)?)),
            take_over: |cx, mount, takeover| Ok(Box::new(F::take_over(cx, mount, takeover)?)),
            shadow: None,
            #[cfg(not(target_os = "none"))]
            offline: Offline {
                format: F::format,
                check: F::check,
                grow: F::grow,
                inspect: F::inspect,
            },
        }
    }

    /// Says that the file system lives on a block device.
    pub const fn on_device(self) -> Declaration {
        Declaration { needs_device: true, ..self }
    }

    /// Says that the source of a mount is a directory, which the file system gets as a
    /// [`Directory`](crate::Directory). It counts as [stateless](Self::stateless).
    pub const fn on_directory(self) -> Declaration {
        Declaration { max_directories: 1, is_stateless: true, ..self }
    }

    /// Likewise for a list of directories, separated by colons.
    pub const fn on_directories(self) -> Declaration {
        Declaration { max_directories: Self::MAX_DIRECTORIES, is_stateless: true, ..self }
    }

    /// Says that all of the truth lies outside the file system's memory, as in a remote service.
    /// The mount then survives a crash of its server, and an upgrade needs no `hand_over`. A file
    /// system that implements no changing call counts as stateless without saying so.
    ///
    /// The successor runs `init` with [`Start::Resuming`](crate::Start::Resuming). The host looks
    /// the inodes that are in use up again by their names, and opens the open files again, each
    /// when it is next needed. So inode numbers and handles need not last. These must hold:
    ///
    /// - A successor sees all that a call had done when it returned.
    /// - If the server dies during a call that adds, removes or moves a name, the host looks at the
    ///   names. It takes the call for done if the new name is there, or the old one gone, and else
    ///   repeats it. So that step must be the call's last.
    /// - Any other call that is cut short is completed by making it again.
    /// - Those lookups may overlap a change in their directory.
    /// - A file that has lost its last name is found again only if `getattr` still knows its
    ///   number. Otherwise the programs that have it open get `ESTALE`.
    /// - An exchanging rename needs inode numbers that last, and `Features::LOCKS` needs locks that do.
    pub const fn stateless(self) -> Declaration {
        Declaration { is_stateless: true, ..self }
    }

    /// Says that others than this machine's root decide its files' owners and modes, as over a
    /// network. Its mounts are then `nosuid,nodev`, unless they are given `suid` or `dev`.
    pub const fn untrusted(self) -> Declaration {
        Declaration { is_untrusted: true, ..self }
    }

    /// Lists the file system's own mount options. Others are refused.
    pub const fn with_options(self, options: &'static [&'static str]) -> Declaration {
        Declaration { options, ..self }
    }

    /// Names a second implementation, which serves the calls that have killed this one twice.
    ///
    /// A shadow is started on the same mount, with devices that refuse its writes. It reads the
    /// volume and the [`Backlog`](crate::Backlog), and its only output is the changes that it gives
    /// to the [`Journal`](crate::Journal), which the next server redoes. Its `sync` does nothing:
    /// the host holds the answer back until that server has made one.
    pub const fn with_shadow<S: FileSystem>(self) -> Declaration {
        Declaration { shadow: Some(|cx, mount| Ok(Box::new(S::init(cx, mount)?))), ..self }
    }

    /// The declaration that starts the shadow in this file system's place, if it has one.
    pub fn shadow(&self) -> Option<Declaration> {
        self.shadow.map(|init| Declaration { init, shadow: None, ..*self })
    }

    /// The type name.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The version of the code.
    pub const fn version(&self) -> &'static str {
        self.version
    }

    /// Whether the source of a mount is a block device.
    pub const fn needs_device(&self) -> bool {
        self.needs_device
    }

    /// How many directories the source of a mount may name.
    pub const fn max_directories(&self) -> usize {
        self.max_directories
    }

    /// See [`stateless`](Self::stateless).
    pub fn is_stateless(&self) -> bool {
        self.is_stateless || self.is_read_only()
    }

    /// Whether it implements [`FileSystem::hand_over`].
    pub fn hands_over(&self) -> bool {
        (self.abilities)().hands_over
    }

    /// Whether it was declared [`untrusted`](Self::untrusted).
    pub const fn is_untrusted(&self) -> bool {
        self.is_untrusted
    }

    /// Whether the file system implements no changing call, so that every mount is read-only.
    pub fn is_read_only(&self) -> bool {
        !(self.abilities)().changes
    }

    /// Whether it implements `write` or `allocate`. If not, a host must cache no write.
    pub fn writes_data(&self) -> bool {
        (self.abilities)().writes_data
    }

    /// Refuses an option that the declaration does not list, unless it is one such as `acl` or
    /// `errors=remount-ro`, which a file system can ignore.
    pub fn check_options(&self, options: &Options) -> Result<(), Failure> {
        let is_known =
            |it: &(&str, &str)| CUSTOMARY_OPTIONS.contains(it) || self.options.contains(&it.0);
        let Some((name, value)) = options.iter().find(|option| !is_known(option)) else {
            return Ok(());
        };
        let is_bad_value = CUSTOMARY_OPTIONS.iter().any(|(customary, _)| *customary == name);
        let unknown = if is_bad_value { format!("{name}={value}") } else { name.into() };
        let known = if self.options.is_empty() { "none".into() } else { self.options.join(", ") };
        let message =
            format!("unknown mount option {unknown:?}; {}'s own options are: {known}", self.name);
        Err(Failure::new(Errno::EINVAL, message))
    }

    /// Checks the options and calls [`FileSystem::init`].
    pub fn init(&self, cx: &Context, mount: &Mount) -> Result<Box<dyn FileSystem>, Failure> {
        self.check_options(&mount.options)?;
        (self.init)(cx, mount)
    }

    /// Calls [`FileSystem::take_over`], and checks that it has left no state behind. The mount's
    /// pages must be empty.
    pub fn take_over(
        &self,
        cx: &Context,
        mount: &Mount,
        takeover: &Takeover,
    ) -> Result<Box<dyn FileSystem>, Failure> {
        let fs = (self.take_over)(cx, mount, takeover)?;
        takeover.check_all_read()?;
        mount.pages.check_untouched().map(|()| fs)
    }
}

#[cfg(not(target_os = "none"))]
impl Declaration {
    /// Calls [`FileSystem::format`].
    pub fn format(&self, cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure> {
        (self.offline.format)(cx, mount, how)
    }

    /// Calls [`FileSystem::check`].
    pub fn check(&self, cx: &Context, mount: &Mount, how: &Check) -> Result<Report, Failure> {
        (self.offline.check)(cx, mount, how)
    }

    /// Calls [`FileSystem::grow`].
    pub fn grow(&self, cx: &Context, mount: &Mount, how: &Grow) -> Result<Grown, Failure> {
        (self.offline.grow)(cx, mount, how)
    }

    /// Calls [`FileSystem::inspect`].
    pub fn inspect(&self, cx: &Context, mount: &Mount, ino: Option<Ino>) -> Result<Fact, Failure> {
        (self.offline.inspect)(cx, mount, ino)
    }
}
