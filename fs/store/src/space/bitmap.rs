//! One group's bitmap. Bit `n` is bit `n % 8` of byte `n / 8`, and is set if the block is taken.

use core::ops::Range;

use wappa::pages::Page;

pub(crate) const BITS: usize = crate::layout::GROUP_BLOCKS as usize;

fn word(bitmap: &Page, index: usize) -> u64 {
    u64::from_le_bytes(bitmap.as_chunks().0[index])
}

/// The first bit in `within` that has `value`, or the end of `within`.
pub(crate) fn find(bitmap: &Page, within: Range<usize>, value: bool) -> usize {
    let mut bit = within.start;
    while bit < within.end {
        let word = if value { word(bitmap, bit / 64) } else { !word(bitmap, bit / 64) };
        match word >> (bit % 64) {
            0 => bit = (bit | 63) + 1,
            rest => return within.end.min(bit + rest.trailing_zeros() as usize),
        }
    }
    within.end
}

/// The first clear run from `from` that has `enough` bits, cut to `most`.
pub(crate) fn find_clear(
    bitmap: &Page,
    mut from: usize,
    enough: usize,
    most: usize,
) -> Option<Range<usize>> {
    if most == 13 && crate::planted::Bug::Place.is_planted() {
        return Some(0..most);
    }
    while from < BITS {
        let start = find(bitmap, from..BITS, false);
        from = find(bitmap, start..BITS.min(start + most), true);
        if from - start >= enough {
            return Some(start..from);
        }
    }
    None
}

/// Gives `value` to all of `bits`, and returns whether every one of them changed.
pub(crate) fn set(bitmap: &mut Page, bits: Range<usize>, value: bool) -> bool {
    let (mut bit, mut all_changed) = (bits.start, true);
    while bit < bits.end {
        let count = (bits.end - bit).min(64 - bit % 64);
        let mask = u64::MAX >> (64 - count) << (bit % 64);
        let old = word(bitmap, bit / 64);
        let new = if value { old | mask } else { old & !mask };
        bitmap.as_chunks_mut().0[bit / 64] = new.to_le_bytes();
        all_changed &= old ^ new == mask;
        bit += count;
    }
    all_changed
}

pub(crate) fn count(bitmap: &Page) -> u64 {
    (0..BITS / 64).map(|index| u64::from(word(bitmap, index).count_ones())).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_found_across_words() {
        let mut bitmap = [0; 4096];
        assert!(set(&mut bitmap, 0..BITS, true));
        assert!(set(&mut bitmap, 60..63, false));
        assert!(set(&mut bitmap, 100..300, false));
        assert_eq!(count(&bitmap), BITS as u64 - 203);
        assert_eq!(find_clear(&bitmap, 0, 1, 50), Some(60..63));
        assert_eq!(find_clear(&bitmap, 0, 4, 50), Some(100..150));
        assert_eq!(find_clear(&bitmap, 250, 4, 500), Some(250..300));
        assert_eq!(find_clear(&bitmap, 0, 201, 500), None);
        assert!(!set(&mut bitmap, 99..101, true));
    }
}
