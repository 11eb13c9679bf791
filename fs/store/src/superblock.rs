//! The superblock, which names the last checkpoint and the start of the log.
//!
//! It fills one sector, so a write of it cannot tear. A checkpoint writes both copies, one after
//! the other, and only then frees what the previous checkpoint used. So whichever copy
//! survives describes blocks that are intact.

use alloc::format;

use serde::{Deserialize, Serialize};
use wappa::{Errno, Fact, Failure, Tune, crc32c, log};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::disk::Disk;
use crate::error::{Error, Result};
use crate::layout::{BLOCK_BYTES, Layout, SUPERBLOCKS};
use crate::memory::CheckedPage;
use crate::numbers::{BlockNumber, Generation, TransactionNumber};
use crate::{Key, Run, census, log::Mark, space::MapEntry, tree::Child};

const MAGIC: [u8; 8] = *b"WAPPA\0ST";
/// From version 2 on, a commit may list data.
const VERSION: u32 = 2;
/// The checksum covers everything after the magic and itself, in every version.
const CHECKED_FROM: usize = 12;
const LABEL_BYTES: usize = 64;

/// What a store holds. A store opens only under the name that it was formatted with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[derive(Hash)]
pub struct Schema {
    /// The file system's name. The first 16 bytes count.
    pub name: &'static str,
    /// The newest version of its items that this code understands, and the one that it formats.
    pub version: u32,
    /// The features that it understands among those needed for writing.
    pub write_features: u32,
    /// The features that it understands among those needed for reading.
    pub read_features: u32,
    /// The version of the store's own structures that it formats. With 1, the default, earlier
    /// releases can open the volume. [`Transaction::after_block`](crate::Transaction::after_block)
    /// saves a flush only with 2.
    pub store_version: u32,
    /// An object that the file system leaves to the store, if it wants to
    /// [share](crate::Transaction::share) blocks. The store counts their owners there. This needs
    /// `store_version` 2.
    pub shares_object: Option<u64>,
    /// Says which claimed blocks an item holds. The store needs that to
    /// [copy](crate::Store::copy) items.
    pub run_of: fn(Key, &[u8]) -> Option<Run>,
    /// A keyspace whose objects have one of these bits is hardly changed after the copy that makes it.
    /// So no room is set aside for giving it nodes of its own.
    pub read_only_bits: u64,
    /// The store [counts](crate::Store::count) the items of this key's kind, in the objects up to
    /// this key's, which must be below 2<sup>56</sup>.
    pub counted: Option<Key>,
}

impl Schema {
    /// A schema with no optional features.
    pub const fn new(name: &'static str, version: u32) -> Schema {
        let (write_features, read_features) = (0, 0);
        Schema {
            name,
            version,
            write_features,
            read_features,
            store_version: 1,
            shares_object: None,
            run_of: |_, _| None,
            read_only_bits: 0,
            counted: None,
        }
    }
}

/// In each word of features, the low half is the file system's and the high half the store's.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Superblock {
    magic: [u8; 8],
    checksum: U32,
    version: U32,
    schema_name: [u8; 16],
    schema_version: U32,
    log_blocks: U32,
    blocks: U64,
    compatible: U64,
    read_only_compatible: U64,
    incompatible: U64,
    pub uuid: [u8; 16],
    label: [u8; LABEL_BYTES],
    pub generation: Generation,
    /// The last transaction that the checkpoint includes.
    pub sequence: TransactionNumber,
    pub root_block: BlockNumber,
    pub root_checksum: U32,
    pub root_level: U32,
    pub map: MapEntry,
    pub log: Mark,
    /// Random, and never shown.
    pub secret: [u8; 16],
    /// The UUID that the volume takes when the present mount is over, or zeros.
    next_uuid: [u8; 16],
    pub census: census::Recorded,
    unused: [u8; 244],
}

const _: () = assert!(size_of::<Superblock>() == 512);

fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    core::array::from_fn(|index| text.get(index).copied().unwrap_or(0))
}

