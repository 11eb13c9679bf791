//! What a guest finds when it boots: shared directories, the payload and the command.
//!
//! All of it travels in the initrd, whose `upper` directory becomes the writable layer of the
//! root. The guest thus has a copy of the payload, which a build on the host cannot disturb.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};
use rustix::fs::{MemfdFlags, memfd_create};

use super::cpio::Archive;
use super::session::END_MARK;
use super::{Payload, VmOptions};
use crate::root::BootFiles;
use crate::{Arch, Lab, files, tool};

const INIT: &str = include_str!("../../scripts/init.sh");
const SUPERVISE: &str = include_str!("../../scripts/supervise.sh");

/// The guest needs its own of these, so a share that would hide one appears under `/host`.
const SYSTEM_DIRS: &str = "/bin /dev /etc /lib /lib64 /proc /run/lock /sbin /sys /usr/bin \
                           /usr/include /usr/lib /usr/libexec /usr/local/bin /usr/sbin /usr/share";

/// A directory of the host that the guest mounts.
#[derive(Debug, PartialEq)]
pub struct Share {
    pub path: PathBuf,
    pub writable: bool,
}

pub struct Guest {
    /// Parents come before their children, and a share's index is its 9p tag.
    pub shares: Vec<Share>,
    settings: Vec<u8>,
}

impl Guest {
    pub fn plan(shares: Vec<Share>, options: &VmOptions, layers: usize) -> Result<Self> {
        let mut settings = b"mount_shares() {\n".to_vec();
        for (index, share) in shares.iter().enumerate() {
            let mode = if share.writable { "rw" } else { "ro" };
            settings.extend(line(&format!("share share{index} {mode}"), [guest_path(&share.path)]));
        }
        let mark: String = END_MARK.iter().map(|byte| format!("\\{byte:03o}")).collect();
        writeln!(settings, "}}\nprint_end_mark() {{ printf '{mark}'; }}\nrun_command() {{")?;
        writeln!(settings, "export WAPPA_VM={}", options.kernel)?;
        settings.extend(line("cd", [guest_path(&current_dir()?)]));
        settings.extend(line("exec setsid --", &options.command));
        writeln!(settings, "}}\nlayers() {{ seq {layers}; }}")?;
        Ok(Self { shares, settings })
    }

    /// The initrd, as a file in memory.
    pub fn initrd(&self, arch: Arch, boot: &BootFiles, payload: &Payload) -> Result<File> {
        let mut archive = Archive::default();
        archive.file("init", 0o755, INIT);
        archive.file("upper/usr/lib/wappa/supervise", 0o644, SUPERVISE);
        archive.file("upper/usr/lib/wappa/settings", 0o644, &self.settings);
        archive.file("upper/etc/hosts", 0o644, "127.0.0.1 localhost wappa\n::1 localhost\n");
        // fusermount3 and umount look for an ordinary user's mounts there.
        archive.symlink("upper/etc/mtab", "../proc/self/mounts");
        // Shared files belong to the host's user, whom git would not trust.
        archive.file("upper/etc/gitconfig", 0o644, "[safe]\n\tdirectory = *\n");
        if let Some(wappa) = &payload.wappa {
            archive.file("upper/usr/local/bin/wappa", 0o755, stripped(arch, wappa)?);
            for alias in ["mkfs.wappafs", "fsck.wappafs"] {
                archive.symlink(&format!("upper/usr/sbin/{alias}"), "../local/bin/wappa");
            }
        }
        for helper in &payload.helpers {
            let name = helper.file_name().unwrap_or_default().display();
            let is_library = helper.extension().is_some_and(|it| it == "so");
            let dir = if is_library { "lib/wappa" } else { "bin" };
            archive.file(&format!("upper/usr/local/{dir}/{name}"), 0o755, stripped(arch, helper)?);
        }
        let mut rules = String::new();
        for path in &payload.modules {
            let module = files::read(path)?;
            let info = ModuleInfo::of(&module)
                .with_context(|| format!("{} is not a kernel module", path.display()))?;
            ensure!(
                info.release() == boot.release,
                "{} was built for kernel {}; build it for the guest's {}",
                path.display(),
                info.release(),
                boot.release
            );
            let installed = format!("/usr/lib/modules/{}/extra/{}.ko", boot.release, info.name());
            rules += &info.modprobe_rules(&installed);
            archive.file(&format!("upper{installed}"), 0o644, &module);
        }
        archive.file("upper/etc/modprobe.d/wappa.conf", 0o644, rules);

        let mut initrd = File::from(memfd_create("initrd", MemfdFlags::CLOEXEC)?);
        initrd.write_all(&files::read(&boot.initrd)?)?;
        initrd.write_all(&archive.finish())?;
        Ok(initrd)
    }
}

/// A program without its debugging information, which an emulated guest takes seconds to unpack.
fn stripped(arch: Arch, program: &Path) -> Result<Vec<u8>> {
    let copy = memfd_create("stripped", MemfdFlags::CLOEXEC)?;
    let path = PathBuf::from(format!("/proc/{}/fd/{}", process::id(), copy.as_raw_fd()));
    tool::output(arch.tool("objcopy").arg("--strip-debug").arg(program).arg(&path))?;
    files::read(&path)
}

fn current_dir() -> Result<PathBuf> {
    env::current_dir().context("cannot find the current directory")
}

