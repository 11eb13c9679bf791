//! Reading an open file from the image, with no request.
//!
//! The server tells where a window of the file's blocks lies, with their checksums and a lease. It
//! revokes the lease before it changes or moves any of them, and waits for no reader. So a reader
//! copies first, verifies the copy, and only then checks the lease. If anything is amiss, it asks the
//! server, which alone judges damage.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, fence};
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use wappa::Checksum;
use wappa::sync::Mutex;
use wappa_ring::{Answer, BLOCK_BYTES, Block, Lease, Request, WINDOW_BLOCKS};

use super::client::Client;
use super::image::Image;

const BLOCK: u64 = BLOCK_BYTES as u64;
/// They take 70 MiB, and cover 16 GiB. A table that is full is emptied.
const MAX_WINDOWS: usize = 16 << 10;
/// For a longer read, one system call costs less than a page fault here and there and a second copy.
const MAX_COPIED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Extents {
    /// Once the file has been read often enough.
    image: OnceLock<Arc<Image>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The one that the latest answers have carried.
    lease: Lease,
    /// How many reads have been answered with it.
    requests: u32,
    windows: HashMap<u64, Arc<Window>>,
}

struct Window {
    /// The file's.
    size: u64,
    blocks: Box<[Entry]>,
}

struct Entry {
    address: u64,
    checksum: Checksum,
    /// Only such a block is copied from the mapping, where a failing device would raise a signal.
    is_cached: AtomicBool,
}

/// The open file that is being read.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub client: &'a Client,
    pub handle: u32,
    pub worker: &'a AtomicU8,
    pub is_uncached: bool,
}

#[repr(align(4096))]
struct AlignedBlock([u8; BLOCK_BYTES]);

impl Extents {
    /// Hears of a read that the server has answered under `lease`.
    pub fn note_request(&self, lease: Lease) {
        let state = &mut *self.state.lock();
        if state.lease != lease {
            *state = State { lease, ..State::default() };
        }
        state.requests = state.requests.saturating_add(1);
    }

    /// Fills `buffer`, or as much as the file has. Returns `None` if the server has to do that.
    #[inline]
    pub fn read(&self, reader: Reader, offset: u64, buffer: &mut [u8]) -> Option<usize> {
        let (mut done, mut first_lease) = (0, None);
        let may_copy = buffer.len() <= MAX_COPIED_BYTES && !reader.is_uncached;
        while done < buffer.len() {
            let at = offset + done as u64;
            let (image, window, lease) = self.window(reader, at / BLOCK / WINDOW_BLOCKS as u64)?;
            (*first_lease.get_or_insert(lease) == lease).then_some(())?;
            let wanted = window.size.saturating_sub(at).min((buffer.len() - done) as u64) as usize;
            if wanted == 0 {
                break;
            }
            let blocks = window.blocks.get((at / BLOCK) as usize % WINDOW_BLOCKS..)?;
            let (skip, part) = ((at % BLOCK) as usize, &mut buffer[done..][..wanted]);
            let first = blocks.first().filter(|it| it.checksum.is_known())?;
            let copies =
                may_copy && first.is_cached.load(Relaxed) && reader.client.images.may_copy();
            done += match skip == 0 && wanted >= BLOCK_BYTES {
                true if copies => read_run(image, &blocks[..1], copies, part)?,
                true => read_run(image, blocks, copies, part)?,
                false => read_part(image, first, copies, skip, part)?,
            };
        }
        // The blocks must have been read before the lease is.
        fence(Acquire);
        reader.client.channel.lease_table.is_valid(&first_lease?).then_some(done)
    }

    #[inline]
    fn window(&self, reader: Reader, number: u64) -> Option<(&Image, Arc<Window>, Lease)> {
        let Client { channel, images, .. } = reader.client;
        let state = self.state.lock();
        (images.is_worthwhile(state.requests) && channel.lease_table.is_valid(&state.lease))
            .then_some(())?;
        let (lease, known) = (state.lease, state.windows.get(&number).cloned());
        drop(state);
        let image = match self.image.get() {
            Some(image) => image,
            None => {
                let Some(image) = images.get(channel, reader.is_uncached) else {
                    self.state.lock().requests = 0;
                    return None;
                };
                self.image.get_or_init(|| image)
            }
        };
        Some((image, known.or_else(|| self.fetch(reader, number, lease))?, lease))
    }

    #[cold]
    fn fetch(&self, reader: Reader, number: u64, wanted: Lease) -> Option<Arc<Window>> {
        let mut slot = reader.client.channel.claim_slot();
        let request = Request::Map { handle: reader.handle, window: number };
        let window = match slot.call(reader.worker, &request) {
            Ok(Answer::Mapped { blocks, size, lease }) if lease == Some(wanted) => {
                let entry = |bytes: &_| {
                    let Block { address, checksum, is_cached } = Block::decode(*bytes);
                    Entry { address, checksum, is_cached: is_cached.into() }
                };
                let encoded = slot.data(blocks as usize * Block::BYTES).as_chunks().0;
                Some(Arc::new(Window { size, blocks: encoded.iter().map(entry).collect() }))
            }
            _ => None,
        };
        let state = &mut *self.state.lock();
        match &window {
            Some(window) if state.lease == wanted => {
                if state.windows.len() >= MAX_WINDOWS {
                    state.windows.clear();
                }
                state.windows.insert(number, window.clone());
            }
            Some(_) => {}
            None => state.requests = 0,
        }
        window
    }
}

/// Reads the whole blocks at the start of `buffer` that follow each other in the image.
#[inline]
fn read_run(image: &Image, blocks: &[Entry], copies: bool, buffer: &mut [u8]) -> Option<usize> {
    let start = blocks.first()?.address;
    let follows = |&(index, block): &(u64, &Entry)| {
        block.checksum.is_known() && block.address == start.wrapping_add(index * BLOCK)
    };
    let count = (0..).zip(blocks).take(buffer.len() / BLOCK_BYTES).take_while(follows).count();
    let run = &mut buffer[..count * BLOCK_BYTES];
    let len = if copies && image.copy(start, run) { run.len() } else { image.read(start, run) };
    let accept = |(bytes, block): (&mut [u8], &Entry)| {
        if !copies {
            block.is_cached.store(true, Relaxed);
        }
        block.checksum.zero_rest(bytes);
        block.checksum.matches(bytes)
    };
    if len == run.len() && run.chunks_mut(BLOCK_BYTES).zip(blocks).all(accept) {
        return Some(len);
    }
    // These may be another file's bytes, and the server's answer may not cover them all.
    run[..len].fill(0);
    None
}

/// Reads as much of one block, from `skip` on, as `buffer` takes.
#[inline]
fn read_part(
    image: &Image,
    block: &Entry,
    copies: bool,
    skip: usize,
    buffer: &mut [u8],
) -> Option<usize> {
    let AlignedBlock(whole) = &mut AlignedBlock([0; _]);
    if !(copies && image.copy(block.address, &mut whole[..block.checksum.len as usize])) {
        (image.read(block.address, whole) == BLOCK_BYTES).then_some(())?;
        block.is_cached.store(true, Relaxed);
        block.checksum.zero_rest(whole);
    }
    block.checksum.matches(whole).then_some(())?;
    let len = buffer.len().min(BLOCK_BYTES - skip);
    buffer[..len].copy_from_slice(&whole[skip..][..len]);
    Some(len)
}