fn padded_label(label: &[u8]) -> Result<[u8; LABEL_BYTES], Failure> {
    if label.len() > LABEL_BYTES || label.contains(&0) {
        return refuse(Errno::EINVAL, format_args!("use a label of at most {LABEL_BYTES} bytes"));
    }
    Ok(padded(label))
}

fn unpadded(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or(field)
}

fn refuse<T>(errno: Errno, message: core::fmt::Arguments) -> Result<T, Failure> {
    Err(Failure::new(errno, format!("{message}")))
}

/// A superblock in the block that it is written from. Its checksum is always up to date.
#[derive(Clone)]
pub(crate) struct SuperblockBuffer(CheckedPage);

impl core::ops::Deref for SuperblockBuffer {
    type Target = Superblock;

    fn deref(&self) -> &Superblock {
        let sectors: &[Superblock; BLOCK_BYTES / 512] = zerocopy::transmute_ref!(&*self.0);
        &sectors[0]
    }
}

impl SuperblockBuffer {
    pub fn new(
        schema: &Schema,
        layout: Layout,
        uuid: [u8; 16],
        secret: [u8; 16],
        label: &[u8],
    ) -> Result<SuperblockBuffer, Failure> {
        let mut superblock = SuperblockBuffer(CheckedPage::default());
        let label = padded_label(label)?;
        superblock.change(|new| {
            (new.magic, new.version) = (MAGIC, schema.store_version.min(VERSION).into());
            new.schema_name = padded(schema.name.as_bytes());
            new.schema_version = schema.version.into();
            (new.blocks, new.log_blocks) =
                (layout.blocks.into(), U32::new(layout.log_blocks as u32));
            new.census = census::Recorded::new(schema.counted);
            (new.uuid, new.secret, new.label) = (uuid, secret, label);
        });
        Ok(superblock)
    }

    /// The superblock from a handover, provided that this version of the code can read the volume.
    pub fn handed_over(
        block: CheckedPage,
        schema: &Schema,
        blocks: u64,
    ) -> Result<SuperblockBuffer, Failure> {
        let superblock = SuperblockBuffer(block);
        superblock.check_readable(schema, blocks).map(|()| superblock)
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Superblock)) {
        self.0.change(|block| {
            let sectors: &mut [Superblock; 8] = zerocopy::transmute_mut!(block);
            change(&mut sectors[0]);
            sectors[0].checksum = sectors[0].expected_checksum().into();
        });
    }

    /// Writes both copies. Whatever they name must be durable already.
    pub fn write(&self, disk: &Disk) -> Result<()> {
        SUPERBLOCKS.iter().try_for_each(|&block| self.write_copy(disk, block))
    }

    pub fn write_copy(&self, disk: &Disk, block: BlockNumber) -> Result<()> {
        disk.overwrite(block, &*self.0)?;
        disk.flush()
    }
}

/// The current copy of the superblock.
pub(crate) struct Found {
    pub superblock: SuperblockBuffer,
    pub stale: Option<Stale>,
}

/// The other copy, if it is older or damaged.
#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub(crate) struct Stale {
    pub block: BlockNumber,
    pub is_damaged: bool,
}

/// Reads both copies, and makes sure that this code can read the volume.
pub(crate) fn find(disk: &Disk, schema: &Schema) -> Result<Found, Failure> {
    choose(disk, schema, false)
}

/// Like [`find`], but it also accepts a volume whose first superblock was overwritten completely.
pub(crate) fn find_any(disk: &Disk, schema: &Schema) -> Result<Found, Failure> {
    choose(disk, schema, true)
}

