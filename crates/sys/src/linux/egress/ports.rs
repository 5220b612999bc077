//! The ports that flows may leave from, and the order in which to try them.

use std::cell::RefCell;
use std::fs;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// When nine ports in ten are taken, this many tries all fail once in 10^23 dials.
const MAX_TRIES: usize = 512;
const WINDOW: u16 = 750;
/// How long the sysctls are cached.
const CACHE_TTL: Duration = Duration::from_secs(1);

/// `net.ipv4.ip_local_port_range` and `ip_local_reserved_ports`, which cover IPv6 too.
pub(super) struct EphemeralPorts {
    pub range: RangeInclusive<u16>,
    reserved: Vec<RangeInclusive<u16>>,
    read_at: Instant,
}

impl EphemeralPorts {
    pub fn read() -> Rc<Self> {
        thread_local!(static CACHED: RefCell<Option<Rc<EphemeralPorts>>> = const { RefCell::new(None) });
        CACHED.with_borrow_mut(|cached| {
            cached.take_if(|cached| cached.read_at.elapsed() > CACHE_TTL);
            let fresh = || Self {
                range: sysctl("ip_local_port_range").pop().unwrap_or(32_768..=60_999),
                reserved: sysctl("ip_local_reserved_ports"),
                read_at: Instant::now(),
            };
            cached.get_or_insert_with(|| fresh().into()).clone()
        })
    }

    pub fn is_reserved(&self, port: u16) -> bool {
        self.reserved.iter().any(|range| range.contains(&port))
    }

    /// Returns a small, random part of the range.
    pub fn window(&self) -> RangeInclusive<u16> {
        let (low, high) = self.range.clone().into_inner();
        let start = fastrand::u16(low..=high.saturating_sub(WINDOW).max(low));
        start..=start.saturating_add(WINDOW).min(high)
    }
}

/// Returns up to [`MAX_TRIES`] distinct ports of `range`, in a random order.
pub(super) fn shuffled(range: RangeInclusive<u16>) -> impl Iterator<Item = u16> {
    // Any prime above the length is a stride that visits every port.
    const PRIMES: [usize; 6] = [65_537, 70_001, 81_929, 90_001, 104_729, 131_071];
    let low = usize::from(*range.start());
    let length = range.len();
    let start = fastrand::usize(..length);
    let stride = PRIMES[fastrand::usize(..PRIMES.len())];
    (0..length.min(MAX_TRIES)).map(move |step| (low + (start + step * stride) % length) as u16)
}

fn sysctl(name: &str) -> Vec<RangeInclusive<u16>> {
    let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
    parse_ranges(&text)
}

/// Parses a list such as `1,5-9`, or one range whose ends are separated by a tab.
fn parse_ranges(text: &str) -> Vec<RangeInclusive<u16>> {
    let ranges = text.trim().split(',').filter_map(|item| {
        let (first, last) = item.split_once(['-', '\t']).unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    ranges.filter(|range| !range.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_has_each_port_once() {
        for length in 1..=MAX_TRIES as u16 {
            let range = u16::MAX - (length - 1)..=u16::MAX;
            let mut ports: Vec<_> = shuffled(range.clone()).collect();
            ports.sort_unstable();
            assert!(ports.into_iter().eq(range));
        }
    }

    #[test]
    fn both_sysctl_formats_are_read() {
        assert_eq!(parse_ranges("32768\t60999\n"), [32_768..=60_999]);
        assert_eq!(parse_ranges("1,5-9\n"), [1..=1, 5..=9]);
        assert_eq!(parse_ranges("\n"), []);
    }
}
