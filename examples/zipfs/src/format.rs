//! The parts of PKWARE's zip format that tell what an archive holds, and where.

use alloc::{format, vec, vec::Vec};

use wappa::block::BlockDevice;
use wappa::{Errno, Failure, FileType, Mode, Result, Timestamp};

const END: &[u8] = b"PK\x05\x06";
const END_BYTES: usize = 22;
const END64: &[u8] = b"PK\x06\x06";
const END64_BYTES: usize = 56;
const LOCATOR: &[u8] = b"PK\x06\x07";
const LOCATOR_BYTES: usize = 20;
const CENTRAL_HEADER: &[u8] = b"PK\x01\x02";
const CENTRAL_HEADER_BYTES: usize = 46;
const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const LOCAL_HEADER_BYTES: usize = 30;

const ZIP64_FIELD: u64 = 0x0001;
const UNIX_TIME_FIELD: u64 = 0x5455;
const MADE_ON_UNIX: u64 = 3;
const ENCRYPTED: u64 = 1;
/// Enough for some millions of entries.
const MAX_CATALOG_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Stored,
    Deflated,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub mode: Mode,
    pub time: Timestamp,
    pub size: u64,
    pub compressed_size: u64,
    pub checksum: u32,
    /// There is none if it is encrypted, or compressed in another way.
    pub method: Option<Method>,
    header_offset: u64,
}

/// The archive's "central directory".
pub struct Catalog {
    bytes: Vec<u8>,
    /// How much lies before the archive, such as a program that extracts it.
    prefix_bytes: u64,
}

/// The little-endian number in `len` bytes at `offset`. What lies past the end counts as zeros.
fn number(bytes: &[u8], offset: usize, len: usize) -> u64 {
    bytes.iter().skip(offset).take(len).rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn damaged(what: &str) -> Failure {
    Failure::new(Errno::EUCLEAN, format!("the archive is damaged: {what}"))
}

impl Catalog {
    pub fn read(archive: &dyn BlockDevice) -> Result<Catalog, Failure> {
        let size = archive.geometry().bytes;
        let most = END64_BYTES + LOCATOR_BYTES + END_BYTES + usize::from(u16::MAX);
        let mut tail = vec![0; size.min(most as u64) as usize];
        let tail_offset = size - tail.len() as u64;
        archive.read_at(tail_offset, &mut tail)?;

        // The comment that follows the record may look like one, but will hardly end in the same place.
        let mut ends = (0..tail.len().saturating_sub(END_BYTES - 1))
            .rev()
            .filter(|&at| tail[at..].starts_with(END));
        let is_exact =
            |&at: &usize| at + END_BYTES + number(&tail, at + 20, 2) as usize == tail.len();
        let not_zip =
            || Failure::new(Errno::EINVAL, "it is not a zip archive, or its end is cut off");
        let end = ends.clone().find(is_exact).or(ends.next()).ok_or_else(not_zip)?;

        let end64 = end.checked_sub(END64_BYTES + LOCATOR_BYTES).filter(|&at| {
            tail[at..].starts_with(END64) && tail[at + END64_BYTES..].starts_with(LOCATOR)
        });
        let (disk, len, offset) = match end64 {
            Some(at) => {
                (number(&tail, at + 16, 4), number(&tail, at + 40, 8), number(&tail, at + 48, 8))
            }
            None => {
                (number(&tail, end + 4, 2), number(&tail, end + 12, 4), number(&tail, end + 16, 4))
            }
        };
        if disk != 0 {
            return Err(Failure::new(
                Errno::EINVAL,
                "the archive has several parts; join them with `zip -s 0`",
            ));
        }
        let start = (tail_offset + end64.unwrap_or(end) as u64).checked_sub(len);
        let prefix_bytes = start.and_then(|start| start.checked_sub(offset));
        let prefix_bytes =
            prefix_bytes.ok_or_else(|| damaged("its list of files lies outside it"))?;
        if len > MAX_CATALOG_BYTES {
            return Err(Failure::new(
                Errno::EFBIG,
                "the archive's list of files is over 512 MiB; unpack it",
            ));
        }
        let mut bytes = crate::contents::zeros(len as usize)?;
        archive.read_at(prefix_bytes + offset, &mut bytes)?;
        Ok(Catalog { bytes, prefix_bytes })
    }

    /// Each entry, with its path.
    pub fn entries(&self) -> impl Iterator<Item = Result<(&[u8], Entry), Failure>> {
        let mut rest = &self.bytes[..];
        let bad = || damaged("its list of files is unreadable");
        core::iter::from_fn(move || {
            (!rest.is_empty()).then(|| self.take_entry(&mut rest).ok_or_else(bad))
        })
    }

    fn take_entry<'a>(&self, rest: &mut &'a [u8]) -> Option<(&'a [u8], Entry)> {
        let header =
            rest.split_off(..CENTRAL_HEADER_BYTES).filter(|it| it.starts_with(CENTRAL_HEADER))?;
        let field = |offset, len| number(header, offset, len);
        let [path, extra, comment] = [28, 30, 32].map(|at| rest.split_off(..field(at, 2) as usize));
        let (path, mut extra, _) = (path?, extra?, comment?);

        let (mut sizes, mut seconds) =
            ([24, 20, 42].map(|at| field(at, 4)), dos_seconds(field(14, 2), field(12, 2)));
        while let Some(head) = extra.split_off(..4)
            && let Some(body) = extra.split_off(..number(head, 2, 2) as usize)
        {
            match number(head, 0, 2) {
                ZIP64_FIELD => {
                    let too_large = sizes.iter_mut().filter(|size| **size == u64::from(u32::MAX));
                    too_large
                        .zip(body.chunks_exact(8))
                        .for_each(|(size, bytes)| *size = number(bytes, 0, 8));
                }
                UNIX_TIME_FIELD if body.len() >= 5 && body[0] & 1 != 0 => {
                    seconds = number(body, 1, 4) as i64
                }
                _ => {}
            }
        }
        let unix_mode =
            (field(5, 1) == MADE_ON_UNIX).then(|| field(40, 2) as u32).filter(|&mode| mode != 0);
        let mode = mode_of(path, unix_mode);
        let entry = Entry {
            mode,
            time: Timestamp::from_parts(seconds, 0),
            size: if mode.is_dir() { 0 } else { i64::try_from(sizes[0]).ok()? as u64 },
            compressed_size: sizes[1],
            checksum: field(16, 4) as u32,
            method: match field(10, 2) {
                _ if field(8, 2) & ENCRYPTED != 0 => None,
                0 => Some(Method::Stored),
                8 => Some(Method::Deflated),
                _ => None,
            },
            header_offset: sizes[2].checked_add(self.prefix_bytes)?,
        };
        Some((path, entry))
    }
}

