//! A file system that does on demand what real ones do rarely or never, to test the kernel host.
//!
//! Reading the extended attribute `user.NAME` runs the command of that name; see `commands`.
//! The root holds these files:
//!
//! - `inline`, whose text is kept inline, and has a second line while changed
//! - `late`, which exists only while changed
//! - `wild`, which is mapped past the end of the device
//! - `secret`, to which `access` refuses everyone
//!
//! An ioctl returns the open mode. The one numbered 3 first asks to change something.
//!
//! The option `lifetime=MILLISECONDS` limits caching, and `panic` makes mounting panic. With `recovers`
//! it uses the journal, and so starts afresh after a panic. With `recovers=never` it then panics again.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod commands;
mod sockets;

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use core::time::Duration;

use wappa::sync::Mutex;
use wappa::worker::{Bell, Worker};
use wappa::{
    Access, Attr, Config, Context, DataPath, Declaration, Errno, Extent, Failure, Features,
    FileSystem, FileType, Handle, Ino, Lock, LockKind, Mapping, Mode, Mount, Name, Result, Span,
    Start,
};

/// The declaration.
pub static FILE_SYSTEM: Declaration = Declaration::new::<Probe>("probefs", "1")
    .on_device()
    .with_options(&["lifetime", "panic", "recovers"]);

const INLINE: Ino = Ino(2);
const LATE: Ino = Ino(3);
const WILD: Ino = Ino(4);
const SECRET: Ino = Ino(5);
const BLOCK: Span = Span::new(0, 4096);

struct Probe {
    mount: Mount,
    lifetime: Option<Duration>,
    changed: AtomicBool,
    closes: AtomicU64,
    /// One lock stands for all files and ranges.
    file_lock: Mutex<Option<Lock>>,
    shared: Arc<commands::Shared>,
    bell: Bell,
    _worker: Worker,
}

impl Probe {
    fn text(&self) -> &'static [u8] {
        if self.changed.load(SeqCst) { b"line 0\nline 1\n" } else { b"line 0\n" }
    }
}

impl FileSystem for Probe {
    fn init(_: &Context, mount: &Mount) -> Result<Probe, Failure> {
        let (shared, bell) = (Arc::new(commands::Shared::default()), Bell::default());
        let watched = shared.clone();
        let worker = Worker::spawn("probe", &bell, move || watched.step())?;
        assert!(mount.options.get("panic").is_none(), "asked to, while mounting");
        if let (Some(journal), Some(how)) = (&mount.journal, mount.options.get("recovers")) {
            assert!(how != "never" || mount.start == Start::Mounting, "asked to, while resuming");
            journal.resume(0)?;
        }
        Ok(Probe {
            mount: mount.clone(),
            lifetime: mount.options.parse("lifetime", "milliseconds")?.map(Duration::from_millis),
            changed: AtomicBool::new(false),
            closes: AtomicU64::new(0),
            file_lock: Mutex::new(None),
            shared,
            bell,
            _worker: worker,
        })
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        config.data_path = DataPath::Mapped;
        config.features = Features::XATTRS | Features::FLUSH | Features::ACCESS | Features::LOCKS;
        (config.entry_lifetime, config.attr_lifetime) = (self.lifetime, self.lifetime);
        config
    }

    fn lookup(&self, cx: &Context, _: Ino, name: Name) -> Result<Attr> {
        let ino = match name.as_bytes() {
            b"inline" => INLINE,
            b"late" if self.changed.load(SeqCst) => LATE,
            b"wild" => WILD,
            b"secret" => SECRET,
            _ => return Err(Errno::ENOENT),
        };
        self.getattr(cx, ino)
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        if cx.caller().pid == 0 {
            self.shared.write_while_ticking(&*self.mount.devices[0])?;
        }
        let file_type = if ino == Ino::ROOT { FileType::Directory } else { FileType::Regular };
        let mut attr = Attr::new(ino, Mode::new(file_type, 0o755));
        attr.size = if ino == INLINE { self.text().len() as u64 } else { BLOCK.len };
        Ok(attr)
    }

    fn access(&self, _: &Context, ino: Ino, _: Access) -> Result<()> {
        if ino == SECRET { Err(Errno::EACCES) } else { Ok(()) }
    }

    fn flush(&self, _: &Context, _: Ino, _: Handle) -> Result<()> {
        self.closes.fetch_add(1, SeqCst);
        Ok(())
    }

    fn getlk(&self, _: &Context, _: Ino, lock: &Lock) -> Result<Option<Lock>> {
        Ok(self.file_lock.lock().filter(|held| held.owner != lock.owner))
    }

    fn setlk(&self, _: &Context, _: Ino, lock: &Lock) -> Result<()> {
        let mut held = self.file_lock.lock();
        let wanted = (lock.kind != LockKind::Unlock).then_some(*lock);
        if held.is_none_or(|held| held.owner == lock.owner) {
            *held = wanted;
        } else if wanted.is_some() {
            return Err(Errno::EAGAIN);
        }
        Ok(())
    }

    fn getxattr(&self, _: &Context, _: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.run(name.strip_prefix(b"user.").ok_or(Errno::ENODATA)?)?;
        Ok(b"done".into())
    }

    fn ioctl(&self, cx: &Context, _: Ino, command: u32, _: &mut [u8]) -> Result<u32> {
        if command as u8 == 3 {
            cx.check_writable()?;
        }
        Ok(cx.open_flags().bits())
    }

    fn map(&self, _: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        Ok(match ino {
            INLINE if span.offset < BLOCK.len => Mapping::new(BLOCK, Extent::Inline),
            WILD => Mapping::new(span, Extent::Written(1 << 60)),
            _ => Mapping::new(span, Extent::Hole),
        })
    }

    fn read(&self, _: &Context, _: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let rest = self.text().get(offset as usize..).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        report("closes", self.closes.load(SeqCst));
        report("arrivals", self.shared.arrivals.load(SeqCst));
        report("file_locks", self.file_lock.lock().is_some().into());
    }
}
