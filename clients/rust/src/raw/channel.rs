//! The connection to the server: sending a request through the ring, and waiting for its answer.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{Getter, ioctl};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};
use wappa::Errno;
use wappa_ring::handshake::{self, Address};
use wappa_ring::{
    ANSWER_BYTES, Answer, DATA_BYTES, Error, LeaseTable, MAX_WORKERS, Polling, REQUEST_BYTES,
    Request, Result, Ring, Rung, SLOTS,
};

pub const ENOTCONN: Errno = Errno::new(107);

/// How many times a client polls for its answer between two readings of the clock.
const SPINS: u32 = 32;
/// Long enough for a worker to wake up.
const POLL_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000 };
const SLOT_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000 };
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// The size of the stack buffer for encoding a request. Nearly every request fits.
const SHORT_BYTES: usize = 256;

pub struct Channel {
    pub ring: Ring,
    pub lease_table: LeaseTable,
    /// The server's number for this client.
    pub number: u32,
    /// Held open so that each side notices when the other has gone.
    pub socket: OwnedFd,
    /// An eventfd that wakes the workers.
    pub wakeup: OwnedFd,
    polling: Polling,
    busy_slots: AtomicU32,
    is_dead: AtomicBool,
}

/// A slot that one thread owns, with no request waiting in it.
pub struct SlotGuard<'a> {
    channel: &'a Channel,
    slot: usize,
}

/// Moves a descriptor out of the way of programs that expect the lowest numbers.
fn move_high(file: &OwnedFd) -> io::Result<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1024);
    let high = rustix::io::fcntl_dupfd_cloexec(file, (limit * 7 / 8) as RawFd);
    Ok(high.or_else(|_| rustix::io::fcntl_dupfd_cloexec(file, 3))?)
}

impl Channel {
    /// `root` is the mount's root, opened for reading.
    pub fn connect(root: &OwnedFd) -> io::Result<Channel> {
        // SAFETY: the command carries its size, and any bytes are an address.
        let ask = || unsafe { ioctl(root, Getter::<{ handshake::IOCTL }, Address>::new()) };
        let mut address = ask().map_err(|_| io::Error::other("it is not a direct mount's root"))?;
        loop {
            let outcome = Channel::connect_to(address);
            // Each supervisor has an address of its own.
            match outcome.is_err().then(ask) {
                Some(Ok(new)) if new.name != address.name => address = new,
                _ => return outcome,
            }
        }
    }

    fn connect_to(address: Address) -> io::Result<Channel> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
            sockopt::set_socket_timeout(&socket, direction, Some(HANDSHAKE_TIMEOUT))?;
        }
        rustix::net::connect(&socket, &address.socket()?)?;
        let refused = || io::Error::new(io::ErrorKind::ConnectionRefused, "the server has refused");
        let mut number = [0; 4];
        handshake::send(&socket, &address.handshake(), &[]).map_err(|_| refused())?;
        let (_, files) = handshake::receive(&socket, &mut number).map_err(|_| refused())?;
        let [ring, lease_table, wakeup] = &files[..] else { return Err(refused()) };
        Ok(Channel {
            ring: Ring::map(ring)?,
            lease_table: LeaseTable::watch(lease_table)?,
            number: u32::from_le_bytes(number),
            socket: move_high(&socket)?,
            wakeup: move_high(wakeup)?,
            polling: Polling::default(),
            busy_slots: 0.into(),
            is_dead: false.into(),
        })
    }

    /// Claims the lowest free slot, whose pages are the likeliest to be resident. Waits if all are busy.
    #[inline]
    pub fn claim_slot(&self) -> SlotGuard<'_> {
        let take = |busy: u32| ((busy.trailing_ones() as usize) < SLOTS).then(|| busy | (busy + 1));
        loop {
            match self.busy_slots.fetch_update(Acquire, Relaxed, take) {
                Ok(busy) => {
                    return SlotGuard { channel: self, slot: busy.trailing_ones() as usize };
                }
                Err(_) => _ = rustix::thread::nanosleep(&SLOT_RETRY),
            }
        }
    }

    /// The client's home worker, which serves its calls by path.
    #[inline]
    pub fn home(&self) -> AtomicU8 {
        AtomicU8::new(self.ring.home().load(Relaxed) as u8)
    }

    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Relaxed)
    }

    fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }
}

impl SlotGuard<'_> {
    /// The first bytes of the slot's buffer.
    #[inline]
    pub fn data(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: the slot is this guard's, and `call` does not return while a server may use it.
        unsafe { self.channel.ring.data(self.slot).in_place(len.min(DATA_BYTES)) }
    }

    /// Sends `request` to `worker` and waits for the answer. A redirection updates `worker`.
    pub fn call(&mut self, worker: &AtomicU8, request: &Request) -> Result<Answer> {
        if self.channel.is_dead.load(Relaxed) {
            return Err(Error::Declined);
        }
        let ring = &self.channel.ring;
        match postcard::to_slice(request, &mut [0; SHORT_BYTES]) {
            Ok(bytes) => ring.write_request(self.slot, bytes),
            Err(_) => self.write_long(request)?,
        }
        loop {
            let number = ring.slot(self.slot).ask();
            self.ring(usize::from(worker.load(Relaxed)) % MAX_WORKERS);
            self.wait(number, matches!(request, Request::Sync { .. }))?;
            let answer = postcard::from_bytes(ring.read_answer(self.slot, &mut [0; ANSWER_BYTES]));
            match answer.map_err(|_| Errno::EPROTO)? {
                Ok(Answer::Redirect(other)) => worker.store(other, Relaxed),
                answer => return answer,
            }
        }
    }

    /// Not inlined, so that the usual call keeps a small stack frame.
    #[inline(never)]
    fn write_long(&self, request: &Request) -> Result<()> {
        let mut space = vec![0; REQUEST_BYTES];
        let bytes = postcard::to_slice(request, &mut space).map_err(|_| Error::Declined)?;
        self.channel.ring.write_request(self.slot, bytes);
        Ok(())
    }

    #[inline]
    fn ring(&self, worker: usize) {
        match self.channel.ring.doorbell(worker).ring(self.slot) {
            Rung::Heard => {}
            Rung::Parked if worker != 0 => self.ring(0),
            _ => _ = rustix::io::write(&self.channel.wakeup, &1u64.to_ne_bytes()),
        }
    }

    fn wait(&self, number: u32, is_slow: bool) -> Result<()> {
        let slot = self.channel.ring.slot(self.slot);
        let is_answered = || slot.last_answered() == number;
        let look = |_| {
            std::hint::spin_loop();
            is_answered()
        };
        if !is_slow && self.channel.polling.is_worth_it() {
            // `Instant` would call libc, which the preloaded library must not.
            let end = clock_gettime(ClockId::Monotonic) + POLL_TIME;
            while !(0..SPINS).any(look) && clock_gettime(ClockId::Monotonic) < end {}
            self.channel.polling.note(is_answered());
        }
        while !is_answered() {
            slot.await_answer(number);
            if !is_answered() && self.channel.has_hung_up() {
                self.channel.is_dead.store(true, Relaxed);
                return Err(Error::Declined);
            }
        }
        Ok(())
    }
}

impl Drop for SlotGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.channel.busy_slots.fetch_and(!(1 << self.slot), Release);
    }
}
