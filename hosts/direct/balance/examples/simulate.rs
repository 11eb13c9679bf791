//! Prints the manager's simulated figures as a table, for costs that `wappa bench` has measured.

use std::error::Error;
use std::fs;
use std::path::PathBuf;

use clap::Parser;
use serde_json::Value;
use wappa_balance::simulation::{Comparison, Costs, Scenario};

/// Simulates the load manager.
#[derive(Parser)]
struct Args {
    /// The JSON of `wappa bench --host direct --only 'cost-*,wappafs'` [default: built-in costs].
    costs: Option<PathBuf>,
    /// How many runs, each with different loads, are averaged for each row.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The simulated time of each run.
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
}

/// The nanoseconds that one read of `workload` spends in its worker, and elsewhere.
fn times(report: &Value, workload: &str) -> Option<(u64, u64)> {
    let mut rows = report["runs"][0]["rows"].as_array()?.iter();
    let row = rows.find(|row| row["workload"] == workload && row["subject"] == "wappafs")?;
    let worker_ns = row["requests"]["busy_ns"].as_u64()?.checked_div(row["amount"].as_u64()?)?;
    Some((worker_ns, ((1e9 / row["median"].as_f64()?) as u64).saturating_sub(worker_ns)))
}

/// Derives the costs by linear interpolation between the reads of 4 and 64 KiB.
fn measured(report: &Value) -> Option<Costs> {
    let (small, large) = (times(report, "cost-4k")?, times(report, "cost-64k")?);
    let cold = times(report, "cost-cold")?;
    let worker_kib_ns = large.0.saturating_sub(small.0) / 60;
    let client_kib_ns = large.1.saturating_sub(small.1) / 60;
    Some(Costs {
        worker_ns: small.0.saturating_sub(4 * worker_kib_ns),
        worker_kib_ns,
        worker_cold_ns: cold.0.saturating_sub(small.0),
        device_ns: cold.1.saturating_sub(small.1),
        client_ns: small.1.saturating_sub(4 * client_kib_ns),
        client_kib_ns,
        ..Costs::USUAL
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let costs = match &args.costs {
        Some(path) => measured(&serde_json::from_slice(&fs::read(path)?)?)
            .ok_or("the file lacks some of the workloads cost-* on wappafs")?,
        None => Costs::USUAL,
    };
    println!("Simulated, against one worker for each client, with {costs:?}\n");
    println!(
        "| Clients | Managed | Its worst client | Its cores | Round-robin | Its cores | Moves/s |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    for clients in 6..=10 {
        let duration_ns = args.seconds * 1_000_000_000;
        let compare = |seed| Scenario { clients, seed, duration_ns, costs }.compare();
        let runs: Vec<_> = (0..args.seeds).map(compare).collect();
        let mean =
            |of: &dyn Fn(&Comparison) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        println!(
            "| {clients} | {:.1}% | {:.1}% | {:.0}% | {:.1}% | {:.0}% | {:.0} |",
            100.0 * mean(&|run| run.managed.throughput_against(&run.dedicated)),
            100.0 * mean(&|run| run.managed.worst_client_against(&run.dedicated)),
            100.0 * mean(&|run| run.managed.mean_workers / clients as f64),
            100.0 * mean(&|run| run.round_robin.throughput_against(&run.dedicated)),
            100.0 * mean(&|run| run.round_robin.mean_workers / clients as f64),
            mean(&|run| run.managed.moves as f64 / args.seconds as f64),
        );
    }
    Ok(())
}
