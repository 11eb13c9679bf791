//! Samples and their summaries. The serialised types are what `--json` prints.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::options::{Clock, Host};
use crate::subject::Subject;
use crate::workloads::{Scale, Unit, Workload};

/// One timed phase.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub workload: &'static Workload,
    pub subject: &'static Subject,
    /// Operations or bytes.
    pub amount: u64,
    pub seconds: f64,
    pub traffic: Option<Traffic>,
    pub timeline: Option<Timeline>,
    pub cpu_seconds: Option<f64>,
    pub requests: Option<Requests>,
    pub staffing: Option<WorkerCounts>,
}

impl Sample {
    pub fn new(
        workload: &'static Workload,
        subject: &'static Subject,
        amount: u64,
        seconds: f64,
    ) -> Self {
        Self {
            workload,
            subject,
            amount,
            seconds,
            traffic: None,
            timeline: None,
            cpu_seconds: None,
            requests: None,
            staffing: None,
        }
    }
}

/// Operations per second, in each step of the time around an upgrade.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline(pub Vec<f64>);

impl Timeline {
    pub const BEFORE: Duration = Duration::from_millis(150);
    pub const AFTER: Duration = Duration::from_millis(250);
    pub const STEP: Duration = Duration::from_millis(10);

    /// `ends` are the moments at which operations ended, in order.
    pub fn around(moment: Duration, ends: &[Duration]) -> Self {
        let until =
            |step| ends.partition_point(|&end| end + Self::BEFORE < moment + Self::STEP * step);
        let steps = (Self::BEFORE + Self::AFTER).div_duration_f64(Self::STEP).round() as u32;
        let rate = |step| (until(step + 1) - until(step)) as f64 / Self::STEP.as_secs_f64();
        Self((0..steps).map(rate).collect())
    }

    fn median(timelines: &[&Timeline]) -> Option<Self> {
        let at = |step| Some(min_median_max(timelines.iter().map(|it| it.0[step]).collect())?[1]);
        (0..timelines.first()?.0.len()).map(at).collect::<Option<_>>().map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub flushes: u64,
    pub written_bytes: u64,
}

impl Traffic {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            flushes: self.flushes.saturating_sub(earlier.flushes),
            written_bytes: self.written_bytes.saturating_sub(earlier.written_bytes),
        }
    }
}

/// The requests that reached a direct mount's server, for each transport.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Requests {
    pub direct: u64,
    pub fuse: u64,
    /// The workers' time for the direct ones.
    pub busy_ns: u64,
}

impl Requests {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            direct: self.direct.saturating_sub(earlier.direct),
            fuse: self.fuse.saturating_sub(earlier.fuse),
            busy_ns: self.busy_ns.saturating_sub(earlier.busy_ns),
        }
    }
}

/// The numbers of a direct mount's workers. The JSON key is `staffing`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WorkerCounts {
    /// While the clock ran.
    pub mean: f64,
    /// How many were added, from mounting until the mount was idle again.
    pub added: u64,
    pub parked: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub runs: Vec<Run>,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub host: Host,
    pub clock: Clock,
    pub emulated: bool,
    pub kernel: String,
    pub cpu: String,
    pub cpus: usize,
    pub device: String,
    /// Whether other threads kept every CPU busy.
    pub busy: bool,
    pub scale: Scale,
    pub rounds: u32,
    pub rows: Vec<Row>,
}

impl Run {
    pub fn row(&self, workload: &str, subject: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.workload == workload && row.subject == subject)
    }
}

/// One workload on one subject.
#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub workload: String,
    pub subject: String,
    pub unit: Unit,
    /// How many units one phase has.
    pub amount: u64,
    /// Units per second, in the order of the rounds.
    pub rates: Vec<f64>,
    pub median: f64,
    /// From the lowest rate to the highest, as a share of the median.
    pub spread: f64,
    /// The median over that of the first subject. More is faster.
    pub ratio: f64,
    /// The median for one phase. Only phases that end with everything durable have it.
    pub traffic: Option<Traffic>,
    /// The median for each step. Only the upgrade workloads have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Timeline>,
    /// The median CPU time of a unit, in clients and servers. Only `--host direct` has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_ns: Option<f64>,
    /// Of the round with the median rate, on a direct mount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests: Option<Requests>,
    /// Likewise, for the manager's workloads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staffing: Option<WorkerCounts>,
}

