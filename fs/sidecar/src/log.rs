//! The file: a log of commits, all of whose items are also in memory.
//!
//! ```text
//! WAPPA\0PRIVATE, version 1 │ length (4 bytes), CRC-32C (4 bytes), changes in postcard's format │ …
//! ```

use alloc::collections::BTreeMap;
use alloc::{format, vec, vec::Vec};

use wappa::{
    Context, Errno, Failure, FileSystem, FileType, Handle, Ino, Mode, Name, NewInode, OpenFlags,
    Rename, Result, SetAttr, crc32c,
};

pub const NAME: &[u8] = b".wappa";
/// A compacted log has this name until it is complete.
pub const NEXT_NAME: &[u8] = b".wappa.new";

const MAGIC: &[u8] = b"WAPPA\0PRIVATE\x01";
const FRAME_BYTES: usize = 8;
/// No commit is longer.
const BUFFER_BYTES: usize = 1 << 20;
const ITEMS_PER_COMPACTED_COMMIT: usize = 256;
/// What an item takes beside its value, at most.
const ITEM_BYTES: u64 = 24;
const ACCESS: OpenFlags = OpenFlags::READ.union(OpenFlags::WRITE);

/// A key, and its new value if it has one.
pub type Change = (u128, Option<Vec<u8>>);

#[derive(Default)]
pub struct Log {
    items: BTreeMap<u128, Vec<u8>>,
    live_bytes: u64,
    /// There is none until the first commit.
    file: Option<File>,
    /// The mounter's user and group.
    owner: (u32, u32),
    is_dirty: bool,
}

#[derive(Clone, Copy)]
struct File {
    ino: Ino,
    /// It is opened at the first write, since a mount may be read-only.
    handle: Option<Handle>,
    /// Where the last whole commit ends.
    end: u64,
    /// The file's size, if nobody else has changed it.
    size: Option<u64>,
}

impl Log {
    pub fn items(&self) -> &BTreeMap<u128, Vec<u8>> {
        &self.items
    }

