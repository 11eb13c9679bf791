//! Where messages go: standard error, or the system log for a server in the background.
//!
//! `WAPPA_LOG` sets the level, from `off` to `trace`.

use std::backtrace::Backtrace;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;
use std::{env, panic, process, thread};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::report;

/// Both syslog daemons and the journal listen here.
const SYSTEM_LOG: &str = "/dev/log";
const DAEMON_FACILITY: u8 = 3 << 3;

/// The prefix that identifies this mount's lines in the system log.
static SOURCE: OnceLock<String> = OnceLock::new();

/// Where log messages go.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    /// For a program in the foreground. By default it logs only warnings and errors.
    StandardError,
    /// For a program in the background.
    SystemLog,
}

struct Logger {
    name: &'static str,
    to_system_log: bool,
}

/// Starts logging under a file system's name, and makes any panic end the process. The other
/// threads would go on serving state that the panicking one left half changed.
pub fn start(name: &'static str, destination: Destination) {
    let logger = Logger { name, to_system_log: destination == Destination::SystemLog };
    let default = if logger.to_system_log { LevelFilter::Info } else { LevelFilter::Warn };
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        let asked = env::var("WAPPA_LOG").ok().and_then(|level| level.parse().ok());
        log::set_max_level(asked.unwrap_or(default));
    }
    panic::set_hook(Box::new(|panic| {
        let thread = thread::current();
        let name = thread.name().unwrap_or("a thread");
        let message = format!("{name} {panic}\n{}", Backtrace::force_capture());
        message.lines().for_each(|line| log::error!("{line}"));
        process::abort();
    }));
}

/// Names the mount's source in each line of the system log from now on.
pub fn set_source(source: &[u8]) {
    SOURCE.get_or_init(|| report::one_line(&String::from_utf8_lossy(source)) + ": ");
}

/// Calls `handler` with a panic's message, before the process ends.
pub fn on_panic(handler: impl Fn(String) + Send + Sync + 'static) {
    let abort = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        handler(format!("it panicked at {place}: {}", panic.payload_as_str().unwrap_or_default()));
        abort(panic);
    }));
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    /// A message that cannot be delivered is dropped, so that logging never stops the file system.
    fn log(&self, record: &Record) {
        let (name, text) = (self.name, report::one_line(&record.args().to_string()));
        if !self.to_system_log {
            let _ = io::stderr().write_all(format!("{name}: {text}\n").as_bytes());
            return;
        }
        let severity = match record.level() {
            Level::Error => 3,
            Level::Warn => 4,
            Level::Info => 6,
            Level::Debug | Level::Trace => 7,
        };
        let (priority, pid) = (DAEMON_FACILITY | severity, process::id());
        let source = SOURCE.get().map_or("", String::as_str);
        let message = format!("<{priority}>{name}[{pid}]: {source}{text}");
        let _ = UnixDatagram::unbound().and_then(|socket| {
            socket.set_write_timeout(Some(std::time::Duration::from_millis(100)))?;
            socket.send_to(message.as_bytes(), SYSTEM_LOG)
        });
    }

    fn flush(&self) {}
}
