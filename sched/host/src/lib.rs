//! The Rust half of the scheduler host, which turns a policy into a module beside `wappa_sched.ko`.
//!
//! `dispatch` gives that module's requests to a driver, `journal` records them, and `runtime`
//! supplies what `no_std` Rust needs. Built for anything but the kernel, the crate is empty.

#![no_std]
#![cfg(target_os = "none")]

extern crate alloc;

mod abi;
mod dispatch;
mod journal;
mod runtime;

#[doc(hidden)]
pub use dispatch::serve;

/// Makes the crate a kernel module that runs the given `wappa_sched::Declaration`.
#[macro_export]
macro_rules! module {
    ($declaration:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn wappa_module_call(request: *mut ::core::ffi::c_void) -> i64 {
            // SAFETY: only `wappa_sched.ko` calls this, with the request of the calling CPU.
            unsafe { $crate::serve(&$declaration, request.cast()) }
        }
    };
}
