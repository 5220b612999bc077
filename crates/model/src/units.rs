//! Durations, sizes and rates as people write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::ParseError;

/// This is far above any timeout in use, and small enough that adding it to a clock cannot
/// overflow.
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

/// A count in each period.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl Rate {
    pub fn per_second(self) -> f64 {
        f64::from(self.count) / self.period.as_secs_f64()
    }
}

/// Parses `20/s`, `100/m`, `5/10s` and the like.
pub fn parse_rate(text: &str) -> Result<Rate, ParseError> {
    let rate = text.split_once('/').and_then(|(count, period)| {
        let one = if period.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        let period = parse_duration(&format!("{one}{}", period.trim()));
        Some(Rate {
            count: count.trim().parse().ok().filter(|&count| count > 0)?,
            period: period.ok()?,
        })
    });
    rate.ok_or_else(|| {
        let hint = "write a whole number above zero and a period, such as \"20/s\" or \"100/m\"";
        ParseError::new(format!("{text:?} is not a rate"), hint)
    })
}

pub fn format_size(bytes: f64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)]
        .map(|(name, bits)| (name, bytes / 2f64.powi(bits)));
    units
        .iter()
        .find(|(_, count)| *count >= 1.0)
        .map_or(format!("{bytes}B"), |(name, count)| format!("{count:.1}{name}"))
}

/// Parses `100Mbit/s`, `10MB/s` and the like, in bytes a second. The least is 1,000.
pub fn parse_bandwidth(text: &str) -> Result<u64, ParseError> {
    let lower = text.to_ascii_lowercase();
    let bytes = match lower.strip_suffix("bit/s") {
        Some(bits) => parse_size(&format!("{bits}B")).ok().map(|bits| bits / 8),
        // "Mb/s" is bits to some and bytes to others.
        None => text.strip_suffix("B/s").and_then(|size| parse_size(&format!("{size}B")).ok()),
    };
    bytes.filter(|&bytes| bytes >= 1000).ok_or_else(|| {
        let hint =
            "write bits or bytes a second, such as \"100Mbit/s\" or \"10MB/s\", from 8kbit/s up";
        ParseError::new(format!("{text:?} is not a bandwidth"), hint)
    })
}

/// Returns the seconds since 1970, or 0 for an earlier time.
pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Returns `duration` in milliseconds, to the microsecond, as JSON output gives it.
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
    fn rates_name_their_period_and_say_bits_or_bytes() {
        let rate = |count, seconds| Ok(Rate { count, period: Duration::from_secs(seconds) });
        assert_eq!([parse_rate("20/s"), parse_rate("5 / 10m")], [rate(20, 1), rate(5, 600)]);
        assert!(["20", "0/s", "1.5/s", "1/", "1/0s"].iter().all(|text| parse_rate(text).is_err()));
        assert_eq!(
            [parse_bandwidth("80 Mbit/s"), parse_bandwidth("10MB/s")],
            [Ok(10_000_000), Ok(10_000_000)]
        );
        assert!(
            ["10Mb/s", "10Mbit", "10", "1bit/s"].iter().all(|text| parse_bandwidth(text).is_err())
        );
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
