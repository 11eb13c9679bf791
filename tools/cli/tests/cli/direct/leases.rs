//! What clients cache, and that nobody can tell.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::{mem, thread};

use libc::{ENOENT, O_RDONLY, O_WRONLY};
use wappa_client::raw::{Client, Error};

use super::{Direct, at, contents, os_error};
use crate::requests::requests;
use crate::support::eventually;

#[test]
fn what_is_known_takes_no_request() {
    let direct = Direct::mount("", "-o noatime");
    drop(direct.create("a", b"text"));
    let use_it = || {
        assert_eq!(direct.client.stat(at("a")).unwrap().size, 4);
        assert_eq!(direct.client.stat(at("b/c")), os_error(ENOENT));
        assert_eq!(contents(&direct.open("a", O_RDONLY).unwrap()), b"text");
    };
    use_it();
    let before = direct.counter("requests");
    (0..100).for_each(|_| use_it());
    assert_eq!(direct.counter("requests"), before);
    direct.finish();
}

#[test]
fn answers_carry_the_attributes_that_are_asked_for_next() {
    let direct = Direct::mount("", "");
    direct.client.mkdir(at("d"), 0o755, 0).unwrap();
    let names = Vec::from_iter((0..1000).map(|number| format!("d/{number}")));
    names.iter().for_each(|name| drop(direct.create(name, b"")));
    let requests_of = |client: &Client| {
        let before = direct.counter("requests");
        names.iter().for_each(|name| assert_eq!(client.stat(at(name)).unwrap().size, 0));
        direct.counter("requests") - before
    };
    let other = Client::connect(&direct.scratch.path("mnt")).unwrap();
    // A file that shares its place in the lease table with its directory gets no lease at first.
    assert!(requests_of(&direct.client) < 5 && requests_of(&other) < 150);

    drop(direct.create("d/998", b"new"));
    direct.client.rename(at("d/999"), at("moved"), false).unwrap();
    for client in [&direct.client, &other] {
        assert_eq!(client.stat(at("d/998")).unwrap().size, 3);
        assert_eq!(client.stat(at("d/999")), os_error(ENOENT));
    }
    direct.finish();
}

#[test]
fn every_change_through_either_transport_recalls_the_leases() {
    let changes = [
        ("echo -n more >>mnt/d/a", Ok((8, 0o644, 1))),
        ("truncate -s 1 mnt/d/a", Ok((1, 0o644, 1))),
        ("chmod 600 mnt/d/a", Ok((4, 0o600, 1))),
        ("setfacl -m g::rw,u:7:r mnt/d/a", Ok((4, 0o664, 1))),
        ("ln mnt/d/a mnt/b", Ok((4, 0o644, 2))),
        ("echo -n 12 >mnt/b; mv mnt/b mnt/d/a", Ok((2, 0o644, 1))),
        ("rm mnt/d/a", os_error(ENOENT)),
        ("mv mnt/d/a mnt/b", os_error(ENOENT)),
        ("mv mnt/d mnt/e", os_error(ENOENT)),
    ];
    let direct = Direct::mount("", "");
    let look = || {
        let attr = direct.client.stat(at("d/a"))?;
        // The kernel closes its files in the background.
        let mut opened = Err(Error::Declined);
        eventually(|| {
            opened = direct.open("d/a", O_RDONLY);
            opened.is_ok()
        });
        assert_eq!(contents(&opened?).len() as u64, attr.size);
        Ok((attr.size, attr.mode.permissions(), attr.nlink))
    };
    for (change, expected) in changes {
        direct.scratch.shell("rm -rf mnt/*");
        assert_eq!(look(), os_error(ENOENT));
        direct.client.mkdir(at("d"), 0o755, 0).unwrap();
        drop(direct.create("d/a", b"text"));
        assert_eq!([look(), look()], [Ok((4, 0o644, 1)); 2]);
        direct.scratch.shell(change);
        assert_eq!(look(), expected, "{change}");
    }

    let other = Client::connect(&direct.scratch.path("mnt")).unwrap();
    let file = direct.create("shared", b"old");
    let seen = other.open(at("shared"), O_RDONLY, 0, 0).unwrap();
    assert_eq!([contents(&seen), contents(&seen)], [b"old"; 2]);
    file.write_at(b"new", 0).unwrap();
    assert_eq!(contents(&seen), b"new");
    drop((file, seen));
    direct.finish();
}