impl Entry {
    /// A directory that has no entry of its own.
    pub fn implied_directory(time: Timestamp) -> Entry {
        let mode = Mode::new(FileType::Directory, 0o755);
        Entry {
            mode,
            time,
            size: 0,
            compressed_size: 0,
            checksum: 0,
            method: None,
            header_offset: 0,
        }
    }

    /// Where its data starts.
    pub fn data_offset(&self, archive: &dyn BlockDevice) -> Result<u64> {
        let mut header = [0; LOCAL_HEADER_BYTES];
        archive.read_at(self.header_offset, &mut header)?;
        let offset = self.header_offset
            + LOCAL_HEADER_BYTES as u64
            + number(&header, 26, 2)
            + number(&header, 28, 2);
        let fits = offset
            .checked_add(self.compressed_size)
            .is_some_and(|end| end <= archive.geometry().bytes);
        if header.starts_with(LOCAL_HEADER) && fits { Ok(offset) } else { Err(Errno::EIO) }
    }
}

/// An archive gets no devices and no setuid programs, since anyone may have made it.
fn mode_of(path: &[u8], unix_mode: Option<u32>) -> Mode {
    let file_type = match unix_mode.and_then(Mode::from_bits).map(Mode::file_type) {
        _ if path.ends_with(b"/") => FileType::Directory,
        Some(kept @ (FileType::Directory | FileType::Symlink)) => kept,
        _ => FileType::Regular,
    };
    let usual = if file_type == FileType::Regular { 0o644 } else { 0o755 };
    Mode::new(file_type, unix_mode.map_or(usual, |mode| mode as u16 & 0o777))
}

/// Such a time names no zone, and is taken for UTC.
fn dos_seconds(date: u64, time: u64) -> i64 {
    const DAYS_BEFORE: [u64; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];
    let (year, month, day) =
        (1980 + (date >> 9), (date >> 5 & 15).clamp(1, 12), (date & 31).max(1));
    let leap_days_until = |year: u64| year / 4 - year / 100 + year / 400;
    let leap_days =
        leap_days_until(if month > 2 { year } else { year - 1 }) - leap_days_until(1970);
    let days = (year - 1970) * 365 + leap_days + DAYS_BEFORE[month as usize - 1] + day - 1;
    (days * 86_400 + (time >> 11) * 3600 + (time >> 5 & 63) * 60 + (time & 31) * 2) as i64
}
