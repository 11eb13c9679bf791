//! `replay`: runs the calls of a trace again, on one thread and with no mount.

mod call;
mod copy;

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, mem};

use anyhow::{Context, Result, anyhow, bail, ensure};
use wappa::block::Geometry;
use wappa::op::ContextRecord;
use wappa::op::trace::{Entry, Setting};
use wappa::{Backlog, Declaration, Failure, FileSystem, Journal, Mount, Start};
use wappa_os::{TraceReader, logging, report};

use self::call::{Call, abbreviated, shown};
use self::copy::{Copy, Index};

/// Set in the process that gdb runs.
const UNDER_GDB: &str = "WAPPA_UNDER_GDB";

/// The call being made, counted from one. A debugger can watch it.
static CALL_NUMBER: AtomicU64 = AtomicU64::new(0);

/// The arguments of `replay`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct ReplayArgs {
    /// What `wappa mount --record` wrote, or a recovery's report.
    pub trace: PathBuf,

    /// Where to find any block that the trace lacks. It is only read.
    #[arg(long)]
    pub image: Option<PathBuf>,

    /// Only print the calls and their results.
    #[arg(long, conflicts_with_all = ["image", "gdb"])]
    pub list: bool,

    /// Run under gdb.
    #[arg(long)]
    pub gdb: bool,
}

impl ReplayArgs {
    /// The name of the file system that was recorded.
    pub fn file_system(&self) -> Result<String> {
        self.with_setting(|setting| Ok(setting.name.into()))
    }

    fn with_setting<T>(&self, then: impl FnOnce(Setting) -> Result<T>) -> Result<T> {
        let (mut reader, mut buffer) = (TraceReader::open(&self.trace)?, Vec::new());
        loop {
            match reader.next_entry(&mut buffer)? {
                Some(Entry::Setting(setting)) => return then(setting),
                Some(_) => {}
                None => bail!("no file system got to start in this trace; read it with --list"),
            }
        }
    }
}

