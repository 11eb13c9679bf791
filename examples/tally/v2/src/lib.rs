//! The second version of tally, which also counts the names removed, and has 64 bits for each.
//!
//! It reads and writes the first version's state too, so an upgrade can go either way.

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
pub static FILE_SYSTEM: Declaration = Declaration::new::<Layered<Tally>>("tally", "2").on_device();

#[derive(Default, Serialize, Deserialize)]
struct Counts {
    removed: u64,
    made: u64,
}

impl State for Counts {
    const NAME: &str = "tally";
    const VERSION: u32 = 2;
}

#[derive(Serialize, Deserialize)]
struct FirstCounts(u32);

impl State for FirstCounts {
    const NAME: &str = "tally";
    const VERSION: u32 = 1;
}

struct Tally {
    base: WappaFs,
    counts: Mutex<Counts>,
}

impl Layer for Tally {
    type Base = WappaFs;

    fn wrap(_: &Context, _: &Mount, base: WappaFs) -> Result<Tally, Failure> {
        Ok(Tally { base, counts: Mutex::default() })
    }

    fn rewrap(_: &Context, _: &Mount, base: WappaFs, state: &Takeover) -> Result<Tally, Failure> {
        let counts = if state.has::<Counts>() {
            state.get()?
        } else if state.has::<FirstCounts>() {
            Counts { removed: 0, made: state.get::<FirstCounts>()?.0.into() }
        } else {
            Counts::default()
        };
        Ok(Tally { base, counts: counts.into() })
    }

    fn base(&self) -> &WappaFs {
        &self.base
    }

    fn hand_over(&self, cx: &Context, handover: &mut Handover) -> Result<(), Failure> {
        let counts = self.counts.lock();
        handover.offer(&*counts)?;
        handover.offer(&FirstCounts(counts.made.try_into().unwrap_or(u32::MAX)))?;
        self.base.hand_over(cx, handover)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.base.mknod(cx, dir, name, new).inspect(|_| self.counts.lock().made += 1)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.base.unlink(cx, dir, name).inspect(|()| self.counts.lock().removed += 1)
    }

    fn getxattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        if name != b"user.tally" {
            return self.base.getxattr(cx, ino, name);
        }
        let Counts { made, removed } = *self.counts.lock();
        Ok(format!("{made} made, {removed} removed").into())
    }
}
