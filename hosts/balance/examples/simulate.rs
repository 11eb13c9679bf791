//! Prints the manager's simulated figures as a table, for the costs that it is given.

use clap::Parser;
use wappa_balance::simulation::{Comparison, Costs, Scenario};

/// Simulates the load manager. Costs are in nanoseconds.
#[derive(Parser)]
struct Args {
    /// How many sets of loads each row is the mean of.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The simulated time of each run.
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// A worker's time for any request.
    #[arg(long, default_value_t = Costs::USUAL.worker_ns)]
    worker: u64,
    /// And for each KiB.
    #[arg(long, default_value_t = Costs::USUAL.worker_kib_ns)]
    worker_kib: u64,
    /// And for starting and ending a read from the device.
    #[arg(long, default_value_t = Costs::USUAL.worker_cold_ns)]
    worker_cold: u64,
    /// The time of that read.
    #[arg(long, default_value_t = Costs::USUAL.device_ns)]
    device: u64,
    /// A client's time for any request.
    #[arg(long, default_value_t = Costs::USUAL.client_ns)]
    client: u64,
    /// And for each KiB.
    #[arg(long, default_value_t = Costs::USUAL.client_kib_ns)]
    client_kib: u64,
    /// How long a move holds up a client.
    #[arg(long, default_value_t = Costs::USUAL.move_ns)]
    r#move: u64,
}

fn main() {
    let args = Args::parse();
    let costs = Costs {
        worker_ns: args.worker,
        worker_kib_ns: args.worker_kib,
        worker_cold_ns: args.worker_cold,
        device_ns: args.device,
        client_ns: args.client,
        client_kib_ns: args.client_kib,
        move_ns: args.r#move,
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
}
