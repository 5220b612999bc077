//! The encodings that a field of a [`Message`] can have.

use std::fmt::Display;
use std::marker::PhantomData;
use std::str::FromStr;

use bytes::Bytes;

use super::{Decoded, Message, WireReader, WireWriter};
use crate::{FlowId, printable};

/// An encoding of a `T`. A format is a marker type, since one type can have several encodings.
pub trait Format<T> {
    fn write(value: &T, out: &mut WireWriter<'_>);
    fn read(input: &mut WireReader) -> Decoded<T>;
}

/// Implements [`Format`] from an expression that writes a value and one that reads it.
#[macro_export]
macro_rules! formats {
    ($(
        $type:ty as $format:ty {
            write($value:pat, $out:ident) => $write:expr,
            read($input:ident) => $read:expr,
        }
    )*) => {$(
        impl $crate::codec::Format<$type> for $format {
            fn write($value: &$type, $out: &mut $crate::codec::WireWriter<'_>) {
                $write;
            }

            fn read($input: &mut $crate::codec::WireReader) -> $crate::codec::Decoded<$type> {
                $read
            }
        }
    )*};
}

/// A variable-length integer (RFC 9000 §16). A value too large for its type saturates.
pub struct Varint;
/// A fixed number of bytes. Integers are big-endian.
pub struct Fixed;
/// A length, then that many bytes.
pub struct Prefixed;
/// At most 1,024 bytes of UTF-8 after their length, written by `Display` and read by `FromStr`.
pub struct Text;
/// [`Text`] whose control characters are escaped when it is read, so that it is safe to log.
pub struct Printable;
/// Bits of a [`Varint`], the lowest first. Unknown bits are ignored.
pub struct Flag;
/// The fields of another [`Message`].
pub struct Inline;
/// A count of at most `MAX`, then that many items.
pub struct List<F, const MAX: usize>(PhantomData<F>);
/// A [`List`] of at most one item.
pub struct Optional<F>(PhantomData<F>);
/// A field that a later version has appended. It has its default value if the message ends first.
pub struct Trailing<F>(PhantomData<F>);

formats! {
    u64 as Varint {
        write(&value, out) => out.varint(value),
        read(input) => input.varint(),
    }
    u32 as Varint {
        write(&value, out) => out.varint(value.into()),
        read(input) => Ok(input.varint()?.try_into().unwrap_or(u32::MAX)),
    }
    bool as Varint {
        write(&value, out) => out.varint(value.into()),
        read(input) => Ok(input.varint()? != 0),
    }
    bool as Flag {
        write(&value, out) => out.flags([value]),
        read(input) => input.flags().map(|[value]| value),
    }
    u64 as Fixed {
        write(value, out) => out.array(&value.to_be_bytes()),
        read(input) => input.array().map(u64::from_be_bytes),
    }
    FlowId as Fixed {
        write(id, out) => Self::write(&id.0, out),
        read(input) => Self::read(input).map(FlowId),
    }
    Bytes as Prefixed {
        write(bytes, out) => out.bytes(bytes),
        read(input) => input.bytes(),
    }
    Vec<u8> as Prefixed {
        write(bytes, out) => out.bytes(bytes),
        read(input) => input.bytes().map(Vec::from),
    }
    String as Prefixed {
        write(text, out) => out.bytes(text.as_bytes()),
        read(input) => Ok(String::from_utf8_lossy(&input.bytes()?).into()),
    }
    String as Printable {
        write(text, out) => out.text(text),
        read(input) => Ok(printable(&input.text::<String>()?)),
    }
}

impl<const N: usize> Format<[u8; N]> for Fixed {
    fn write(array: &[u8; N], out: &mut WireWriter<'_>) {
        out.array(array);
    }

    fn read(input: &mut WireReader) -> Decoded<[u8; N]> {
        input.array()
    }
}

impl<T: Display + FromStr> Format<T> for Text {
    fn write(value: &T, out: &mut WireWriter<'_>) {
        out.text(value);
    }

    fn read(input: &mut WireReader) -> Decoded<T> {
        input.text()
    }
}

impl<T: Message> Format<T> for Inline {
    fn write(message: &T, out: &mut WireWriter<'_>) {
        message.write(out);
    }

    fn read(input: &mut WireReader) -> Decoded<T> {
        T::read(input)
    }
}

impl<T, F: Format<T>, const MAX: usize> Format<Vec<T>> for List<F, MAX> {
    fn write(items: &Vec<T>, out: &mut WireWriter<'_>) {
        out.list(items, F::write);
    }

    fn read(input: &mut WireReader) -> Decoded<Vec<T>> {
        input.list(MAX, F::read)
    }
}

impl<T, F: Format<T>> Format<Option<T>> for Optional<F> {
    fn write(item: &Option<T>, out: &mut WireWriter<'_>) {
        out.list(item.as_slice(), F::write);
    }

    fn read(input: &mut WireReader) -> Decoded<Option<T>> {
        Ok(input.list(1, F::read)?.pop())
    }
}

impl<T: Default, F: Format<T>> Format<T> for Trailing<F> {
    fn write(value: &T, out: &mut WireWriter<'_>) {
        F::write(value, out);
    }

    fn read(input: &mut WireReader) -> Decoded<T> {
        if input.0.is_empty() { Ok(T::default()) } else { F::read(input) }
    }
}

/// An entry of a map: its key, then its value.
impl<K, V, KeyFormat: Format<K>, ValueFormat: Format<V>> Format<(K, V)>
    for (KeyFormat, ValueFormat)
{
    fn write((key, value): &(K, V), out: &mut WireWriter<'_>) {
        KeyFormat::write(key, out);
        ValueFormat::write(value, out);
    }

    fn read(input: &mut WireReader) -> Decoded<(K, V)> {
        Ok((KeyFormat::read(input)?, ValueFormat::read(input)?))
    }
}
