//! The latency of random direct I/O, one request at a time, as fio measures it.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Contents, Needs, Script, Sizes, Unit, Workload, files};
use crate::program;
use crate::trial::Trial;

const fn percentiles(median: &'static str, tail: &'static str) -> [Workload; 2] {
    [Workload::plain(median, Unit::Latency), Workload::plain(tail, Unit::Latency)]
}

static CASES: [(&str, u32, [Workload; 2]); 4] = [
    ("read", 512, percentiles("direct-read-512-p50", "direct-read-512-p99")),
    ("read", 4096, percentiles("direct-read-4k-p50", "direct-read-4k-p99")),
    ("write", 512, percentiles("direct-write-512-p50", "direct-write-512-p99")),
    ("write", 4096, percentiles("direct-write-4k-p50", "direct-write-4k-p99")),
];

pub fn script() -> Script {
    let workloads: Vec<_> = CASES.iter().flat_map(|(_, _, pair)| pair).collect();
    Script::new(workloads.leak(), latency).needing(Needs::programs(&["fio"], &[]))
}

fn latency(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let requests = sizes.direct_reads;
    files::write(&files::create(trial.dir()?, c"file")?, contents, 0, 0..sizes.large_file_bytes)?;
    for (direction, bytes, pair) in &CASES {
        if !pair.iter().any(|workload| trial.includes(workload)) {
            continue;
        }
        trial.remount()?;
        let mut fio = program::command("fio")?;
        fio.args(["--name=job", "--filename=file", "--direct=1", "--ioengine=psync", "--thread"]);
        fio.args([
            "--clocksource=clock_gettime",
            "--percentile_list=50:99",
            "--output-format=json",
        ]);
        fio.args([format!("--rw=rand{direction}"), format!("--bs={bytes}")]);
        fio.arg(format!("--number_ios={requests}")).current_dir(trial.path());
        let report: Value = serde_json::from_str(&program::run(&mut fio)?)?;
        let done = &report["jobs"][0][direction];
        ensure!(done["total_ios"] == requests, "fio made {} requests", done["total_ios"]);
        for (workload, percentile) in pair.iter().zip(["50.000000", "99.000000"]) {
            let nanoseconds = done["clat_ns"]["percentile"][percentile].as_f64();
            trial.note_latency(workload, nanoseconds.context("fio gave no percentiles")? / 1e9);
        }
    }
    Ok(())
}
