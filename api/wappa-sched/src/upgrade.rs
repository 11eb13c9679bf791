//! The state that passes from one version of a policy to the next.
//!
//! The state holds values, never addresses, in postcard's wire format:
//!
//! ```text
//! format │ policy's name │ layout │ state │ … the same for other layouts … │ lent tokens
//! ```
//!
//! The old version keeps its tokens, and the new one gets copies. Only one of the two versions runs
//! again, so an abandoned upgrade has nothing to undo.
//!
//! The exception is the *batches* of tasks that the old version gives away before the pause. Each
//! has the same format. The host keeps them, to return them if it abandons the upgrade.

use alloc::{format, vec, vec::Vec};
use core::mem;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::host::encoding::{self, VERSION};
use crate::{Cpu, CpuSet, Failure, ProcessId, Schedulable, Task, TaskId};

/// Represents a token in the saved state. [`Handover::lend`] makes one, and [`Takeover::redeem`]
/// turns it back into a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket(u32);

/// A token in the saved state. No CPU schedules during an upgrade, so it is packed in fixed fields,
/// which is faster than serializing it.
type Packed = [u8; 56];

fn pack(&Schedulable { task, serial, .. }: &Schedulable) -> Packed {
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let [cpu_low, cpu_high] = task.cpu.0.to_le_bytes();
    let small = u32::from_le_bytes([cpu_low, cpu_high, task.nice as u8, task.is_kernel.into()]);
    let [a, b, c, d] = task.allowed.0;
    let words = [pair(task.id.0, task.process.0), pair(small, serial), task.runtime_ns, a, b, c, d];
    let mut packed = [0; _];
    packed.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    packed
}

fn unpack(packed: &Packed) -> Schedulable {
    let word = |index: usize| u64::from_le_bytes(packed.as_chunks().0[index]);
    let [cpu_low, cpu_high, nice, is_kernel, ..] = word(1).to_le_bytes();
    let task = Task {
        id: TaskId(word(0) as u32),
        process: ProcessId((word(0) >> 32) as u32),
        runtime_ns: word(2),
        allowed: CpuSet([word(3), word(4), word(5), word(6)]),
        cpu: Cpu(u16::from_le_bytes([cpu_low, cpu_high])),
        nice: nice as i8,
        is_kernel: is_kernel != 0,
    };
    Schedulable::new(task, (word(1) >> 32) as u32)
}

/// What the old version writes.
pub struct Handover {
    layouts: Vec<(u32, Vec<u8>)>,
    lent: Vec<Packed>,
}

impl Handover {
    pub(crate) fn new(tokens: usize) -> Handover {
        Handover { layouts: Vec::new(), lent: Vec::with_capacity(tokens) }
    }

    /// Lends a token to the successor. Each must be lent exactly once.
    pub fn lend(&mut self, token: &Schedulable) -> Ticket {
        self.lent.push(pack(token));
        Ticket(self.lent.len() as u32 - 1)
    }

    /// Gives a token away, in [`hand_over_early`](crate::Scheduler::hand_over_early).
    pub fn give(&mut self, token: Schedulable) -> Ticket {
        self.lend(&token)
    }

    pub(crate) fn tokens(&self) -> usize {
        self.lent.len()
    }

    /// Adds the state, in the format numbered `layout`. Give each format its own number. If you add
    /// several, the successor may read any one of them.
    pub fn put(&mut self, layout: u32, state: &impl Serialize) -> Result<(), Failure> {
        self.layouts.push((layout, encode(state)?));
        Ok(())
    }

    pub(crate) fn finish(self, name: &str, tokens: usize) -> Result<Vec<u8>, Failure> {
        if self.lent.len() != tokens {
            let lent = self.lent.len();
            return Err(Failure::new(format!(
                "the running version lends {lent} of {tokens} tokens"
            )));
        }
        let layouts: Vec<_> = self.layouts.iter().map(|(n, state)| (*n, Bytes(state))).collect();
        encode(&(VERSION, name, layouts, Bytes(self.lent.as_flattened())))
    }
}

/// Bytes that are serialized with one copy. serde would serialize a plain slice byte by byte.
#[derive(Deserialize)]
struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(self.0)
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>, Failure> {
    encoding::to_vec(value).ok_or_else(|| Failure::new("the state cannot be encoded"))
}

/// What the new version reads.
pub struct Takeover<'a> {
    layouts: Vec<(u32, Bytes<'a>)>,
    was_read: bool,
    lent: &'a [Packed],
    is_redeemed: Vec<bool>,
}

impl<'a> Takeover<'a> {
    pub(crate) fn new(name: &str, bytes: &'a [u8]) -> Result<Takeover<'a>, Failure> {
        let decoded = bytes.strip_prefix(&[VERSION]).and_then(encoding::from_bytes);
        let Some((old_name, layouts, lent)): Option<(&str, _, Bytes)> = decoded else {
            return Err(Failure::new("the two versions were built with unlike versions of Wappa"));
        };
        if old_name != name {
            let why =
                format!("{name} is not a version of {old_name}; stop one and start the other");
            return Err(Failure::new(why));
        }
        let (lent, _) = lent.0.as_chunks();
        Ok(Takeover { layouts, was_read: false, lent, is_redeemed: vec![false; lent.len()] })
    }

    /// Whether the state is there in this layout.
    pub fn has(&self, layout: u32) -> bool {
        self.layouts.iter().any(|(offered, _)| *offered == layout)
    }

    /// Reads the state in this layout. If it is not there, the error lists the layouts that are.
    pub fn get<T: DeserializeOwned>(&mut self, layout: u32) -> Result<T, Failure> {
        let Some((_, state)) = self.layouts.iter().find(|(offered, _)| *offered == layout) else {
            let offered: Vec<_> = self.layouts.iter().map(|(offered, _)| offered).collect();
            let why = format!("the new version reads layout {layout}, but gets {offered:?}");
            return Err(Failure::new(why));
        };
        self.was_read = true;
        encoding::from_bytes(state.0).ok_or_else(|| {
            Failure::new(format!("the versions disagree on layout {layout}; give it a new number"))
        })
    }

    /// Exchanges a ticket for its token. Each must be redeemed exactly once.
    pub fn redeem(&mut self, ticket: Ticket) -> Result<Schedulable, Failure> {
        let index = ticket.0 as usize;
        match self.is_redeemed.get_mut(index).map(|flag| mem::replace(flag, true)) {
            Some(false) => Ok(unpack(&self.lent[index])),
            _ => Err(Failure::new("the new version redeems a ticket that is used or unknown")),
        }
    }

    /// Checks that nothing is left behind, and returns the number of tokens.
    pub(crate) fn finish(self) -> Result<usize, Failure> {
        match self.is_redeemed.iter().filter(|&&flag| !flag).count() {
            0 if self.was_read || self.layouts.is_empty() => Ok(self.lent.len()),
            0 => Err(Failure::new("the new version would drop the state")),
            left => Err(Failure::new(format!("the new version would lose {left} waiting tasks"))),
        }
    }
}
