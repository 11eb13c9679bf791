//! How one supervisor follows another, after a death or in an upgrade.
//!
//! A supervisor saves its state after each change, and before each order that cannot be taken back.
//! Its [standby](crate::standby_supervisor) loads that state, and closes the descriptors that the state
//! does not name. A server that had been started but not yet saved thus exits. The saved [`Phase`]
//! tells what else was left half done.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::{self, ExitCode, Stdio};
use std::time::Duration;
use std::{env, fs, io, mem};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wappa_oplog::{Notes, held};
use wappa_os::logging;

use crate::child::Program;
use crate::control::Listener;
use crate::link::Order;
use crate::process::Process;
use crate::signals::Signals;
use crate::standby_supervisor::{self, StandbySupervisor};
use crate::supervisor::{REPLY_TIMEOUT, Supervisor};
use crate::{mount, oom, server};

/// The variable in whose presence `serve` is no server.
pub const ROLE: &str = "WAPPA_SUPERVISOR";
/// Its value for a supervisor. The number changes with the layout of anything that one saves.
pub const RESUME: &str = "resume-2";
/// Its value for a program that only says, by its exit status, whether it knows that layout.
const CHECK: &str = "check-2";
/// Likewise, whether it knows any.
const CHECK_ANY: &str = "check";

const SLOT_BYTES: u64 = 16 << 20;
pub const STATE_BYTES: u64 = 2 * SLOT_BYTES;
/// So many supervisors in a row that never answered a tool have died of the state that they loaded.
const MAX_DEATHS: u32 = 100;

/// How a server program's release compares with the supervisor's.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Release {
    /// It can follow this supervisor.
    SameLayout,
    OtherLayout,
    First,
}

impl Release {
    pub fn of(program: &Program) -> Release {
        if is_running(program) || passes(program, CHECK) {
            Release::SameLayout
        } else if passes(program, CHECK_ANY) {
            Release::OtherLayout
        } else {
            Release::First
        }
    }
}

/// What a supervisor was doing with its server.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Serving,
    /// The server may have been paused for an upgrade.
    HandingOver,
    /// The server is an upgrade's successor, and may be waiting for `Accept`.
    Accepting,
    /// The server is finishing a dead one's work.
    Recovering,
    /// The supervisor is to exit, so that a new version takes over.
    Retiring,
}

#[derive(Serialize, Deserialize)]
pub struct Succession {
    #[serde(skip)]
    standby: Option<StandbySupervisor>,
    /// Two slots, written in turn.
    notes: Notes,
    saves: u64,
    pub phase: Phase,
    deaths: u64,
    deaths_in_a_row: u32,
}

impl Succession {
    pub fn new() -> io::Result<Succession> {
        Ok(Succession {
            standby: None,
            notes: Notes::new(SLOT_BYTES)?,
            saves: 0,
            phase: Phase::Serving,
            deaths: 0,
            deaths_in_a_row: 0,
        })
    }

    pub fn standby(&self) -> Option<&Process> {
        self.standby.as_ref().map(|standby| &standby.process)
    }

    /// Lines of `key=value`.
    pub fn status(&mut self) -> String {
        self.deaths_in_a_row = 0;
        let standby = self.standby().map(|it| format!("standby_supervisor_pid={}\n", it.pid));
        format!("supervisor_recoveries={}\n{}", self.deaths, standby.unwrap_or_default())
    }
}

impl Supervisor {
    /// Saves the state, as that of `phase`.
    pub fn enter(&mut self, phase: Phase) {
        self.succession.phase = phase;
        self.succession.saves += 1;
        let Succession { notes, saves, .. } = &self.succession;
        if let Err(error) = notes.put(saves % 2, &(saves, &*self)) {
            log::warn!("the supervisor cannot save its state, and so has no standby: {error}");
            self.succession.standby = None;
            self.succession.saves -= 1;
        }
    }

    /// Saves the state, and starts a standby supervisor if there is none.
    pub fn keep_standby_supervisor(&mut self) {
        let saves = self.succession.saves;
        self.enter(self.succession.phase);
        let succession = &mut self.succession;
        succession.standby.take_if(|it| it.process.ends_within(Some(Duration::ZERO)));
        if let (Some(program), None) = (&self.program, &succession.standby)
            && program.release == Release::SameLayout
            && succession.deaths_in_a_row < MAX_DEATHS
            && succession.saves > saves
        {
            let warn = |error: &_| log::warn!("cannot start a standby supervisor: {error:#}");
            let started = StandbySupervisor::start(program, succession.notes.as_fd());
            succession.standby = started.inspect_err(warn).ok();
        }
    }

