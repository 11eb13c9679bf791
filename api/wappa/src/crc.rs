//! CRC-32C, by the processor's instruction where there is one.

/// Extends `crc`, the checksum of what came before or zero, over `bytes`.
pub fn crc32c(crc: u32, bytes: &[u8]) -> u32 {
    let (state, rest) = by_instruction(!crc, bytes);
    !by_table(state, rest)
}

/// Consumes as much as it can, and returns the rest.
///
/// The instruction takes three cycles, but one can start in each. So it works on three stripes at
/// once, and then joins their checksums.
#[cfg(target_arch = "x86_64")]
fn by_instruction(mut state: u32, bytes: &[u8]) -> (u32, &[u8]) {
    if !crate::sys::has_crc_instruction() {
        return (state, bytes);
    }
    let step = |mut state: u64, word: &[u8; 8]| {
        // SAFETY: the processor has the instruction, which only reads the word. Its other operand
        // is a general register, so this is legal in the kernel, unlike the SSE intrinsic.
        unsafe {
            core::arch::asm!("crc32 {0}, qword ptr [{1}]", inout(reg) state, in(reg) word,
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

/// Three stripes make up nearly all of a block.
#[cfg(target_arch = "x86_64")]
const STRIPE_WORDS: usize = 170;

/// What a stripe of zeros makes of `state`. That is linear, so each byte has a table.
#[cfg(target_arch = "x86_64")]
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

#[cfg(not(target_arch = "x86_64"))]
fn by_instruction(state: u32, bytes: &[u8]) -> (u32, &[u8]) {
    (state, bytes)
}

const fn after_zero_bits(mut state: u32, mut bits: usize) -> u32 {
    const POLYNOMIAL: u32 = 0x82f6_3b78;
    while bits > 0 {
        (state, bits) = ((state >> 1) ^ ((state & 1) * POLYNOMIAL), bits - 1);
    }
    state
}

fn by_table(state: u32, bytes: &[u8]) -> u32 {
    static TABLE: [u32; 256] = {
        let mut table = [0; 256];
        let mut index = 0;
        while index < 256 {
            table[index] = after_zero_bits(index as u32, 8);
            index += 1;
        }
        table
    };
    bytes.iter().fold(state, |state, &byte| (state >> 8) ^ TABLE[usize::from(state as u8 ^ byte)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_standard_check_value() {
        assert_eq!(crc32c(0, b"123456789"), 0xe306_9283);
    }

    #[test]
    fn pieces_and_the_table_agree_with_the_whole() {
        let bytes: [u8; 9000] = core::array::from_fn(|i| (i * 37 + i / 251) as u8);
        for cut in (0..100).chain((100..bytes.len()).step_by(97)) {
            let (left, right) = bytes.split_at(cut);
            assert_eq!(crc32c(crc32c(0, left), right), !by_table(!0, &bytes));
        }
    }
}
