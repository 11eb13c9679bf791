//! The agent: a thread that requests cores from the arbiter, and passes its notices to the workers.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use arbiter::{Arbiter, Hint, Notice};
use wappa_sched::{Client, Cpu, Thread};

use crate::pool::Pool;
use crate::worker::{self, Role};

const SAMPLE_PERIOD: Duration = Duration::from_millis(5);
/// The weight of the newest sample in the moving average of the load.
const SMOOTHING: f64 = 0.125;
/// Another core is requested when the load exceeds the number of cores by this much.
const GROW_MARGIN: f64 = 0.3;
/// The last core is given up when its part of the load falls below this.
const SHRINK_MARGIN: f64 = 0.1;

/// The connection to the arbiter, which tests replace with a mock.
pub trait Link: Send + Sync {
    /// Sends a hint about the calling thread.
    fn send(&self, hint: Hint) -> io::Result<()>;
    fn receive(&self, timeout: Duration) -> io::Result<Option<Notice>>;
}

impl Link for Client<Arbiter> {
    fn send(&self, hint: Hint) -> io::Result<()> {
        self.send(Thread::current(), &hint)
    }

    fn receive(&self, timeout: Duration) -> io::Result<Option<Notice>> {
        self.receive(Some(timeout))
    }
}

/// The agent's main function. When this thread exits, the arbiter drops its request and takes the
/// cores back.
pub fn run(pool: &Arc<Pool>, link: &Arc<dyn Link>, priority: u8) {
    let mut workers = BTreeMap::new();
    if let Err(error) = negotiate(pool, link, priority, &mut workers) {
        pool.report(error);
    }
    workers.into_values().for_each(|worker| _ = worker.join());
}

fn negotiate(
    pool: &Arc<Pool>,
    link: &Arc<dyn Link>,
    priority: u8,
    workers: &mut BTreeMap<Cpu, JoinHandle<()>>,
) -> io::Result<()> {
    let cpus = thread::available_parallelism()?.get();
    let (mut load, mut cores) = (0.0, 0);
    while !pool.state.lock().is_over() {
        if let Some(notice) = link.receive(SAMPLE_PERIOD)? {
            let (Notice::Granted(cpu) | Notice::Reclaimed(cpu)) = notice;
            if let Entry::Vacant(place) = workers.entry(cpu) {
                place.insert(worker::start(pool, Role::Core(cpu, Arc::clone(link)))?);
            }
            pool.announce(|state| state.notices.push_back(notice));
        }
        load += (pool.state.lock().unfinished.min(cpus) as f64 - load) * SMOOTHING;
        let bounds = [GROW_MARGIN, SHRINK_MARGIN].map(|margin| (load - margin).ceil() as u16);
        if !(bounds[0]..=bounds[1]).contains(&cores) {
            cores = cores.clamp(bounds[0], bounds[1]);
            link.send(Hint::Want { cores, priority })?;
            pool.announce(|state| state.wanted_cores = cores.into());
        }
    }
    Ok(())
}
