//! The volume's image, which the client opens with its own rights and only for reading.
//!
//! It stays open only while a file that uses it does. The mount is busy for that long, so an idle
//! client never holds on to the image of a mount that has ended, or to pages of it.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use rustix::fs::{Mode, OFlags, SeekFrom, Stat};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use wappa::sync::Mutex;
use wappa_ring::{Answer, ImageName, Request};

use super::channel::Channel;

/// A file must have been read this often without changing, since opening the image and mapping a
/// window cost several requests.
const MIN_REQUESTS: u32 = 8;
/// Each failed open doubles that, up to this many times.
const MAX_DOUBLINGS: u32 = 7;

/// How the image is kept out of the program's way.
#[derive(Clone, Copy)]
pub struct ImageRules {
    /// Whether the file with this `st_dev` and `st_ino` may be opened, and later closed. Closing it
    /// releases the process's POSIX locks on it.
    pub may_open: fn((u64, u64)) -> bool,
    /// Takes the image's descriptor, which it may move.
    pub keep: fn(OwnedFd) -> Option<Box<dyn AsFd + Send + Sync>>,
    /// Whether this thread survives a `memcpy` that raises `SIGBUS`, as one from the mapping does if
    /// the device fails or the image is truncated.
    pub survives_sigbus: fn() -> bool,
}

/// A client's ways to its image.
#[derive(Default)]
pub struct Images {
    rules: OnceLock<ImageRules>,
    /// How many attempts in a row to open it have failed.
    failures: AtomicU32,
    /// Without and with `O_DIRECT`.
    open: [Mutex<Weak<Image>>; 2],
}

pub struct Image {
    file: Box<dyn AsFd + Send + Sync>,
    mapping: OnceLock<Option<Mapping>>,
}

/// Invariant: `base` is the start of a mapping of `bytes` that this owns.
struct Mapping {
    base: NonNull<u8>,
    bytes: usize,
}

// SAFETY: it owns its mapping, and only ever copies out of it.
unsafe impl Send for Mapping {}
// SAFETY: likewise.
unsafe impl Sync for Mapping {}

impl Images {
    pub fn allow(&self, rules: ImageRules) {
        self.rules.get_or_init(|| rules);
    }

    /// Whether to use the image for a file that has been read so often.
    #[inline]
    pub fn is_worthwhile(&self, requests: u32) -> bool {
        requests >= MIN_REQUESTS << self.failures.load(Relaxed).min(MAX_DOUBLINGS)
    }

    #[inline]
    pub fn may_copy(&self) -> bool {
        self.rules.get().is_some_and(|rules| (rules.survives_sigbus)())
    }

    pub fn get(&self, channel: &Channel, is_uncached: bool) -> Option<Arc<Image>> {
        let rules = self.rules.get()?;
        let mut known = self.open[usize::from(is_uncached)].lock();
        if let Some(image) = known.upgrade() {
            return Some(image);
        }
        let flags = if is_uncached { OFlags::DIRECT } else { OFlags::empty() };
        let file = open(channel, flags, rules).and_then(rules.keep);
        let failures = self.failures.load(Relaxed).saturating_add(1);
        self.failures.store(if file.is_some() { 0 } else { failures }, Relaxed);
        let image = Arc::new(Image { file: file?, mapping: OnceLock::new() });
        *known = Arc::downgrade(&image);
        Some(image)
    }
}

fn open(channel: &Channel, flags: OFlags, rules: &ImageRules) -> Option<OwnedFd> {
    let mut slot = channel.claim_slot();
    let Ok(Answer::Read { len, .. }) = slot.call(&channel.home(), &Request::NameImage) else {
        return None;
    };
    let ImageName { identity, path } = postcard::from_bytes(slot.data(len as usize)).ok()?;
    let is_image = |found: Stat| (found.st_dev, found.st_ino) == identity;
    // Opening anything else, such as a FIFO, could have effects.
    (rustix::fs::stat(path).is_ok_and(is_image) && (rules.may_open)(identity)).then_some(())?;
    let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = rustix::fs::open(path, flags, Mode::empty()).ok()?;
    rustix::fs::fstat(&file).is_ok_and(is_image).then_some(file)
}

impl Image {
    /// Fills `buffer` by a system call. Returns how many bytes of it that has changed.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        rustix::io::pread(&self.file, buffer, address).unwrap_or(0)
    }

    /// Fills `buffer` from the mapping, and returns whether it could. The server may be changing
    /// those bytes, so only the copy can be verified.
    #[inline]
    pub fn copy(&self, address: u64, buffer: &mut [u8]) -> bool {
        let Some(mapping) = self.mapping.get_or_init(|| Mapping::new(&self.file)) else {
            return false;
        };
        if address.saturating_add(buffer.len() as u64) > mapping.bytes as u64 {
            return false;
        }
        // SAFETY: the span lies within the mapping, and `buffer` is private memory.
        unsafe {
            let from = mapping.base.as_ptr().add(address as usize);
            ptr::copy_nonoverlapping(from, buffer.as_mut_ptr(), buffer.len());
        }
        // The compiler must not read the mapping again in place of the copy.
        std::hint::black_box(buffer);
        true
    }
}

impl Mapping {
    fn new(file: impl AsFd) -> Option<Mapping> {
        // The program needs its address space for itself.
        getrlimit(Resource::As).current.is_none().then_some(())?;
        let bytes = usize::try_from(rustix::fs::seek(&file, SeekFrom::End(0)).ok()?).ok()?;
        // SAFETY: the kernel chooses an address that nothing else uses.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), bytes, ProtFlags::READ, MapFlags::SHARED, file, 0) };
        let mapping = Mapping { base: NonNull::new(base.ok()?.cast())?, bytes };
        // Other users' data must get into no core dump, and no child that may give up its privileges.
        for advice in [Advice::LinuxDontDump, Advice::LinuxDontFork, Advice::Random] {
            // SAFETY: it is the new mapping, and no such advice changes its contents.
            unsafe { mm::madvise(mapping.base.as_ptr().cast(), bytes, advice) }.ok()?;
        }
        Some(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: by the invariant it is its own, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.bytes) };
    }
}
