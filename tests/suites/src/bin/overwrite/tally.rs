//! What the cases have come to, and which kind needs more of them.

use std::collections::BTreeMap;
use std::fmt;

use crate::memory::Kind;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub cases: u64,
    /// The server died or hung, or worse.
    pub effects: u64,
    /// The op log was overwritten, and a successor did without that part. This is no effect.
    pub absorbed: u64,
    /// Failed mounts are among these.
    pub wrong: u64,
    pub failed_mounts: u64,
    pub damaged: u64,
    /// Servers that died before their overwrite. Many would say that the deadline is too short for
    /// the machine's load, and that some effects were none.
    pub unprovoked: u64,
}

impl Counts {
    pub fn is_harmless(self) -> bool {
        self.wrong + self.damaged == 0
    }

    fn add(&mut self, other: Counts) {
        self.cases += other.cases;
        self.effects += other.effects;
        self.absorbed += other.absorbed;
        self.wrong += other.wrong;
        self.failed_mounts += other.failed_mounts;
        self.damaged += other.damaged;
        self.unprovoked += other.unprovoked;
    }
}

pub struct Tally {
    by_kind: BTreeMap<Kind, Counts>,
    wanted: u64,
}

/// Much of a stack or a heap is never read again, so an effect there takes many cases.
fn share(kind: Kind) -> u64 {
    if kind == Kind::Pages { 2 } else { 1 }
}

impl Tally {
    pub fn new(kinds: &[Kind], wanted: u64) -> Tally {
        Tally { by_kind: kinds.iter().map(|&kind| (kind, Counts::default())).collect(), wanted }
    }

    /// The kind that is furthest behind its share, until there are enough effects.
    pub fn next_kind(&self) -> Option<Kind> {
        let shown = |counts: &Counts| counts.effects + counts.absorbed;
        let progress = |&(&kind, counts): &(&Kind, &Counts)| 10 * shown(counts) / share(kind);
        let (&kind, least) = self.by_kind.iter().min_by_key(progress)?;
        (self.total().effects.max(shown(least)) < self.wanted).then_some(kind)
    }

    pub fn add(&mut self, kind: Kind, counts: Counts) {
        self.by_kind.entry(kind).or_default().add(counts);
    }

    pub fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.by_kind.values().for_each(|&counts| total.add(counts));
        total
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "kind    cases  effects  absorbed  wrong answers  failed mounts  damaged disks"
        )?;
        let rows = self.by_kind.iter().map(|(kind, &counts)| (format!("{kind:?}"), counts));
        for (name, counts) in rows.chain([("all".into(), self.total())]) {
            let Counts { cases, effects, absorbed, wrong, failed_mounts, damaged, .. } = counts;
            write!(f, "{:6}{cases:7}{effects:9}{absorbed:10}", name.to_lowercase())?;
            writeln!(f, "{wrong:15}{failed_mounts:15}{damaged:15}")?;
        }
        writeln!(f, "servers that died before their overwrite: {}", self.total().unprovoked)
    }
}
