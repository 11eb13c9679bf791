//! `wappa-track DIR`, which `wappa prov track` starts. It follows all processes, and adds the
//! events that are relevant to one mount to that mount's provenance record. It exits when the mount
//! or its layer is gone.
//!
//! ```text
//! probes ──► translate ──► filter ──► forwarder ──► the layer
//! ```

#![forbid(unsafe_code)]

mod courier;
mod latecomers;
mod orders;
mod probes;
mod sieve;
mod translate;

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libbpf_rs::RingBufferBuilder;
use rustix::time::{ClockId, clock_gettime};
use wappa_prov::tracker::Order;
use zerocopy::FromBytes;

use crate::courier::Courier;
use crate::orders::Orders;
use crate::probes::{Probes, Report};
use crate::sieve::Sieve;
use crate::translate::Translator;

/// How long reports are left to accumulate in the ring, so that each does not cause a wakeup.
const GATHERING: Duration = Duration::from_millis(100);
/// How long the mount is left closed between two exchanges.
const ABSENCE: Duration = Duration::from_millis(500);

fn nanos(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

fn now_ns() -> u64 {
    nanos(ClockId::Boottime) as u64
}

fn unix_ms(at_ns: u64) -> i64 {
    (nanos(ClockId::Realtime) - nanos(ClockId::Boottime) + at_ns as i64).div_euclid(1_000_000)
}

fn main() -> ExitCode {
    track().map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn track() -> Result<()> {
    let dir = PathBuf::from(std::env::args_os().nth(1).context("use `wappa prov track DIR`")?);
    let mut courier = Courier::new(&dir)?;
    let orders = Orders::listen(courier.device)?;
    let probes = Probes::attach()?;
    courier.begin();

    let (sieve, mut translator) = (RefCell::new(Sieve::default()), Translator::new(courier.device));
    let (reports, mut ring) = (probes.map("reports")?, RingBufferBuilder::new());
    ring.add(&reports, |bytes| {
        if let Ok((report, text)) = Report::read_from_prefix(bytes) {
            translator.take(&report, text, &mut sieve.borrow_mut());
        }
        0
    })?;
    let losses = probes.map("losses")?;
    ring.add(&losses, |_| {
        sieve.borrow_mut().has_lost = true;
        0
    })?;
    let (ring, mut skips) = (ring.build()?, probes.skips()?);
    let mut drain = || {
        ring.consume()?;
        let earlier = std::mem::replace(&mut skips, probes.skips()?);
        sieve.borrow_mut().has_lost |= earlier != skips;
        anyhow::Ok(())
    };

    // This fails only for a process group leader, which has left its caller's group already.
    let _ = rustix::process::setsid();
    rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?;

    let (mut visited, mut has_news) = (Instant::now(), true);
    loop {
        let order = if has_news {
            orders.wait(None, Some(GATHERING))
        } else {
            orders.wait(Some(reports.as_fd()), None)
        }?;
        drain()?;
        has_news = order.is_none() && visited.elapsed() < ABSENCE;
        if !has_news {
            courier.visit(&mut drain, &sieve)?;
            visited = Instant::now();
        }
        if let Some((order, client)) = order {
            client.confirm(order);
            if order == Order::Stop {
                return Ok(());
            }
        }
    }
}
