//! The one parser of sizes, for mount options and command lines alike.

/// Why a text is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeError {
    /// It is not a number with a known unit.
    Malformed,
    /// It does not fit in 64 bits.
    TooLarge,
}

/// Reads a number of bytes such as `4096`, `4G`, `4g`, `4GiB`, `4 GB` or `1.5T`.
///
/// Every unit is a power of 1024, however it is spelt. A fraction needs a unit, and the result is
/// rounded down to whole bytes.
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let unit_bytes = unit_bytes(unit.trim_start()).ok_or(SizeError::Malformed)?;
    if whole.is_empty() || fraction.contains('.') || (unit_bytes == 1 && whole != number) {
        return Err(SizeError::Malformed);
    }
    // Going from the last digit to the first is exact without floating point, which the kernel
    // lacks. The sum stays below ten units, so it cannot overflow.
    let digits = fraction.bytes().rev().map(|digit| u64::from(digit - b'0'));
    let fraction_bytes = digits.fold(0, |rest, digit| (digit * unit_bytes + rest) / 10);
    let whole_bytes = whole.parse::<u64>().ok().and_then(|whole| whole.checked_mul(unit_bytes));
    whole_bytes.map(|bytes| bytes + fraction_bytes).ok_or(SizeError::TooLarge)
}

fn unit_bytes(unit: &str) -> Option<u64> {
    match unit.to_ascii_lowercase().as_bytes() {
        b"" | b"b" => Some(1),
        [prefix] | [prefix, b'b'] | [prefix, b'i', b'b'] => {
            b"kmgtpe".iter().position(|known| known == prefix).map(|index| 1024 << (10 * index))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn every_spelling_means_the_same() {
        for text in ["4G", "4g", "4GiB", "4 GB", "4gib", "4294967296b", "4096M", " 4.0 G ", "4.G"] {
            assert_eq!(parse_size(text), Ok(4 << 30), "{text}");
        }
    }

    #[test]
    fn a_fraction_is_rounded_down_to_bytes() {
        assert_eq!(parse_size("1.5T"), Ok(3 << 39));
        assert_eq!(parse_size("1.7G"), Ok(1_825_361_100));
        assert_eq!(parse_size("15.99999999999999999999999E"), Ok(u64::MAX));
        assert_eq!(Options::new("size=1.5T").bytes("size").unwrap(), Some(3 << 39));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "G", "4X", "4GG", "-4G", "4 G B", "1.5", ".5G", "1.2.3G", "4iB", "４G"] {
            assert_eq!(parse_size(text), Err(SizeError::Malformed), "{text}");
        }
        for text in ["16E", "18446744073709551616", "184467440737095516155"] {
            assert_eq!(parse_size(text), Err(SizeError::TooLarge), "{text}");
        }
    }
}
