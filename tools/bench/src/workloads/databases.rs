//! SQLite, and Redis and RocksDB under their own benchmarks.

use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::program;
use crate::trial::Trial;

const SQLITE_COMMIT: Workload = Workload::durable("sqlite-commit", Unit::Operation);
const REDIS_SET: Workload = Workload::durable("redis-set", Unit::Operation);
const REDIS_GET: Workload = Workload::plain("redis-get", Unit::Operation);
const ROCKSDB_FILL: Workload = Workload::durable("rocksdb-fill", Unit::Operation);
const ROCKSDB_READ: Workload = Workload::plain("rocksdb-read", Unit::Operation);

pub const SQLITE: Script =
    Script::new(&[&SQLITE_COMMIT], sqlite).needing(Needs::programs(&["sqlite3"], &["sqlite3"]));
pub const REDIS: Script = Script::new(&[&REDIS_SET, &REDIS_GET], redis)
    .needing(Needs::programs(&["redis-server", "redis-benchmark", "redis-cli"], &["redis-server"]));
pub const ROCKSDB: Script = Script::new(&[&ROCKSDB_FILL, &ROCKSDB_READ], rocksdb)
    .needing(Needs::programs(&["db_bench"], &["rocksdb-tools"]));

const TIMEOUT: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_millis(20);

/// A server that listens only on a socket of its own.
struct Redis {
    server: Child,
    socket: PathBuf,
    _home: TempDir,
}

impl Redis {
    fn start(dir: &Path) -> Result<Redis> {
        let home = tempfile::tempdir()?;
        let (socket, mut command) = (home.path().join("socket"), program::command("redis-server")?);
        command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket);
        command.args(["--appendonly", "yes", "--appendfsync", "everysec"]).current_dir(dir);
        let server = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
        let (mut redis, started) = (Redis { server, socket, _home: home }, Instant::now());
        while !redis.ask("ping").is_ok_and(|answer| answer == "PONG") {
            let is_alive = redis.server.try_wait()?.is_none();
            ensure!(is_alive && started.elapsed() < TIMEOUT, "redis-server did not start");
            thread::sleep(RETRY);
        }
        Ok(redis)
    }

    fn ask(&self, request: &str) -> Result<String> {
        let mut command = program::command("redis-cli")?;
        Ok(program::run(command.arg("-s").arg(&self.socket).arg(request))?.trim().to_owned())
    }

    fn benchmark(&self, test: &str, requests: u64) -> Result<()> {
        let (mut command, count) = (program::command("redis-benchmark")?, requests.to_string());
        command.args(["-q", "-t", test, "-n", &count, "-r", &count, "-s"]).arg(&self.socket);
        program::run(&mut command).map(drop)
    }

    fn stop(mut self) -> Result<()> {
        self.ask("shutdown")?;
        ensure!(self.server.wait()?.success(), "redis-server ended badly");
        Ok(())
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        // It has ended already, unless something failed.
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}

/// With SQLite's defaults, each commit makes, syncs and removes a journal.
fn sqlite(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (dir, commits) = (trial.path().to_owned(), sizes.appends / 2);
    let run = |sql: &str| {
        let mut command = program::command("sqlite3")?;
        program::run(command.args(["-init", "/dev/null", "-bail", "db", sql]).current_dir(&dir))
    };
    run("create table t(x)")?;
    let script = tempfile::NamedTempFile::new()?;
    fs::write(&script, "insert into t values(randomblob(100));\n".repeat(commits as usize))?;
    let read = format!(".read '{}'", script.path().display());
    trial.time(&SQLITE_COMMIT, commits, |_| run(&read).map(drop))?;
    trial.remount()?;
    let rows = run("select count(*) from t")?;
    ensure!(rows.trim() == commits.to_string(), "SQLite has {} of {commits} rows", rows.trim());
    Ok(())
}

fn redis(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (redis, mut keys) = (Redis::start(trial.path())?, String::new());
    trial.time(&REDIS_SET, sizes.requests, |_| {
        redis.benchmark("set", sizes.requests)?;
        keys = redis.ask("dbsize")?;
        redis.stop()
    })?;
    trial.remount()?;
    let redis = Redis::start(trial.path())?;
    ensure!(keys != "0" && redis.ask("dbsize")? == keys, "Redis has lost some of its {keys} keys");
    trial.time(&REDIS_GET, sizes.requests, |_| redis.benchmark("get", sizes.requests))?;
    redis.stop()
}

fn rocksdb(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (dir, keys) = (trial.path().to_owned(), 2 * sizes.requests);
    let db_bench = |options: &[&str]| {
        let mut command = program::command("db_bench")?;
        // The buffer fills a few times, so that tables are written and compacted.
        command.args([format!("--num={keys}"), format!("--write_buffer_size={}", keys * 25)]);
        program::run(command.args(["--db=.", "--seed=1"]).args(options).current_dir(&dir))
    };
    trial.time(&ROCKSDB_FILL, keys, |_| db_bench(&["--benchmarks=fillrandom"]).map(drop))?;
    trial.remount()?;
    trial.time(&ROCKSDB_READ, keys, |_| {
        let report = db_bench(&["--benchmarks=readrandom", "--use_existing_db"])?;
        let found = report.rsplit_once(&format!(" of {keys} found")).map(|(before, _)| before);
        let found = found.and_then(|text| text.rsplit_once('(')?.1.parse::<u64>().ok());
        // Of keys drawn at random, 63% are different.
        ensure!(found.context("db_bench gave no count")? > keys * 3 / 5, "RocksDB has lost keys");
        Ok(())
    })
}