/// The directories that the guest is to mount.
pub fn shares(lab: &Lab, options: &VmOptions) -> Result<Vec<Share>> {
    let mut shares = vec![Share { path: current_dir()?, writable: true }];
    for dir in &options.shares {
        let path = dir.canonicalize().ok().filter(|path| path.is_dir());
        let path =
            path.with_context(|| format!("cannot share {}: no such directory", dir.display()))?;
        shares.push(Share { path, writable: true });
    }
    let ours = [lab.source.clone(), lab.target.clone(), lab.sources_dir()];
    let ours = ours.into_iter().filter(|path| path.is_dir());
    shares.extend(ours.map(|path| Share { path, writable: false }));
    Ok(without_redundant(shares))
}

/// Sorts shares, and drops each that another one already shows with as much access.
fn without_redundant(mut shares: Vec<Share>) -> Vec<Share> {
    shares.sort_by_key(|share| (guest_path(&share.path), !share.writable));
    let mut needed: Vec<Share> = Vec::new();
    for share in shares {
        let covers = |outer: &Share| {
            guest_path(&share.path).starts_with(guest_path(&outer.path))
                && outer.writable >= share.writable
        };
        if !needed.iter().any(covers) {
            needed.push(share);
        }
    }
    needed
}

fn guest_path(host: &Path) -> PathBuf {
    let clashes = |system| host.starts_with(system) || Path::new(system).starts_with(host);
    if SYSTEM_DIRS.split(' ').any(clashes) {
        Path::new("/host").join(host.strip_prefix("/").unwrap_or(host))
    } else {
        host.to_owned()
    }
}

/// A line of shell: `start`, and then each word quoted so that it arrives unchanged.
fn line(start: &str, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<u8> {
    let mut line = start.as_bytes().to_vec();
    for word in words {
        let parts: Vec<_> = word.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
        line.extend([b" '", &parts.join(&br"'\''"[..])[..], b"'"].concat());
    }
    line.push(b'\n');
    line
}

/// A module's `.modinfo` section: `key=value` strings, each ended by a zero byte.
struct ModuleInfo(String);

impl ModuleInfo {
    fn of(module: &[u8]) -> Option<Self> {
        let elf = object::File::parse(module).ok()?;
        let section = elf.section_by_name(".modinfo")?.data().ok()?;
        Some(Self(String::from_utf8_lossy(section).into_owned()))
    }

    fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.split('\0').filter_map(move |entry| entry.strip_prefix(key)?.strip_prefix('='))
    }

    fn name(&self) -> &str {
        self.values("name").next().unwrap_or_default()
    }

    fn release(&self) -> &str {
        self.values("vermagic").flat_map(|magic| magic.split(' ')).next().unwrap_or_default()
    }

    /// Tells modprobe what depmod would, which would have to read every module of the kernel.
    fn modprobe_rules(&self, path: &str) -> String {
        let name = self.name();
        let needs = self.values("depends").flat_map(|list| list.split_terminator(','));
        let first: String = needs.map(|other| format!("modprobe {other} && ")).collect();
        let aliases = self.values("alias").map(|alias| format!("alias {alias} {name}\n"));
        // Of two loads that race, one fails although the module is there.
        format!(
            "install {name} {first}insmod {path} $CMDLINE_OPTS || test -d /sys/module/{name}\n{}",
            aliases.collect::<String>()
        )
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_gets_every_word_back() {
        let every_byte: Vec<u8> = (1..=255).collect();
        let words = [&b""[..], b"it's", b"''", b"a b,c", b"$(exit) `exit` \\", b"\n", &every_byte];
        let script = line(r"printf '%s\0'", words.map(OsStr::from_bytes));
        let output = Command::new("sh").arg("-c").arg(OsStr::from_bytes(&script)).output().unwrap();
        assert_eq!(output.stdout, [words.join(&0), vec![0]].concat());
    }

    #[test]
    fn a_share_keeps_its_path_unless_it_would_hide_the_system() {
        for path in ["/home/a b", "/tmp", "/usr/src/wappa", "/library"] {
            assert_eq!(guest_path(Path::new(path)), Path::new(path));
        }
        for (path, moved) in [("/", "/host"), ("/usr", "/host/usr"), ("/etc/x", "/host/etc/x")] {
            assert_eq!(guest_path(Path::new(path)), Path::new(moved));
        }
    }

    #[test]
    fn nested_shares_stay_only_to_add_access() {
        let share = |path: &str, writable| Share { path: path.into(), writable };
        let wanted = vec![
            share("/src/fs", true),
            share("/src/target", false),
            share("/src", false),
            share("/data", false),
            share("/data", true),
        ];
        let needed = [share("/data", true), share("/src", false), share("/src/fs", true)];
        assert_eq!(without_redundant(wanted), needed);
    }

    #[test]
    fn a_module_loads_after_what_it_depends_on() {
        let info = "alias=fs-memfs\0depends=wappa,crc\0name=memfs\0vermagic=6.12.1-amd64 SMP\0";
        let info = ModuleInfo(info.to_owned());
        assert_eq!(info.release(), "6.12.1-amd64");
        assert_eq!(
            info.modprobe_rules("/m.ko"),
            "install memfs modprobe wappa && modprobe crc && insmod /m.ko $CMDLINE_OPTS \
             || test -d /sys/module/memfs\nalias fs-memfs memfs\n"
        );
    }
}