    #[inline(never)]
    pub fn load(base: &dyn FileSystem, cx: &Context) -> Result<Log, Failure> {
        let mut log = Log { owner: (cx.caller().uid, cx.caller().gid), ..Log::default() };
        let unreadable =
            |errno| Failure::new(errno, format!("cannot read .wappa in the directory: {errno}"));
        let attr = match base.lookup(cx, Ino::ROOT, Name::new(NAME)?) {
            Err(Errno::ENOENT) => return Ok(log),
            found => found.map_err(unreadable)?,
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        let is_regular = attr.mode.file_type() == FileType::Regular;
        let len =
            if is_regular { base.read(cx, attr.ino, 0, &mut buffer[..MAGIC.len()]) } else { Ok(0) };
        if buffer[..len.map_err(unreadable)?] != *MAGIC {
            let advice =
                ".wappa in the directory is not of this release; move it away, or use a later one";
            return Err(Failure::new(Errno::EPROTO, advice));
        }
        let mut end = MAGIC.len() as u64;
        loop {
            let len = base.read(cx, attr.ino, end, &mut buffer).map_err(unreadable)?;
            let mut rest = &buffer[..len];
            while let Some(changes) = take_commit(&mut rest) {
                log.apply(changes);
            }
            if rest.len() == len {
                check_is_last(rest, end)?;
                break;
            }
            end += (len - rest.len()) as u64;
        }
        log.file = Some(File { ino: attr.ino, handle: None, end, size: Some(attr.size) });
        Ok(log)
    }

    fn apply(&mut self, changes: Vec<Change>) {
        let bytes = |value: &Vec<u8>| value.len() as u64 + ITEM_BYTES;
        for (key, value) in changes {
            self.live_bytes += value.as_ref().map_or(0, bytes);
            let old = match value {
                Some(value) => self.items.insert(key, value),
                None => self.items.remove(&key),
            };
            self.live_bytes -= old.as_ref().map_or(0, bytes);
        }
    }

    #[inline(never)]
    pub fn commit(
        &mut self,
        base: &dyn FileSystem,
        cx: &Context,
        changes: Vec<Change>,
    ) -> Result<()> {
        self.file.iter().try_for_each(|file| file.check_alone(base, cx))?;
        if self.file.is_none_or(|file| file.end > 2 * self.live_bytes + BUFFER_BYTES as u64) {
            self.compact(base, cx)?;
        }
        self.is_dirty = true;
        self.file.as_mut().ok_or(Errno::EIO)?.append(base, cx, &encode(&changes)?)?;
        self.apply(changes);
        Ok(())
    }

    pub fn sync(&mut self, base: &dyn FileSystem, cx: &Context) -> Result<()> {
        self.file
            .iter()
            .filter(|_| self.is_dirty)
            .try_for_each(|file| base.fsync(cx, file.ino, true))?;
        self.is_dirty = false;
        Ok(())
    }

    /// Writes the items to a new file, which then takes the old one's place.
    #[inline(never)]
    fn compact(&mut self, base: &dyn FileSystem, cx: &Context) -> Result<()> {
        let (name, next_name) = (Name::new(NAME)?, Name::new(NEXT_NAME)?);
        if self.file.is_none() && base.lookup(cx, Ino::ROOT, name).is_ok() {
            return Err(Errno::EBUSY);
        }
        // A crash may have left one.
        let _ = base.unlink(cx, Ino::ROOT, next_name);
        let new = NewInode::new(Mode::new(FileType::Regular, 0o600), self.owner.0, self.owner.1);
        let ino = base.mknod(cx, Ino::ROOT, next_name, &new)?.ino;
        let mut file = File { ino, handle: None, end: 0, size: Some(0) };
        let filled = self.fill(base, cx, &mut file);
        let replaced = filled
            .and_then(|()| base.rename(cx, &Rename::new(Ino::ROOT, next_name, Ino::ROOT, name)));
        let spare = if replaced.is_ok() { self.file.replace(file) } else { Some(file) };
        let _ = base.unlink(cx, Ino::ROOT, next_name);
        if let Some(File { ino, handle, .. }) = spare {
            handle.into_iter().for_each(|handle| base.release(cx, ino, handle, ACCESS));
            base.forget(cx, ino);
        }
        replaced.and_then(|()| base.fsyncdir(cx, Ino::ROOT, false))
    }

    #[inline(never)]
    fn fill(&self, base: &dyn FileSystem, cx: &Context, file: &mut File) -> Result<()> {
        file.append(base, cx, MAGIC)?;
        let mut items =
            self.items.iter().map(|(&key, value)| (key, Some(value.clone()))).peekable();
        while items.peek().is_some() {
            let changes: Vec<_> = items.by_ref().take(ITEMS_PER_COMPACTED_COMMIT).collect();
            file.append(base, cx, &encode(&changes)?)?;
        }
        base.fsync(cx, file.ino, false)
    }
}

impl File {
    /// Of two mounts of one directory, only the one that writes first goes on with it.
    #[inline(never)]
    fn check_alone(&self, base: &dyn FileSystem, cx: &Context) -> Result<()> {
        let attr = base.getattr(cx, self.ino)?;
        if attr.nlink > 0 && self.size.is_none_or(|size| size == attr.size) {
            Ok(())
        } else {
            Err(Errno::EBUSY)
        }
    }

    #[inline(never)]
    fn append(&mut self, base: &dyn FileSystem, cx: &Context, bytes: &[u8]) -> Result<()> {
        if self.handle.is_none() {
            self.handle = Some(base.open(cx, self.ino, ACCESS)?);
        }
        // A crash or a failed write may have left a part of a commit.
        if self.size.take() != Some(self.end) {
            let mut changes = SetAttr::default();
            changes.size = Some(self.end);
            base.setattr(cx, self.ino, &changes)?;
        }
        base.write(cx, self.ino, self.end, bytes)?;
        self.end += bytes.len() as u64;
        self.size = Some(self.end);
        Ok(())
    }
}

fn encode(changes: &[Change]) -> Result<Vec<u8>> {
    let body = postcard::to_allocvec(changes).map_err(|_| Errno::E2BIG)?;
    let len = u32::try_from(body.len()).ok().filter(|_| body.len() + FRAME_BYTES <= BUFFER_BYTES);
    Ok([&len.ok_or(Errno::E2BIG)?.to_le_bytes()[..], &crc32c(0, &body).to_le_bytes(), &body]
        .concat())
}

/// Takes the first commit from `bytes`, if that is whole.
fn take_commit(bytes: &mut &[u8]) -> Option<Vec<Change>> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    let changes =
        (crc32c(0, body) == u32::from_le_bytes(*checksum)).then(|| postcard::from_bytes(body))?;
    changes.ok().inspect(|_| *bytes = rest)
}

