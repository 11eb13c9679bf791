//! A layer over wappafs that counts the files created, and shows the count in the extended
//! attribute `user.tally`.
//!
//! `docs/guides/upgrade.md` uses it to show a live upgrade, from this version to the next.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::{format, vec::Vec};

use serde::{Deserialize, Serialize};
use wappa::{
    Attr, Context, Declaration, Failure, FileSystem, Handover, Ino, Layer, Layered, Mount, Name,
    NewInode, Result, State, Takeover, sync::Mutex,
};
use wappafs::WappaFs;

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration = Declaration::new::<Layered<Tally>>("tally", "1").on_device();

#[derive(Default, Serialize, Deserialize)]
struct Made(u32);

impl State for Made {
    const NAME: &str = "tally";
    const VERSION: u32 = 1;
}

struct Tally {
    base: WappaFs,
    made: Mutex<Made>,
}

impl Layer for Tally {
    type Base = WappaFs;

    fn wrap(_: &Context, _: &Mount, base: WappaFs) -> Result<Tally, Failure> {
        Ok(Tally { base, made: Mutex::default() })
    }

    fn rewrap(_: &Context, _: &Mount, base: WappaFs, state: &Takeover) -> Result<Tally, Failure> {
        let made = if state.has::<Made>() { state.get()? } else { Made::default() };
        Ok(Tally { base, made: made.into() })
    }

    fn base(&self) -> &WappaFs {
        &self.base
    }

    fn hand_over(&self, cx: &Context, handover: &mut Handover) -> Result<(), Failure> {
        handover.offer(&*self.made.lock())?;
        self.base.hand_over(cx, handover)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        let attr = self.base.mknod(cx, dir, name, new)?;
        let Made(made) = &mut *self.made.lock();
        *made = made.saturating_add(1);
        Ok(attr)
    }

    fn getxattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        match name {
            b"user.tally" => Ok(format!("{} made", self.made.lock().0).into()),
            _ => self.base.getxattr(cx, ino, name),
        }
    }
}
