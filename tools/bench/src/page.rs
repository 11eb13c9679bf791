//! Runs as one web page that needs no other file.

use std::fmt::Write;

use anyhow::Result;
use procfs::{Current, Meminfo};

use crate::chart::{self, escaped};
use crate::options::Host;
use crate::results::Run;
use crate::table;

const HEAD: &str = "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
    <title>wappafs against its peers</title>\n\
    <style>body { font-family: sans-serif; max-width: 60em; margin: 2em auto }</style>\n\
    <h1>wappafs against its peers</h1>\n";

pub struct Section {
    pub host: Host,
    /// Or why there are none.
    pub runs: Result<Vec<Run>, String>,
}

pub fn html(sections: &[Section]) -> Result<String> {
    let mut page = HEAD.to_owned();
    writeln!(page, "<p>{}", escaped(&machine()?))?;
    writeln!(page, "<p>Every file system has its default settings. A ratio is to ext4's speed.")?;
    for Section { host, runs } in sections {
        writeln!(page, "<h2>{} host</h2>", table::host(*host))?;
        match runs {
            Err(reason) => writeln!(page, "<p>Not measured: {}.", escaped(reason))?,
            Ok(runs) => {
                if runs.iter().any(|run| run.emulated) {
                    page +=
                        "<p><b>These figures are emulated, and do not predict real hardware.</b>\n";
                }
                let lines: Vec<_> = table::lines(runs).iter().map(|line| escaped(line)).collect();
                writeln!(page, "{}<pre>{}</pre>", chart::ratios(runs)?, lines.join("\n"))?;
            }
        }
    }
    Ok(page)
}

fn machine() -> Result<String> {
    Ok(format!(
        "Wappa {}{} on Linux {}, with {} CPUs ({}) and {:.0} GiB of memory.",
        env!("CARGO_PKG_VERSION"),
        if cfg!(debug_assertions) { ", a slow debug build," } else { "" },
        rustix::system::uname().release().to_string_lossy(),
        std::thread::available_parallelism()?,
        crate::rounds::cpu_model(),
        Meminfo::current()?.mem_total as f64 / f64::from(1 << 30),
    ))
}