fn choose(disk: &Disk, schema: &Schema, even_if_wiped: bool) -> Result<Found, Failure> {
    let name = schema.name;
    let read = |block: BlockNumber| {
        (block.get() < disk.blocks()).then(|| {
            disk.read_block(block).map_err(Error::log).map(|copy| SuperblockBuffer(copy.into()))
        })
    };
    let copies = SUPERBLOCKS.map(read);
    let any_is_intact = copies.iter().flatten().flatten().any(|copy| copy.is_intact());
    match &copies[0] {
        Some(Err(())) => {}
        Some(Ok(first)) if first.magic == MAGIC && any_is_intact => {}
        Some(Ok(first)) if first.magic == MAGIC => first.check_version()?,
        _ if any_is_intact && even_if_wiped => {}
        // Another mkfs overwrites the first copy but may well leave the second.
        _ => {
            let advice = match any_is_intact {
                true => "if its start was overwritten by accident, try `wappa fsck --repair`",
                false => "check the path, or format it with `wappa mkfs`",
            };
            return refuse(Errno::EINVAL, format_args!("no {name} file system found; {advice}"));
        }
    }
    let [first, second] = copies.map(|copy| copy?.ok().filter(|copy| copy.is_intact()));
    let (superblock, other, other_block) = match (first, second) {
        (Some(first), Some(second)) if second.supersedes(&first) => {
            (second, Some(first), SUPERBLOCKS[0])
        }
        (Some(first), second) => (first, second, SUPERBLOCKS[1]),
        (None, Some(second)) => (second, None, SUPERBLOCKS[0]),
        (None, None) => {
            let message = format_args!("both superblocks are damaged; restore from a backup");
            return refuse(Errno::EUCLEAN, message);
        }
    };
    superblock.check_readable(schema, disk.blocks())?;
    if other.is_none() {
        log::warn!("the superblock in block {other_block} is damaged; using its copy");
    }
    let same = other.as_ref().is_some_and(|other| other.as_bytes() == superblock.as_bytes());
    let stale = (!same).then_some(Stale { block: other_block, is_damaged: other.is_none() });
    Ok(Found { superblock, stale })
}

impl Superblock {
    pub fn layout(&self) -> Layout {
        Layout { blocks: self.blocks.get(), log_blocks: self.log_blocks.get().into() }
    }

    /// Records a larger volume, in a superblock that supersedes this one.
    pub fn enlarge(&mut self, blocks: u64) {
        self.blocks = blocks.into();
        self.generation = self.generation + 1;
    }

    /// The version of the file system's items.
    pub fn schema_version(&self) -> u32 {
        self.schema_version.get()
    }

    pub fn lists_data(&self) -> bool {
        self.version.get() >= 2
    }

    /// Makes the changes that `how` asks for, in a superblock that supersedes this one.
    pub fn tune(&mut self, schema: &Schema, how: &Tune) -> Result<(), Failure> {
        self.label = how.label.as_deref().map_or(Ok(self.label), padded_label)?;
        if how.upgrade_format {
            self.schema_version = schema.version.into();
            self.version = self.version.get().max(schema.store_version.min(VERSION)).into();
        }
        self.generation = self.generation + 1;
        Ok(())
    }

    /// The UUID that was set last.
    pub fn newest_uuid(&self) -> [u8; 16] {
        if self.next_uuid == [0; 16] { self.uuid } else { self.next_uuid }
    }

    /// Sets the two UUIDs, in a superblock that supersedes this one.
    pub fn set_uuids(&mut self, present: [u8; 16], next: [u8; 16]) {
        (self.uuid, self.next_uuid) = (present, if next == present { [0; 16] } else { next });
        self.generation = self.generation + 1;
    }

    pub fn set_root(&mut self, root: Child) {
        (self.root_block, self.root_checksum) = (root.block(), root.checksum);
    }

    pub fn seed(&self) -> u32 {
        crc32c(0, &self.secret)
    }

