//! Checksums of a process's own memory.
//!
//! They are Fletcher's, over 64-bit words: a sum, and a sum of the running sums, which tells where
//! each word was. That is strong enough for accidents, and as fast as memory can be read.

use core::any::type_name;
use core::hash::{Hash, Hasher};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::pages::Page;

/// It matters only when a seal is made, so it may change at any time.
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Says whether pages and guarded values get a checksum from now on, whenever they change.
pub fn verify_memory(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
}

/// The checksum of a value or a page.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Seal(pub u64);

impl Seal {
    /// Stands for none, by a number that no stray write is likely to leave.
    pub const OPEN: Seal = Seal(0x6b8e_31d4_c7a9_5f02);

    #[inline]
    pub fn is_wanted() -> bool {
        IS_ON.load(Relaxed)
    }

    #[inline]
    pub fn of<T: Hash>(value: &T) -> Seal {
        if Seal::is_wanted() { Seal(sum(value)) } else { Seal::OPEN }
    }

    #[inline]
    pub fn verify<T: Hash>(self, value: &T) {
        if self != Seal::OPEN && self.0 != sum(value) {
            mismatch(type_name::<T>());
        }
    }

    /// `tag` is whatever else must stay as it is.
    pub fn of_page(page: &Page, tag: u64) -> Seal {
        #[cfg(target_arch = "x86_64")]
        if std::is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return Seal(unsafe { sum_page_avx2(page, tag) });
        }
        Seal(sum_page(page, tag))
    }
}

#[cold]
fn mismatch(what: &str) -> ! {
    panic!("a stray write has changed a {what}")
}

#[inline]
fn sum<T: Hash>(value: &T) -> u64 {
    let mut sums = Sums { plain: 1, running: 0 };
    value.hash(&mut sums);
    sums.finish()
}

struct Sums {
    plain: u64,
    running: u64,
}

impl Hasher for Sums {
    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.plain = self.plain.wrapping_add(word);
        self.running = self.running.wrapping_add(self.plain);
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        words.iter().for_each(|&word| self.write_u64(u64::from_ne_bytes(word)));
        if !rest.is_empty() {
            let mut word = [0; 8];
            word[..rest.len()].copy_from_slice(rest);
            self.write_u64(u64::from_ne_bytes(word));
        }
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.plain.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_add(self.running)
    }
}

/// A page is summed in as many columns as a cache line has words.
const COLUMNS: usize = 8;

#[inline(always)]
fn fold(tag: u64, columns: impl IntoIterator<Item = (u64, u64)>) -> u64 {
    let add = |sum: u64, (plain, running)| {
        sum.rotate_left(7).wrapping_add(Sums { plain, running }.finish())
    };
    columns.into_iter().fold(tag, add)
}

fn sum_page(page: &Page, tag: u64) -> u64 {
    let (mut plain, mut running) = ([0u64; COLUMNS], [0u64; COLUMNS]);
    for line in page.as_chunks::<8>().0.as_chunks::<COLUMNS>().0 {
        for column in 0..COLUMNS {
            plain[column] = plain[column].wrapping_add(u64::from_ne_bytes(line[column]));
            running[column] = running[column].wrapping_add(plain[column]);
        }
    }
    fold(tag, plain.into_iter().zip(running))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn sum_page_avx2(page: &Page, tag: u64) -> u64 {
    use core::arch::x86_64::{__m256i, _mm256_add_epi64 as add, _mm256_setzero_si256 as zero};
    use core::mem::transmute;

    let (mut plain, mut running) = ([zero(); 2], [zero(); 2]);
    for &line in page.as_chunks::<64>().0 {
        // SAFETY: any bytes are a vector.
        let line = unsafe { transmute::<[u8; 64], [__m256i; 2]>(line) };
        plain = [add(plain[0], line[0]), add(plain[1], line[1])];
        running = [add(running[0], plain[0]), add(running[1], plain[1])];
    }
    // SAFETY: any vector is words.
    let [plain, running]: [[u64; COLUMNS]; 2] = unsafe { transmute([plain, running]) };
    fold(tag, plain.into_iter().zip(running))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_one_byte_and_moved_words_change_a_page_s_seal() {
        let mixed: Page = core::array::from_fn(|index| (index * index / 7) as u8);
        for page in [[0; 4096], [0xff; 4096], mixed] {
            let seal = Seal::of_page(&page, 1);
            assert_eq!(seal.0, sum_page(&page, 1));
            assert!(seal != Seal::of_page(&page, 2));
            for len in (0..=12).map(|bits| 1 << bits) {
                for start in (0..=4096 - len).step_by(61) {
                    let (mut filled, mut turned) = (page, page);
                    turned[start..][..len].rotate_left(len / 2);
                    assert!(turned == page || Seal::of_page(&turned, 1) != seal);
                    for byte in [0, 0x80, 0xff] {
                        filled[start..][..len].fill(byte);
                        assert!(filled == page || Seal::of_page(&filled, 1) != seal);
                    }
                }
            }
        }
    }
}
