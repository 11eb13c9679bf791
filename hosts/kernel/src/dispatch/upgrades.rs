//! The calls of an upgrade, in the order in which `module/upgrade.c` makes them.

use alloc::boxed::Box;
use core::mem::transmute;

use wappa::host::{Ledger, PageMemory, Restart};
use wappa::{Context, Handover, Result, Start, Takeover};

use super::mounts::{self, explain};
use super::{Call, Instance, Module, Offer};
use crate::abi;

/// What `wappa_handover.pages` holds.
#[repr(C)]
struct Pages {
    memory: PageMemory,
    ledger: Ledger,
    unused: u32,
}

#[inline(never)]
pub fn prepare(call: &Call, result: &mut abi::Handover) -> Result<()> {
    call.fs.prepare_handover(call.cx).map_err(|failure| explain(&mut result.message, &failure))
}

#[inline(never)]
pub fn hand_over(instance: &Instance, cx: &Context, result: &mut abi::Handover) -> Result<()> {
    let mut handover = Handover::default();
    let state = instance.fs.hand_over(cx, &mut handover).and_then(|()| handover.finish());
    let state = state.map_err(|failure| explain(&mut result.message, &failure))?;
    let (ledger, memory) = instance.pages.describe()?;
    // SAFETY: both are plain integers, with no padding.
    result.pages = unsafe { transmute::<Pages, [u64; 6]>(Pages { memory, ledger, unused: 0 }) };
    let state = Box::leak(state.into_boxed_slice());
    result.state = abi::Buffer { data: state.as_mut_ptr().cast(), len: state.len() };
    Ok(())
}

#[inline(never)]
pub fn take_over(
    module: &Module,
    cx: &Context,
    start: &mut abi::Start,
    offer: Offer,
) -> Result<()> {
    mounts::begin(module, cx, start, offer, |cx, mount, state, records| {
        mount.start = Start::Resuming;
        let takeover = &Takeover::new(state)?;
        let restart = Restart::has_made(takeover).then(|| Restart::new(mount, records));
        let fs = match &restart {
            Some(restart) => restart.take_over(module.declaration, cx, mount, takeover),
            None => module.declaration.take_over(cx, mount, takeover),
        };
        Ok((fs?, restart))
    })
}

/// # Safety
///
/// `handover` is from an instance that has not run since, and never will again.
#[inline(never)]
pub unsafe fn accept(instance: &Instance, handover: &abi::Handover) -> Result<()> {
    // SAFETY: `hand_over` made the integers from this type, and the rest is the caller's promise.
    unsafe {
        let Pages { memory, ledger, .. } = transmute::<[u64; 6], Pages>(handover.pages);
        instance.pages.adopt(ledger, memory)
    }
}
