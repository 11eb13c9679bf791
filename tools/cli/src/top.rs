//! `wappa top`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{json, to_value};
use wappa_os::report;

use crate::activity::{Activity, CallRate, Reading};
use crate::metrics::Calls;
use crate::status;

const LEAST_INTERVAL: Duration = Duration::from_millis(10);
/// Takes the cursor to the top, and erases the screen.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// The mount's directory, or anything in it.
    dir: PathBuf,
    /// The time between two reports, such as 200ms or 5s.
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Stop after this many reports.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print each report as one line of JSON.
    #[arg(long)]
    json: bool,
}

/// A mount's counters at one moment.
struct Sample {
    taken: Instant,
    title: String,
    calls: Vec<Calls>,
    direct: Option<Reading>,
}

impl Sample {
    fn take(dir: &Path) -> Result<Sample> {
        let (mount, host) = status::find(dir)?;
        Ok(Sample {
            taken: Instant::now(),
            title: format!("{}: {}, {}", mount.dir.display(), host.get("fs"), host.get("state")),
            calls: Calls::all(&mount, host.description()),
            direct: Reading::of(host.description()),
        })
    }

    fn report_since(&self, earlier: &Sample, as_json: bool) -> Result<String> {
        let seconds = self.taken.duration_since(earlier.taken).as_secs_f64();
        let calls = CallRate::between(&earlier.calls, &self.calls, seconds);
        let direct = earlier.direct.as_ref().zip(self.direct.as_ref());
        let direct = direct.map(|(earlier, later)| Activity::between(earlier, later));
        if as_json {
            let mut report = direct.map_or(Ok(json!({ "seconds": seconds })), to_value)?;
            report["calls"] = to_value(calls)?;
            return Ok(format!("{report}\n"));
        }
        let direct = direct.iter().flat_map(|it| it.lines().into_iter().chain([String::new()]));
        Ok(page([self.title.clone()].into_iter().chain(direct).chain(CallRate::table(&calls))))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut earlier = Sample::take(&args.dir)?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        thread::sleep(args.interval);
        let later = Sample::take(&args.dir)?;
        match io::stdout().write_all(later.report_since(&earlier, args.json)?.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            outcome => outcome?,
        }
        // A server that is stuck gives no counters, so the next report reaches back over this one.
        if !later.calls.is_empty() {
            earlier = later;
        }
    }
    Ok(())
}

/// On a terminal a report replaces the last one. Elsewhere it follows, and ends with an empty line.
fn page(lines: impl Iterator<Item = String>) -> String {
    let lines = lines.map(|line| report::one_line(&line) + "\n");
    if !io::stdout().is_terminal() {
        return lines.collect::<String>() + "\n";
    }
    let rows = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_row.into());
    // The cursor needs a row. A terminal that does not know its size says zero.
    CLEAR.to_owned()
        + &lines.take(usize::checked_sub(rows, 1).unwrap_or(usize::MAX)).collect::<String>()
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let interval = humantime::parse_duration(text).ok();
    interval.filter(|&it| it >= LEAST_INTERVAL).ok_or("give a time of at least 10ms, such as 2s")
}
