//! CPUs, sets of them, and what they share.

use alloc::vec::Vec;
use core::{array, fmt, iter};

use serde::{Deserialize, Serialize};

/// A CPU, by the kernel's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Cpu(pub u16);

impl Cpu {
    /// The number, for indexing.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A set of CPUs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(transparent)]
pub struct CpuSet(pub(crate) [u64; CpuSet::CAPACITY / 64]);

impl CpuSet {
    /// The most CPUs that a machine may have.
    pub const CAPACITY: usize = 256;

    /// Whether `cpu` is a member.
    pub fn contains(&self, cpu: Cpu) -> bool {
        self.0.get(cpu.index() / 64).is_some_and(|word| word >> (cpu.0 % 64) & 1 == 1)
    }

    /// Adds `cpu`, which must be below [`CAPACITY`](Self::CAPACITY).
    pub fn insert(&mut self, cpu: Cpu) {
        self.0[cpu.index() / 64] |= 1 << (cpu.0 % 64);
    }

    /// Takes `cpu` out.
    pub fn remove(&mut self, cpu: Cpu) {
        if let Some(word) = self.0.get_mut(cpu.index() / 64) {
            *word &= !(1 << (cpu.0 % 64));
        }
    }

    /// The CPUs in both sets.
    pub fn intersection(&self, other: &CpuSet) -> CpuSet {
        CpuSet(array::from_fn(|word| self.0[word] & other.0[word]))
    }

    /// How many members there are.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        *self == CpuSet::default()
    }

    /// The members, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = Cpu> + use<> {
        let (mut words, mut at) = (self.0, 0);
        iter::from_fn(move || {
            while *words.get(at)? == 0 {
                at += 1;
            }
            let bit = words[at].trailing_zeros();
            words[at] &= words[at] - 1;
            Some(Cpu(at as u16 * 64 + bit as u16))
        })
    }
}

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> CpuSet {
        let mut set = CpuSet::default();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_set().entries(self.iter().map(|cpu| cpu.0)).finish()
    }
}

/// A CPU's position in the topology. Two CPUs share a core, cache or node if they have the same
/// number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Place {
    /// The CPU.
    pub cpu: Cpu,
    /// The core, of which it may be one hardware thread.
    pub core: u16,
    /// The last-level cache.
    pub cache: u16,
    /// The NUMA node.
    pub node: u16,
}

/// The online CPUs. A policy's topology never changes: after CPU hotplug, the host starts the policy
/// afresh from `init`, and tells it of each task.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology(Vec<Place>);

impl Topology {
    /// A machine with these CPUs.
    pub fn new(places: Vec<Place>) -> Topology {
        Topology(places)
    }

    /// A machine whose CPUs are whole cores, and share one cache.
    pub fn flat(cpus: u16) -> Topology {
        Topology((0..cpus).map(|n| Place { cpu: Cpu(n), core: n, cache: 0, node: 0 }).collect())
    }

    /// Each CPU's place.
    pub fn places(&self) -> &[Place] {
        &self.0
    }

    /// All the CPUs.
    pub fn cpus(&self) -> CpuSet {
        self.0.iter().map(|place| place.cpu).collect()
    }

    /// The CPUs that have a `part` in common with `cpu`, as in `sharing(cpu, |it| it.cache)`.
    pub fn sharing(&self, cpu: Cpu, part: impl Fn(&Place) -> u16) -> CpuSet {
        let own = self.0.iter().find(|place| place.cpu == cpu).map(&part);
        self.0.iter().filter(|place| Some(part(place)) == own).map(|place| place.cpu).collect()
    }
}
