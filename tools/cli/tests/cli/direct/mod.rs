//! The direct host, through the client library. `tests/e2e` has it under `wappa run`.

mod crashes;
mod guards;
mod image;
mod leases;
mod waits;

use std::fs;
use std::sync::Arc;

use libc::{O_CREAT, O_RDWR};
use wappa_client::raw::{self, Client, Error, Place};
use wappa_client::{Mount, Open};

use crate::support::{Scratch, WAPPA};

struct Direct {
    scratch: Scratch,
    client: Arc<Client>,
}

fn at(path: &str) -> Place<'_> {
    Place::in_root(path.as_bytes())
}

fn os_error<T>(code: i32) -> raw::Result<T> {
    Err(Error::Os(wappa::Errno::new(code)))
}

impl Direct {
    fn mount(environment: &str, arguments: &str) -> Direct {
        let scratch = Scratch::formatted();
        scratch.shell(&format!("{environment} {WAPPA} mount img mnt --host direct {arguments}"));
        Direct { client: Client::connect(&scratch.path("mnt")).unwrap(), scratch }
    }

    fn open(&self, path: &str, flags: i32) -> raw::Result<raw::File> {
        self.client.open(at(path), flags, 0o666, 0o022)
    }

    fn create(&self, path: &str, data: &[u8]) -> raw::File {
        let file = self.open(path, O_RDWR | O_CREAT).unwrap();
        assert_eq!(file.write_at(data, 0), Ok(data.len()));
        file
    }

    fn counter(&self, name: &str) -> u64 {
        self.scratch.status()["counters"][format!("direct_{name}")].as_u64().unwrap()
    }

    fn finish(self) -> Scratch {
        self.scratch.wappa("umount mnt").succeeds();
        self.scratch.wappa("fsck img").succeeds();
        self.scratch
    }
}

fn contents(file: &raw::File) -> Vec<u8> {
    let mut bytes = vec![0; file.stat().unwrap().size as usize + 1];
    let len = file.read_at(&mut bytes, 0).unwrap();
    bytes.truncate(len);
    bytes
}

#[test]
fn the_library_gives_the_same_results_whichever_transport_serves() {
    for arguments in ["img", "none --fs memfs", "img --fs wappafs-prov", "img -o sync"] {
        let scratch = Scratch::formatted();
        let (image, rest) = arguments.split_once(' ').unwrap_or((arguments, "-o leases=off"));
        scratch.wappa(&format!("mount {image} mnt --host direct {rest}")).succeeds();
        let mount = Mount::connect(scratch.path("mnt")).unwrap();
        mount.create_dir("d").unwrap();
        scratch.shell("ln -s d mnt/link");
        let data = Vec::from_iter((0..700_000u32).map(|it| (it % 251) as u8));
        for path in ["d/plain", "link/linked"] {
            let file = mount.open(path, Open::new().write().create_new(0o444)).unwrap();
            file.write_all_at(&data, 5000).unwrap();
            file.write_with(0, 3, |buffer| buffer.copy_from_slice(b"abc")).unwrap();
            assert_eq!(file.read_with(1, 2, <[u8]>::to_vec).unwrap(), b"bc");
            let mut read = vec![1; 800_000];
            assert_eq!(file.read_at(&mut read, 3).unwrap(), 704_997);
            assert!(read[..4997].iter().all(|&it| it == 0) && read[4997..704_997] == data);
            file.set_len(2).and_then(|()| file.sync_all()).unwrap();
            assert_eq!(file.kernel().unwrap().metadata().unwrap().len(), 2);
            file.close().unwrap();
        }
        mount.rename("d/plain", "moved").unwrap();
        mount.remove_file("d/linked").unwrap();
        let mut names = mount.list(".").unwrap();
        names.sort();
        assert_eq!(names, ["d", "link", "moved"]);
        assert_eq!(mount.attr("moved").unwrap().mode.bits(), 0o100444);
        assert_eq!(mount.attr("d/plain").unwrap_err().raw_os_error(), Some(libc::ENOENT));
        assert_eq!(fs::read(scratch.path("mnt/moved")).unwrap(), b"ab");
        scratch.wappa("umount mnt").succeeds();
        scratch.wappa("fsck img").succeeds();
    }
}

#[test]
fn only_a_direct_mount_takes_clients_and_its_options() {
    let scratch = Scratch::formatted();
    scratch.wappa("mount img mnt -o workers=2").refuses("workers");
    scratch.wappa("mount img mnt --host direct -o workers=0").refuses("give 1 to 32");
    scratch.wappa("mount img mnt --host direct -o pin=9999").refuses("processors");
    scratch.wappa("mount img mnt").succeeds();
    let refusal = Mount::connect(scratch.path("mnt")).err().unwrap().to_string();
    assert!(refusal.contains("not a direct mount"), "{refusal}");
}

#[test]
fn a_mount_with_an_open_file_is_busy_and_an_ended_one_declines() {
    let direct = Direct::mount("", "");
    let (file, client) = (direct.create("a", b"1"), direct.client.clone());
    direct.scratch.wappa("umount mnt").refuses("is busy");
    file.close().unwrap();
    // This one is parked.
    drop(direct.open("a", 0).unwrap());
    direct.finish();
    assert_eq!(client.stat(at("a")), Err(Error::Declined));
}

#[test]
fn a_long_listing_comes_in_parts() {
    let direct = Direct::mount("", "");
    let name = |number| format!("{number:0100}");
    (0..1000).for_each(|number| drop(direct.create(&name(number), b"")));
    let mut names = Mount::connect(direct.scratch.path("mnt")).unwrap().list("").unwrap();
    names.sort();
    assert!(names.into_iter().eq((0..1000).map(name).map(std::ffi::OsString::from)));
    assert_eq!(direct.counter("declined"), 0);
    direct.finish();
}

#[test]
fn uncached_reads_go_through_the_device_queue_and_see_cached_writes() {
    let direct = Direct::mount("", "-o workers=2,shuffle");
    let (file, mut block) = (direct.create("a", &[1; 1 << 20]), [0; 4096]);
    let uncached = direct.open("a", libc::O_DIRECT).unwrap();
    for round in 2..=255 {
        let offset = u64::from(round) * 4000;
        file.write_at(&[round; 4096], offset).unwrap();
        assert_eq!((uncached.read_at(&mut block, offset), block), (Ok(4096), [round; 4096]));
    }
    let routes = ["direct", "polled", "passthrough", "cached"];
    assert_eq!(routes.map(|it| direct.counter(&format!("reads_{it}"))).iter().sum::<u64>(), 254);
    drop((file, uncached));
    direct.finish();
}
