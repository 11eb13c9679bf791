//! Mounting on the kernel host.
//!
//! The mount goes through `fsopen`, which returns the file system's own error message. An image file
//! gets a loop device that holds its lock and goes away with the mount.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, fsconfig_create,
    fsconfig_set_fd, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
};
use wappa::Declaration;
use wappa_lab::packaged_module;
use wappa_os::loop_device::{LOOP_SECTOR_BYTES, LoopDevice};
use wappa_os::trace_file::NewTrace;
use wappa_os::{Image, Use, installed, mount_table};
use wappa_server::{MountArgs, MountOptions, mount_point, source};

use crate::file_systems::Choice;
use crate::modules;
use crate::release::VERSION;

/// The host's module.
pub const HOST: &str = "wappa";
/// It has a directory for each mount.
const MOUNTS_DIR: &str = "/sys/fs/wappa";
const READ_ONLY_TYPES: &str = "/sys/module/wappa/parameters/read_only_types";
const UNTRUSTED_TYPES: &str = "/sys/module/wappa/parameters/untrusted_types";

const SUPERBLOCK_FLAGS: [(MountFlags, &str); 4] = [
    (MountFlags::RDONLY, "ro"),
    (MountFlags::SYNCHRONOUS, "sync"),
    (MountFlags::DIRSYNC, "dirsync"),
    (MountFlags::LAZYTIME, "lazytime"),
];

/// What an untrusted file system's mount may opt in to. The host cannot tell that from the flags.
const PRIVILEGES: [(MountFlags, &str); 2] =
    [(MountFlags::NOSUID, "suid"), (MountFlags::NODEV, "dev")];

const MOUNT_FLAGS: [(MountFlags, MountAttrFlags); 8] = [
    (MountFlags::RDONLY, MountAttrFlags::MOUNT_ATTR_RDONLY),
    (MountFlags::NOSUID, MountAttrFlags::MOUNT_ATTR_NOSUID),
    (MountFlags::NODEV, MountAttrFlags::MOUNT_ATTR_NODEV),
    (MountFlags::NOEXEC, MountAttrFlags::MOUNT_ATTR_NOEXEC),
    (MountFlags::NOSYMFOLLOW, MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW),
    (MountFlags::NOATIME, MountAttrFlags::MOUNT_ATTR_NOATIME),
    (MountFlags::NODIRATIME, MountAttrFlags::MOUNT_ATTR_NODIRATIME),
    (MountFlags::STRICTATIME, MountAttrFlags::MOUNT_ATTR_STRICTATIME),
];

/// The file in which the kernel host describes `mount`. It exists while the volume is mounted
/// anywhere.
pub fn status_file(mount: &mount_table::Entry) -> PathBuf {
    format!("{MOUNTS_DIR}/{}/status", mount.device).into()
}

/// The lines of that file, and the host's release.
pub fn describe(mount: &mount_table::Entry) -> Option<String> {
    let release = modules::loaded_release(HOST).map(|it| format!("host_version={it}\n"));
    Some(fs::read_to_string(status_file(mount)).ok()? + &release.unwrap_or_default())
}

