//! AES-256 in XTS mode (IEEE 1619), with a sector as the data unit.
//!
//! A sector's tweak is its index in the file, added to a keyed hash of what identifies the file.
//! XTS is not a stream cipher, so overwriting a sector does not reuse a keystream.
//!
//! The mode is implemented here, and not taken from a crate, so that AES gets all the blocks of a
//! call at once. The software AES that the kernel module needs always computes a whole batch of
//! blocks, so single blocks would waste most of its work.

use alloc::{boxed::Box, vec::Vec};

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};
use aes::{Aes256, Block};
use blake2::{Blake2b256, Digest};
use wappa::{Attr, PrivateChange, Transform};

pub const SECTOR_BYTES: usize = 512;
const BLOCKS_PER_SECTOR: usize = SECTOR_BYTES / size_of::<Block>();
/// XTS counts in GF(2^128), modulo x^128 + x^7 + x^2 + x + 1.
const POLYNOMIAL: u128 = 0x87;

/// A random value, so that volumes with the same key file still get different keys.
pub type Salt = [u8; 32];

/// What a hash is for. The numbers are part of the format.
#[derive(Clone, Copy)]
enum Purpose {
    Proof = 0,
    DataKey = 1,
    TweakKey = 2,
    FileKey = 3,
    File = 4,
}

/// Derives a key for one purpose. BLAKE2 is immune to length extension, so hashing the secret with
/// the input is a sound keyed hash.
#[inline(never)]
fn derive(purpose: Purpose, secret: &[u8], input: &[u8]) -> [u8; 32] {
    let mut hash = Blake2b256::new();
    for part in [b"cryptfs", &[purpose as u8][..], input, secret] {
        hash.update(part);
    }
    hash.finalize().into()
}

/// A check value to store on the volume. It shows whether a key is the right one, and reveals
/// nothing about the key.
pub fn proof(key: &[u8], salt: &Salt) -> [u8; 32] {
    derive(Purpose::Proof, key, salt)
}

pub struct Cipher {
    data: Box<Aes256>,
    tweak: Box<Aes256>,
    file_key: [u8; 32],
}

/// Expands a key into a box, since the round keys are too large to pass around on the kernel's
/// stack.
#[inline(never)]
fn expand(key: [u8; 32]) -> Box<Aes256> {
    Box::new(Aes256::new(&key.into()))
}

impl Cipher {
    pub fn new(key: &[u8], salt: &Salt) -> Cipher {
        Cipher {
            data: expand(derive(Purpose::DataKey, key, salt)),
            tweak: expand(derive(Purpose::TweakKey, key, salt)),
            file_key: derive(Purpose::FileKey, key, salt),
        }
    }

    /// Encrypts whole sectors from `offset` in the file that `id` stands for.
    pub fn encrypt(&self, id: &[u8], offset: u64, sectors: &mut [u8]) {
        self.xts(id, offset, sectors, encrypt);
    }

    pub fn decrypt(&self, id: &[u8], offset: u64, sectors: &mut [u8]) {
        self.xts(id, offset, sectors, decrypt);
    }

    fn first_tweak(&self, id: &[u8]) -> u128 {
        u128::from_le_bytes(derive(Purpose::File, &self.file_key, id).as_chunks().0[0])
    }

    fn xts(&self, id: &[u8], offset: u64, sectors: &mut [u8], aes: fn(&Aes256, &mut [Block])) {
        let first = self.first_tweak(id).wrapping_add((offset / SECTOR_BYTES as u64).into());
        let tweak = |index| Block::from(first.wrapping_add(index as u128).to_le_bytes());
        let mut masks: Vec<Block> = (0..sectors.len() / SECTOR_BYTES).map(tweak).collect();
        encrypt(&self.tweak, &mut masks);

        let (blocks, _) = Block::slice_as_chunks_mut(sectors);
        apply_masks(blocks, &masks);
        aes(&self.data, blocks);
        apply_masks(blocks, &masks);
    }
}

#[inline(never)]
fn encrypt(aes: &Aes256, blocks: &mut [Block]) {
    aes.encrypt_blocks(blocks);
}

