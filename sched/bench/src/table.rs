//! The samples, and a table of them that reads well in a terminal and as Markdown.

use std::{fmt, fs};

use serde::Serialize;

use crate::subject::{DEFAULT, Subject};
use crate::workloads::Figure;

#[derive(Serialize)]
pub struct Table {
    kernel: String,
    emulated: bool,
    cpus: usize,
    rounds: u32,
    /// The rows of one figure are adjacent, and the default scheduler's row comes first.
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    figure: String,
    unit: &'static str,
    scheduler: String,
    /// In ascending order, and never empty.
    samples: Vec<f64>,
}

impl Row {
    fn median(&self) -> f64 {
        let count = self.samples.len();
        f64::midpoint(self.samples[(count - 1) / 2], self.samples[count / 2])
    }

    fn cells(&self, first: &Row) -> [String; 5] {
        let (least, most) = (self.samples[0], self.samples[self.samples.len() - 1]);
        let ratio = self.median() / first.median();
        let has_ratio = first.scheduler == DEFAULT && ratio.is_finite();
        [
            self.figure.clone(),
            self.scheduler.clone(),
            format!("{} {}", rounded(self.median()), self.unit),
            format!("{} to {}", rounded(least), rounded(most)),
            if has_ratio { format!("{ratio:.3}") } else { String::new() },
        ]
    }
}

impl Table {
    pub fn new(cpus: usize, rounds: u32) -> Self {
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let emulated = fs::read_to_string("/proc/cpuinfo").is_ok_and(|it| it.contains("QEMU"));
        Self { kernel, emulated, cpus, rounds, rows: Vec::new() }
    }

    pub fn add(&mut self, subject: &Subject, figures: Vec<Figure>) {
        for figure in figures {
            self.add_sample(subject.to_string(), figure);
        }
    }

    fn add_sample(&mut self, scheduler: String, Figure { name, value, unit }: Figure) {
        let is_its = |row: &&mut Row| row.figure == name && row.scheduler == scheduler;
        if let Some(Row { samples, .. }) = self.rows.iter_mut().find(is_its) {
            samples.insert(samples.partition_point(|&sample| sample < value), value);
        } else {
            let last = self.rows.iter().rposition(|row| row.figure == name);
            let place = last.map_or(self.rows.len(), |last| last + 1);
            self.rows.insert(place, Row { figure: name, unit, scheduler, samples: vec![value] });
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { kernel, cpus, rounds, .. } = self;
        let machine = if self.emulated { "emulated" } else { "native" };
        writeln!(out, "Linux {kernel}, {machine}. CPUs: {cpus}. Rounds: {rounds}.")?;
        writeln!(out, "A ratio is to the default scheduler's median.\n")?;

        let mut lines = vec![["Figure", "Scheduler", "Median", "Range", "Ratio"].map(String::from)];
        for rows in self.rows.chunk_by(|one, next| one.figure == next.figure) {
            lines.extend(rows.iter().map(|row| row.cells(&rows[0])));
        }
        let widths: [usize; 5] = std::array::from_fn(|column| {
            lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
        });
        lines.insert(1, widths.map(|width| "-".repeat(width)));
        let [a, b, c, d, e] = widths;
        lines.iter().try_for_each(|[figure, scheduler, median, range, ratio]| {
            writeln!(
                out,
                "| {figure:a$} | {scheduler:b$} | {median:>c$} | {range:>d$} | {ratio:>e$} |"
            )
        })
    }
}

fn rounded(value: f64) -> String {
    format!("{value:.*}", if value < 100.0 { 2 } else { 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_medians_whatever_the_order_of_the_turns() {
        let mut table = Table::new(1, 2);
        for (scheduler, value) in
            [("default", 30.0), ("wfq", 5.0), ("wfq", 15.0), ("default", 10.0)]
        {
            table.add_sample(scheduler.into(), Figure::new("a", value, "us"));
            table.add_sample(scheduler.into(), Figure::new("b", 0.0, "%"));
        }
        let text = table.to_string();
        let expected = [
            "| a      | default   | 20.00 us | 10.00 to 30.00 | 1.000 |",
            "| a      | wfq       | 10.00 us |  5.00 to 15.00 | 0.500 |",
            "| b      | default   |   0.00 % |   0.00 to 0.00 |       |",
            "| b      | wfq       |   0.00 % |   0.00 to 0.00 |       |",
        ];
        assert_eq!(text.lines().skip(5).collect::<Vec<_>>(), expected);
    }
}
