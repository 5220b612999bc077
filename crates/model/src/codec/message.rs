//! Control messages, each declared once with [`message!`](crate::message).

use bytes::Bytes;

use super::{Decoded, WireReader, WireWriter, encoded};

/// A value with one encoding. A decoder ignores the bytes that follow the fields it knows, so a
/// later version can append fields.
pub trait Message: Sized {
    fn write(&self, out: &mut WireWriter<'_>);
    fn read(input: &mut WireReader) -> Decoded<Self>;

    fn encode(&self) -> Bytes {
        encoded(|out| self.write(out))
    }

    fn decode(bytes: Bytes) -> Decoded<Self> {
        Self::read(&mut WireReader(bytes))
    }
}

/// Declares types that implement [`Message`]. The fields are listed in wire order, each as
/// `name: Type as Format`, where the format is a [`Format`](super::Format). All fields are public.
///
/// ```text
/// message! {
///     // `: Trait = KIND` implements a trait whose only item is `const KIND: u64`.
///     // `where check` calls `fn check(&Self) -> Result<(), Malformed>` after decoding.
///     pub struct Route: MeshRequest = kind::ROUTE where check_route {
///         hops: Vec<NodeName> as List<Text, 8>,
///         is_backup: bool as Flag,
///     }
///
///     pub struct Lookup(name: String as Text): MeshRequest = kind::LOOKUP;
///
///     // Each variant is a frame: its type, the length of its fields, and the fields.
///     pub enum Reply {
///         Found(address: SocketAddr as Text) = 1,
///         Missing { retry_after: u64 as Varint } = 2,
///         _ = "the error for any other type of frame",
///     }
/// }
/// ```
#[macro_export]
macro_rules! message {
    () => {};

    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident $(: $trait:ident = $kind:path)? $(where $check:path)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty as $format:ty,)*
        }
        $($rest:tt)*
    ) => {
        $(#[$meta])*
        $vis struct $name { $($(#[$field_meta])* pub $field: $type,)* }

        $(impl $trait for $name { const KIND: u64 = $kind; })?

        impl $crate::codec::Message for $name {
            fn write(&self, out: &mut $crate::codec::WireWriter<'_>) {
                $(out.field::<$format, $type>(&self.$field);)*
            }

            fn read(input: &mut $crate::codec::WireReader) -> $crate::codec::Decoded<Self> {
                let message = Self { $($field: input.field::<$format, $type>()?,)* };
                $($check(&message)?;)?
                Ok(message)
            }
        }

        $crate::message! { $($rest)* }
    };

    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident $(($field:ident: $type:ty as $format:ty))?
        $(: $trait:ident = $kind:path)?;
        $($rest:tt)*
    ) => {
        $(#[$meta])*
        $vis struct $name $((pub $type))?;

        $(impl $trait for $name { const KIND: u64 = $kind; })?

        impl $crate::codec::Message for $name {
            fn write(&self, _out: &mut $crate::codec::WireWriter<'_>) {
                $(_out.field::<$format, $type>(&self.0);)?
            }

            fn read(_input: &mut $crate::codec::WireReader) -> $crate::codec::Decoded<Self> {
                Ok(Self $((_input.field::<$format, $type>()?))?)
            }
        }

        $crate::message! { $($rest)* }
    };

    (
        $(#[$meta:meta])*
        $vis:vis enum $name:ident {
            $(
                $(#[$variant_meta:meta])*
                $variant:ident
                $(($value:ident: $value_type:ty as $value_format:ty))?
                $({ $($(#[$field_meta:meta])* $field:ident: $type:ty as $format:ty),* $(,)? })?
                = $frame_type:literal,
            )*
            _ = $unknown:literal,
        }
        $($rest:tt)*
    ) => {
        $(#[$meta])*
        $vis enum $name {$(
            $(#[$variant_meta])*
            $variant $(($value_type))? $({ $($(#[$field_meta])* $field: $type,)* })?,
        )*}

        impl $name {
            /// Decodes the body of a frame, or returns `None` if no variant has its type.
            pub fn from_frame(
                frame_type: u64,
                body: &mut $crate::codec::WireReader,
            ) -> $crate::codec::Decoded<Option<Self>> {
                Ok(Some(match frame_type {
                    $($frame_type => Self::$variant
                        $((body.field::<$value_format, $value_type>()?))?
                        $({ $($field: body.field::<$format, $type>()?,)* })?,)*
                    _ => return Ok(None),
                }))
            }
        }

        impl $crate::codec::Message for $name {
            fn write(&self, out: &mut $crate::codec::WireWriter<'_>) {
                match self {$(
                    Self::$variant $(($value))? $({ $($field,)* })? => {
                        out.frame($frame_type, 0, |_body| {
                            $(_body.field::<$value_format, $value_type>($value);)?
                            $($(_body.field::<$format, $type>($field);)*)?
                        })
                    }
                )*}
            }

            fn read(input: &mut $crate::codec::WireReader) -> $crate::codec::Decoded<Self> {
                let (frame_type, mut body) = input.frame()?;
                Self::from_frame(frame_type, &mut body)?.ok_or($crate::codec::Malformed($unknown))
            }
        }

        $crate::message! { $($rest)* }
    };
}
