//! Durations and sizes as people write them.

use std::time::Duration;

use crate::ParseError;

/// Far above any timeout in use, and small enough that adding it to a clock cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

const SIZE_UNITS: [(&str, u64); 9] = [
    ("B", 1),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
];

/// Parses `90s`, `10m`, `1h30m` and the like. The result is above zero and at most ten years.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    let hint = "write a number and a unit (ms, s, m, h or d), such as \"90s\"";
    // `humantime` reads a capital M as months, which nobody means by a timeout.
    match humantime::parse_duration(&text.to_ascii_lowercase()) {
        Ok(Duration::ZERO) => Err(ParseError::new("the duration is zero", hint)),
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(ParseError::new(format!("{text:?} is too long"), "ten years is the most")),
        Err(_) => Err(ParseError::new(format!("{text:?} is not a duration"), hint)),
    }
}

/// Parses `512MiB`, `1.5GB` and the like, in bytes.
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = SIZE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
    match (number.trim().parse::<f64>(), scale) {
        (Ok(number), Some(&(_, scale))) if (0.0..1e18).contains(&(number * scale as f64)) => {
            Ok((number * scale as f64) as u64)
        }
        _ => Err(ParseError::new(
            format!("{text:?} is not a size"),
            "write a number and a unit (KiB, MiB, GiB, kB, MB or GB), such as \"512MiB\"",
        )),
    }
}

/// `duration` in milliseconds, to the microsecond, as JSON output gives it.
pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_a_sane_length() {
        assert_eq!(parse_duration("1h30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse_duration("10M"), Ok(Duration::from_secs(600)));
        for text in ["90", "0s", "-1s", "", "11y", "99999999999999999999s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_binary_or_decimal_as_written() {
        assert_eq!(parse_size("1.5 GiB"), Ok(3 << 29));
        assert_eq!(parse_size("2mb"), Ok(2_000_000));
        for text in ["1024", "1G", "-1MiB", "MiB", "1,5GiB", "99999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
