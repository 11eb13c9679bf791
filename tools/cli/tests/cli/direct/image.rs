//! Reading from the image with no request.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use libc::{EIO, O_DIRECT, O_RDONLY};
use rustix::process::Signal;
use wappa_client::raw::{self, Client, ImageRules};

use super::guards::as_user;
use super::{Direct, at};
use crate::support::{WAPPA, eventually};

const BLOCK: usize = 4096;
/// More than two windows, and a part of a block.
const BYTES: usize = 600 * BLOCK + 1000;

fn pattern(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn allow(client: &Client) {
    client.read_from_image(ImageRules {
        may_open: |_| true,
        keep: |image| Some(Box::new(image)),
        survives_sigbus: || true,
    });
}

fn mount(arguments: &str) -> Direct {
    let direct = Direct::mount("", arguments);
    allow(&direct.client);
    direct
}

/// Reads all of `expected` in calls of `len`, from the end so that nothing is read ahead.
#[track_caller]
fn check(file: &raw::File, expected: &[u8], len: usize) {
    let mut space = vec![0; len + BLOCK];
    let start = space.as_ptr().addr().wrapping_neg() % BLOCK;
    for (index, part) in expected.chunks(len).enumerate().rev() {
        let buffer = &mut space[start..][..len];
        assert_eq!(file.read_at(buffer, (index * len) as u64), Ok(part.len()));
        assert!(buffer[..part.len()] == *part, "part {index} of {len} bytes differs");
    }
}

fn holds_on_image(direct: &Direct) -> usize {
    holds_of(direct, "self")
}

/// How many descriptors and mappings of the image a process has.
fn holds_of(direct: &Direct, process: &str) -> usize {
    let image = direct.scratch.path("img");
    let files = fs::read_dir(format!("/proc/{process}/fd"))
        .unwrap()
        .flat_map(|it| fs::read_link(it?.path()));
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    files.filter(|it| *it == image).count() + maps.matches(image.to_str().unwrap()).count()
}

#[test]
fn a_file_that_stays_the_same_is_read_with_a_few_requests() {
    let (direct, data) = (mount("-o noatime"), pattern(1));
    drop(direct.create("a", &data));
    for flags in [O_RDONLY, O_DIRECT] {
        let (file, before) = (direct.open("a", flags).unwrap(), direct.counter("requests"));
        [BLOCK, 1000, 5000, 128 << 10, 3 << 20].into_iter().for_each(|len| {
            // The kernel takes only aligned memory for a read past the cache.
            if flags == O_RDONLY || len != 5000 {
                check(&file, &data, len);
            }
        });
        assert_eq!(file.read_at(&mut [0; 10], BYTES as u64 + 5), Ok(0));
        let requests = direct.counter("requests") - before;
        assert!(requests < 20 && holds_on_image(&direct) > 0, "it took {requests} requests");
        drop(file);
        assert_eq!(holds_on_image(&direct), 0);
    }
    direct.finish();
}

#[test]
fn every_change_of_a_file_shows_at_once_wherever_its_blocks_go() {
    let changes = [
        "dd if=other of=$1 bs=5000 seek=3 count=70 conv=notrunc status=none",
        "truncate -s 1000000 $1",
        "truncate -s 1000000 $1; truncate -s 2000000 $1",
        "fallocate --punch-hole -o 10000 -l 1100000 $1",
        "fallocate --zero-range -o 8192 -l 8192 $1",
        "cat other >>$1",
        // This uses `copy_file_range`, or shares the blocks if the volume can.
        "cp ${1}.source $1",
        "echo tiny >$1",
    ];
    for options in ["defaults", "data=cow"] {
        let direct = mount(&format!("-o {options}"));
        fs::write(direct.scratch.path("other"), pattern(2)).unwrap();
        direct.scratch.shell("cp other a.source; cp other mnt/a.source");
        for (change, runner) in changes.iter().flat_map(|it| [(it, "env"), (it, "run")]) {
            let (plain, data) = (direct.scratch.path("a"), pattern(1));
            for path in [&plain, &direct.scratch.path("mnt/a")] {
                fs::write(path, &data).unwrap();
            }
            // The kernel closes its files in the background.
            let is_closed = || direct.scratch.status()["counters"]["fuse_open_files"] == 0;
            eventually(is_closed);
            let file = direct.open("a", O_RDONLY).unwrap();
            check(&file, &data, BLOCK);
            assert!(holds_on_image(&direct) > 0);
            let runner = if runner == "run" { &format!("{WAPPA} run --") } else { runner };
            direct
                .scratch
                .shell(&format!("for f in a mnt/a; do {runner} sh -c '{change}' - $f; done"));
            eventually(is_closed);
            let expected = fs::read(plain).unwrap();
            [BLOCK, 128 << 10].into_iter().for_each(|len| check(&file, &expected, len));
        }
        direct.finish();
    }
}

#[test]
fn a_reader_sees_whole_writes_while_blocks_move_and_servers_die() {
    const SPAN: usize = 4 * BLOCK;
    let (direct, is_over) = (mount("-o data=cow"), AtomicBool::new(false));
    let file = direct.create("a", &[0; 64 * SPAN]);
    let reader = Client::connect(&direct.scratch.path("mnt")).unwrap();
    allow(&reader);
    let seen = reader.open(at("a"), O_RDONLY, 0, 0).unwrap();
    thread::scope(|scope| {
        let reading = scope.spawn(|| {
            let (mut latest, mut bytes) = ([0; 64], [0; SPAN]);
            for index in (0..64).cycle().take_while(|_| !is_over.load(Relaxed)) {
                assert_eq!(seen.read_at(&mut bytes, (index * SPAN) as u64), Ok(SPAN));
                // The server answers for one extent at a time, so only a block is sure to be whole.
                assert!(bytes.chunks(BLOCK).all(|it| it[1..] == it[..BLOCK - 1]));
                assert!(bytes[0] >= std::mem::replace(&mut latest[index], bytes[0]));
            }
        });
        for round in 1..=200u8 {
            let offset = (usize::from(round) % 64 * SPAN) as u64;
            assert_eq!(file.write_at(&[round; SPAN], offset), Ok(SPAN));
            // This frees the old blocks for the next write.
            file.sync(true).unwrap();
            if round % 70 == 0 {
                eventually(|| direct.scratch.status()["standby_pid"].is_number());
                direct.scratch.signal_server(Signal::KILL);
            }
            let mut byte = [0];
            for _ in 0..12 {
                assert_eq!((seen.read_at(&mut byte, offset), byte), (Ok(1), [round]));
            }
        }
        is_over.store(true, Relaxed);
        reading.join().unwrap();
    });
    assert!(holds_on_image(&direct) > 0);
    drop((file, seen));
    direct.finish();
}

#[test]
fn damage_under_a_lease_gives_eio() {
    let (direct, data) = (mount(""), pattern(1));
    let file = direct.create("a", &data);
    check(&file, &data, BLOCK);
    let image = fs::read(direct.scratch.path("img")).unwrap();
    let index = image.chunks(BLOCK).position(|it| *it == data[20 * BLOCK..][..BLOCK]).unwrap();
    let image = fs::File::options().write(true).open(direct.scratch.path("img")).unwrap();
    image.write_all_at(&[!data[20 * BLOCK]], (index * BLOCK) as u64).unwrap();
    for len in [1, BLOCK, 128 << 10] {
        assert_eq!(file.read_at(&mut vec![0; len], 20 * BLOCK as u64), Err(raw::Error::Declined));
    }
    let through_kernel = fs::File::open(direct.scratch.path("mnt/a")).unwrap();
    let failure = through_kernel.read_at(&mut [0], 20 * BLOCK as u64).unwrap_err();
    assert_eq!(failure.raw_os_error(), Some(EIO));
    assert_eq!(file.read_at(&mut [0; BLOCK], 21 * BLOCK as u64), Ok(BLOCK));
}

#[test]
fn another_user_reads_only_through_the_server_even_if_the_image_is_readable() {
    let (direct, data) = (mount(""), pattern(1));
    drop(direct.create("public", &data));
    direct.scratch.shell("chmod 644 img");
    let before = direct.counter("requests");
    as_user(|| {
        let client = Client::connect(&direct.scratch.path("mnt")).unwrap();
        allow(&client);
        let file = client.open(at("public"), O_RDONLY, 0, 0).unwrap();
        check(&file, &data, BLOCK);
        assert_eq!(holds_on_image(&direct), 0);
    });
    assert!(direct.counter("requests") - before > 600);
    direct.finish();
}

#[test]
fn a_program_loses_the_image_with_its_privileges() {
    let direct = mount("");
    drop(direct.create("a", &pattern(1)));
    let script = r#"
        sub pause { syswrite STDOUT, "$$\n"; sysread STDIN, $x, 1 }
        sub start {
            open F, "mnt/a" or die;
            sysseek F, 4096 * (599 - $_), 0 and sysread F, $x, 4096 for 0 .. 99;
            pause }
        start; if (fork) { wait } else { pause; exit }
        start; POSIX::setuid(1000); pause; sysread(F, $x, 4096) == 4096 or die"#;
    let mut command = Command::new(WAPPA);
    command
        .args(["run", "--", "perl", "-MPOSIX", "-e", script])
        .current_dir(direct.scratch.path(""));
    let mut program = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    // The library hides its descriptors from the program itself.
    let look = |pid: io::Result<String>| {
        let holds = holds_of(&direct, &pid.unwrap());
        program.stdin.as_ref().unwrap().write_all(b"!").map(|()| holds).unwrap()
    };
    let pauses = BufReader::new(program.stdout.take().unwrap()).lines();
    assert_eq!(Vec::from_iter(pauses.map(look)), [2, 0, 2, 0]);
    assert!(program.wait().unwrap().success());
    direct.finish();
}

#[test]
fn an_image_that_could_not_be_opened_is_tried_again() {
    let (direct, data) = (mount(""), pattern(1));
    let file = direct.create("a", &data);
    let image = fs::File::open(direct.scratch.path("img")).unwrap();
    rustix::fs::fcntl_lock(&image, rustix::fs::FlockOperation::LockShared).unwrap();
    check(&file, &data, BLOCK);
    drop(image);
    assert_eq!(holds_on_image(&direct), 0);
    // These reads are too long for the client's cache.
    (0..60).for_each(|_| check(&file, &data, 128 << 10));
    assert!(holds_on_image(&direct) > 0);
    drop(file);
    direct.finish();
}

/// Runs a case of `tests/image/reader.c` under `wappa run`.
fn run_reader(case: &str) -> Direct {
    let direct = mount("");
    drop(direct.create("a", &pattern(1)));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/image/reader.c");
    direct.scratch.shell(&format!("sync mnt; cc -pthread -o reader {source}"));
    direct.scratch.shell(&format!("{WAPPA} run -- ./reader {case}"));
    direct
}

#[test]
fn a_program_keeps_its_locks_on_the_image() {
    run_reader("lock-first").finish();
    run_reader("lock-later").finish();
}

#[test]
fn a_truncated_image_kills_no_thread_that_cannot_take_sigbus() {
    for case in ["blocked", "ignored", "in-handler"] {
        run_reader(case);
    }
}

#[test]
fn opening_the_image_takes_no_descriptor_from_another_thread() {
    run_reader("dup2").finish();
}
