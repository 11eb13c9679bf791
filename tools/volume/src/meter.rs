//! Progress, for work that takes long.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};

/// A progress bar on the terminal's last line, which is wiped at the end.
pub struct Meter {
    activity: &'static str,
    is_seen: bool,
    shown: Cell<Option<u128>>,
}

impl Meter {
    pub fn new(activity: &'static str) -> Meter {
        Meter { activity, is_seen: io::stderr().is_terminal(), shown: Cell::new(None) }
    }

    pub fn is_seen(&self) -> bool {
        self.is_seen
    }

    pub fn show(&self, done: u64, total: u64) {
        let percent = u128::from(done.min(total)) * 100 / u128::from(total.max(1));
        if self.is_seen && self.shown.replace(Some(percent)) != Some(percent) {
            let bar = "#".repeat(percent as usize / 4);
            let _ = write!(io::stderr(), "\r{}: [{bar:25}] {percent:3}%", self.activity);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.shown.get().is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
