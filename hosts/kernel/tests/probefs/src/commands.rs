//! The commands that a test can give the file system. Tools read an attribute twice, so every
//! command must be safe to repeat.

use alloc::{vec, vec::Vec};
use core::hint::black_box;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use core::time::Duration;

use wappa::block::BlockDevice;
use wappa::sync::{Condvar, Mutex, RwLock};
use wappa::worker::{Bell, Worker};
use wappa::{Errno, Ino, Name, Result};

use crate::{INLINE, Probe, sockets};

/// Sizes that the host's allocator serves from a slab, a page, several pages and virtual memory.
const SIZES: [usize; 4] = [512, 4096, 20 << 10, 2 << 20];
const TICK: Duration = Duration::from_millis(250);

/// The state that the commands share, with the locks on which threads sleep until a panic.
#[derive(Default)]
pub struct Shared {
    /// How many threads have come to sleep.
    pub arrivals: AtomicU64,
    /// The worker logs each step, and a kernel thread that asks for attributes keeps writing.
    ticks: AtomicBool,
    mutex: Mutex<()>,
    rwlock: RwLock<()>,
    cue: Mutex<bool>,
    second: Mutex<u8>,
    cued: Condvar,
    never: Condvar,
    worker_panics: AtomicBool,
    worker_loops: AtomicBool,
}

impl Shared {
    pub fn step(&self) -> Option<Duration> {
        assert!(!self.worker_panics.load(SeqCst), "asked to, in a worker");
        while self.worker_loops.load(SeqCst) {
            core::hint::spin_loop();
        }
        self.ticks.load(SeqCst).then_some(TICK).inspect(|_| wappa::log::info!("stepped"))
    }

    pub fn write_while_ticking(&self, device: &dyn BlockDevice) -> Result<()> {
        while self.ticks.load(SeqCst) {
            device.write(0, &[0; 512])?;
            wappa::log::info!("wrote");
            self.never.wait_for(&mut Mutex::new(()).lock(), TICK);
        }
        Ok(())
    }

    fn arrive<T>(&self, sleep: impl FnOnce() -> T) {
        self.arrivals.fetch_add(1, SeqCst);
        drop(sleep());
    }

    fn panic_on_cue(&self) -> ! {
        let _held = (self.mutex.lock(), self.rwlock.write(), hoard());
        self.wait_for_cue();
        panic!("asked to, under locks");
    }

    /// Holds a lock for long, but makes progress meanwhile.
    fn hold_on_device(&self, device: &dyn BlockDevice) -> Result<()> {
        let _held = self.mutex.lock();
        self.arrivals.fetch_add(1, SeqCst);
        while !*self.cue.lock() {
            device.read(0, &mut [0; 512])?;
        }
        Ok(())
    }

    /// Spends much of its time in the kernel's `memset`.
    fn loop_under_lock(&self) -> ! {
        let (_held, mut bytes) = (self.mutex.lock(), vec![0u8; 512]);
        self.arrivals.fetch_add(1, SeqCst);
        loop {
            black_box(&mut bytes).fill(1);
        }
    }

    /// Computes until the cue, with many registers and the carry flag in use. Each result is compared
    /// with the first, so an interruption must have left them all alone.
    fn compute_until_cue(&self) -> Result<()> {
        let compute = || {
            (0..10_000).fold(black_box([1u128, 2, 3, 4]), |[a, b, c, d], round| {
                [b.wrapping_add(d), c.wrapping_sub(a), d.wrapping_add(round), a.wrapping_mul(b | 1)]
            })
        };
        let first = compute();
        self.arrivals.fetch_add(1, SeqCst);
        while !*self.cue.lock() {
            if compute() != first {
                return Err(Errno::EUCLEAN);
            }
        }
        Ok(())
    }

    fn wait_for_cue(&self) {
        let mut cue = self.cue.lock();
        self.arrivals.fetch_add(1, SeqCst);
        while !*cue {
            self.cued.wait(&mut cue);
        }
    }

    /// Does what the kernel would refuse to a caller that is killed while it waits.
    fn work_on_cue(&self) {
        self.wait_for_cue();
        black_box(vec![0u8; 96 << 20]);
        assert!(Worker::spawn("probe", &Bell::default(), || None).is_ok(), "there is no worker");
        self.arrivals.fetch_add(1, SeqCst);
    }
}

fn hoard() -> Vec<Vec<u8>> {
    black_box(SIZES.iter().map(|&size| vec![1; size]).collect())
}

