//! The trace of a mount that is recorded.

use alloc::sync::Arc;
use core::ptr;

use wappa::Mount;
use wappa::op::trace::{Sink, Tracer};

unsafe extern "C" {
    safe fn wappa_trace_is_open() -> bool;
    fn wappa_trace_append(bytes: *const u8, len: usize);
}

/// Invariant: it belongs to a mount that has a trace, and no value leaves its mount.
struct Trace;

/// A tracer, if the mount is being recorded.
pub fn tracer(mount: &Mount) -> Option<Tracer> {
    wappa_trace_is_open().then(|| Tracer::new(Arc::new(Trace), mount))
}

impl Sink for Trace {
    fn is_open(&self) -> bool {
        wappa_trace_is_open()
    }

    fn append(&self, bytes: &[u8]) {
        // SAFETY: by the invariant; the host copies the bytes.
        unsafe { wappa_trace_append(bytes.as_ptr(), bytes.len()) }
    }

    fn abandon(&self) {
        // SAFETY: by the invariant; the host takes a null pointer for this.
        unsafe { wappa_trace_append(ptr::null(), 0) }
    }
}