#[test]
fn a_write_cache_needs_no_help_from_its_client() {
    let direct = Direct::mount("", "");
    let client = Client::connect(&direct.scratch.path("mnt")).unwrap();
    let file = client.open(at("log"), O_WRONLY | libc::O_CREAT, 0o644, 0).unwrap();
    let write = || (0..1000).for_each(|_| _ = file.append(b"0123456789").unwrap());
    write();
    assert!(direct.counter("requests") < 500, "the writes were not cached");
    assert_eq!(direct.scratch.shell("stat -c %s mnt/log"), "10000\n");
    write();
    assert_eq!(direct.client.stat(at("log")).unwrap().size, 20_000);
    write();
    // SAFETY: no call is under way, and both are forgotten. To the server that is a killed client.
    unsafe { client.abandon() };
    mem::forget((file, client));
    eventually(|| direct.counter("clients") == 1);
    assert_eq!((direct.counter("open_files"), direct.counter("write_caches")), (0, 0));
    assert_eq!(fs::read(direct.scratch.path("mnt/log")).unwrap(), b"0123456789".repeat(3000));
    direct.finish();
}

#[test]
fn cached_overwrites_show_at_once_and_outlive_their_client() {
    for arguments in ["", "-o data=cow", "--fs wappafs-prov"] {
        let (direct, mut rng) = (Direct::mount("", arguments), fastrand::Rng::with_seed(1));
        let mut model = vec![0; 100 * 4096 + 7];
        drop(direct.create("table", &model));
        let client = Client::connect(&direct.scratch.path("mnt")).unwrap();
        let file = client.open(at("table"), libc::O_RDWR, 0, 0).unwrap();
        // One in fifty is no overwrite of whole blocks, or grows the file.
        let mut write = |model: &mut Vec<u8>| {
            for _ in 0..1000 {
                let (offset, len) = match rng.u8(..100) {
                    0 => (rng.usize(..model.len()), rng.usize(1..5000)),
                    1 => (model.len() / 4096 * 4096, 4096),
                    _ => (rng.usize(..97) * 4096, rng.usize(1..=4) * 4096),
                };
                model.resize(model.len().max(offset + len), 0);
                rng.fill(&mut model[offset..][..len]);
                assert_eq!(file.write_at(&model[offset..][..len], offset as u64), Ok(len));
            }
        };
        write(&mut model);
        assert!(direct.counter("requests") < 500, "the writes were not cached");
        assert!(contents(&file) == model);
        write(&mut model);
        assert!(contents(&direct.open("table", O_RDONLY).unwrap()) == model);
        write(&mut model);
        // SAFETY: no call is under way, and both are forgotten. To the server that is a killed client.
        unsafe { client.abandon() };
        mem::forget((file, client));
        assert!(fs::read(direct.scratch.path("mnt/table")).unwrap() == model);
        eventually(|| direct.counter("clients") == 1);
        direct.finish().wappa("fsck --data img").succeeds();
    }
}

#[test]
fn a_full_volume_keeps_the_overwrites_of_holes_that_it_has_acknowledged() {
    let direct = Direct::mount("", "");
    let (file, mut blocks) = (direct.create("sparse", b""), 0);
    file.set_len(1 << 32).unwrap();
    while file.write_at(&[7; 16384], blocks * 32768).is_ok() {
        blocks += 1;
    }
    assert!(blocks > 12_000);
    for block in 0..blocks {
        let mut read = [0; 16384];
        assert_eq!(file.read_at(&mut read, block * 32768), Ok(16384));
        assert!(read == [7; 16384], "write {block} of {blocks} is lost");
    }
    file.close().unwrap();
    direct.finish();
}

#[test]
fn the_kernel_keeps_the_pages_of_a_file_until_a_client_changes_it() {
    let direct = Direct::mount("", "");
    drop(direct.create("a", &[1; 1 << 20]));
    let read = || {
        let before = requests(&direct.scratch).remove("read");
        let bytes = fs::read(direct.scratch.path("mnt/a")).unwrap();
        (bytes[5000], requests(&direct.scratch).remove("read") != before)
    };
    assert_eq!([read(), read()], [(1, true), (1, false)]);
    // The kernel closes its files in the background.
    eventually(|| direct.open("a", O_WRONLY).and_then(|it| it.write_at(&[2], 5000)).is_ok());
    assert_eq!([read(), read()], [(2, true), (2, false)]);
    direct.finish();
}