/// Writes in every way, from aligned and unaligned memory of every kind, and reads that back.
fn exercise(device: &dyn BlockDevice) -> Result<()> {
    for (round, (len, skew)) in SIZES.into_iter().flat_map(|len| [(len, 0), (len, 3)]).enumerate() {
        let source: Vec<u8> = (0..len + skew).map(|at| (at % 251 + round) as u8).collect();
        let (data, step) = (&source[skew..], len as u64);
        device.write(0, data)?;
        device.write_through(step, data)?;
        device.write_all(&[(3 * step, data), (2 * step, data)])?;
        device.flush()?;
        for copy in 0..4 {
            let mut buffer = vec![0; len + skew];
            device.read(copy * step, &mut buffer[skew..])?;
            if buffer[skew..] != *data {
                return Err(Errno::EUCLEAN);
            }
        }
    }
    Ok(())
}

/// Writes the last two sectors, with `x` in every byte that the device has.
fn fill_end(device: &dyn BlockDevice) -> Result<()> {
    let start = device.geometry().bytes.next_multiple_of(512) - 1024;
    let (mut data, mut read) = (vec![0; 1024], vec![1; 1024]);
    data[..(device.geometry().bytes - start) as usize].fill(b'x');
    device.write_through(start, &data)?;
    device.read(start, &mut read)?;
    if read == data { Ok(()) } else { Err(Errno::EUCLEAN) }
}

impl Probe {
    pub(crate) fn run(&self, command: &[u8]) -> Result<()> {
        let shared = &self.shared;
        match command {
            b"panic" => {
                let hoard = hoard();
                black_box(hoard[0][black_box(usize::MAX)]);
            }
            b"panic-on-cue" => shared.panic_on_cue(),
            b"deadlock" => drop((shared.mutex.lock(), shared.mutex.lock())),
            b"lock-in-both-orders" => {
                drop((shared.cue.lock(), shared.second.lock()));
                drop((shared.second.lock(), shared.cue.lock()));
            }
            b"loop" => shared.loop_under_lock(),
            b"compute-until-cue" => shared.compute_until_cue()?,
            b"loop-in-worker" => {
                shared.worker_loops.store(true, SeqCst);
                self.bell.ring();
            }
            b"hold-on-device" => shared.hold_on_device(&*self.mount.devices[0])?,
            b"work-on-cue" => shared.work_on_cue(),
            b"tick" => {
                shared.ticks.store(true, SeqCst);
                self.bell.ring();
                self.mount.invalidate.inode(INLINE);
            }
            b"stop-ticking" => shared.ticks.store(false, SeqCst),
            b"stall-worker" => {
                let shared = shared.clone();
                let step = move || {
                    shared.wait_for_cue();
                    None
                };
                core::mem::forget(Worker::spawn("probe", &Bell::default(), step)?);
            }
            b"fill-end" => fill_end(&*self.mount.devices[0])?,
            b"wait-mutex" => shared.arrive(|| shared.mutex.lock()),
            b"wait-rwlock" => shared.arrive(|| shared.rwlock.read()),
            b"wait-condvar" => shared.arrive(|| shared.never.wait(&mut Mutex::new(()).lock())),
            b"wait-accept" => sockets::wait_to_accept(|| shared.arrive(|| ()))?,
            b"wait-read" => sockets::wait_to_read(|| shared.arrive(|| ()))?,
            b"sockets" => sockets::exercise()?,
            b"echo" => sockets::echo(|| shared.arrive(|| ()))?,
            b"leak-socket" => core::mem::forget(sockets::listen()?),
            b"cue" => {
                *shared.cue.lock() = true;
                shared.cued.notify_all();
            }
            b"panic-in-worker" => {
                shared.worker_panics.store(true, SeqCst);
                self.bell.ring();
            }
            b"leak" => core::mem::forget(hoard()),
            b"exhaust" => black_box(&mut Vec::<u8>::new()).try_reserve(1 << 40)?,
            b"log" => wappa::log::warn!("two\nlines, 100%s"),
            b"device" => exercise(&*self.mount.devices[0])?,
            b"change" => self.changed.store(true, SeqCst),
            b"revert" => self.changed.store(false, SeqCst),
            b"invalidate" => {
                self.mount.invalidate.inode(INLINE);
                self.mount.invalidate.entry(Ino::ROOT, Name::new(b"late")?);
            }
            _ => return Err(Errno::ENODATA),
        }
        Ok(())
    }
}
