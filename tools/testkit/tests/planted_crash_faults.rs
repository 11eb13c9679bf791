//! The crash explorer bites: it finds each fault planted here, and shrinks it to a few steps.
//! Offsets on the disk are those of `docs/internals/format.md`.
#![cfg(test)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::block::{BlockDevice, Geometry};
use wappa::*;
use wappa_testkit::{crash::Explorer, model::Rig};
use wappafs::WappaFs;

const DISK_BYTES: u64 = 16 << 20;
const SUPERBLOCKS: [u64; 2] = [0, 1024 * 4096];
const LOG: Range<u64> = 1025 * 4096..(1025 + 256) * 4096;

/// A test that puts the given calls over wappafs, and expects a fault that says `symptom`.
macro_rules! planted {
    ($test:ident: $symptom:literal, $($calls:item)*) => {
        #[test]
        fn $test() {
            struct Faulty(WappaFs, #[allow(dead_code, clippy::allow_attributes)] Mount);

            impl Layer for Faulty {
                type Base = WappaFs;

                fn wrap(_: &Context, mount: &Mount, base: WappaFs) -> Result<Self, Failure> {
                    Ok(Faulty(base, mount.clone()))
                }

                fn base(&self) -> &WappaFs {
                    &self.0
                }

                $($calls)*
            }

            static FAULTY: Declaration = Declaration::new::<Layered<Faulty>>("faulty", "1").on_device();
            expect_fault(&FAULTY, $symptom);
        }
    };
}

fn expect_fault(declaration: &'static Declaration, symptom: &str) {
    let mut rig = Rig::new(declaration);
    rig.disk_bytes = DISK_BYTES;
    let mut explorer = Explorer::new(&rig);
    (explorer.depth, explorer.long, explorer.threads) = (1, 0, 1);
    let fault = explorer.run().expect_err("the fault went unnoticed");
    println!("{fault}");
    assert!(fault.message.contains("cut"), "only a power cut should show it");
    assert!(fault.message.contains(symptom));
    assert!(fault.steps.len() <= 4);
}

/// Passes on only the flushes that follow a commit or a superblock, and none that precede one.
struct FlushSkipper {
    disk: Arc<dyn BlockDevice>,
    is_owed: AtomicBool,
}

impl BlockDevice for FlushSkipper {
    fn geometry(&self) -> Geometry {
        self.disk.geometry()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.disk.read(offset, buffer)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.is_owed.fetch_or(LOG.contains(&offset) || SUPERBLOCKS.contains(&offset), Relaxed);
        self.disk.write(offset, data)
    }

    fn flush(&self) -> Result<()> {
        if self.is_owed.swap(false, Relaxed) { self.disk.flush() } else { Ok(()) }
    }
}

planted! { a_missing_flush: "power cut",
    fn start_base(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        let (disk, mut mount) = (mount.device()?.clone(), mount.clone());
        mount.devices = vec![Arc::new(FlushSkipper { disk, is_owed: false.into() })];
        WappaFs::init(cx, &mount)
    }

    // An overwrite's `fsync` is nothing but a flush, and that is not the one that goes missing.
    fn fsync(&self, cx: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.0.fsync(cx, ino, data_only).and_then(|()| self.1.devices[0].flush())
    }
}

planted! { a_block_reused_before_its_freeing_is_durable: "is damaged",
    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        let first = (changes.size == Some(0)).then(|| self.0.map(cx, ino, Span::new(0, 1)));
        let attr = self.0.setattr(cx, ino, changes)?;
        if let Some(Extent::Written(freed)) = first.transpose()?.map(|mapping| mapping.extent) {
            self.1.devices[0].write(freed, &[0x42; 4096])?;
        }
        Ok(attr)
    }
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..][..4].try_into().unwrap())
}

/// Shows `change` the log's first commit, and whether that is whole. If it returns true, the commit
/// gets the checksum that its bytes then have.
fn change_first_commit(
    disk: &dyn BlockDevice,
    change: impl Fn(&mut [u8], bool) -> bool,
) -> Result<()> {
    let (mut superblock, mut commit) = ([0; 512], vec![0; 8 * 4096]);
    disk.read(SUPERBLOCKS[0], &mut superblock)?;
    let offset = LOG.start + u64::from(word(&superblock, 200) % 256) * 4096;
    disk.read(offset, &mut commit)?;
    let checksum = |it: &[u8]| crc32c(word(&superblock, 208), &it[4..32 + word(it, 4) as usize]);
    if commit[8..24] == superblock[192..208] {
        let is_whole = checksum(&commit) == word(&commit, 0);
        if change(&mut commit, is_whole) {
            let sealed = checksum(&commit);
            commit[..4].copy_from_slice(&sealed.to_le_bytes());
            disk.write(offset, &commit[..4096])?;
        }
    }
    Ok(())
}

planted! { a_skipped_checksum: "power cut",
    fn start_base(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        if !mount.read_only {
            change_first_commit(&**mount.device()?, |_, _| true)?;
        }
        WappaFs::init(cx, mount)
    }
}

planted! { metadata_before_data: "not one of",
    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        let mapping = self.0.allocate(cx, ino, span)?;
        let size = self.0.getattr(cx, ino)?.size.min(span.end()).min(mapping.span.end());
        if size > span.offset {
            let inside = Span::new(span.offset, size - span.offset);
            self.0.written(cx, ino, &Completion::new(inside, size))?;
            self.0.sync(cx, SyncLevel::Durable)?;
        }
        Ok(mapping)
    }
}

planted! { an_overwrite_without_an_intent: "is damaged",
    fn overwrite(&self, _: &Context, _: Ino, _: Span) -> Result<()> {
        Ok(())
    }
}

/// Makes the log's first commit expect no bytes of the blocks that it lists.
fn empty_first_list(disk: &dyn BlockDevice) -> Result<()> {
    change_first_commit(disk, |commit, is_whole| {
        if let Some(blocks) = word(commit, 32).checked_sub(1 << 31).filter(|_| is_whole) {
            commit[36..].chunks_mut(14).take(blocks as usize).for_each(|it| it[8..].fill(0));
            return true;
        }
        false
    })
}

planted! { a_commit_accepted_without_its_data: "power cut",
    fn start_base(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        if !mount.read_only {
            empty_first_list(&**mount.device()?)?;
        }
        WappaFs::init(cx, mount)
    }
}

planted! { inline_data_in_two_transactions: "power cut",
    fn write_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        if self.0.write_inline(cx, ino, &vec![0x42; data.len()])? {
            self.0.sync(cx, SyncLevel::Durable)?;
        }
        self.0.write_inline(cx, ino, data)
    }
}

planted! { a_forgotten_orphan: "blocks are free",
    fn start_base(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        let mut mount = mount.clone();
        mount.start = Start::Resuming;
        WappaFs::init(cx, &mount)
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        self.0.sync(cx, SyncLevel::Settled)
    }
}
