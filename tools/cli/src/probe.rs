//! `wappa probe`, which stands in for blkid in a udev rule.
//!
//! It takes no lock, since the volume may be mounted, and so reads only the superblock.
//! `docs/internals/format.md` has the superblock's layout.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use wappa_os::{report, volume};

const MAGIC: &[u8] = b"WAPPA\0ST";
const SECOND_COPY_AT: u64 = 1024 * 4096;
/// As with blkid, this status says that there is no such volume.
const NOT_FOUND: u8 = 2;

#[derive(clap::Args)]
pub struct Args {
    device: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let device = File::open(&args.device);
    let device = device.with_context(|| format!("cannot open {}", args.device.display()))?;
    let read = |offset| {
        let mut sector = [0; 512];
        (device.read_exact_at(&mut sector, offset).is_ok() && sector.starts_with(MAGIC))
            .then_some(sector)
    };
    let is_intact = |it: &[u8; 512]| it[8..12] == wappa::crc32c(0, &it[12..]).to_le_bytes();
    // Without the first copy's magic, the second is what a later format has left standing.
    let copies = read(0).into_iter().flat_map(|first| [Some(first), read(SECOND_COPY_AT)]);
    let Some(superblock) = copies.flatten().find(is_intact) else { return Ok(NOT_FOUND.into()) };

    // While a volume is mounted, a UUID that `tune` has given it waits in a field of its own.
    let next = Some(&superblock[228..244]).filter(|next| *next != [0; 16]);
    let uuid = volume::show_uuid(next.unwrap_or(&superblock[72..88]).try_into()?);
    let (name, label) = (&superblock[16..32], &superblock[88..152]);
    let (plain, encoded) = (|_| "_".to_owned(), |byte| format!("\\x{byte:02x}"));
    let properties = [
        ("USAGE", "filesystem".to_owned()),
        ("TYPE", escape(name, plain)),
        ("UUID", uuid.clone()),
        ("UUID_ENC", uuid),
        ("LABEL", escape(label, plain)),
        ("LABEL_ENC", escape(label, encoded)),
    ];
    let known = properties.iter().filter(|(_, value)| !value.is_empty());
    report::print(known.map(|(key, value)| format!("ID_FS_{key}={value}")))?;
    Ok(ExitCode::SUCCESS)
}

/// Replaces the bytes that udev does not allow in a link's name. Zeros end the text.
fn escape(padded: &[u8], replace: impl Fn(u8) -> String) -> String {
    let mut text = String::new();
    for chunk in padded.split(|&byte| byte == 0).next().unwrap_or_default().utf8_chunks() {
        for character in chunk.valid().chars() {
            if !character.is_ascii()
                || character.is_alphanumeric()
                || "#+-.:=@_".contains(character)
            {
                text.push(character);
            } else {
                text += &replace(character as u8);
            }
        }
        text.extend(chunk.invalid().iter().map(|&byte| replace(byte)));
    }
    text
}
