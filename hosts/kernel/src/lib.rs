//! The Rust half of the kernel host, which turns a file system into a module beside `wappa.ko`.
//!
//! `wappa.ko` knows the VFS and calls one function in each module. `dispatch` turns those calls
//! into the trait's, `runtime` supplies what `no_std` Rust needs, and `device` does block I/O.
//! Built for anything but the kernel, the crate holds only the test of the ABI.

#![cfg_attr(not(test), no_std)]

#[cfg(target_os = "none")]
extern crate alloc;

#[cfg(any(target_os = "none", test))]
mod abi;
#[cfg(target_os = "none")]
mod caller;
#[cfg(target_os = "none")]
mod device;
#[cfg(target_os = "none")]
mod directory;
#[cfg(target_os = "none")]
mod dispatch;
#[cfg(target_os = "none")]
mod recovery;
#[cfg(target_os = "none")]
mod report;
#[cfg(target_os = "none")]
mod runtime;
#[cfg(target_os = "none")]
mod trace;

#[cfg(target_os = "none")]
#[doc(hidden)]
pub use dispatch::{Module, call};

/// Makes the crate a kernel module that serves the given `wappa::Declaration`.
#[macro_export]
macro_rules! module {
    ($declaration:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn wappa_module_call(request: *mut ::core::ffi::c_void) -> i64 {
            static MODULE: $crate::Module = $crate::Module::of(&$declaration);
            // SAFETY: only `wappa.ko` calls this, and it keeps the ABI.
            unsafe { $crate::call(&MODULE, request) }
        }
    };
}
