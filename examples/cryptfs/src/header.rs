//! The volume's encryption header, with which a wrong key is detected. It is kept in the base's
//! private storage.

use core::ops::ControlFlow::Break;

use serde::{Deserialize, Serialize};
use wappa::{Context, Errno, Failure, FileSystem, Ino, Mount, PrivateChange, State};

use crate::cipher::{self, Salt};

const ITEM: u128 = (u32::from_be_bytes(*b"cryp") as u128) << 80;
/// The stored header is this byte, then the salt, then the proof.
const FORMAT: u8 = 1;

/// Nothing in it is secret.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Header {
    pub salt: Salt,
    proof: [u8; 32],
}

impl State for Header {
    const NAME: &str = "cryptfs";
    const VERSION: u32 = 1;
}

impl Header {
    /// Loads the volume's header and checks the mount's key against it. An empty volume gets a new
    /// header for that key.
    pub fn for_mount(cx: &Context, mount: &Mount, base: &dyn FileSystem) -> Result<Self, Failure> {
        if let Some(header) = Header::load(cx, base)? {
            return header.check(&mount.key).map(|()| header);
        }
        if has_files(cx, base)? {
            let why = "the volume has files that are not encrypted; copy them to a new one";
            return Err(Failure::new(Errno::EINVAL, why));
        }
        let mut salt = Salt::default();
        salt.as_chunks_mut().0.fill_with(|| cx.random().to_le_bytes());
        let header = Header { salt, proof: cipher::proof(&mount.key, &salt) };
        if !mount.read_only {
            header.store(cx, base)?;
        }
        Ok(header)
    }

    pub fn check(&self, key: &[u8]) -> Result<(), Failure> {
        let wrong = || Failure::new(Errno::EACCES, "that is not the volume's key; name another");
        (cipher::proof(key, &self.salt) == self.proof).then_some(()).ok_or_else(wrong)
    }

    /// Writes the header durably, unless the volume has one. This must happen before any file is
    /// created.
    pub fn store(&self, cx: &Context, base: &dyn FileSystem) -> Result<(), Failure> {
        if Header::load(cx, base)?.is_none() {
            let value = [&[FORMAT][..], &self.salt, &self.proof].concat();
            base.private_commit(&cx.carrying(&[PrivateChange::new(ITEM, Some(&value))]))?;
            base.fsyncdir(cx, Ino::ROOT, false)?;
        }
        Ok(())
    }

    fn load(cx: &Context, base: &dyn FileSystem) -> Result<Option<Header>, Failure> {
        let mut found = None;
        base.private_scan(cx, ITEM..=ITEM, &mut |_, value| {
            found = Some(Header::decode(value));
            Break(())
        })?;
        let unknown =
            "the volume is encrypted in a way that this version does not know; use a newer";
        found.map(|it| it.ok_or_else(|| Failure::new(Errno::EINVAL, unknown))).transpose()
    }

    fn decode(value: &[u8]) -> Option<Header> {
        let (salt, proof) = value.strip_prefix(&[FORMAT])?.split_first_chunk()?;
        Some(Header { salt: *salt, proof: proof.try_into().ok()? })
    }
}

fn has_files(cx: &Context, base: &dyn FileSystem) -> wappa::Result<bool> {
    let (handle, mut found) = (base.opendir(cx, Ino::ROOT)?, false);
    let listed = base.readdir(cx, Ino::ROOT, handle, 0, &mut |_| {
        found = true;
        Break(())
    });
    base.releasedir(cx, Ino::ROOT, handle);
    listed.map(|()| found)
}
