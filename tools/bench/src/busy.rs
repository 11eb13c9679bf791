//! Threads that keep every CPU busy, as other programs would on a loaded machine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::time::ClockId;

static SPENT_NS: AtomicU64 = AtomicU64::new(0);

/// The threads run until this is dropped.
pub struct Spinners {
    _alive: Arc<()>,
}

impl Spinners {
    pub fn start() -> Result<Spinners> {
        let alive = Arc::new(());
        for _ in 0..thread::available_parallelism()?.get() {
            let alive = Arc::downgrade(&alive);
            thread::Builder::new().name("busy".into()).spawn(move || {
                let mut counted_ns = 0;
                while let (1.., Ok(now)) =
                    (alive.strong_count(), ClockId::CLOCK_THREAD_CPUTIME_ID.now())
                {
                    let now_ns = Duration::from(now).as_nanos() as u64;
                    SPENT_NS.fetch_add(now_ns - counted_ns, Relaxed);
                    counted_ns = now_ns;
                    (0..100_000).for_each(|turn| _ = std::hint::black_box(turn));
                }
            })?;
        }
        Ok(Spinners { _alive: alive })
    }
}

/// The CPU time that such threads have taken in this process.
pub fn spent() -> Duration {
    Duration::from_nanos(SPENT_NS.load(Relaxed))
}
