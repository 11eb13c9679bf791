//! What a client may not do, however it asks.

use std::os::fd::OwnedFd;
use std::{fs, thread};

use libc::{O_CREAT, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY};
use rustix::ioctl::{Getter, ioctl};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use wappa_client::raw::{Client, Error, Place};
use wappa_ring::handshake::{self, Address};
use wappa_ring::{Request, Ring, SLOTS};

use super::{Direct, at, contents};
use crate::support::eventually;

/// Runs `work` as user 1000, who is also in group 7.
pub fn as_user(work: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let (uid, gid) = (Uid::from_raw(1000), Gid::from_raw(1000));
            set_thread_groups(&[Gid::from_raw(7)]).unwrap();
            set_thread_res_gid(gid, gid, gid)
                .and_then(|()| set_thread_res_uid(uid, uid, uid))
                .unwrap();
            work();
        });
    });
}

#[test]
fn the_server_keeps_the_permissions() {
    let direct = Direct::mount("", "");
    direct.scratch.shell(
        "cd mnt; mkdir -m 700 private; mkdir -m 1777 tmp; mkdir private/open
         for name in private/open/a root group listed barred setuid; do echo -n text >$name; done
         chmod 640 root group listed; chgrp 7 group; chmod 4777 setuid; ln -s root link
         setfacl -m u:1000:r listed; setfacl -m u:1000:- barred",
    );
    drop(direct.create("tmp/others", b""));
    let inner = direct.client.stat(at("private/open")).unwrap().ino.0;
    let secret = direct.open("root", O_RDONLY).unwrap();
    as_user(|| {
        let client = Client::connect(&direct.scratch.path("mnt")).unwrap();
        let open = |path, flags| client.open(at(path), flags, 0o666, 0o027);
        for path in ["group", "listed"] {
            eventually(|| open(path, O_RDONLY).is_ok_and(|file| contents(&file) == b"text"));
        }
        let refused = [
            ("private/open/a", O_RDONLY),
            ("private/../group", O_RDONLY),
            ("root", O_RDONLY),
            ("link", O_RDONLY),
            ("barred", O_RDONLY),
            ("group", O_RDWR),
            ("group", O_RDONLY | O_TRUNC),
            ("setuid", O_WRONLY),
            ("new", O_WRONLY | O_CREAT),
        ];
        for (path, flags) in refused {
            assert_eq!(open(path, flags).err(), Some(Error::Declined), "{path}");
        }
        for base_path in [&b""[..], b"private/open"] {
            assert_eq!(
                client.stat(Place { base: inner, base_path, path: b"a" }),
                Err(Error::Declined)
            );
        }
        assert_eq!(client.list(at("private"), 0, &mut |_| ()), Err(Error::Declined));
        assert_eq!(client.unlink(at("tmp/others")), Err(Error::Declined));

        let readable = open("group", O_RDONLY).unwrap();
        assert_eq!(readable.write_at(b"x", 0), Err(Error::Declined));
        assert_eq!(
            readable.to_kernel(b"", O_WRONLY).unwrap_err().raw_os_error(),
            Some(libc::EACCES)
        );
        assert_eq!(secret.to_kernel(b"", 0).unwrap_err().raw_os_error(), Some(libc::ENOENT));
        let own = open("tmp/own", O_WRONLY | O_CREAT).unwrap().stat().unwrap();
        assert_eq!((own.uid, own.gid, own.mode.permissions()), (1000, 1000, 0o640));
        assert_eq!(client.rename(at("tmp/own"), at("tmp/others"), false), Err(Error::Declined));
    });
    drop(secret);
    direct.finish();
}

#[test]
fn a_stat_brings_no_names_that_the_caller_may_not_list() {
    let direct = Direct::mount("", "");
    direct.scratch.shell("mkdir -m 711 mnt/hidden; touch mnt/hidden/{0..9}");
    eventually(|| direct.scratch.status()["counters"]["fuse_open_files"] == 0);
    let before = direct.counter("requests");
    as_user(|| {
        let client = Client::connect(&direct.scratch.path("mnt")).unwrap();
        (0..10).for_each(|name| _ = client.stat(at(&format!("hidden/{name}"))).unwrap());
    });
    assert_eq!(direct.counter("requests") - before, 11);
    direct.finish();
}

#[test]
fn a_read_only_view_or_mount_allows_no_change() {
    let direct = Direct::mount("", "");
    drop(direct.create("a", b"text"));
    direct.scratch.shell("mkdir view; mount --bind -o ro mnt view");
    let check = |root| {
        let client = Client::connect(root).unwrap();
        assert_eq!(client.open(at("a"), O_WRONLY, 0, 0).err(), Some(Error::Declined));
        assert_eq!(client.mkdir(at("d"), 0o777, 0), Err(Error::Declined));
        let file = client.open(at("a"), O_RDONLY, 0, 0).unwrap();
        assert_eq!(
            std::io::read_to_string(fs::File::from(file.to_kernel(b"", 0).unwrap())).unwrap(),
            "text"
        );
    };
    let (view, mnt) = (direct.scratch.path("view"), direct.scratch.path("mnt"));
    check(&view);
    direct.scratch.shell("umount view; mkdir mnt/masked; mount -t tmpfs none mnt/masked");
    assert!(Client::connect(&mnt).is_err());
    direct.scratch.shell("umount mnt/masked");
    eventually(|| direct.counter("clients") == 1);
    let scratch = direct.finish();
    scratch.wappa("mount img mnt --host direct -o ro").succeeds();
    check(&mnt);
}