    /// After an upgrade, arranges for the server's program to supervise too.
    pub fn follow_server_program(&mut self) {
        let Some(program) = &self.program else { return };
        let is_own = is_running(program);
        // It is ended only when its replacement has been appointed.
        let outdated = self.succession.standby.take_if(|_| !is_own);
        self.keep_standby_supervisor();
        drop(outdated);
        if !is_own && self.succession.standby.is_some() {
            self.enter(Phase::Retiring);
        }
    }

    /// Exits, with all descriptors left open, if a new version is to take over.
    pub fn retire_if_due(&mut self) {
        if self.succession.phase == Phase::Retiring {
            self.keep_standby_supervisor();
            if self.succession.standby.is_some() {
                process::exit(0);
            }
            self.enter(Phase::Serving);
        }
    }

    fn finish_phase(&mut self, phase: Phase) {
        self.server.assume_serving();
        match phase {
            // The last supervisor may have taken the answer that it was skipping to.
            Phase::Serving | Phase::Retiring if self.server.is_skipping() => {
                self.server.skip_messages()
            }
            Phase::Serving | Phase::Retiring => {}
            Phase::HandingOver => {
                self.server.notify(&Order::Resume);
                self.server.skip_messages();
            }
            // A server that has had this order before refuses it.
            Phase::Accepting => self.server.order(&Order::Accept, &[]),
            Phase::Recovering => {
                self.server.kill("it got SIGKILL, since its supervisor had died".into());
            }
        }
        self.enter(Phase::Serving);
        if self.is_signalled {
            self.server.notify(&Order::Leave);
        } else if self.server.end().is_none() {
            self.keep_standby();
            // The last supervisor may have died before an upgrade had replaced it.
            self.follow_server_program();
        }
    }
}

fn is_running(program: &Program) -> bool {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    let theirs = program.open().and_then(|it| it.metadata()).map(identity);
    theirs.is_ok_and(|theirs| fs::metadata("/proc/self/exe").is_ok_and(|it| identity(it) == theirs))
}

/// The first release fails, since its standard input is no link.
fn passes(program: &Program, check: &str) -> bool {
    let Ok(mut child) = program.command().env(ROLE, check).stdin(Stdio::null()).spawn() else {
        return false;
    };
    if let Ok(process) = Process::open(child.id()) {
        let _ = crate::link::readable([process.as_fd()], Some(REPLY_TIMEOUT));
        process.kill();
    }
    child.wait().is_ok_and(|status| status.success())
}

/// Whether `serve` was run for [`main`].
pub fn is_asked_for() -> bool {
    env::var_os(ROLE).is_some()
}

/// Supervises the mount whose state is on standard input.
pub fn main() -> Result<ExitCode> {
    let role = env::var(ROLE)?;
    if role == CHECK || role == CHECK_ANY {
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(role == RESUME, "only a mount's supervisor sets {ROLE}");
    // SAFETY: the program has just started, and has opened nothing.
    unsafe { held::inherit() }?;
    let signals = Signals::catch()?;
    let mut supervisor = load().context("cannot take over from the last supervisor")?;
    server::take_program_name();
    logging::set_source(&supervisor.spec.source);

    let succession = &mut supervisor.succession;
    if succession.phase == Phase::Retiring {
        succession.phase = Phase::Serving;
    } else {
        log::error!("the supervisor has died, and its standby takes over");
        succession.deaths += 1;
        succession.deaths_in_a_row += 1;
    }
    // The stand-in has a copy of the descriptors, so none may change until it has ended.
    let stand_in = standby_supervisor::stand_in(succession.notes.as_fd());
    supervisor.keep_standby_supervisor();
    stand_in.iter().for_each(|it| _ = it.end());

    let listener = reopen(&mut supervisor).unwrap_or_else(|error| {
        // Dropping the supervisor would kill the server. The standby tries again.
        log::error!("cannot take over from the last supervisor: {error:#}");
        process::exit(1)
    });
    held::close_unclaimed();
    let phase = mem::take(&mut supervisor.succession.phase);
    supervisor.finish_phase(phase);
    oom::shrink_supervisor();
    mount::supervise_until_end(supervisor, listener, &signals)
}

fn reopen(supervisor: &mut Supervisor) -> Result<Listener> {
    let Supervisor { direct_listener, mounted, spec, holdings, control, .. } = supervisor;
    let listener = Listener::new(control.as_ref().context("the control socket is missing")?)?;
    holdings.resume()?;
    if let Some(direct) = direct_listener {
        direct.open(mounted.number.clone())?;
        spec.direct = Some(direct.setup());
    }
    Ok(listener)
}

fn load() -> Result<Supervisor> {
    let notes = Notes::within(io::stdin().as_fd().try_clone_to_owned()?.into(), SLOT_BYTES);
    rustix::stdio::dup2_stdin(io::stderr())?;
    let newest = u64::from(notes.get::<u64>(1) > notes.get(0));
    Ok(notes.get::<(u64, Supervisor)>(newest).context("its state is unreadable")?.1)
}
