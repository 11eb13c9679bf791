//! Runs as a table that reads well both in a terminal and as Markdown.

use crate::options::{Clock, Host};
use crate::results::{Row, Run};
use crate::workloads::Unit;

/// The workload and the subject. Figures follow them, aligned to the right.
const NAME_COLUMNS: usize = 2;
const MIB: f64 = (1 << 20) as f64;

/// A head, and the cell for a row that has such a figure.
type Column = (&'static str, fn(&Row) -> Option<String>);

/// Each is shown if some row has it.
const DIRECT_COLUMNS: [Column; 6] = [
    ("CPU", cpu),
    ("Direct requests", |row| Some(row.requests?.direct.to_string())),
    ("FUSE requests", |row| Some(row.requests?.fuse.to_string())),
    ("Workers", |row| Some(format!("{:.1}", row.staffing?.mean))),
    ("Added", |row| Some(row.staffing?.added.to_string())),
    ("Parked", |row| Some(row.staffing?.parked.to_string())),
];

/// The first run gives the medians. A second one, which has the same rows, adds its ratios.
pub fn lines(runs: &[Run]) -> Vec<String> {
    let Some((first, others)) = runs.split_first() else { return Vec::new() };
    let has_traffic = runs.iter().flat_map(|run| &run.rows).any(|row| row.traffic.is_some());
    let mut heads = vec!["Workload", "Subject", "Median", "Spread", "Ratio"];
    heads.extend(others.iter().flat_map(|_| ["Wall ratio", "Wall spread"]));
    let is_filled = |(_, cell): &Column| first.rows.iter().any(|row| cell(row).is_some());
    let direct_columns: Vec<_> = DIRECT_COLUMNS.into_iter().filter(is_filled).collect();
    heads.extend(direct_columns.iter().map(|(head, _)| head));
    heads.extend(["Flushes", "MiB written"].into_iter().filter(|_| has_traffic));

    let mut cells = vec![heads.into_iter().map(str::to_owned).collect::<Vec<_>>()];
    for (index, row) in first.rows.iter().enumerate() {
        let repeated = index > 0 && first.rows[index - 1].workload == row.workload;
        let workload = if repeated { String::new() } else { row.workload.clone() };
        let mut line = vec![workload, row.subject.clone(), rate(row), spread(row), ratio(row)];
        let beside = others.iter().filter_map(|run| run.row(&row.workload, &row.subject));
        line.extend(beside.clone().flat_map(|row| [ratio(row), spread(row)]));
        line.extend(direct_columns.iter().map(|(_, cell)| cell(row).unwrap_or_default()));
        if let Some(traffic) = beside.chain([row]).find_map(|row| row.traffic) {
            line.push(traffic.flushes.to_string());
            line.push(format!("{:.1}", traffic.written_bytes as f64 / MIB));
        }
        cells.push(line);
    }

    let mut lines = vec![
        format!("{}. A ratio above 1 is faster than the first subject.", setting(first)),
        format!("Median, spread and ratio: {}.", clock(first)),
    ];
    lines.extend(others.iter().map(|run| format!("Wall ratio and spread: {}.", clock(run))));
    lines.push(String::new());
    lines.extend(align(&cells));
    lines
}

pub fn host(host: Host) -> &'static str {
    match host {
        Host::Kernel => "Kernel",
        Host::Fuse => "FUSE",
        Host::Direct => "Direct",
        Host::None => "No",
    }
}

pub fn setting(run: &Run) -> String {
    let host = host(run.host);
    let rounds = if run.rounds == 1 { "round" } else { "rounds" };
    let busy = if run.busy { ", all CPUs busy" } else { "" };
    format!("{host} host, Linux {}, {}, {} {rounds}{busy}", run.kernel, run.device, run.rounds)
}

pub fn clock(run: &Run) -> String {
    let cpus = format!("{} CPU{}", run.cpus, if run.cpus == 1 { "" } else { "s" });
    match run.clock {
        Clock::Icount => format!("emulated, {cpus}; a second is a billion instructions"),
        Clock::Wall if run.emulated => format!("emulated, {cpus}, by the wall clock"),
        Clock::Wall => format!("{cpus} ({}), by the wall clock", run.cpu),
    }
}

fn rate(row: &Row) -> String {
    match row.unit {
        Unit::Operation => format!("{:.0} op/s", row.median),
        Unit::Byte => format!("{:.0} MiB/s", row.median / MIB),
        Unit::Latency => format!("{:.1} us", 1e6 / row.median),
    }
}

fn cpu(row: &Row) -> Option<String> {
    Some(match row.unit {
        Unit::Byte => format!("{:.0} us/MiB", row.cpu_ns? * MIB / 1e3),
        Unit::Operation | Unit::Latency => format!("{:.2} us/op", row.cpu_ns? / 1e3),
    })
}

fn spread(row: &Row) -> String {
    if row.rates.len() > 1 { format!("{:.0}%", row.spread * 100.0) } else { String::new() }
}

fn ratio(row: &Row) -> String {
    format!("{:.*}", if row.ratio < 0.1 { 3 } else { 2 }, row.ratio)
}

/// The first line of `cells` is the head. Others may be shorter.
fn align(cells: &[Vec<String>]) -> Vec<String> {
    let width = |column| cells.iter().filter_map(|line| line.get(column)).map(String::len).max();
    let widths: Vec<_> = (0..cells.first().map_or(0, Vec::len)).filter_map(width).collect();
    let draw = |cell: &dyn Fn(usize, usize) -> String| {
        let cells = widths.iter().enumerate().map(|(column, &width)| cell(column, width));
        format!("| {} |", cells.collect::<Vec<_>>().join(" | "))
    };
    let text = |line: &Vec<String>| {
        draw(&|column, width| {
            let cell = line.get(column).map_or("", String::as_str);
            if column < NAME_COLUMNS { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        })
    };
    let rule =
        draw(&|column, width| format!("{:->width$}", if column < NAME_COLUMNS { "" } else { ":" }));
    let mut lines: Vec<_> = cells.iter().map(text).collect();
    lines.insert(1, rule);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_go_left_and_figures_right() {
        let cells = [&["Work", "On", "Rate"][..], &["a", "ext4", "7"], &["", "xfs"]];
        let cells = cells.map(|line| line.iter().map(|&cell| cell.to_owned()).collect());
        let expected = [
            "| Work | On   | Rate |",
            "| ---- | ---- | ---: |",
            "| a    | ext4 |    7 |",
            "|      | xfs  |      |",
        ];
        assert_eq!(align(&cells), expected);
    }
}
