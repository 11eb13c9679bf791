//! Keeps the OOM killer away from the supervisor and its standby, whose deaths would free next to nothing.

use procfs::process::Process;
use serde::{Deserialize, Serialize};
use wappa_os::process;

const EXEMPT: i16 = -1000;
const HIGHEST: i16 = 1000;
/// Each point counts as a thousandth of the memory. A larger margin would put the servers ahead of
/// the program that is using the memory up.
const MARGIN: i16 = 2;

/// The `oom_score_adj` of a mount's processes.
#[derive(Serialize, Deserialize)]
pub struct Scores {
    /// That of the command that mounted.
    inherited: i16,
    /// What a replaceable server adds, if the supervisor could not lower its own.
    margin: i16,
    kills: Option<i64>,
}

impl Scores {
    /// Leaves this process's score as it is.
    pub fn new() -> Scores {
        let own = Process::myself().and_then(|it| it.oom_score_adj());
        Scores { inherited: own.unwrap_or(0), margin: MARGIN, kills: count_kills() }
    }

    /// Exempts this process, which takes `CAP_SYS_RESOURCE`. Servers inherit that until they are ranked.
    pub fn protect_supervisor(&mut self) {
        if Process::myself().and_then(|it| it.set_oom_score_adj(EXEMPT)).is_ok() {
            self.margin = 0;
        }
    }

    /// Sets a server's score. One that has no successor is worth as much as the supervisor.
    pub fn rank(&self, pid: u32, is_replaceable: bool) {
        let score = (self.inherited + if is_replaceable { self.margin } else { 0 }).min(HIGHEST);
        if let Err(error) = process::open(pid).and_then(|it| it.set_oom_score_adj(score)) {
            log::debug!("cannot set the OOM score of server {pid}: {error}");
        }
    }

    /// Whether the OOM killer has killed anything since the last call. From then on servers add no
    /// margin: killing one frees nothing for long, so the next victim had better be another program.
    pub fn has_killer_run(&mut self) -> bool {
        let earlier = std::mem::replace(&mut self.kills, count_kills());
        if earlier != self.kills {
            self.margin = 0;
        }
        earlier != self.kills
    }
}

/// The OOM killer counts resident code as a process's memory, and most of the supervisor's is
/// needed only to mount.
pub fn shrink_supervisor() {
    if let Err(error) = process::unmap_resident_code() {
        log::debug!("cannot unmap the supervisor's code: {error}");
    }
}

/// How many processes the OOM killer has killed on the whole machine, also within control groups.
fn count_kills() -> Option<i64> {
    procfs::vmstat().ok()?.remove("oom_kill")
}
