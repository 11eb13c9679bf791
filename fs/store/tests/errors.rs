//! What the log and the operator are told when the device fails.
//!
//! This is a program of its own because a process has only one logger.

use std::cell::RefCell;
use std::sync::Arc;

use wappa::log::{self, LevelFilter, Log, Metadata, Record};
use wappa::{Caller, Context, Errno, Failure, Mount, Timestamp};
use wappa_store::{Key, Need, Schema, Store, Transaction, Tree};
use wappa_testkit::{Io, SimDisk};

const SCHEMA: Schema = Schema::new("test", 1);
const CX: Context = Context::new(Caller::new(0, 0, 0), Timestamp(0));
const READ_ONLY: &str = "the volume is read-only until it is mounted again";

thread_local! {
    static LINES: RefCell<Vec<String>> = RefCell::default();
}

struct ThreadLogger;

impl Log for ThreadLogger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        LINES.with_borrow_mut(|lines| lines.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

fn mount(disk: &Arc<SimDisk>) -> Result<Mount, Failure> {
    // It fails if another test has set the same logger.
    let _ = log::set_logger(&ThreadLogger);
    log::set_max_level(LevelFilter::Error);
    // Servers run with these checks on, so they must hold on the paths that fail too.
    wappa::host::verify_memory(true);
    let mut mount = Mount::new(vec![disk.clone()])?;
    mount.background = false;
    Ok(mount)
}

/// A store with enough items for several leaves, none of them committed.
fn changed_store(disk: &Arc<SimDisk>) -> Result<Store, Failure> {
    let mut change = Transaction::new(Need::Growth);
    Store::format(&CX, &mount(disk)?, &SCHEMA, b"", &change)?;
    let store = Store::open(&CX, &mount(disk)?, &SCHEMA)?;
    (0..20).for_each(|object| change.put(Tree::Durable, Key::new(object, 0, 0), &[1; 900]));
    store.apply(&CX, &change)?;
    Ok(store)
}

#[test]
fn a_failed_commit_logs_its_cause_once() {
    for (io, request) in
        [(Io::Write, "write the batch that starts at block 1025"), (Io::Flush, "flush the device")]
    {
        let disk = SimDisk::new(16 << 20);
        let store = changed_store(&disk).unwrap();
        disk.fail(io, 1);
        assert_eq!([store.sync(), store.sync()], [Err(Errno::EIO); 2]);
        let line = format!("a commit failed (cannot {request}: input/output error); {READ_ONLY}");
        assert_eq!(LINES.take(), [line]);
    }
}

#[test]
fn a_failed_read_logs_its_block() {
    let disk = SimDisk::new(16 << 20);
    changed_store(&disk).unwrap().settle().unwrap();
    let store = Store::open(&CX, &mount(&disk).unwrap(), &SCHEMA).unwrap();
    disk.fail(Io::Read, 1);
    assert_eq!(store.get(Tree::Durable, Key::MIN, |_| ()), Err(Errno::EIO));
    let lines = LINES.take();
    assert!(matches!(&lines[..], [line] if line.starts_with("cannot read block ")), "{lines:?}");
}

#[test]
fn a_failed_format_says_which_request_failed() {
    let disk = SimDisk::new(16 << 20);
    disk.fail(Io::Write, 2);
    let failure = changed_store(&disk).err().unwrap();
    assert_eq!(failure, Failure::new(Errno::EIO, "cannot write block 1024: input/output error"));
}
