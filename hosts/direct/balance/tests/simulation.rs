//! Checks in the simulation that the policy meets its targets.

use wappa_balance::simulation::{Costs, Placement, Scenario};

fn scenario(clients: usize, seed: u64) -> Scenario {
    Scenario { clients, seed, duration_ns: 3_000_000_000, costs: Costs::USUAL }
}

#[test]
fn the_manager_has_most_of_the_throughput_on_few_of_the_cores() {
    for (clients, seed) in (6..=10).flat_map(|clients| [(clients, 100), (clients, 101)]) {
        let run = scenario(clients, seed).compare();
        let managed = run.managed.throughput_against(&run.dedicated);
        let round_robin = run.round_robin.throughput_against(&run.dedicated);
        let cores = run.managed.mean_workers / clients as f64;
        assert!(
            managed >= 0.95 && cores <= 0.6 && managed > round_robin,
            "{clients} clients, seed {seed}: {managed:.3} on {cores:.2}; round-robin {round_robin:.3}"
        );
    }
}

#[test]
fn throughput_comes_first_when_clients_keep_their_workers_busy() {
    let costs = Costs { worker_ns: 200_000, ..Costs::USUAL };
    let run = Scenario { costs, duration_ns: 6_000_000_000, ..scenario(6, 0) }.compare();
    assert!(run.managed.throughput_against(&run.dedicated) >= 0.95, "{run:?}");
    assert!(run.managed.mean_workers > 5.5 && run.managed.moves < 20, "{run:?}");
}

#[test]
fn a_scenario_repeats_exactly() {
    let run = || Scenario { duration_ns: 300_000_000, ..scenario(6, 0) }.run(Placement::Managed);
    assert_eq!(run(), run());
}
