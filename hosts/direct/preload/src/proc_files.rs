//! Reads files in `/proc`. `std::fs` would go through libc.

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};

use crate::{Declined, Failure, Result};

/// The contents, and the open file.
pub fn read(path: &str) -> Result<(Vec<u8>, OwnedFd)> {
    let file = rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).or_decline()?;
    let mut bytes = Vec::with_capacity(2048);
    while rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes)).or_decline()? > 0 {
        bytes.reserve(256);
    }
    Ok((bytes, file))
}

/// A process's `status`.
pub struct Status(Vec<u8>);

impl Status {
    pub fn of(process: &str) -> Result<Status> {
        Ok(Status(read(&["/proc/", process, "/status"].concat())?.0))
    }

    pub fn number(&self, key: &str, radix: u32) -> Result<u64> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let digits = lines.find_map(|line| line.strip_prefix(key.as_bytes())?.strip_prefix(b":\t"));
        digits
            .and_then(|it| u64::from_str_radix(str::from_utf8(it).ok()?, radix).ok())
            .ok_or(Declined)
    }
}
