//! `wappa prov log`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};
use wappa::OpenFlags;
use wappa_prov::{Deed, Entry, History, Record};

use crate::{json::write_list, print, text};

#[derive(clap::Args)]
pub struct Args {
    /// A file or a directory on a wappafs-prov mount.
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// List only what was done since then: an age such as 10m, or a date or time in UTC.
    #[arg(long, value_name = "TIME", value_parser = crate::scope::parse_since)]
    since: Option<i64>,
}

pub fn run(args: &Args) -> Result<()> {
    let record = Record::read(&args.path)?;
    let mut history = record.history();
    let log = history.log(&args.path)?;
    let entries = log.entries(&history).filter(|entry| Some(entry.time_ms) >= args.since);
    print(|out| {
        if args.json {
            write!(out, r#"{{"complete":{}"#, log.gaps.is_empty())?;
            write_list(out, r#","gaps":"#, log.gaps.iter().map(|gap| gap.name()))?;
            write_list(out, r#","events":"#, entries.map(|entry| to_json(&history, &entry)))?;
            return writeln!(out, "}}");
        }
        for entry in entries {
            writeln!(out, "{}", line(&history, &entry))?;
        }
        log.gaps.iter().try_for_each(|gap| writeln!(out, "This may be incomplete: {gap}."))
    })
}

fn verb(deed: &Deed) -> &'static str {
    match deed {
        Deed::Create => "create",
        Deed::Mkdir => "mkdir",
        Deed::Symlink(_) => "symlink",
        Deed::Open(_) => "open",
        Deed::Close(_) => "close",
        Deed::Truncate(_) => "truncate",
        Deed::Link => "link",
        Deed::Unlink { .. } => "unlink",
        Deed::Rename { .. } => "rename",
        _ => "touch",
    }
}

fn modes(flags: OpenFlags) -> Vec<String> {
    flags.iter_names().map(|(name, _)| name.to_lowercase()).collect()
}

fn line(history: &History, entry: &Entry) -> String {
    let detail = match &entry.deed {
        Deed::Symlink(target) if target != "" => format!(" -> {}", text::visible(target)),
        Deed::Open(flags) | Deed::Close(flags) => format!(" ({})", modes(*flags).join(", ")),
        Deed::Truncate(size) => format!(" to {size} bytes"),
        Deed::Unlink { died: true } => " (its last name)".into(),
        Deed::Rename { to, killed } => {
            format!(
                " to {}{}",
                text::file(to.as_ref(), None),
                if *killed { " (replacing it)" } else { "" }
            )
        }
        _ => String::new(),
    };
    let by = entry.by.map(|by| {
        format!(
            "  [pid {}, user {}, {}]",
            by.pid,
            by.uid,
            text::short_command(&history.run(by.run))
        )
    });
    let (time, file) = (text::time(entry.time_ms), text::file(entry.path.as_ref(), entry.ino));
    format!("{time} {:8} {file}{detail}{}", verb(&entry.deed), by.unwrap_or_default())
}

fn to_json(history: &History, entry: &Entry) -> Value {
    let mut event = json!({
        "time": text::time(entry.time_ms),
        "event": verb(&entry.deed),
        "path": entry.path.as_ref().map(text::unicode),
        "inode": entry.ino,
        "uid": entry.by.map(|by| by.uid),
        "pid": entry.by.map(|by| by.pid),
        "name": entry.by.map(|by| text::unicode(&history.run(by.run).name).into_owned()),
    });
    match &entry.deed {
        Deed::Symlink(target) => event["target"] = text::unicode(target).into(),
        Deed::Open(flags) | Deed::Close(flags) => event["mode"] = modes(*flags).into(),
        Deed::Truncate(size) => event["size"] = (*size).into(),
        Deed::Unlink { died } => event["died"] = (*died).into(),
        Deed::Rename { to, killed } => {
            (event["to"], event["replaced"]) =
                (to.as_ref().map(text::unicode).into(), (*killed).into());
        }
        _ => {}
    }
    event
}
