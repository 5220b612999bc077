//! The Internet checksum. It is the same in either byte order, and can be summed in wider words
//! and folded once (RFC 1071 §2), which lets the compiler vectorise the loop.

use super::header::{put, v4};

/// The sums of several slices can be added if each starts at an even offset of the packet.
pub fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    words.iter().map(value).sum::<u64>() + value(&last)
}

pub fn fold(mut sum: u64) -> [u8; 2] {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (sum as u16).to_ne_bytes()
}

/// Returns the value of the checksum field.
pub fn finish(sum: u64) -> [u8; 2] {
    fold(sum).map(|byte| !byte)
}

/// Checks a sum that includes the checksum field.
pub fn is_valid(sum: u64) -> bool {
    fold(sum) == [0xff; 2]
}

pub fn update_v4_header(header: &mut [u8]) {
    put(header, v4::CHECKSUM, [0; 2]);
    put(header, v4::CHECKSUM, finish(sum(header)));
}
