//! QPACK (RFC 9204) with no dynamic table. Without one, no stream ever waits for another, and a
//! connection keeps no compression state.

use bytes::{Buf, Bytes};
use httlib_huffman::DecoderSpeed;

use super::table::STATIC_TABLE;
use super::{Http3Code, Http3Error};
use crate::proto::MAX_HEAD;

const DECOMPRESSION_FAILED: Http3Error = Http3Error::connection(
    Http3Code::QPACK_DECOMPRESSION_FAILED,
    "a field section is not valid QPACK with no dynamic table",
);
/// Each field counts for this much beyond its name and value (RFC 9114 §4.2.2).
const FIELD_OVERHEAD: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub struct Field {
    pub name: Bytes,
    pub value: Bytes,
}

pub fn encode<'a>(fields: impl IntoIterator<Item = (&'a str, &'a [u8])>, out: &mut Vec<u8>) {
    out.extend([0, 0]);
    for (name, value) in fields {
        if let Some(index) =
            STATIC_TABLE.iter().position(|entry| entry.0 == name && entry.1.as_bytes() == value)
        {
            put_integer(0b1100_0000, 6, index, out);
            continue;
        }
        match STATIC_TABLE.iter().position(|entry| entry.0 == name) {
            Some(index) => put_integer(0b0101_0000, 4, index, out),
            None => {
                put_integer(0b0010_0000, 3, name.len(), out);
                out.extend_from_slice(name.as_bytes());
            }
        }
        put_integer(0, 7, value.len(), out);
        out.extend_from_slice(value);
    }
}

pub fn decode(mut input: Bytes) -> Result<Vec<Field>, Http3Error> {
    let input = &mut input;
    // With nothing inserted, the base may be anything that is not negative.
    if read_integer(input, 8) != Some(0)
        || input.first().is_some_and(|sign| sign & 0x80 != 0)
        || read_integer(input, 7).is_none()
    {
        return Err(DECOMPRESSION_FAILED);
    }
    let mut fields = Vec::new();
    let mut size = 0;
    while !input.is_empty() {
        let field = read_field(input).ok_or(DECOMPRESSION_FAILED)?;
        size += field.name.len() + field.value.len() + FIELD_OVERHEAD;
        if size > MAX_HEAD {
            return Err(Http3Error::HEAD_TOO_LARGE);
        }
        fields.push(field);
    }
    Ok(fields)
}

fn read_field(input: &mut Bytes) -> Option<Field> {
    let (name, value) = match input.first()? {
        // An indexed field line (RFC 9204 §4.5.2).
        0b1100_0000.. => {
            let &(name, value) = STATIC_TABLE.get(read_integer(input, 6)?)?;
            (name.into(), value.into())
        }
        // A literal value with a name reference (§4.5.4).
        first if first & 0b1101_0000 == 0b0101_0000 => {
            let &(name, _) = STATIC_TABLE.get(read_integer(input, 4)?)?;
            (name.into(), read_string(input, 7)?)
        }
        // A literal name and value (§4.5.6).
        0b0010_0000..0b0100_0000 => (read_string(input, 3)?, read_string(input, 7)?),
        _ => return None,
    };
    Some(Field { name, value })
}

/// Reads an integer with a prefix of `bits` bits (RFC 7541 §5.1).
fn read_integer(input: &mut Bytes, bits: u32) -> Option<usize> {
    let max_prefix = (1 << bits) - 1;
    let mut value = usize::from(input.try_get_u8().ok()?) & max_prefix;
    if value < max_prefix {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = input.try_get_u8().ok()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn read_string(input: &mut Bytes, bits: u32) -> Option<Bytes> {
    let is_huffman = input.first()? >> bits & 1 == 1;
    let length = read_integer(input, bits).filter(|&length| length <= input.len())?;
    let raw = input.split_to(length);
    if !is_huffman {
        return Some(raw);
    }
    let mut plain = Vec::new();
    let mut reencoded = Vec::new();
    httlib_huffman::decode(&raw, &mut plain, DecoderSpeed::FourBits).ok()?;
    // The library accepts some invalid padding. A string has only one valid encoding, so compare.
    httlib_huffman::encode(&plain, &mut reencoded).ok()?;
    (reencoded == raw).then(|| plain.into())
}

fn put_integer(flags: u8, bits: u32, value: usize, out: &mut Vec<u8>) {
    let max_prefix = (1 << bits) - 1;
    out.push(flags | value.min(max_prefix) as u8);
    let Some(mut rest) = value.checked_sub(max_prefix) else { return };
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn field(name: &[u8], value: &[u8]) -> Field {
        Field { name: name.to_vec().into(), value: value.to_vec().into() }
    }

    #[test]
    fn the_examples_of_the_rfcs_decode() {
        assert_eq!(
            decode(Bytes::from_static(b"\0\0\x51\x0b/index.html")).unwrap(),
            [field(b":path", b"/index.html")]
        );
        let huffman = b"\0\0\x50\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";
        assert_eq!(
            decode(Bytes::from_static(huffman)).unwrap(),
            [field(b":authority", b"www.example.com")]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn fields_survive_plain_or_huffman_coded(name in "(:method|age|[a-z]{1,200})", value: Vec<u8>) {
            let mut section = Vec::new();
            let mut coded = Vec::new();
            encode([(name.as_str(), &value[..]), (":method", b"GET")], &mut section);
            httlib_huffman::encode(&value, &mut coded).unwrap();
            section.push(0x52);
            put_integer(0x80, 7, coded.len(), &mut section);
            section.extend(coded);
            let expected = [field(name.as_bytes(), &value), field(b":method", b"GET"), field(b"age", &value)];
            prop_assert_eq!(decode(section.into()).unwrap(), expected);
        }
    }
}
