//! Activity, as tables of text.

use super::{Activity, Percentiles, Work};

const WORK_HEADS: &str = " busy  requests/s     requests";

impl Activity {
    /// The clients come last, so that a small screen loses only the least busy of them.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!(
                "{:.0} requests/s, {:.0} declined/s, {:.0} moves/s; clients: {}, open files: {}",
                self.requests_per_second,
                self.declined_per_second,
                self.moves_per_second,
                self.connected_clients,
                self.open_files,
            ),
            match self.latency_under_ns {
                Some(Percentiles { p50, p99, p999, max }) => {
                    let [p50, p99, p999, max] = [p50, p99, p999, max].map(duration);
                    format!("latency: p50 < {p50}, p99 < {p99}, p99.9 < {p999}, max < {max}")
                }
                None => "latency: no requests".to_owned(),
            },
            String::new(),
            format!(" worker  clients  {WORK_HEADS}"),
        ];
        for worker in &self.workers {
            lines.push(format!(
                "{:7}  {:7}  {}",
                worker.number,
                worker.clients,
                cells(&worker.work)
            ));
        }
        if !self.clients.is_empty() {
            lines.extend([String::new(), format!("    pid   worker  {WORK_HEADS}  command")]);
        }
        for client in &self.clients {
            let (work, command) = (cells(&client.work), client.command.as_deref().unwrap_or("?"));
            lines.push(format!("{:7}  {:7}  {work}  {command}", client.pid, client.worker));
        }
        lines
    }
}

fn cells(work: &Work) -> String {
    format!("{:4.0}%  {:10.0}  {:11}", work.busy * 100.0, work.requests_per_second, work.requests)
}

pub(super) fn duration(ns: u64) -> String {
    match ns {
        ..1_000 => format!("{ns} ns"),
        1_000..1_000_000 => format!("{:.1} us", ns as f64 / 1e3),
        _ => format!("{:.1} ms", ns as f64 / 1e6),
    }
}
