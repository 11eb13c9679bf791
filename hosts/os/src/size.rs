//! Sizes as people write them. Every unit is a power of 1024, however it is spelt.

const UNITS: [&str; 6] = ["K", "M", "G", "T", "P", "E"];

/// Reads a number of bytes such as `4096`, `4G`, `4g`, `4GiB`, `4 GB` or `1.5T`.
pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let misspelt = || "write a size like 512M, 4G or a number of bytes".to_owned();
    let shift = unit_shift(unit.trim_start()).ok_or_else(misspelt)?;
    if whole.is_empty() || fraction.contains('.') || (shift == 0 && number.contains('.')) {
        return Err(misspelt());
    }
    let bytes = || {
        let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << shift)?;
        i64::try_from(scaled / 10u128.checked_pow(fraction.len().try_into().ok()?)?).ok()
    };
    bytes().map(i64::cast_unsigned).ok_or_else(|| "a size must be under 8 EiB".to_owned())
}

fn unit_shift(unit: &str) -> Option<usize> {
    let unit = unit.to_ascii_uppercase();
    if matches!(unit.as_str(), "" | "B") {
        return Some(0);
    }
    let letter = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
    UNITS.iter().position(|known| *known == letter).map(|index| 10 * (index + 1))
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
    fn every_spelling_means_the_same() {
        for text in ["4G", "4g", "4GiB", "4 GB", "4gib", "4294967296", "4096M", " 4.0 G "] {
            assert_eq!(parse(text), Ok(4 << 30), "{text}");
        }
        assert_eq!(parse("1.5k"), Ok(1536));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "G", "4X", "4GG", "-4G", "4 G B", "1.5", "1.2.3G", "4iB", "４G", "8E"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert!(parse(&"9".repeat(50)).is_err());
    }

    #[test]
    fn sizes_are_shown_in_their_largest_unit() {
        assert_eq!([0, 1536, 4 << 30].map(show), ["0 bytes", "1.5 KiB", "4 GiB"]);
    }
}
