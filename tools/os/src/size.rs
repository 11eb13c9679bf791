//! Sizes of files and devices, as users write and read them.

use wappa::host::{SizeError, parse_size};

const UNITS: [&str; 6] = ["K", "M", "G", "T", "P", "E"];

/// Reads a size that fits in a file offset, which is signed. The error is advice for the user.
pub fn parse(text: &str) -> Result<u64, &'static str> {
    match parse_size(text) {
        Ok(bytes) if i64::try_from(bytes).is_ok() => Ok(bytes),
        Ok(_) | Err(SizeError::TooLarge) => Err("a size must be under 8 EiB"),
        Err(SizeError::Malformed) => Err("write a size like 512M, 4G or a number of bytes"),
    }
}

/// Writes a size in the largest unit that it fills.
pub fn show(bytes: u64) -> String {
    let Some(index) = (bytes.max(1).ilog2() as usize / 10).checked_sub(1) else {
        return format!("{bytes} bytes");
    };
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * (index + 1))) as f64);
    format!("{} {}iB", number.trim_end_matches(".0"), UNITS[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_must_fit_in_a_file_offset() {
        assert_eq!(parse("7.5E"), Ok(15 << 59));
        assert_eq!(["8E", "16E"].map(parse), [Err("a size must be under 8 EiB"); 2]);
    }

    #[test]
    fn sizes_are_shown_in_their_largest_unit() {
        assert_eq!([0, 1536, 4 << 30].map(show), ["0 bytes", "1.5 KiB", "4 GiB"]);
    }
}
