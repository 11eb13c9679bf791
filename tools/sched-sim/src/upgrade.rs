//! Upgrades, in the kernel's steps: batches of waiting tasks first, and then the rest in a pause.

use wappa_sched::host::watchdog::watch;
use wappa_sched::{Declaration, Failure};

use crate::kernel::Happening;
use crate::machine::Machine;

/// About how long the kernel takes to move a batch. The old version schedules meanwhile.
const BATCH_NS: u64 = 15_000;

impl Machine {
    /// Replaces the policy with another version. If that fails, the old one goes on. A little time
    /// passes for each batch of tasks that the old one hands over early.
    pub fn upgrade(&mut self, to: &Declaration) -> Result<(), Failure> {
        let mut successor = self.policy.start_successor(to)?;
        let mut batches = Vec::new();
        let mut has_given = false;
        while batches.len() < self.threads.len()
            && let Some(batch) = self.policy.hand_over_early()
        {
            has_given = true;
            let is_taken = watch(|| successor.take_over_early(&batch)).is_ok();
            batches.push(batch);
            self.run_until(self.now_ns + BATCH_NS);
            if !is_taken {
                self.take_back(&mut batches);
                successor = self.policy.start_successor(to)?;
                break;
            }
        }
        if has_given {
            self.online.iter().for_each(|cpu| self.interrupt(Happening::Wake(cpu)));
        }
        self.policy.replace(to, successor).inspect_err(|_| self.take_back(&mut batches))
    }

    fn take_back(&self, batches: &mut Vec<Vec<u8>>) {
        batches.drain(..).rev().for_each(|batch| self.policy.take_back(&batch));
    }
}