    pub fn describe(&self) -> Fact {
        let uuid = u128::from_be_bytes(self.newest_uuid());
        let part = |shift: u32, bits: u32| uuid >> shift & ((1 << bits) - 1);
        let uuid = format!(
            "{:08x}-{:04x}-{:04x}-{:04x}-{:012x}",
            part(96, 32),
            part(80, 16),
            part(64, 16),
            part(48, 16),
            part(0, 48)
        );
        let texts = [
            ("file_system", unpadded(&self.schema_name)),
            ("label", self.label()),
            ("uuid", uuid.as_bytes()),
        ];
        let numbers = [
            ("store_version", self.version.get().into()),
            ("file_system_version", self.schema_version.get().into()),
            ("compatible_features", self.compatible.get()),
            ("read_only_compatible_features", self.read_only_compatible.get()),
            ("incompatible_features", self.incompatible.get()),
            ("blocks", self.blocks.get()),
            ("log_blocks", self.log_blocks.get().into()),
            ("log_position", self.log.position.get()),
            ("generation", self.generation.get()),
            ("last_transaction", self.sequence.get()),
            ("root_block", self.root_block.get()),
            ("root_level", self.root_level.get().into()),
        ];
        let texts = texts.map(|(name, text)| (name, Fact::text(text)));
        Fact::Record(
            texts
                .into_iter()
                .chain(numbers.map(|(name, number)| (name, Fact::Number(number))))
                .collect(),
        )
    }

    pub fn label(&self) -> &[u8] {
        unpadded(&self.label)
    }

    pub fn check_writable(&self, schema: &Schema) -> Result<(), Failure> {
        match self.read_only_compatible.get() & !u64::from(schema.write_features) {
            0 => Ok(()),
            unknown => refuse(
                Errno::EROFS,
                format_args!(
                    "the volume has newer features ({unknown:#x}); mount it with -o ro, or upgrade Wappa"
                ),
            ),
        }
    }

    fn expected_checksum(&self) -> u32 {
        crc32c(0, &self.as_bytes()[CHECKED_FROM..])
    }

    fn is_intact(&self) -> bool {
        self.magic == MAGIC && self.checksum == self.expected_checksum()
    }

    fn supersedes(&self, other: &Superblock) -> bool {
        self.uuid == other.uuid && self.generation > other.generation
    }

    fn check_version(&self) -> Result<(), Failure> {
        check_not_newer("store", self.version.get(), VERSION)
    }

    fn check_readable(&self, schema: &Schema, device_blocks: u64) -> Result<(), Failure> {
        self.check_version()?;
        if self.schema_name != padded(schema.name.as_bytes()) {
            let (found, name) = (unpadded(&self.schema_name).escape_ascii(), schema.name);
            let message = format_args!("the volume holds {found}, not {name}; name it with --fs");
            return refuse(Errno::EINVAL, message);
        }
        check_not_newer(schema.name, self.schema_version.get(), schema.version)?;
        let unknown = self.incompatible.get() & !u64::from(schema.read_features);
        if unknown != 0 {
            let message =
                format_args!("the volume has newer features ({unknown:#x}); upgrade Wappa");
            return refuse(Errno::EINVAL, message);
        }
        // No volume lives long enough to count this high, so counting on cannot overflow.
        let counters = [self.generation.get(), self.sequence.get(), self.log.position.get()];
        if !self.layout().is_valid() || counters.iter().any(|&count| count >= 1 << 62) {
            let message = format_args!("the superblock is impossible; restore from a backup");
            return refuse(Errno::EUCLEAN, message);
        }
        if self.blocks.get() > device_blocks {
            let [have, need] = [device_blocks, self.blocks.get()].map(|n| n * BLOCK_BYTES as u64);
            let advice = "copy it again in full";
            let message =
                format_args!("the volume is truncated to {have} of {need} bytes; {advice}");
            return refuse(Errno::EINVAL, message);
        }
        Ok(())
    }
}

fn check_not_newer(what: &str, found: u32, known: u32) -> Result<(), Failure> {
    if found <= known {
        return Ok(());
    }
    let message = format_args!(
        "the volume has a newer format ({what} version {found}; this is {known}); upgrade Wappa"
    );
    refuse(Errno::EINVAL, message)
}
