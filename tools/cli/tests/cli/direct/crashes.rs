//! Direct requests take effect once, whatever becomes of their server.

use std::collections::BTreeMap;
use std::{fs, thread};

use libc::{EEXIST, ENOENT, O_CREAT, O_EXCL, O_RDWR};
use rustix::process::Signal;
use wappa_client::raw::{self, Error};

use super::{Direct, at, contents, os_error};
use crate::support::eventually;

/// A call that needs a second lock is declined while another thread has that.
fn insist(call: impl Fn() -> raw::Result<()>) -> raw::Result<()> {
    let mut outcome = Ok(());
    eventually(|| {
        outcome = call();
        outcome != Err(Error::Declined)
    });
    outcome
}

/// Makes random calls in a new directory, and checks each against a model. Returns the files.
fn exercise(direct: &Direct, dir: &str, steps: usize) -> BTreeMap<String, Vec<u8>> {
    let (mut rng, client) = (fastrand::Rng::with_seed(dir.len() as u64), &direct.client);
    let mut model = BTreeMap::<String, Vec<u8>>::new();
    client.mkdir(at(dir), 0o755, 0).unwrap();
    for step in 0..steps {
        let [name, other] = [(); 2].map(|()| format!("{dir}/{}", rng.u8(..4)));
        let found = if model.contains_key(&name) { Ok(()) } else { os_error(ENOENT) };
        match rng.u8(..6) {
            0 | 1 => {
                let made = direct.open(&name, O_RDWR | O_CREAT | O_EXCL).and_then(|it| it.close());
                assert_eq!(made, if found.is_ok() { os_error(EEXIST) } else { Ok(()) });
                model.entry(name).or_default();
            }
            2 => {
                assert_eq!(insist(|| client.unlink(at(&name))), found);
                model.remove(&name);
            }
            3 if name != other => {
                assert_eq!(insist(|| client.rename(at(&name), at(&other), false)), found);
                model.remove(&name).map(|data| model.insert(other, data));
            }
            _ => {
                let (file, data) =
                    (direct.open(&name, O_RDWR | O_CREAT).unwrap(), model.entry(name).or_default());
                for _ in 0..4 {
                    let more = vec![step as u8; rng.usize(1..3000)];
                    data.extend(&more);
                    assert_eq!(file.append(&more), Ok((more.len(), data.len() as u64)));
                }
                let blocks = data.len() / 4096;
                for turn in 0..blocks.min(1) * 4 {
                    let (offset, block) = (rng.usize(..blocks) * 4096, [(step + turn) as u8; 4096]);
                    data[offset..][..4096].copy_from_slice(&block);
                    assert_eq!(file.write_at(&block, offset as u64), Ok(4096));
                }
                rng.bool().then(|| file.sync(true).unwrap());
                assert_eq!(contents(&file), *data);
                file.close().unwrap();
            }
        }
    }
    model
}

fn finish_with(direct: Direct, files: BTreeMap<String, Vec<u8>>) {
    assert_eq!(direct.counter("open_files"), 0);
    let scratch = direct.finish();
    scratch.wappa("mount img mnt").succeeds();
    assert_eq!(scratch.shell("find mnt -type f").lines().count(), files.len());
    for (name, data) in files {
        assert!(fs::read(scratch.path("mnt").join(&name)).unwrap() == data, "{name} differs");
    }
    scratch.wappa("umount mnt").succeeds();
}

#[test]
fn a_crash_during_or_after_any_request_changes_nothing() {
    let runs = [
        ("during", ""),
        ("after", ""),
        ("during", "-o standby=shadow"),
        ("during", "--fs wappafs-prov"),
    ];
    for (when, arguments) in runs {
        println!("{when} {arguments}");
        let direct = Direct::mount(&format!("WAPPA_FAULTS={when},every=2"), arguments);
        let files = exercise(&direct, "d", 40);
        assert!(direct.scratch.status()["recoveries"].as_u64().unwrap() > 20);
        finish_with(direct, files);
    }
}

/// The clients work in different leaves and never commit, so their changes are kept out of order.
#[test]
fn a_crash_may_leave_a_gap_in_the_changes() {
    const FILES: usize = 100;
    const RENAMES: usize = 3000;
    let path = |dir: usize, number: usize| format!("{dir}/{number}");
    for standby in ["on", "shadow"] {
        let options = format!("-o workers=3,standby={standby}");
        let direct = Direct::mount("WAPPA_FAULTS=during,slowly,every=150", &options);
        for dir in 0..3 {
            direct.client.mkdir(at(&dir.to_string()), 0o755, 0).unwrap();
            (0..FILES).for_each(|number| direct.create(&path(dir, number), b"").close().unwrap());
        }
        let rename_all = |dir| {
            let client = raw::Client::connect(&direct.scratch.path("mnt")).unwrap();
            for [from, to] in (0..RENAMES).map(|it| [path(dir, it), path(dir, it + FILES)]) {
                insist(|| client.rename(at(&from), at(&to), true)).unwrap();
            }
        };
        thread::scope(|scope| (0..3).for_each(|dir| _ = scope.spawn(move || rename_all(dir))));
        assert!(direct.scratch.status()["recoveries"].as_u64().unwrap() > 20);
        let left = (0..3).flat_map(|dir| (RENAMES..RENAMES + FILES).map(move |it| path(dir, it)));
        finish_with(direct, left.map(|name| (name, Vec::new())).collect());
    }
}

#[test]
fn clients_carry_on_through_moves_upgrades_and_kills() {
    let direct = Direct::mount("", "-o workers=3,shuffle");
    let (nameless, mut files) = (direct.create("gone", b"still here"), BTreeMap::new());
    direct.client.unlink(at("gone")).unwrap();
    thread::scope(|scope| {
        let direct = &direct;
        let users = ["a", "bb", "ccc"].map(|dir| scope.spawn(move || exercise(direct, dir, 1500)));
        for name in ["wappafs-prov", "wappafs"].iter().cycle() {
            direct.scratch.wappa(&format!("upgrade mnt --to {name}")).succeeds();
            direct.scratch.signal_server(Signal::KILL);
            if users.iter().all(|user| user.is_finished()) {
                break;
            }
        }
        users.into_iter().for_each(|user| files.extend(user.join().unwrap()));
    });
    assert_eq!(contents(&nameless), b"still here");
    nameless.close().unwrap();
    finish_with(direct, files);
}
