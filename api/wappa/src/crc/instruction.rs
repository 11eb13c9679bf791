//! CRC-32C by the instruction of x86-64 or arm64. Unlike their intrinsics, this uses only general
//! registers, and so is legal in the kernel.

use core::arch::asm;

use super::after_zero_bits;

/// Three stripes make up nearly all of a block.
const STRIPE_WORDS: usize = 170;

/// Consumes as much as it can, and returns the rest.
///
/// The instruction takes three cycles, but one can start in each. So it works on three stripes at
/// once, and then joins their checksums.
///
/// # Safety
///
/// The processor must have the instruction.
#[inline]
pub unsafe fn extend(mut state: u32, bytes: &[u8]) -> (u32, &[u8]) {
    let step = |mut state: u64, word: &[u8; 8]| {
        // SAFETY: the processor has the instruction, which only reads the word.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("crc32 {0}, qword ptr [{1}]", inout(reg) state, in(reg) word,
                options(pure, readonly, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!(".arch_extension crc", "ldr {1}, [{1}]", "crc32cx {0:w}, {0:w}, {1}",
                inout(reg) state, inout(reg) word => _,
                options(pure, readonly, nostack, preserves_flags));
        }
        state
    };
    let (words, rest) = bytes.as_chunks::<8>();
    let (triples, words) = words.as_chunks::<{ 3 * STRIPE_WORDS }>();
    for triple in triples {
        let (mut first, mut second, mut third) = (u64::from(state), 0, 0);
        for index in 0..STRIPE_WORDS {
            first = step(first, &triple[index]);
            second = step(second, &triple[STRIPE_WORDS + index]);
            third = step(third, &triple[2 * STRIPE_WORDS + index]);
        }
        state = skip_stripe(skip_stripe(first as u32) ^ second as u32) ^ third as u32;
    }
    (words.iter().fold(state.into(), step) as u32, rest)
}

/// What a stripe of zeros makes of `state`. That is linear, so each byte has a table.
fn skip_stripe(state: u32) -> u32 {
    static TABLES: [[u32; 256]; 4] = {
        let mut tables = [[0; 256]; 4];
        let mut bit = 0;
        while bit < 32 {
            let image = after_zero_bits(1 << bit, STRIPE_WORDS * 64);
            let mut byte = 0;
            while byte < 256 {
                tables[bit / 8][byte] ^= (byte as u32 >> (bit % 8) & 1) * image;
                byte += 1;
            }
            bit += 1;
        }
        tables
    };
    let bytes = state.to_le_bytes().into_iter().zip(&TABLES);
    bytes.fold(0, |sum, (byte, table)| sum ^ table[usize::from(byte)])
}
