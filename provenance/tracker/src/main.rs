//! `wappa-track DIR`, which `wappa prov track` starts. It follows all processes, and adds the
//! events that are relevant to one mount to that mount's provenance record. It exits when the mount
//! or its layer is gone.
//!
//! ```text
//! probes ──► translate ──► filter ──► forwarder ──► the layer
//! ```

#![forbid(unsafe_code)]

mod control;
mod filter;
mod forwarder;
mod preexisting;
mod probes;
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
use wappa_prov::tracker::TrackerRequest;
use zerocopy::FromBytes;

use crate::control::ControlSocket;
use crate::filter::Filter;
use crate::forwarder::Forwarder;
use crate::probes::{Probes, Report};
use crate::translate::Translator;

/// How long reports are left to accumulate in the ring, so that each does not cause a wakeup.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long the mount is left closed between two exchanges.
const EXCHANGE_INTERVAL: Duration = Duration::from_millis(500);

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
    let mut forwarder = Forwarder::new(&dir)?;
    let socket = ControlSocket::listen(forwarder.device)?;
    let probes = Probes::attach()?;
    forwarder.begin();

    let (filter, mut translator) =
        (RefCell::new(Filter::default()), Translator::new(forwarder.device));
    let (reports, mut ring) = (probes.map("reports")?, RingBufferBuilder::new());
    ring.add(&reports, |bytes| {
        if let Ok((report, text)) = Report::read_from_prefix(bytes) {
            translator.take(&report, text, &mut filter.borrow_mut());
        }
        0
    })?;
    let losses = probes.map("losses")?;
    ring.add(&losses, |_| {
        filter.borrow_mut().has_lost = true;
        0
    })?;
    let (ring, mut skips) = (ring.build()?, probes.skips()?);
    let mut drain = || {
        ring.consume()?;
        let earlier = std::mem::replace(&mut skips, probes.skips()?);
        filter.borrow_mut().has_lost |= earlier != skips;
        anyhow::Ok(())
    };

    // This fails only for a process group leader, which has left its caller's group already.
    let _ = rustix::process::setsid();
    rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?;

    let (mut exchanged_at, mut has_new_reports) = (Instant::now(), true);
    loop {
        let request = if has_new_reports {
            socket.wait(None, Some(BATCH_INTERVAL))
        } else {
            socket.wait(Some(reports.as_fd()), None)
        }?;
        drain()?;
        has_new_reports = request.is_none() && exchanged_at.elapsed() < EXCHANGE_INTERVAL;
        if !has_new_reports {
            forwarder.exchange(&mut drain, &filter)?;
            exchanged_at = Instant::now();
        }
        if let Some((request, client)) = request {
            client.confirm(request);
            if request == TrackerRequest::Stop {
                return Ok(());
            }
        }
    }
}
