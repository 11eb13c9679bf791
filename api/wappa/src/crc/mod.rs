//! CRC-32C, by the processor's instruction where there is one.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod instruction;

/// Extends `crc`, the checksum of what came before or zero, over `bytes`.
pub fn crc32c(crc: u32, bytes: &[u8]) -> u32 {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if crate::sys::has_crc_instruction() {
        // SAFETY: the processor has it.
        let (state, rest) = unsafe { instruction::extend(!crc, bytes) };
        return !by_table(state, rest);
    }
    !by_table(!crc, bytes)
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