impl Row {
    /// Rates come from the `timed` samples, and traffic from the `counted` ones.
    pub fn summarise(
        workloads: &[&Workload],
        subjects: &[&Subject],
        timed: &[Sample],
        counted: &[Sample],
    ) -> Vec<Row> {
        let mut rows = Vec::new();
        for &workload in workloads {
            let mut baseline = None;
            for &subject in subjects {
                let belongs = |it: &&Sample| it.workload == workload && it.subject == subject;
                let samples: Vec<_> = timed.iter().filter(belongs).collect();
                let rates: Vec<_> =
                    samples.iter().map(|it| it.amount as f64 / it.seconds).collect();
                let Some([lowest, median, highest]) = min_median_max(rates.clone()) else {
                    continue;
                };
                let middle = |field: fn(Traffic) -> u64| {
                    let traffic = counted.iter().filter(belongs).filter_map(|it| it.traffic);
                    min_median_max(traffic.map(|it| field(it) as f64).collect())
                        .map(|it| it[1] as u64)
                };
                let traffic = middle(|it| it.flushes).zip(middle(|it| it.written_bytes));
                let timelines: Vec<_> = samples.iter().flat_map(|it| &it.timeline).collect();
                let cpu_ns =
                    samples.iter().filter_map(|it| Some(it.cpu_seconds? * 1e9 / it.amount as f64));
                let distance = |round: &usize| (rates[*round] - median).abs();
                let typical = (0..rates.len()).min_by(|a, b| distance(a).total_cmp(&distance(b)));
                let typical = samples[typical.unwrap_or(0)];
                rows.push(Row {
                    cpu_ns: min_median_max(cpu_ns.collect()).map(|it| it[1]),
                    requests: typical.requests,
                    staffing: typical.staffing,
                    timeline: Timeline::median(&timelines),
                    workload: workload.name.to_owned(),
                    subject: subject.name.to_owned(),
                    unit: workload.unit,
                    amount: typical.amount,
                    rates,
                    median,
                    spread: (highest - lowest) / median,
                    ratio: median / *baseline.get_or_insert(median),
                    traffic: traffic
                        .map(|(flushes, written_bytes)| Traffic { flushes, written_bytes }),
                });
            }
        }
        rows
    }
}

/// The lowest value, the median and the highest.
fn min_median_max(mut values: Vec<f64>) -> Option<[f64; 3]> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some([values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{subject, workloads};

    #[test]
    fn an_even_count_has_its_median_in_between() {
        assert_eq!(min_median_max(vec![9.0, 1.0, 2.0]), Some([1.0, 2.0, 9.0]));
        assert_eq!(min_median_max(vec![9.0, 1.0, 2.0, 4.0]), Some([1.0, 3.0, 9.0]));
        assert_eq!(min_median_max(Vec::new()), None);
    }

    #[test]
    fn the_faster_subject_has_the_higher_ratio() {
        let workload = workloads::all().next().unwrap();
        let (slow, fast) = (&subject::ALL[0], &subject::ALL[1]);
        let traffic = Some(Traffic { flushes: 3, written_bytes: 4096 });
        let sample =
            |(subject, seconds)| Sample { traffic, ..Sample::new(workload, subject, 8, seconds) };
        let timed = [(slow, 4.0), (fast, 1.0), (fast, 0.5), (slow, 4.0), (slow, 4.0), (fast, 2.0)];
        let counted = [sample((fast, 99.0))];
        let rows = Row::summarise(&[workload], &[slow, fast], &timed.map(sample), &counted);
        let figures = |row: &Row| (row.median, row.spread, row.ratio, row.traffic);
        assert_eq!(figures(&rows[0]), (2.0, 0.0, 1.0, None));
        assert_eq!(figures(&rows[1]), (8.0, 1.5, 4.0, traffic));
    }
}
