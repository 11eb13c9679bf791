//! The routes by which a device can be read, and the choice of one for a given read.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use linux_raw_sys::general::{__NR_cachestat, cachestat, cachestat_range};

use crate::nvme::Namespace;
use crate::rings::Transfer;
use crate::sysfs::Disk;
use crate::{Route, Span};

/// An alignment that suits `O_DIRECT` on all common file systems.
const FILE_BLOCK_BYTES: usize = 4096;

pub struct Device {
    cached: File,
    direct: Option<File>,
    namespace: Option<Namespace>,
    bytes: u64,
    block_bytes: usize,
    can_poll: bool,
    /// Whether each route is available, indexed by route.
    is_open: [bool; Route::ALL.len()],
}

impl Device {
    pub fn probe(file: &File) -> io::Result<Device> {
        // Reopen the file. A duplicate would share the image's lock, and hold it for as long as a
        // read is in flight.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let mut cached = File::open(&path)?;
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(&path).ok();

        let metadata = file.metadata()?;
        let is_device = metadata.file_type().is_block_device();
        let disk = Disk::numbered(if is_device { metadata.rdev() } else { metadata.dev() });
        let can_poll = disk.as_ref().is_some_and(|disk| disk.number("queue/io_poll") == Some(1));
        let namespace = disk.filter(|_| is_device).and_then(|disk| Namespace::of(&disk, false));
        let block_bytes =
            if is_device { rustix::fs::ioctl_blksszget(file)? as usize } else { FILE_BLOCK_BYTES };

        let is_open = Route::ALL.map(|route| match route {
            Route::Passthrough => namespace.is_some(),
            Route::Polled => direct.is_some() && can_poll,
            Route::Direct => direct.is_some(),
            Route::Cached => true,
        });
        let bytes = cached.seek(SeekFrom::End(0))?;
        Ok(Device { cached, direct, namespace, bytes, block_bytes, can_poll, is_open })
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub fn can_poll(&self) -> bool {
        self.can_poll
    }

    /// Whether `span` lies within the device. Nothing else keeps an NVMe command within its
    /// partition.
    pub fn contains(&self, span: Span) -> bool {
        span.lies_within(self.bytes)
    }

    pub fn best_route(&self) -> Route {
        Route::ALL.into_iter().find(|&route| self.is_open[route as usize]).unwrap_or(Route::Cached)
    }

    pub fn close(&mut self, route: Route) {
        self.is_open[route as usize] = false;
    }

    /// The first route, from `best` on, that can serve `wanted`, and the aligned span that it must
    /// read.
    pub fn route(&self, wanted: Span, best: Route) -> (Route, Span) {
        let skipped = (wanted.address % self.block_bytes as u64) as usize;
        let len = (skipped + wanted.len).next_multiple_of(self.block_bytes);
        let blocks = Span { address: wanted.address - skipped as u64, len };
        let carries = |route: Route| {
            (best..Route::Cached).contains(&route)
                && self.is_open[route as usize]
                && (route != Route::Passthrough || self.can_pass_through(blocks))
        };
        let route = Route::ALL.into_iter().find(|&route| carries(route));
        route.map_or((Route::Cached, wanted), |route| (route, blocks))
    }

    /// How to read `span` by `route`, both as [`Device::route`] gave them.
    pub fn transfer(&self, route: Route, span: Span) -> Transfer<'_> {
        match (route, &self.namespace, &self.direct) {
            (Route::Passthrough, Some(namespace), _) => Transfer::Command { namespace, span },
            (Route::Polled | Route::Direct, _, Some(file)) => {
                Transfer::Read { file: file.as_fd(), span, polled: route == Route::Polled }
            }
            _ => Transfer::Read { file: self.cached.as_fd(), span, polled: false },
        }
    }

    fn can_pass_through(&self, blocks: Span) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| namespace.takes(blocks))
            && self.contains(blocks)
            && is_written_out(&self.cached, blocks)
    }
}

/// Whether the page cache is known to have no dirty or in-flight pages in `span`, so that the
/// device has the current data.
fn is_written_out(file: &File, span: Span) -> bool {
    // The kernel sets a page's writeback flag before it clears its dirty flag, so no page is missed
    // in between.
    count_pages(file, span).is_some_and(|pages| pages.nr_dirty == 0 && pages.nr_writeback == 0)
}

/// Whether the page cache is known to have no page in `span`.
pub fn is_uncached(file: &File, span: Span) -> bool {
    count_pages(file, span).is_some_and(|pages| pages.nr_cache == 0)
}

/// Whether the page cache is known to have all of the `len` bytes at `address`.
pub fn is_cached(file: &File, address: u64, len: usize) -> bool {
    let page_bytes = rustix::param::page_size() as u64;
    let wanted = (address % page_bytes + len as u64).div_ceil(page_bytes);
    count_pages(file, Span { address, len }).is_some_and(|pages| pages.nr_cache >= wanted)
}

fn count_pages(file: &File, span: Span) -> Option<cachestat> {
    let range = cachestat_range { off: span.address, len: span.len as u64 };
    let mut pages = cachestat {
        nr_cache: 0,
        nr_dirty: 0,
        nr_writeback: 0,
        nr_evicted: 0,
        nr_recently_evicted: 0,
    };
    // SAFETY: the call reads `range` and writes `pages`, which have the kernel's own types.
    let status = unsafe {
        libc::syscall(__NR_cachestat.into(), file.as_raw_fd(), &raw const range, &raw mut pages, 0)
    };
    (status == 0).then_some(pages)
}