/// The socket, and the descriptors that the listener has sent.
fn greet(direct: &Direct, alter: fn(&mut Address)) -> std::io::Result<(OwnedFd, Vec<OwnedFd>)> {
    let root = fs::File::open(direct.scratch.path("mnt"))?;
    // SAFETY: the command carries its size, and any bytes are an address.
    let mut address = unsafe { ioctl(root, Getter::<{ handshake::IOCTL }, Address>::new()) }?;
    alter(&mut address);
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
    rustix::net::connect(&socket, &address.socket()?)?;
    handshake::send(&socket, &address.handshake(), &[])?;
    let files = handshake::receive(&socket, &mut [0; 4])?.1;
    Ok((socket, files))
}

#[test]
fn a_client_that_breaks_every_rule_harms_nobody_else() {
    let direct = Direct::mount("", "-o workers=2");
    assert!(greet(&direct, |address| address.key[15] ^= 1).is_err());
    let bystander = direct.create("bystander", b"untouched");
    direct.scratch.shell("chmod 600 mnt/bystander; mkdir -m 777 mnt/tmp");
    as_user(|| {
        let (_socket, files) = greet(&direct, |_| ()).unwrap();
        let (ring, mut rng) = (Ring::map(&files[0]).unwrap(), fastrand::Rng::with_seed(1));
        assert!(rustix::fs::ftruncate(&files[0], 0).is_err());
        let lease_table = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&files[1]));
        assert!(fs::OpenOptions::new().write(true).open(lease_table).is_err());
        for _ in 0..60_000 {
            let (slot, handle) = (rng.usize(..SLOTS), rng.u32(..4));
            let [from, to] = [(); 2]
                .map(|()| at(["tmp/a", "tmp/b", "tmp", "bystander", "tmp/a/b"][rng.usize(..5)]));
            let (offset, len) = (rng.u64(..) >> rng.u8(..64), rng.u32(..) >> rng.u8(8..32));
            let requests = [
                Request::Open {
                    at: from,
                    handle,
                    flags: (O_RDWR | O_CREAT) as u32,
                    mode: 0o666,
                    umask: 0,
                },
                Request::Write {
                    handle,
                    offset: rng.bool().then_some(offset),
                    len,
                    cache: Some(wappa_ring::Cache::new(rng.u8(..10), rng.bool())),
                },
                Request::Read { handle, offset, len },
                Request::SetLen { handle, len: offset },
                Request::Allocate { handle, offset, len: len.into(), keep_size: true },
                Request::Rename { from, to, no_replace: false },
                Request::List { at: from, position: offset },
                Request::Sync { handle, data_only: true },
                Request::Map { handle, window: offset },
                Request::Examine { at: from, position: offset },
                Request::NameImage,
                Request::SetAttr {
                    handle,
                    change: wappa_ring::AttrChange::Permissions(len as u16),
                },
                Request::SetXattr { handle, name: b"user.a", len, mode: wappa::XattrMode::Either },
                Request::GetXattr { handle, name: b"user.a" },
                Request::ListXattrs { handle },
                Request::Copy {
                    from: rng.u32(..4),
                    source: offset,
                    to: handle,
                    target: len.into(),
                    len: offset,
                },
                Request::Close { handle },
                Request::Unlink(from),
            ];
            let mut bytes = postcard::to_allocvec(&rng.choice(requests).unwrap()).unwrap();
            if rng.u8(..4) == 0 {
                let place = rng.usize(..bytes.len());
                bytes[place] = rng.u8(..);
            }
            ring.write_request(slot, &bytes);
            ring.slot(slot).ask();
            ring.doorbell(rng.usize(..3)).ring(slot);
            rustix::io::write(&files[2], &1u64.to_ne_bytes()).unwrap();
            if rng.u8(..50) == 0 {
                let junk = Vec::from_iter((0..64).map(|_| rng.u8(..)));
                rustix::io::pwrite(&files[0], &junk, rng.u64(..4096)).unwrap();
                assert_eq!(
                    bystander.sync(true).map(|()| contents(&bystander)),
                    Ok(b"untouched".into())
                );
            }
        }
    });
    eventually(|| direct.counter("clients") == 1);
    assert_eq!(direct.scratch.status()["recoveries"], 0);
    assert!(direct.counter("requests") > 5000 && direct.counter("open_files") == 1);
    drop(bystander);
    direct.finish();
}