#[test]
fn a_cached_write_has_its_own_time() {
    let direct = Direct::mount("", "");
    let file = direct.create("log", b"1");
    file.append(b"2").unwrap();
    thread::sleep(std::time::Duration::from_millis(20));
    let stamp = direct.create("stamp", b"").stat().unwrap().mtime;
    file.append(b"3").unwrap();
    assert!(file.stat().unwrap().mtime >= stamp);
    drop(file);
    direct.finish();
}

#[test]
fn the_kernel_makes_and_replaces_a_name_that_a_client_keeps_making_and_removing() {
    let direct = Direct::mount("", "");
    let [lock, other] = ["mnt/lock", "mnt/other"].map(|name| direct.scratch.path(name));
    thread::scope(|scope| {
        let kernel = scope.spawn(|| {
            for _ in 0..1500 {
                fs::File::create(&lock).and_then(|_| fs::remove_file(&lock)).unwrap();
                fs::File::create(&other).and_then(|_| fs::rename(&other, &lock)).unwrap();
                fs::remove_file(&lock).unwrap();
            }
        });
        while !kernel.is_finished() {
            drop(direct.open("lock", O_WRONLY | libc::O_CREAT));
            let _ = direct.client.unlink(at("lock"));
        }
    });
    direct.finish();
}

#[test]
fn a_full_volume_keeps_what_it_has_acknowledged() {
    let direct = Direct::mount("", "");
    let (file, mut size) = (direct.create("log", b""), 0);
    while let Ok((len, end)) = file.append(&[7; 10_000]) {
        assert_eq!(end, size + len as u64);
        size = end;
    }
    assert!(size > 200 << 20 && file.stat().unwrap().size == size);
    file.close().unwrap();
    direct.finish();
}

#[test]
fn a_deleted_file_gives_its_space_back_whoever_has_seen_it() {
    let direct = Direct::mount("", "");
    let free = || rustix::fs::statfs(direct.scratch.path("mnt")).unwrap().f_bfree;
    let before = free();
    for (is_promoted, by_kernel) in [(false, false), (false, true), (true, true)] {
        let file = direct.create("big", &vec![1; 32 << 20]);
        is_promoted.then(|| file.to_kernel(b"", 0).unwrap());
        drop(file);
        eventually(|| direct.open("big", O_RDONLY).is_ok());
        assert!(free() < before - 8000);
        match by_kernel {
            true => drop(direct.scratch.shell("rm mnt/big")),
            false => direct.client.unlink(at("big")).unwrap(),
        }
        eventually(|| free() > before - 1000);
    }
    direct.finish();
}

#[test]
fn appenders_on_both_transports_lose_nothing() {
    const ROUNDS: usize = 1500;
    let direct = Direct::mount("", "");
    let (file, path) = (direct.create("log", b""), direct.scratch.path("mnt/log"));
    let through_kernel = |line: &[u8]| {
        OpenOptions::new().append(true).open(&path).unwrap().write_all(line).unwrap();
    };
    let mut served = 0;
    thread::scope(|scope| {
        let kernel = scope.spawn(|| (0..ROUNDS).for_each(|_| through_kernel(b"k\n")));
        while !kernel.is_finished() || served == 0 {
            served += usize::from(file.append(b"d\n").is_ok());
            thread::yield_now();
        }
    });
    let log = fs::read(&path).unwrap();
    let count = |line| log.chunks(2).filter(|it| *it == line).count();
    assert_eq!([count(b"k\n"), count(b"d\n"), log.len() / 2], [ROUNDS, served, ROUNDS + served]);
    drop(file);
    direct.finish();
}

#[test]
fn a_new_link_does_not_mislead_an_appender() {
    let direct = Direct::mount("", "");
    let [path, link] = ["mnt/log", "mnt/link"].map(|name| direct.scratch.path(name));
    let mut log = OpenOptions::new().append(true).create(true).open(&path).unwrap();
    thread::scope(|scope| {
        let appender = scope.spawn(move || (0..20_000).for_each(|_| log.write_all(b"k").unwrap()));
        while !appender.is_finished() {
            fs::hard_link(&path, &link).and_then(|()| fs::remove_file(&link)).unwrap();
        }
    });
    assert_eq!(direct.client.stat(at("log")).unwrap().size, 20_000);
    direct.finish();
}