/// A crash cuts only the last commit short. After damage, the next commit would erase good ones.
fn check_is_last(broken: &[u8], position: u64) -> Result<(), Failure> {
    if (1..broken.len()).all(|start| take_commit(&mut &broken[start..]).is_none()) {
        return Ok(());
    }
    let advice = "restore it, or truncate it there and lose the rest";
    let message = format!(".wappa in the directory is damaged at byte {position}; {advice}");
    Err(Failure::new(Errno::EUCLEAN, message))
}

#[cfg(test)]
mod tests {
    use wappa::{Caller, Mount};

    use super::*;

    fn start() -> (Box<dyn FileSystem>, Context<'static>) {
        let cx = Context::current(Caller::default());
        (memfs::FILE_SYSTEM.init(&cx, &Mount::new(Vec::new()).unwrap()).unwrap(), cx)
    }

    #[test]
    fn it_agrees_with_a_map_through_compactions_and_torn_ends() {
        let ((base, cx), mut rng) = (start(), fastrand::Rng::with_seed(1));
        let (mut log, mut model) = (Log::load(&*base, &cx).unwrap(), BTreeMap::new());
        for round in 0..10_000 {
            let (key, value) = (rng.u128(..200), vec![rng.u8(..); rng.usize(..900)]);
            let value = (rng.u8(..4) > 0).then_some(value);
            model.remove(&key);
            model.extend(value.clone().map(|value| (key, value)));
            log.commit(&*base, &cx, vec![(key, value)]).unwrap();
            if round % 500 == 0 {
                let File { ino, end, .. } = log.file.unwrap();
                assert!(end < 2 << 20);
                let junk: Vec<_> = (0..rng.usize(..40)).map(|_| rng.u8(..3)).collect();
                base.write(&cx, ino, end, &junk).unwrap();
                log = Log::load(&*base, &cx).unwrap();
                assert_eq!(log.items, model);
            }
        }
    }

    #[test]
    fn a_second_mount_spoils_nothing() {
        let (base, cx) = start();
        let commit = |log: &mut Log, key| log.commit(&*base, &cx, vec![(key, Some(vec![]))]);
        let [mut first, mut early] = [(); 2].map(|()| Log::load(&*base, &cx).unwrap());
        commit(&mut first, 1).unwrap();
        let mut late = Log::load(&*base, &cx).unwrap();
        commit(&mut first, 2).unwrap();
        assert_eq!([commit(&mut early, 3), commit(&mut late, 4)], [Err(Errno::EBUSY); 2]);
        assert!(Log::load(&*base, &cx).unwrap().items.into_keys().eq([1, 2]));
    }

    #[test]
    fn damage_is_not_taken_for_a_torn_end() {
        let (base, cx) = start();
        let mut log = Log::load(&*base, &cx).unwrap();
        (1..3).for_each(|key| log.commit(&*base, &cx, vec![(key, Some(vec![7; 9]))]).unwrap());
        base.write(&cx, log.file.unwrap().ino, MAGIC.len() as u64, &[0xff]).unwrap();
        assert!(Log::load(&*base, &cx).is_err_and(|it| it.to_string().contains("at byte 14")));
    }

    #[test]
    fn the_format_stays_as_it_is() {
        let commit = encode(&[(300, Some(b"hi".into())), (1, None)]).unwrap();
        assert_eq!(
            (&commit[..4], &commit[8..]),
            (&[9, 0, 0, 0][..], &b"\x02\xac\x02\x01\x02hi\x01\x00"[..])
        );
    }
}
