//! The command lines of `wappa subvolume`, and what they print.

use std::io::{self, BufRead, BufWriter, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use serde_json::{Value, json};
use wappa::Subvolume;
use wappa_os::{report, size};

use crate::calls::{self, Dir, relative};
use crate::changes::Change;
use crate::comparison::Comparison;
use crate::{restore, transfer};

/// The arguments of `wappa subvolume`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,

    /// Print one JSON object. `send` prints it on standard error.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make an empty subvolume.
    Create {
        /// Its path, which must not exist.
        dir: PathBuf,
    },
    /// List the subvolumes at and below a directory, with what each uses.
    List {
        /// The directory.
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Delete a subvolume with all its files. Its space is freed in the background.
    Delete {
        /// Its root.
        dir: PathBuf,
    },
    /// Make a read-only copy of a subvolume or a directory, at one instant.
    Snapshot(CopyArgs),
    /// Make a writable copy of a subvolume or a directory, at one instant.
    Fork(CopyArgs),
    /// Show what was added, removed, changed and renamed between two copies of a tree.
    Diff {
        /// The earlier copy.
        old: PathBuf,
        /// The later copy.
        new: PathBuf,
    },
    /// Replace a subvolume or a directory by a fork of a snapshot, in one step.
    Restore {
        /// What is replaced.
        dir: PathBuf,
        /// What it is to be like.
        snapshot: PathBuf,
    },
    /// Write a snapshot to standard output, for `receive`.
    Send {
        /// The snapshot.
        snapshot: PathBuf,
        /// Leave out what this snapshot has. The receiver must have that one.
        #[arg(long, value_name = "OLDER")]
        since: Option<PathBuf>,
    },
    /// Make snapshots from what `send` has written, on standard input.
    Receive {
        /// The directory that gets them.
        dir: PathBuf,
    },
    /// Set how much a subvolume may use.
    Limit {
        /// Its root.
        dir: PathBuf,
        /// A size such as 10G, or `none`.
        #[arg(value_parser = parse_limit)]
        size: u64,
    },
}

#[derive(clap::Args)]
struct CopyArgs {
    /// What is copied. The subvolumes in it are left out.
    src: PathBuf,
    /// The copy's path, which must not exist.
    dest: PathBuf,
}

fn parse_limit(text: &str) -> Result<u64, &'static str> {
    match text {
        "none" => Ok(0),
        _ => Some(size::parse(text)?).filter(|&bytes| bytes > 0).ok_or("for no limit, say none"),
    }
}

/// Runs `wappa subvolume`.
pub fn run(args: &Args) -> Result<()> {
    let cannot = |what: &str, path: &Path| format!("cannot {what} {}", path.display());
    let subvolume = match &args.command {
        Command::Create { dir } => {
            let umask = rustix::process::umask(Mode::empty()).bits() as u16;
            calls::create(dir, umask).with_context(|| cannot("create", dir))?;
            dir
        }
        command @ (Command::Snapshot(CopyArgs { src, dest })
        | Command::Fork(CopyArgs { src, dest })) => {
            let outcome = calls::copy(src, dest, matches!(command, Command::Snapshot(_)), None);
            outcome.with_context(|| format!("{} to {}", cannot("copy", src), dest.display()))?;
            dest
        }
        Command::Limit { dir, size } => {
            calls::limit(dir, *size).with_context(|| cannot("limit", dir))?;
            dir
        }
        Command::Restore { dir, snapshot } => {
            &restore(dir, snapshot).with_context(|| cannot("restore", dir))?
        }
        Command::Delete { dir } => {
            calls::delete(dir).with_context(|| cannot("delete", dir))?;
            return print(args, json!({ "path": dir.to_string_lossy() }), []);
        }
        Command::List { dir } => return list(args, dir).with_context(|| cannot("list", dir)),
        Command::Diff { old, new } => {
            return diff(args, old, new)
                .with_context(|| format!("{} with {}", cannot("compare", old), new.display()));
        }
        Command::Send { snapshot, since } => {
            return send(args, snapshot, since.as_deref())
                .with_context(|| cannot("send", snapshot));
        }
        Command::Receive { dir } => {
            return receive(args, dir).with_context(|| cannot("receive into", dir));
        }
    };
    if args.json { print(args, describe(subvolume)?, []) } else { Ok(()) }
}

