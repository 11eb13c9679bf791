//! The tests' client of `faulty`. It carries out its arguments in order.

use std::error::Error;
use std::os::unix::process::parent_id;
use std::process::Command;
use std::time::Duration;
use std::{env, hint, thread};

use faulty::{Faulty, Order};
use wappa_sched::{Client, Thread};

fn main() -> Result<(), String> {
    // These two are loads for any policy. At a `pause`, the emulator turns to its next CPU.
    match env::args().nth(1).as_deref() {
        Some("spin") => loop {
            hint::spin_loop();
        },
        Some("doze") => loop {
            thread::sleep(Duration::from_millis(20));
        },
        _ => run().map_err(|error| error.to_string()),
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let (client, me) = (Client::<Faulty>::connect()?, Thread::current());
    for argument in env::args().skip(1) {
        let (verb, rest) = argument.split_once(':').unwrap_or((&argument, ""));
        match verb {
            "send" => client.send(me, &Order::Echo(rest.parse()?))?,
            "queue" => client.queue(me, &Order::Echo(rest.parse()?))?,
            "timer" => client.send(me, &Order::EchoLater(rest.parse()?))?,
            "sibling" => {
                let echo = Order::Echo(rest.parse()?);
                let sent = thread::scope(|scope| scope.spawn(|| client.send(me, &echo)).join());
                sent.map_err(|_| "the thread panicked")??;
            }
            "parent" => client.send(Thread(parent_id()), &Order::Echo(1))?,
            "receive" => println!("{}", client.receive(None)?.ok_or("no notice")?),
            "nothing" => assert_eq!(client.receive(Some(Duration::ZERO))?, None),
            "shell" => assert!(Command::new("sh").args(["-c", rest]).status()?.success()),
            name => {
                client.send(me, &order(name).ok_or("unknown order")?)?;
                // Sleep long enough to be sure to wait for a CPU afterwards, which triggers the
                // fault.
                thread::sleep(Duration::from_millis(300));
            }
        }
    }
    Ok(())
}

fn order(name: &str) -> Option<Order> {
    use Order::*;
    [Count, PanicInHint, Lose, Panic, Relock, CrossLocks, Hoard, NoSuchCpu, Careless]
        .into_iter()
        .chain([Loop, Search, Copy, Recurse, Branch, PanicSlowly, Forget])
        .find(|order| format!("{order:?}") == name)
}
