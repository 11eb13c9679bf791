//! `netfs-export` and its key file.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::tempdir;

use crate::access::mount;

/// Runs the server while `act` runs, and returns its standard error.
fn export(home: &Path, act: impl FnOnce(SocketAddr)) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_netfs-export"));
    command.args(["none", "--fs", "memfs", "--listen", "127.0.0.1:0"]);
    command.env("HOME", home).env_remove("XDG_CONFIG_HOME").env_remove("WAPPA_LOG");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    let address = line.map(|line| line.unwrap().rsplit(' ').next().unwrap().parse().unwrap());
    let acted = address.map(|it| std::panic::catch_unwind(AssertUnwindSafe(|| act(it))));
    if acted.is_some() {
        kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    }
    let output = child.wait_with_output().unwrap();
    acted.transpose().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    if output.status.success() { Ok(said) } else { Err(said) }
}

#[test]
fn it_makes_a_private_key_and_keeps_it() {
    let homes = [(); 2].map(|()| tempdir().unwrap());
    let [path, other] = homes.each_ref().map(|it| it.path().join(".config/wappa/netfs.key"));
    export(homes[1].path(), drop).unwrap();
    export(homes[0].path(), drop).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let key = fs::read_to_string(&path).unwrap();

    let said = export(homes[0].path(), |address| {
        for _ in 0..20 {
            assert!(mount(address, fs::read(&other).unwrap()).is_err());
        }
        mount(address, &*key).unwrap();
    });
    let said = said.unwrap();
    assert!((1..20).contains(&said.matches("it has another key").count()), "{said}");
    assert!(!said.contains(&key[..16]));
}

#[test]
fn it_refuses_a_key_file_that_is_open_or_malformed() {
    let home = tempdir().unwrap();
    let path = home.path().join(".config/wappa/netfs.key");
    let refusal = || export(home.path(), drop).unwrap_err();
    export(home.path(), drop).unwrap();
    for mode in [0o644, 0o640, 0o602] {
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        assert!(refusal().contains("other users have access"));
    }
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    for text in ["", "password\n"] {
        fs::write(&path, text).unwrap();
        assert!(refusal().contains("64 hexadecimal digits"));
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
    fs::write(&path, format!("{:064}\r\n", 7)).unwrap();
    export(home.path(), |address| drop(mount(address, format!("{:064}", 7)).unwrap())).unwrap();
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(&path, Some(65534), None).unwrap();
        assert!(refusal().contains("belongs to another user"));
    }
}
