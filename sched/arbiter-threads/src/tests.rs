//! The runtime, with the test in the arbiter's place.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use arbiter::Notice;
use parking_lot::Mutex;
use wappa_sched::Cpu;

use super::*;

struct Mock {
    hints: Sender<Hint>,
    notices: Mutex<Receiver<Notice>>,
}

impl Link for Mock {
    fn send(&self, hint: Hint) -> io::Result<()> {
        self.hints.send(hint).map_err(io::Error::other)
    }

    fn receive(&self, timeout: Duration) -> io::Result<Option<Notice>> {
        match self.notices.lock().recv_timeout(timeout) {
            Err(RecvTimeoutError::Disconnected) => Err(io::ErrorKind::NotConnected.into()),
            notice => Ok(notice.ok()),
        }
    }
}

fn mocked() -> (Runtime, Receiver<Hint>, Sender<Notice>) {
    let ((hints, hints_out), (notices_in, notices)) = (mpsc::channel(), mpsc::channel());
    let runtime = Runtime::linked(Arc::new(Mock { hints, notices: Mutex::new(notices) }), 7);
    (runtime.expect("it starts"), hints_out, notices_in)
}

#[test]
fn threads_take_turns_on_one_worker() -> io::Result<()> {
    let (runtime, turn) = (Runtime::fixed(1)?, Arc::new(AtomicUsize::new(0)));
    for number in (0..50).rev() {
        let turn = Arc::clone(&turn);
        runtime.spawn(move |thread| {
            while turn.compare_exchange(number, number + 1, SeqCst, SeqCst).is_err() {
                thread.yield_now();
            }
        });
    }
    runtime.finish()?;
    assert_eq!(turn.load(SeqCst), 50);
    Ok(())
}

#[test]
fn cores_follow_the_load_and_the_arbiter() -> io::Result<()> {
    let (runtime, hints, notices) = mocked();
    let comes = |wanted| {
        let mut heard = std::iter::from_fn(|| hints.recv_timeout(Duration::from_secs(60)).ok());
        heard.any(|hint| hint == wanted)
    };
    let is_done = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_done);
    runtime.spawn(move |thread| {
        while !flag.load(SeqCst) {
            thread.yield_now();
        }
    });

    let asks = comes(Hint::Want { cores: 1, priority: 7 });
    let occupies = notices.send(Notice::Granted(Cpu(3))).is_ok() && comes(Hint::Occupy(Cpu(3)));
    let releases = notices.send(Notice::Reclaimed(Cpu(3))).is_ok() && comes(Hint::Release(Cpu(3)));
    // With its core gone, the process still starts threads.
    runtime.spawn(move |_| is_done.store(true, SeqCst));
    let withdraws = comes(Hint::Want { cores: 0, priority: 7 });
    assert_eq!([asks, occupies, releases, withdraws], [true; 4]);
    runtime.finish()
}

#[test]
fn the_spare_worker_helps_while_cores_are_short() -> io::Result<()> {
    // The agent asks for no more cores than there are.
    assert!(std::thread::available_parallelism()?.get() >= 2, "this test needs two CPUs");
    let (runtime, hints, notices) = mocked();
    let has_core = notices.send(Notice::Granted(Cpu(3))).is_ok()
        && hints.iter().any(|hint| hint == Hint::Occupy(Cpu(3)));
    while has_core && runtime.cores() == 0 {
        std::thread::yield_now();
    }
    // Neither thread yields, so they can meet only on two workers.
    let ((here, there), (met, news)) = (mpsc::sync_channel(0), mpsc::channel());
    runtime.spawn(move |_| _ = met.send(there.recv_timeout(Duration::from_secs(60))));
    runtime.spawn(move |_| _ = here.send(()));
    runtime.finish()?;
    assert_eq!(news.try_recv(), Ok(Ok(())));
    Ok(())
}

#[test]
fn threads_outlast_the_arbiter() {
    let (runtime, _hints, notices) = mocked();
    drop(notices);
    let pool = Arc::clone(&runtime.pool);
    runtime.spawn(move |thread| {
        while pool.state.lock().first_error.is_none() {
            thread.yield_now();
        }
    });
    assert!(runtime.finish().is_err_and(|error| error.kind() == io::ErrorKind::NotConnected));
}

#[test]
fn a_panic_ends_only_its_thread() -> io::Result<()> {
    let (runtime, (survivor, news)) = (Runtime::fixed(1)?, mpsc::channel());
    runtime.spawn(|_| panic!("on purpose"));
    runtime.spawn(move |_| _ = survivor.send(()));
    assert!(runtime.finish().is_err() && news.try_recv().is_ok());
    Ok(())
}
