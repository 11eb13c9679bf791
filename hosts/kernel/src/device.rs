//! The mount's block device.

use alloc::vec::Vec;
use core::ffi::c_int;

use wappa::block::{BlockDevice, Geometry};
use wappa::{Errno, Result, Span};

use crate::abi::{self, Transfer};

unsafe extern "C" {
    fn wappa_device_transfer(direction: u32, transfers: *const Transfer, count: usize) -> c_int;
    fn wappa_device_flush() -> c_int;
    fn wappa_device_discard(offset: u64, len: u64) -> c_int;
}

/// Invariant: it belongs to a mount that has a device, and no value leaves its mount.
pub struct Device(pub Geometry);

fn outcome(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Errno::new(status.wrapping_neg())) }
}

fn outgoing(offset: u64, data: &[u8]) -> Transfer {
    Transfer { offset, data: data.as_ptr().cast_mut().cast(), len: data.len() }
}

impl Device {
    /// An older `wappa.ko` leaves this as it was at the start of the mount.
    fn state(&self) -> abi::DeviceState {
        let mut state = abi::DeviceState { bytes: self.0.bytes, is_sparse: 0 };
        let result = Transfer { offset: 0, data: (&raw mut state).cast(), len: 0 };
        // SAFETY: by the invariant. The host writes one `DeviceState`, or nothing.
        unsafe { wappa_device_transfer(abi::IO_DESCRIBE, &result, 0) };
        state
    }

    /// Each transfer must come from a slice that outlives this call, a mutable one for a read.
    unsafe fn transfer(&self, direction: u32, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: by the invariant and the caller's promise; the I/O has ended when this returns.
        outcome(unsafe { wappa_device_transfer(direction, transfers.as_ptr(), transfers.len()) })
    }
}

impl BlockDevice for Device {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.state().bytes, self.0.sector_bytes)
    }

    fn is_sparse(&self) -> bool {
        self.state().is_sparse != 0
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let incoming = Transfer { offset, data: buffer.as_mut_ptr().cast(), len: buffer.len() };
        // SAFETY: the buffer is borrowed mutably.
        unsafe { self.transfer(abi::IO_READ, &[incoming]) }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the data is borrowed.
        unsafe { self.transfer(abi::IO_WRITE, &[outgoing(offset, data)]) }
    }

    fn flush(&self) -> Result<()> {
        // SAFETY: by the invariant.
        outcome(unsafe { wappa_device_flush() })
    }

    fn write_all(&self, writes: &[(u64, &[u8])]) -> Result<()> {
        if let &[(offset, data)] = writes {
            return self.write(offset, data);
        }
        let mut transfers = Vec::new();
        transfers.try_reserve_exact(writes.len())?;
        transfers.extend(writes.iter().map(|&(offset, data)| outgoing(offset, data)));
        // SAFETY: the data is borrowed.
        unsafe { self.transfer(abi::IO_WRITE, &transfers) }
    }

    fn write_through(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the data is borrowed.
        unsafe { self.transfer(abi::IO_WRITE_THROUGH, &[outgoing(offset, data)]) }
    }

    fn discard(&self, span: Span) -> Result<()> {
        // SAFETY: by the invariant.
        outcome(unsafe { wappa_device_discard(span.offset, span.len) })
    }
}
