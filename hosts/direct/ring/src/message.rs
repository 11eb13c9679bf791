//! The requests and answers, in postcard's wire format. Any change needs a new
//! [`VERSION`](crate::handshake::VERSION), but for a new last request, which older servers decline.

use serde::{Deserialize, Serialize};
use wappa::{Attr, Errno, FileType, Ino, Timestamp, XattrMode};

use crate::Cache;
use crate::Lease;

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Error {
    /// As the system call would have failed.
    Os(Errno),
    /// Nothing has happened, and the call has to go through the kernel.
    Declined,
}

/// The outcome of a request.
pub type Result<T> = std::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Error {
        Error::Os(errno)
    }
}

/// A path from a directory. The server always walks from the root, and so checks every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place<'a> {
    /// The directory's number.
    pub base: u64,
    /// Its path from the root. If that leads elsewhere, the request is declined.
    #[serde(serialize_with = "at_once")]
    pub base_path: &'a [u8],
    /// The rest of the way.
    #[serde(serialize_with = "at_once")]
    pub path: &'a [u8],
}

fn at_once<S: serde::Serializer>(bytes: &[u8], to: S) -> std::result::Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

impl<'a> Place<'a> {
    /// A path from the root of the mount.
    pub const fn in_root(path: &'a [u8]) -> Place<'a> {
        Place { base: Ino::ROOT.0, base_path: &[], path }
    }
}

/// What a client asks. It numbers its own handles, from one. Data lies in the slot's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants and fields are those of the system calls")]
#[rustfmt::skip]
pub enum Request<'a> {
    Stat(#[serde(borrow)] Place<'a>),
    Access { at: Place<'a>, rwx: u32 },
    Open { at: Place<'a>, handle: u32, flags: u32, mode: u16, umask: u16 },
    Mkdir { at: Place<'a>, mode: u16, umask: u16 },
    Unlink(Place<'a>),
    Rename { from: Place<'a>, to: Place<'a>, no_replace: bool },
    List { at: Place<'a>, position: u64 },

    Read { handle: u32, offset: u64, len: u32 },
    /// With no offset it appends. It may ask for a write cache for what follows.
    Write { handle: u32, offset: Option<u64>, len: u32, cache: Option<Cache> },
    StatFile { handle: u32 },
    SetLen { handle: u32, len: u64 },
    Allocate { handle: u32, offset: u64, len: u64, keep_size: bool },
    Sync { handle: u32, data_only: bool },
    Close { handle: u32 },
    /// Asks for an open directory's path from the root, which comes as if it were read.
    Locate { handle: u32 },
    /// Like `List`, but for a few names with their attributes.
    Examine { at: Place<'a>, position: u64 },
    /// Asks for the [`ImageName`](crate::ImageName), which comes as if it were read. It is empty if
    /// this client is not to read the image.
    NameImage,
    /// Asks where the blocks of a window of the file lie in the image.
    Map { handle: u32, window: u64 },
    SetAttr { handle: u32, change: AttrChange },
    /// The value comes as if it were read.
    GetXattr { handle: u32, name: &'a [u8] },
    /// Likewise.
    ListXattrs { handle: u32 },
    SetXattr { handle: u32, name: &'a [u8], len: u32, mode: XattrMode },
    /// It is answered as a write is.
    Copy { from: u32, source: u64, to: u32, target: u64, len: u64 },
}

/// What `fchmod`, `fchown` or `futimens` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants and fields are those of the system calls")]
pub enum AttrChange {
    Permissions(u16),
    Owner {
        uid: Option<u32>,
        gid: Option<u32>,
    },
    /// Of access, and of modification.
    Times([NewTime; 2]),
}

/// One of the times of `futimens`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub enum NewTime {
    Unchanged,
    Now,
    At(Timestamp),
}

/// What the server answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants describe their fields")]
#[rustfmt::skip]
pub enum Answer {
    Done,
    /// Ask that worker.
    Redirect(u8),
    Found(Attr, Option<Lease>),
    /// The lease is on the directory that lacks the name.
    Absent(Option<Lease>),
    /// The handle may be parked for as long as the lease holds, if `may_park`.
    Opened { attr: Attr, lease: Option<Lease>, may_park: bool },
    /// The buffer holds so many bytes of [`Entry`]s.
    Listed { dir: u64, len: u32, is_last: bool },
    /// It may be short though the file goes on.
    Read { len: u32, is_at_end: bool, lease: Option<Lease> },
    /// With a write cache, `end` is the file's. The cache is for overwrites if the write ended sooner.
    Written { len: u32, end: u64, has_cache: bool },
    /// The buffer holds so many bytes of [`Examined`]s. The listing goes on at `next`.
    Examined { len: u32, next: Option<u64> },
    /// The buffer holds so many [`Block`](crate::Block)s, of a file of this size.
    Mapped { blocks: u32, size: u64, lease: Option<Lease> },
}

/// A name in a directory, with what a `Stat` of it would have found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Examined<'a> {
    /// It is neither `.` nor `..`.
    #[serde(serialize_with = "at_once")]
    pub name: &'a [u8],
    /// The attributes.
    pub attr: Attr,
    /// On both.
    pub lease: Lease,
}

/// A name in a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<'a> {
    /// It may be `.` or `..`.
    #[serde(serialize_with = "at_once")]
    pub name: &'a [u8],
    /// The inode's number.
    pub ino: u64,
    /// Its type.
    pub file_type: FileType,
    /// The position after this entry.
    pub next: u64,
}

impl<'a> Request<'a> {
    /// Whatever is no request is declined.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Result<Request<'a>> {
        postcard::from_bytes(bytes).map_err(|_| Error::Declined)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_decoder_survives_any_bytes_and_what_it_accepts_is_a_request() {
        let at = Place { base: 9, base_path: b"a/b", path: b"c" };
        let seeds = [
            Request::Open { at, handle: 3, flags: 0o101, mode: 0o644, umask: 0o22 },
            Request::Rename { from: at, to: at, no_replace: true },
            Request::Write { handle: 1, offset: Some(u64::MAX), len: 5, cache: Some(Cache(2)) },
        ];
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for round in 0..500_000 {
            let (mut bytes, mut again) = ([0; 64], [0; 128]);
            postcard::to_slice(&seeds[round % seeds.len()], &mut bytes).unwrap();
            (0..rng.u8(..6)).for_each(|_| bytes[rng.usize(..24)] = rng.u8(..) >> rng.u8(..8));
            if let Ok(request) = Request::decode(&bytes[..rng.usize(..=64)]) {
                let again = postcard::to_slice(&request, &mut again).unwrap();
                assert_eq!(Request::decode(again), Ok(request));
                accepted += 1;
            }
        }
        assert!((100_000..450_000).contains(&accepted), "{accepted} were accepted");
    }
}
