//! A recording, read and checked.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use wappa_sched::host::trace::{self, Entry, MAGIC, Step};
use wappa_sched::{CpuSet, Declaration};

use crate::sequencer;

/// What `wappa sched start --record` wrote.
pub struct Recording {
    policy: String,
    /// In the order of their turns.
    pub(crate) entries: Vec<Entry<'static>>,
    /// The first turn that is missing from the recording. Replay cannot go beyond it.
    pub(crate) end_turn: u64,
    /// The most calls that are under way at once.
    pub(crate) overlap: usize,
    caveat: &'static str,
}

impl Recording {
    /// Whether `path` is a file that begins like a recording, of any version.
    pub fn is_at(path: &Path) -> bool {
        let mut start = [0; MAGIC.len() - 1];
        // Reading from a pipe would consume bytes that its next reader needs.
        path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && MAGIC.starts_with(&start)
    }

    /// Reads a file, all of which must fit in memory.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(anyhow::Error::new);
        bytes
            .and_then(|it| Self::parse(&it))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Takes the contents of such a file.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let mut entries = trace::parse(file)?;
        let end = entries.pop_if(|last| matches!(last, Entry::End { .. }));
        let Some(Entry::Start { turn: 0, name: policy, .. }) = entries.first() else {
            bail!("no policy got to start in this recording");
        };

        let (mut turns, mut open_until, mut overlap) = (Vec::new(), Vec::new(), 1);
        for entry in &entries {
            let first = turns.len();
            turns.extend(turns_of(entry));
            open_until.retain(|&last| last > entry.turn());
            open_until.extend(turns.last().copied());
            overlap = overlap.max(open_until.len());
            ensure!(
                turns[first..].is_sorted() && overlap <= CpuSet::CAPACITY,
                "the recording is damaged at turn {}",
                entry.turn()
            );
        }
        turns.sort_unstable();
        ensure!(turns.is_sorted_by(|a, b| a < b), "the recording is damaged: it has a turn twice");
        let unbroken = (0..).zip(&turns).take_while(|(position, turn)| position == *turn).count();

        let caveat = match end {
            Some(Entry::End { is_overrun: true }) => "the recording was overrun; until then, ",
            Some(_) if unbroken == turns.len() => "",
            _ => "the recording is cut short; until then, ",
        };
        Ok(Self { policy: policy.clone(), entries, end_turn: unbroken as u64, overlap, caveat })
    }

    /// The name of the policy that was recorded.
    pub fn policy(&self) -> &str {
        &self.policy
    }

    /// A line of text for each start and call, beginning with its turn.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.entries.iter().map(|entry| format!("{} {}", entry.turn(), describe(entry)))
    }

    /// Replays the recording. Returns the number of calls, or an error that describes the first
    /// difference.
    pub fn replay(self, policy: &Declaration) -> Result<u64> {
        let (recorded, given) = (&self.policy, policy.name());
        ensure!(recorded == given, "the recording is of {recorded:?}, and not of {given}");
        sequencer::run(self, policy)
    }

    /// A prefix for the final message, if the recording does not cover the whole run.
    pub(crate) fn caveat(&self) -> &'static str {
        self.caveat
    }
}

fn turns_of(entry: &Entry) -> impl Iterator<Item = u64> {
    let steps: &[Step] = if let Entry::Call { steps, .. } = entry { steps } else { &[] };
    let locks = steps.iter().filter_map(|step| match step {
        Step::Locked(turn) => Some(*turn),
        _ => None,
    });
    [entry.turn()].into_iter().chain(locks)
}

pub fn describe(entry: &Entry) -> String {
    match entry {
        Entry::Start { name, version, state: None, .. } => format!("start of {name:?} {version:?}"),
        Entry::Start { name, version, .. } => format!("upgrade to {name:?} {version:?}"),
        Entry::Call { call, answer, .. } => {
            let answer = answer.map_or("no answer".into(), |answer| format!("{answer:?}"));
            format!("CPU {} at {} ns: {:?} -> {answer}", call.cpu.0, call.now_ns, call.event)
        }
        Entry::End { .. } => "end".into(),
    }
}
