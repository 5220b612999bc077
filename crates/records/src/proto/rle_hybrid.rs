//! Parquet's hybrid of run-length encoding and bit packing, which holds a page's definition levels
//! and dictionary indices. The `parquet` crate exposes its decoder only together with Arrow.

/// Appends `count` values of `width` bits each. Returns `None` if `input` is too short or invalid.
pub fn decode(mut input: &[u8], width: u8, count: usize, out: &mut Vec<u32>) -> Option<()> {
    let width = Some(usize::from(width)).filter(|&width| width <= 32)?;
    let end = out.len() + count;
    while out.len() < end {
        let header = read_uleb128(&mut input)?;
        let left = end - out.len();
        if header & 1 == 0 {
            let value = little_endian(input.split_off(..width.div_ceil(8))?);
            out.resize(out.len() + left.min(header / 2), value as u32);
            continue;
        }
        let packed = input.split_off(..(header / 2).checked_mul(width)?)?;
        let mask = (1u64 << width) - 1;
        out.extend((0..left.min(header / 2 * 8)).map(|index| {
            let offset = index * width / 8;
            let shift = index * width % 8;
            let word = packed[offset..]
                .first_chunk()
                .map_or_else(|| little_endian(&packed[offset..]), |&word| u64::from_le_bytes(word));
            (word >> shift & mask) as u32
        }));
    }
    Some(())
}

/// Reads a ULEB128 number of up to 28 bits.
fn read_uleb128(input: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *input.split_off_first()?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_example_of_the_format_decodes_after_a_run() {
        let input = [2 << 1, 5, 1 << 1 | 1, 0b1000_1000, 0b1100_0110, 0b1111_1010];
        let mut out = Vec::new();
        assert_eq!(super::decode(&input, 3, 9, &mut out), Some(()));
        assert_eq!(out, [5, 5, 0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(super::decode(&input, 3, 11, &mut out), None);
    }
}
