//! A successor's part of the report of a recovery. `module/reports.c` tells what that holds.

use alloc::sync::Arc;
use core::ptr;

use wappa::Mount;
use wappa::op::trace::{Sink, Tracer};

use crate::abi::ReportServices;

/// Invariant: the functions are the host's and not null, and no value leaves its mount.
struct Report {
    is_open: Option<unsafe extern "C" fn() -> bool>,
    services: &'static ReportServices,
}

/// The two writers of a report.
pub struct Reporters {
    /// Takes what the file system's state comes from, whichever thread reads it.
    pub state: Tracer,
    /// Takes only the calls that the host wants, and leaves the others to run side by side.
    pub calls: Tracer,
}

impl Reporters {
    #[inline(never)]
    pub fn new(services: &'static ReportServices, mount: &Mount) -> Reporters {
        let tracer = |is_open| Tracer::for_report(Arc::new(Report { is_open, services }), mount);
        Reporters { state: tracer(services.is_open), calls: tracer(services.wants_call) }
    }
}

impl Sink for Report {
    fn is_open(&self) -> bool {
        // SAFETY: by the invariant.
        unsafe { self.is_open.unwrap_unchecked()() }
    }

    fn append(&self, bytes: &[u8]) {
        // SAFETY: by the invariant; the host copies the bytes.
        unsafe { self.services.append.unwrap_unchecked()(bytes.as_ptr(), bytes.len()) }
    }

    fn abandon(&self) {
        // SAFETY: by the invariant; the host takes a null pointer for this.
        unsafe { self.services.append.unwrap_unchecked()(ptr::null(), 0) }
    }
}
