//! Crashes on purpose, for tests. In a release build every function here is empty.
//!
//! `WAPPA_FAULTS`, in the environment of `wappa mount`, is a list with commas:
//!
//! | Word | The server |
//! |---|---|
//! | `during` | dies at one of the points within each request that is new |
//! | `after` | dies when it has served such a request, just before or after it answers |
//! | `every=N`, `seed=N` | does so only in one request of N, chosen by the seed |
//! | `slowly` | lets its other threads go on at each point, and for a moment before it dies |
//! | `recovering` | also dies in one recovery of four |
//! | `commit`, `checkpoint` | does that in the background all the time |
//! | `trusting` | keeps no checksums of its pages and guarded values |
//! | `accepting` | has a supervisor that dies in an upgrade, once that is final |

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use rustix::process::{Signal, getpid, kill_process};
use wappa::Options;

/// Few requests have more points than this.
const MOST_POINTS: u64 = 7;

static PLAN: LazyLock<Options> =
    LazyLock::new(|| Options::new(std::env::var("WAPPA_FAULTS").unwrap_or_default()));

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// At so many points from now, or else before answering.
    DieIn(u64),
    DieOnceAnswered,
}

thread_local!(static FAULT: Cell<Fault> = const { Cell::new(Fault::None) });

/// Whether the plan has this word.
#[inline]
pub fn asks_for(word: &str) -> bool {
    cfg!(debug_assertions) && PLAN.get(word).is_some()
}

fn draw(what: impl Hash, choices: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (PLAN.get("seed"), what, choices).hash(&mut hasher);
    hasher.finish() % choices.max(1)
}

/// Chooses the fault of the new request that this thread begins, and returns whether it is to die.
#[inline]
pub fn begin(request: u64) -> bool {
    let (during, after) = (asks_for("during"), asks_for("after"));
    let every = || PLAN.get("every").and_then(|number| number.parse().ok()).unwrap_or(1);
    if !(during || after) || draw((request, "whether"), every()) != 0 {
        return false;
    }
    FAULT.set(match draw(request, if during { MOST_POINTS } else { 2 }) {
        point if during => Fault::DieIn(point),
        0 => Fault::DieIn(u64::MAX),
        _ => Fault::DieOnceAnswered,
    });
    true
}

/// A point within a request.
#[inline]
pub fn point() {
    if asks_for("slowly") {
        std::thread::yield_now();
    }
    match fate() {
        Fault::DieIn(0) => die(),
        Fault::DieIn(points) => FAULT.set(Fault::DieIn(points - 1)),
        _ => {}
    }
}

/// The request has been served.
#[inline]
pub fn served() {
    if matches!(fate(), Fault::DieIn(_)) {
        die();
    }
}

/// And answered.
#[inline]
pub fn answered() {
    if fate() != Fault::None {
        die();
    }
}

/// A point within a recovery.
#[inline]
pub fn recovering(step: &str) {
    if asks_for("recovering") && draw((std::process::id(), step), 8) == 0 {
        die();
    }
}

/// A point that has a word of its own.
#[inline]
pub fn die_if_asked(word: &str) {
    if asks_for(word) {
        die();
    }
}

#[inline]
fn fate() -> Fault {
    if cfg!(debug_assertions) { FAULT.get() } else { Fault::None }
}

fn die() -> ! {
    if asks_for("slowly") {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let _ = kill_process(getpid(), Signal::KILL);
    std::process::abort()
}