/// Replays or lists the trace. The status is a failure if a call's result differs.
pub fn run(declaration: &Declaration, args: &ReplayArgs) -> Result<ExitCode> {
    if args.gdb && env::var_os(UNDER_GDB).is_none() {
        let mut gdb = Command::new("gdb");
        gdb.args(["--quiet", "--args"]).arg(env::current_exe()?).args(env::args_os().skip(1));
        return Err(anyhow!(gdb.env(UNDER_GDB, "1").exec()).context("cannot run gdb; install it"));
    }
    if args.list {
        return list(args).map(|()| ExitCode::SUCCESS);
    }
    // The calls would be made a second time, on a live service's files.
    ensure!(
        !declaration.is_stateless()
            || declaration.is_read_only() && declaration.max_directories() == 0,
        "{} keeps its files outside Wappa, where a replay may not go; read the trace with --list",
        declaration.name()
    );
    wappa::host::refuse_network();
    let started = args.with_setting(|setting| start(declaration, &setting, args));
    check_offline(declaration)?;
    let (fs, copy, has_key) = started?;
    logging::on_panic(|panic| {
        let _ = report::print([format!("call {}: {panic}", CALL_NUMBER.load(Relaxed))]);
    });
    let differs = for_each_call(args, &mut |number, call| {
        // A call that was parked has changed nothing, and comes again.
        if call.result == Some(Err(wappa::Errno::EINPROGRESS)) {
            return Ok(false);
        }
        CALL_NUMBER.store(number, Relaxed);
        if call.result.is_none() {
            report::print([format!("call {number} never returned: {}", abbreviated(&call.op))])?;
        }
        let new = call.repeat(&*fs, has_key);
        check_offline(declaration)?;
        let (Some(new), Some(old)) = (new, &call.result) else { return Ok(false) };
        report::print([
            format!("call {number} differs: {}", abbreviated(&call.op)),
            format!("  recorded: {}", shown(old)),
            format!("  replayed: {}", shown(&new)),
        ])?;
        Ok(true)
    })?;
    if !differs {
        report::print([format!("{} calls went as recorded", CALL_NUMBER.load(Relaxed))])?;
    } else if copy.is_some_and(|copy| copy.has_guessed()) {
        report::print(["the replay has read blocks that the trace lacks; --image supplies them"])?;
    }
    Ok(if differs { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn check_offline(declaration: &Declaration) -> Result<()> {
    ensure!(
        !wappa::host::has_wanted_network(),
        "{} needs the network, which a replay may not use; read the trace with --list",
        declaration.name()
    );
    Ok(())
}

fn list(args: &ReplayArgs) -> Result<()> {
    let print = &mut |number, Call { op, result, .. }: &Call| {
        let result = result.as_ref().map_or("no return".into(), shown);
        Ok(report::print([format!("{number}  {} -> {result}", abbreviated(op))]).map(|()| false)?)
    };
    for_each_call(args, print).map(drop)
}

/// Prints the notes, and shows each call to `visit` until that says to stop. Returns whether it has.
fn for_each_call(
    args: &ReplayArgs,
    visit: &mut dyn FnMut(u64, &Call) -> Result<bool>,
) -> Result<bool> {
    let (mut reader, mut number) = (TraceReader::open(&args.trace)?, 0);
    let (mut buffer, mut begun) = (Vec::new(), Vec::new());
    // The numbers of the call whose beginning is in `begun`.
    let mut chosen = None::<Vec<u64>>;
    loop {
        let entry = reader.next_entry(&mut buffer)?;
        let result = match &entry {
            Some(Entry::Read(..)) => continue,
            Some(Entry::Chosen(drawn)) => {
                chosen.iter_mut().for_each(|chosen| chosen.push(*drawn));
                continue;
            }
            Some(Entry::Return(result)) => Some(result.clone()),
            _ => None,
        };
        if let Some(chosen) = chosen.take()
            && let Some(Entry::Call(caller, now, op)) = Entry::decode(&begun)
        {
            let mut context = ContextRecord::default();
            (context.caller, context.now, context.chosen) = (caller, now, chosen);
            number += 1;
            if visit(number, &Call { context, op, result })? {
                return Ok(true);
            }
        }
        match entry {
            Some(Entry::Call(..)) => {
                chosen = Some(Vec::new());
                mem::swap(&mut begun, &mut buffer);
            }
            Some(Entry::Note(text)) => report::print([format!("# {text}")])?,
            Some(Entry::Setting(it)) => report::print([format!("# {} {}", it.name, it.version)])?,
            Some(_) => {}
            None => break,
        }
    }
    report::print(reader.is_torn.then_some("# the trace ends in the middle of an entry"))?;
    Ok(false)
}

/// A file system, its device if it has one, and whether it has a key.
type Started = (Box<dyn FileSystem>, Option<Arc<Copy>>, bool);

fn start(declaration: &Declaration, setting: &Setting, args: &ReplayArgs) -> Result<Started> {
    let copy = setting.device.map(|(bytes, sector)| copy(Geometry::new(bytes, sector), args));
    let copy = copy.transpose()?.map(Arc::new);
    let mut mount = Mount::new(copy.iter().map(|copy| copy.clone() as _).collect())?;
    (mount.source, mount.options) = (setting.source.into(), setting.options.clone());
    (mount.read_only, mount.cache_bytes) = (setting.read_only, setting.cache_bytes);
    (mount.key, mount.background) = (wappa::host::read_key(&mount.options)?, false);
    if setting.is_resuming {
        (mount.start, mount.journal) = (Start::Resuming, Some(Arc::new(Changes::of(args)?) as _));
    }
    let (fs, _) = setting.context.replay(&drop, |cx| declaration.init(cx, &mount));
    let fs = fs.with_context(|| format!("{} does not start on this trace", declaration.name()))?;
    Ok((fs, copy, !mount.key.is_empty()))
}

fn copy(geometry: Geometry, args: &ReplayArgs) -> Result<Copy> {
    ensure!(geometry.sector_bytes.is_power_of_two(), "the trace names an impossible device");
    let (mut reader, mut buffer, mut index) =
        (TraceReader::open(&args.trace)?, Vec::new(), Index::default());
    // Damage shows when the calls get that far.
    while let Ok(Some(entry)) = reader.next_entry(&mut buffer) {
        if let Entry::Read(offset, bytes) = entry {
            index.add(offset, bytes.len(), reader.offset() - bytes.len() as u64);
        }
    }
    let open = |path: &PathBuf| {
        File::open(path).with_context(|| format!("cannot open {}", path.display()))
    };
    Ok(Copy::new(geometry, index, open(&args.trace)?, args.image.as_ref().map(open).transpose()?))
}

/// The changes that the recorded file system had to redo. A server's report has calls in their place.
struct Changes(Vec<Vec<u8>>);

impl Changes {
    fn of(args: &ReplayArgs) -> Result<Changes> {
        let (mut reader, mut buffer) = (TraceReader::open(&args.trace)?, Vec::new());
        let mut changes = Vec::new();
        loop {
            match reader.next_entry(&mut buffer)? {
                Some(Entry::Change(change)) => changes.push(change.to_vec()),
                Some(Entry::Setting(_)) | None => return Ok(Changes(changes)),
                Some(_) => {}
            }
        }
    }
}

impl Journal for Changes {
    fn resume(&self, _: u64) -> Result<Backlog, Failure> {
        let mut backlog = Backlog::default();
        backlog.changes.clone_from(&self.0);
        Ok(backlog)
    }

    /// A checkpoint that the recorded run did not take would read blocks that the trace lacks.
    fn log_bytes(&self) -> u64 {
        u64::MAX
    }

    fn keep(&self, _: u64, _: &[u8]) {}

    fn durable(&self, _: u64) {}

    fn dispute(&self, _: &str) {}
}
