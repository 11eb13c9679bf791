//! What files hold.
//!
//! Every file is a part of one repeating sequence of random bytes, and starts at its own position in
//! it. So the bytes for any offset are a borrowed slice, and neither writing nor checking has to
//! generate them.

use anyhow::{Result, ensure};

/// What a call reads or writes, unless a workload says otherwise.
pub const CHUNK_BYTES: usize = 128 << 10;
pub const MAX_CALL_BYTES: usize = 1 << 20;
pub const BLOCK_BYTES: usize = 4096;

/// A prime number of cache lines: slices stay aligned, and a misplaced block does not fit by chance.
const CYCLE_BYTES: u64 = 64 * 4099;
const FILE_STRIDE_BYTES: u64 = 64 * 257;

/// How much of what is read is compared.
#[derive(Clone, Copy)]
pub enum Check {
    /// A word in every block, which is cheap enough for a timed phase.
    Sampled,
    Everything,
}

pub struct Contents {
    seed: u64,
    /// The cycle, repeated for as far as a call can reach past its end.
    noise: Vec<u8>,
}

impl Contents {
    pub fn new(seed: u64) -> Self {
        let mut noise = vec![0; CYCLE_BYTES as usize];
        fastrand::Rng::with_seed(seed).fill(&mut noise);
        Self { seed, noise: noise.repeat(1 + MAX_CALL_BYTES.div_ceil(noise.len())) }
    }

    /// Contents with a new seed, so that what an earlier trial left on the device cannot pass a check.
    pub fn fresh() -> Self {
        Self::new(fastrand::u64(..))
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The `len` bytes at `offset` in the file numbered `file`.
    pub fn at(&self, file: u64, offset: u64, len: usize) -> &[u8] {
        &self.noise[((file * FILE_STRIDE_BYTES + offset) % CYCLE_BYTES) as usize..][..len]
    }

    pub fn check(&self, file: u64, offset: u64, read: &[u8], check: Check) -> Result<()> {
        let expected = self.at(file, offset, read.len());
        let same = match check {
            Check::Everything => read == expected,
            Check::Sampled => (read.chunks(BLOCK_BYTES).zip(expected.chunks(BLOCK_BYTES)))
                .all(|(read, expected)| read.first_chunk::<8>() == expected.first_chunk()),
        };
        ensure!(same, "file {file} has wrong data in the {} bytes at {offset}", read.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_do_not_depend_on_how_they_are_cut() {
        let contents = Contents::new(1);
        let offset = CYCLE_BYTES - 100;
        let pieces = [contents.at(0, offset, 300), contents.at(0, offset + 300, 700)].concat();
        assert_eq!(pieces, contents.at(0, offset, 1000));
    }

    #[test]
    fn data_from_elsewhere_fails_even_the_cheap_check() {
        let (contents, stale) = (Contents::new(1), Contents::new(2));
        let check = |read| contents.check(7, 0, read, Check::Sampled).is_ok();
        assert!(check(contents.at(7, 0, 8192)));
        for read in [contents.at(8, 0, 8192), contents.at(7, 4096, 8192), stale.at(7, 0, 8192)] {
            assert!(!check(read));
        }
    }

    #[test]
    fn one_wrong_byte_fails_the_full_check() {
        let contents = Contents::new(1);
        let mut read = contents.at(0, 0, 8192).to_vec();
        read[5000] ^= 1;
        assert!(contents.check(0, 0, &read, Check::Everything).is_err());
    }
}
