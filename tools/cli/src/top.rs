//! `wappa top`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use wappa_os::report;

use crate::activity::{Activity, Reading};
use crate::status;

const LEAST_INTERVAL: Duration = Duration::from_millis(10);
/// Takes the cursor to the top, and erases the screen.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// A direct mount's directory, or anything in it.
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

pub fn run(args: &Args) -> Result<()> {
    let read = || {
        let (mount, host) = status::find(&args.dir)?;
        let dir = mount.dir.display();
        let reading = Reading::of(host.description())
            .with_context(|| format!("{dir} has no workers; mount it with --host direct"))?;
        anyhow::Ok((format!("{dir}: {}, {}", host.get("fs"), host.get("state")), reading))
    };
    let (_, mut earlier) = read()?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        thread::sleep(args.interval);
        let (title, later) = read()?;
        let activity = Activity::between(&earlier, &later);
        let text = if args.json {
            serde_json::to_string(&activity)? + "\n"
        } else {
            page(title, &activity)
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            outcome => outcome?,
        }
        earlier = later;
    }
    Ok(())
}

/// On a terminal a report replaces the last one. Elsewhere it follows, and ends with an empty line.
fn page(title: String, activity: &Activity) -> String {
    let lines =
        [title].into_iter().chain(activity.lines()).map(|line| report::one_line(&line) + "\n");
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
