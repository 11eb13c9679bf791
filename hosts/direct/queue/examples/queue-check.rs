//! `queue-check DEVICE BYTES clean|dirty` reads from all over a device past the page cache, compares
//! with ordinary reads, and prints the routes that were taken. With `dirty` it first overwrites
//! each place through the page cache, which destroys the device's contents.

use std::error::Error;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use wappa_queue::{Queue, Route};

const READS: usize = 16;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, len, mode] = &arguments[..] else {
        return Err("usage: queue-check DEVICE BYTES clean|dirty".into());
    };
    let (len, dirty): (usize, _) = (len.parse()?, mode == "dirty");
    let mut device = File::options().read(true).write(dirty).open(path)?;
    let last = device.seek(SeekFrom::End(0))? - len as u64;
    let mut queue = Queue::new(&device)?;

    // From the first byte to the last, at odd places that are far apart.
    let addresses: Vec<_> =
        (0..READS as u64).map(|step| last * step / (READS as u64 - 1)).collect();
    let mut expected = vec![0; len];
    for &address in addresses.iter().filter(|_| dirty) {
        fastrand::fill(&mut expected);
        device.write_all_at(&expected, address)?;
    }
    assert!(!queue.read(0, last + 1, len, true), "a read beyond the end was taken");
    assert!(addresses.iter().all(|&address| queue.read(address, address, len, true)));

    let mut outcomes = Vec::new();
    while outcomes.len() < READS {
        queue.complete(&mut |address, bytes| outcomes.push((address, bytes.map(Vec::from))));
    }
    for (address, bytes) in outcomes {
        device.read_exact_at(&mut expected, address)?;
        assert!(bytes? == expected, "the {len} bytes at {address} differ");
    }
    let taken = Route::ALL.into_iter().filter(|&route| queue.served(route) > 0);
    println!("{}", taken.map(Route::name).collect::<Vec<_>>().join(" "));
    Ok(())
}
