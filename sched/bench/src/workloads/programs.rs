//! Workloads that run existing programs, timed from start to exit.

use std::fs;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Figure, Setting, output};

type Program = fn(&Setting) -> Result<Duration>;

const PROGRAMS: [(&str, Program); 5] = [
    ("build", build),
    ("zstd", zstd),
    ("redis", redis),
    ("rocksdb", rocksdb),
    ("hackbench", hackbench),
];

const C_FILES: usize = 8;

pub fn prepare(setting: &Setting) -> Result<()> {
    for file in 0..setting.amount(C_FILES) {
        let function = |number| {
            format!(
                "long f{number}(long *v, int n) {{ long s = {file}; \
                 while (n--) s += v[n] % 3 ? labs(v[n]) : s / ({number} + 2); return s; }}\n"
            )
        };
        let text = "#include <stdlib.h>\n".to_owned() + &(0..3).map(function).collect::<String>();
        fs::write(setting.scratch.path().join(format!("part{file}.c")), text)?;
    }
    let bytes = setting.amount(8 << 20);
    shell(setting, &format!("tar -c /usr/include | head -c {bytes} >headers.tar"))?;
    if setting.quick { Ok(()) } else { run(setting).map(drop) }
}

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (name, program) in PROGRAMS {
        figures.push(Figure::new(name, program(setting).context(name)?.as_secs_f64() * 1e3, "ms"));
    }
    let product: f64 = figures.iter().map(|figure| figure.value).product();
    figures.push(Figure::new("geometric mean", product.powf(1.0 / PROGRAMS.len() as f64), "ms"));
    Ok(figures)
}

fn build(setting: &Setting) -> Result<Duration> {
    let objects: String = (0..setting.amount(C_FILES)).map(|it| format!(" part{it}.o")).collect();
    timed(setting, &format!("make --always-make --jobs=4 CFLAGS='-O2 -pipe' {objects}"))
}

fn zstd(setting: &Setting) -> Result<Duration> {
    timed(setting, "zstd -T4 -B1M --force headers.tar && zstd --test headers.tar.zst")
}

fn redis(setting: &Setting) -> Result<Duration> {
    let mut server = Command::new("redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket", "redis.socket"]);
    server.current_dir(&setting.scratch).stdin(Stdio::null()).stdout(Stdio::null());
    let mut server = server.spawn().context("cannot run redis-server")?;
    let time = load_redis(setting);
    server.kill()?;
    server.wait()?;
    time
}

fn load_redis(setting: &Setting) -> Result<Duration> {
    let deadline = Instant::now() + Duration::from_secs(120);
    while shell(setting, "redis-cli -s redis.socket ping").is_err() {
        ensure!(Instant::now() < deadline, "the server did not start");
        thread::sleep(Duration::from_millis(20));
    }
    let requests = setting.amount(10_000);
    timed(setting, &format!("redis-benchmark -q -s redis.socket -t set,get -n {requests}"))
}

fn rocksdb(setting: &Setting) -> Result<Duration> {
    // The buffer fills a few times, so that background threads flush and compact.
    let keys = setting.amount(3000);
    let sizes = format!("--threads=4 --num={keys} --write_buffer_size=500000");
    timed(setting, &format!("db_bench --db=db --seed=1 --benchmarks=fillrandom,readrandom {sizes}"))
}

/// perf has hackbench under another name.
fn hackbench(setting: &Setting) -> Result<Duration> {
    let loops = setting.amount(40);
    timed(setting, &format!("perf bench sched messaging --group 2 --nr_loops {loops}"))
}

fn timed(setting: &Setting, line: &str) -> Result<Duration> {
    let start = Instant::now();
    shell(setting, line)?;
    Ok(start.elapsed())
}

pub fn shell(setting: &Setting, line: &str) -> Result<String> {
    output(Command::new("sh").args(["-c", line]).current_dir(&setting.scratch))
}