fn print(args: &Args, object: Value, lines: impl IntoIterator<Item = String>) -> Result<()> {
    Ok(if args.json { report::print([object.to_string()]) } else { report::print(lines) }?)
}

/// Returns the directory's absolute path, since a relative one may lead through the old tree.
fn restore(dir: &Path, snapshot: &Path) -> Result<PathBuf> {
    let (dir, current) = (Dir::open(dir)?, env::current_dir());
    let inode = |path: &Path| fs::metadata(path).map(|it| it.ino()).ok();
    let inode_before = inode(Path::new("."));
    restore::restore(&dir, snapshot)?;
    if current.is_ok_and(|it| it.starts_with(&dir.path) && inode(&it) != inode_before) {
        report::say("your working directory was in the old tree; run: cd \"$PWD\"");
    }
    Ok(dir.path)
}

fn list(args: &Args, path: &Path) -> Result<()> {
    let row = |kind: &str, used: &str, limit: &str, created: &str, path: &str| {
        format!("{kind:9}  {used:>10}  {limit:>10}  {created:20}  {path}")
    };
    let (dir, mut objects) = (Dir::open(path)?, Vec::new());
    let mut lines = vec![row("KIND", "USED", "LIMIT", "CREATED", "PATH")];
    for it in dir.subvolumes()? {
        let (path, used) =
            (path.iter().chain(relative(&it)).collect::<PathBuf>(), dir.used_bytes(&it)?);
        let kind = if it.read_only { "snapshot" } else { "writable" };
        let limit = it.limit_bytes.map_or("none".into(), size::show);
        lines.push(row(kind, &size::show(used), &limit, &created(&it), &path.to_string_lossy()));
        objects.push(as_json(&path, &it, used));
    }
    print(args, json!({ "subvolumes": objects }), lines)
}

fn diff(args: &Args, old: &Path, new: &Path) -> Result<()> {
    Dir::open(new)?.subvolume()?;
    let comparison = Comparison::new(Some(old), new)?;
    let changes = comparison.changes();
    let objects: Vec<_> = changes.iter().map(Change::as_json).collect();
    print(args, json!({ "changes": objects }), changes.iter().map(Change::to_string))
}

fn send(args: &Args, snapshot: &Path, since: Option<&Path>) -> Result<()> {
    ensure!(!io::stdout().is_terminal(), "the stream is binary; send it to a file or a pipe");
    // Standard output would look for the ends of lines.
    let out = fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let bytes = transfer::send(snapshot, since, BufWriter::with_capacity(1 << 16, out))?;
    if args.json {
        eprintln!("{}", json!({ "path": snapshot.to_string_lossy(), "stream_bytes": bytes }));
    }
    Ok(())
}

/// Streams may follow each other.
fn receive(args: &Args, path: &Path) -> Result<()> {
    ensure!(
        !io::stdin().is_terminal(),
        "give it what `wappa subvolume send` writes, on standard input"
    );
    let (dir, mut input, mut objects) = (Dir::open(path)?, io::stdin().lock(), Vec::new());
    dir.subvolume()?;
    while objects.is_empty() || !input.fill_buf()?.is_empty() {
        let snapshot = path.join(transfer::receive(&dir, &mut input)?);
        // Adding up what it uses takes time for each of its files.
        objects.push(if args.json { describe(&snapshot)? } else { Value::Null });
    }
    print(args, json!({ "subvolumes": objects }), [])
}

fn describe(path: &Path) -> Result<Value> {
    let dir = Dir::open(path)?;
    let subvolume = dir.subvolume()?.with_context(|| format!("{} has gone", path.display()))?;
    Ok(as_json(path, &subvolume, dir.used_bytes(&subvolume)?))
}

fn created(subvolume: &Subvolume) -> String {
    let since_epoch = Duration::from_nanos(subvolume.created.0.max(0) as u64);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string()
}

fn as_json(path: &Path, it: &Subvolume, used_bytes: u64) -> Value {
    json!({
        "path": path.to_string_lossy(),
        "number": it.number,
        "read_only": it.read_only,
        "uuid": hex::encode(it.uuid),
        "created": created(it),
        "used_bytes": used_bytes,
        "limit_bytes": it.limit_bytes,
    })
}
