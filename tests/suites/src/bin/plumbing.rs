//! Ways of moving a file's bytes that a shell has no words for.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, ptr, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

#[derive(Parser)]
enum Way {
    /// Opens `input` and passes it over a Unix socket to a program that runs already, which copies it.
    Pass { input: PathBuf, output: PathBuf },
    /// That program. The socket is its standard input.
    Receive { output: PathBuf },
    /// Maps `output` and closes it, and only then maps `input` and copies that.
    Map { input: PathBuf, output: PathBuf },
    /// Reads on one thread, and writes on another.
    Threads { input: PathBuf, output: PathBuf },
}

fn main() -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    match Way::parse() {
        Way::Pass { input, output } => {
            let (ours, theirs) = UnixDatagram::pair()?;
            let stdin = Stdio::from(std::os::fd::OwnedFd::from(theirs));
            let mut receiver = Command::new(env::current_exe()?)
                .arg("receive")
                .arg(output)
                .stdin(stdin)
                .spawn()?;
            let input = File::open(input)?;
            let (passed, mut control) = ([input.as_fd()], SendAncillaryBuffer::new(&mut space));
            control.push(SendAncillaryMessage::ScmRights(&passed));
            rustix::net::sendmsg(ours, &[IoSlice::new(b".")], &mut control, SendFlags::empty())?;
            ensure!(receiver.wait()?.success(), "the receiver failed");
        }
        Way::Receive { output } => {
            let mut control = RecvAncillaryBuffer::new(&mut space);
            rustix::net::recvmsg(
                io::stdin(),
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::empty(),
            )?;
            let passed = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut passed) => passed.next(),
                _ => None,
            });
            io::copy(
                &mut File::from(passed.context("nothing was passed")?),
                &mut File::create(output)?,
            )?;
        }
        Way::Map { input, output } => {
            let len = fs::metadata(&input)?.len() as usize;
            let output = File::options().read(true).write(true).create_new(true).open(output)?;
            output.set_len(len as u64)?;
            let (to, from) = (
                map(output, len, ProtFlags::WRITE)?,
                map(File::open(input)?, len, ProtFlags::READ)?,
            );
            // SAFETY: both mappings are of this length, and of different files that nobody else changes.
            unsafe { ptr::copy_nonoverlapping(from, to, len) };
        }
        Way::Threads { input, output } => {
            let bytes =
                thread::spawn(|| fs::read(input)).join().ok().context("the reader panicked")??;
            thread::spawn(|| fs::write(output, bytes))
                .join()
                .ok()
                .context("the writer panicked")??;
        }
    }
    Ok(())
}

fn map(file: File, len: usize, protection: ProtFlags) -> Result<*mut u8> {
    // SAFETY: the kernel chooses a free address.
    Ok(unsafe { rustix::mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) }?
        .cast())
}