#[inline(never)]
fn decrypt(aes: &Aes256, blocks: &mut [Block]) {
    aes.decrypt_blocks(blocks);
}

/// XORs each block with its XTS mask. `masks` has the mask of each sector's first block, which is
/// doubled for each block that follows.
fn apply_masks(blocks: &mut [Block], masks: &[Block]) {
    for (sector, mask) in blocks.chunks_mut(BLOCKS_PER_SECTOR).zip(masks) {
        let mut mask = u128::from_le_bytes(mask.0);
        for block in sector {
            block.0 = (u128::from_le_bytes(block.0) ^ mask).to_le_bytes();
            mask = (mask << 1) ^ ((mask >> 127) * POLYNOMIAL);
        }
    }
}

impl Transform for Cipher {
    fn encode(&self, file: &Attr, offset: u64, sectors: &mut [u8]) {
        self.encrypt(&PrivateChange::inode_bytes(file), offset, sectors);
    }

    fn decode(&self, file: &Attr, offset: u64, sectors: &mut [u8]) {
        self.decrypt(&PrivateChange::inode_bytes(file), offset, sectors);
    }
}

#[cfg(test)]
mod tests {
    use alloc::{collections::BTreeSet, vec};

    use wappa::{FileType, Ino, Mode};

    use super::*;

    const KEY: &[u8] = &[1; 32];
    const SALT: &Salt = &[2; 32];

    fn file(ino: u64, generation: u32) -> Attr {
        let mut attr = Attr::new(Ino(ino), Mode::new(FileType::Regular, 0o644));
        attr.generation = generation;
        attr
    }

    fn encoded(cipher: &Cipher, file: &Attr, offset: u64, plain: &[u8]) -> Vec<u8> {
        let mut sectors = plain.to_vec();
        cipher.encode(file, offset, &mut sectors);
        sectors
    }

    #[test]
    fn agrees_with_another_implementation_of_xts() {
        let (cipher, file) = (Cipher::new(KEY, SALT), file(7, 8));
        let plain: Vec<u8> = (0..9 * SECTOR_BYTES).map(|at| (at % 251) as u8).collect();
        let mut expected = plain.clone();
        let other = xts_mode::Xts128::new((*cipher.data).clone(), (*cipher.tweak).clone());
        let first = cipher.first_tweak(&PrivateChange::inode_bytes(&file)) + (1 << 50);
        other.encrypt_area(&mut expected, SECTOR_BYTES, first, xts_mode::get_tweak_default);
        assert_eq!(encoded(&cipher, &file, 1 << 59, &plain), expected);
        cipher.decode(&file, 1 << 59, &mut expected);
        assert_eq!(expected, plain);
    }

    #[test]
    fn equal_data_differs_by_place_file_volume_and_key() {
        let (cipher, zeros) = (Cipher::new(KEY, SALT), vec![0; SECTOR_BYTES]);
        let sectors = [
            encoded(&cipher, &file(7, 8), 0, &zeros),
            encoded(&cipher, &file(7, 8), 512, &zeros),
            encoded(&cipher, &file(7, 9), 0, &zeros),
            encoded(&cipher, &file(8, 8), 0, &zeros),
            encoded(&Cipher::new(KEY, &[3; 32]), &file(7, 8), 0, &zeros),
            encoded(&Cipher::new(&[3; 32], SALT), &file(7, 8), 0, &zeros),
        ];
        let blocks: BTreeSet<_> = sectors.iter().flat_map(|sector| sector.chunks(16)).collect();
        assert_eq!(blocks.len(), sectors.len() * BLOCKS_PER_SECTOR);
    }

    /// Existing volumes depend on these values. They were computed independently from the README,
    /// with Python's hashlib and OpenSSL's XTS.
    #[test]
    fn the_format_stays_as_it_is() {
        let sector = encoded(&Cipher::new(KEY, SALT), &file(7, 8), 1024, &[0; SECTOR_BYTES]);
        assert_eq!(proof(KEY, SALT)[..8], 0x15f4_0229_48f0_81a1_u64.to_be_bytes());
        assert_eq!(sector[504..], 0x947f_1385_6604_7dd8_u64.to_be_bytes());
    }
}