pub fn mount(choice: &Choice, args: &MountArgs) -> Result<()> {
    let mut options = MountOptions::parse(&args.options)?;
    ensure!(!args.foreground, "the kernel host has no process; leave out --foreground");
    if let Some(name) = options.first_for_server() {
        bail!("the option {name} is for --host fuse; leave it out");
    }
    if let Some(declaration) = choice.built_in() {
        declaration.check_options(&options.own)?;
    }
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can mount on the kernel host; use sudo, or --host fuse"
    );
    let dir = mount_point(&args.dir)?;
    let (name, needs_device) = load(choice)?;

    let is_listed = |list| fs::read_to_string(list).is_ok_and(|it| it.lines().any(|it| it == name));
    if is_listed(READ_ONLY_TYPES) {
        options.flags |= MountFlags::RDONLY;
    }
    let mut privileges = Vec::new();
    if is_listed(UNTRUSTED_TYPES) {
        options.distrust();
        privileges.extend(PRIVILEGES.iter().filter(|(flag, _)| !options.flags.contains(*flag)));
    }
    options.adapt_to(&args.image);
    // Some kernels mount no device that is open for writing, and a device's lock is exclusive anyway.
    let usage = if options.read_only() || !args.image.is_file() { Use::Read } else { Use::Write };
    let mut image = needs_device.then(|| Image::open(&args.image, usage)).transpose()?;
    let file = image.as_ref().filter(|image| !image.is_device());
    let looped = file.map(|image| LoopDevice::attach(image.file())).transpose()?;
    // The host takes every loop device for a sparse image. A later `discard` overrides this.
    let is_loop =
        |it: &Image| looped.is_some() || it.path().to_string_lossy().starts_with("/dev/loop");
    // The first release's modules have no such list. They never discard, and refuse the option.
    let may_discard = Path::new(READ_ONLY_TYPES).exists();
    let keeps_space =
        may_discard && image.as_ref().is_some_and(|it| is_loop(it) && !it.is_sparse());
    drop(image.as_mut().and_then(Image::take_claim));
    // A module does not say what it takes, so the source has to.
    let is_list = source::directories(&args.image, Declaration::MAX_DIRECTORIES).is_ok();
    let guess = if args.image.is_dir() {
        1
    } else if is_list {
        Declaration::MAX_DIRECTORIES
    } else {
        0
    };
    let limit = choice.built_in().map_or(guess, |it| it.max_directories());
    let directories =
        if limit == 0 { Vec::new() } else { source::directories(&args.image, limit)? };
    options.inherit_from(&directories);
    let named = if needs_device {
        args.image.clone()
    } else {
        source::absolute(&args.image, &directories)?
    };
    let source = looped.as_ref().map_or(named.as_path(), LoopDevice::path);

    let context = fsopen(&name, FsOpenFlags::FSOPEN_CLOEXEC)
        .with_context(|| format!("the kernel has no file system {name}"))?;
    let trace = args.record.as_deref().map(NewTrace::create).transpose()?;
    let record = trace.iter().try_for_each(|it| fsconfig_set_fd(&context, "record", it.file()));
    // A loop device leaves out a last, partial sector, so the host takes that from the file.
    let is_cut = |file: &&File| file.metadata().is_ok_and(|it| it.len() % LOOP_SECTOR_BYTES != 0);
    let cut = image.as_ref().filter(|_| looped.is_some()).map(Image::file).filter(is_cut);
    let pass_image = |()| cut.map_or(Ok(()), |file| fsconfig_set_fd(&context, "image", file));
    let grant = |()| privileges.iter().try_for_each(|&(_, name)| fsconfig_set_flag(&context, name));
    let keep_space =
        |()| if keeps_space { fsconfig_set_flag(&context, "nodiscard") } else { Ok(()) };
    record
        .and_then(pass_image)
        .and_then(keep_space)
        .and_then(grant)
        .and_then(|()| attach(&context, source, &dir, &options))
        .map_err(|errno| {
            anyhow!("cannot mount {}: {}", args.image.display(), error_message(&context, errno))
        })?;
    Ok(trace.map(NewTrace::keep).transpose().map(drop)?)
}

fn attach(
    context: &OwnedFd,
    source: &Path,
    dir: &Path,
    options: &MountOptions,
) -> Result<(), Errno> {
    fsconfig_set_string(context, "source", source)?;
    for (_, name) in SUPERBLOCK_FLAGS.iter().filter(|(flag, _)| options.flags.contains(*flag)) {
        fsconfig_set_flag(context, *name)?;
    }
    for (name, label) in options.labels.iter().filter_map(|option| option.split_once('=')) {
        fsconfig_set_string(context, name, label.trim_matches('"'))?;
    }
    for (name, value) in options.for_kernel() {
        match value {
            "" => fsconfig_set_flag(context, name)?,
            _ => fsconfig_set_string(context, name, value)?,
        }
    }
    fsconfig_create(context)?;
    let given = MOUNT_FLAGS.iter().filter(|(flag, _)| options.flags.contains(*flag));
    let attributes = given.map(|(_, attribute)| *attribute).collect();
    let mount = fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    move_mount(&mount, "", CWD, dir, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

/// The first error in the context's log, where each message starts with its level.
fn error_message(context: &OwnedFd, errno: Errno) -> String {
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = rustix::io::read(context, &mut buffer) {
        if let Some(message) = buffer[..len].strip_prefix(b"e ") {
            return String::from_utf8_lossy(message).trim_end().to_owned();
        }
    }
    format!("{errno}; see `dmesg`")
}

/// Makes sure that the kernel has the file system. Returns its name, and whether it needs a device.
pub fn load(choice: &Choice) -> Result<(String, bool)> {
    let (shown, name) = (choice.fs.display(), choice.module_name()?);
    if fs::read_dir(MOUNTS_DIR).is_ok_and(|mut mounts| mounts.next().is_none()) {
        modules::unload_outdated(HOST);
    }
    if choice.is_module() {
        modules::insert(&choice.fs, HOST)?;
    } else if installed::file_system(name)?.is_none() {
        modules::probe(&modules::resolve(name))?;
    } else if let Some(own) = modules::installed(&packaged_module(name, VERSION)) {
        // If the loaded host cannot take it, the release that is there already serves.
        let _ = modules::probe(&own);
    }
    let found = installed::file_system(name)?;
    let found = found.with_context(|| format!("the module {shown} has no file system {name}"))?;
    Ok((name.to_owned(), choice.built_in().map_or(found.needs_device, |it| it.needs_device())))
}
