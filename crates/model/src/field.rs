//! The kinds of a record's fields, and the macro that turns the table in `record.rs` into
//! [`Field`].

use std::fmt::Display;
use std::hash::Hash;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};

use crate::words::words;
use crate::{CloseCode, Field, FlowId, ParseError, Party, Protocol, Record};

/// The last millisecond that RFC 3339 can express.
const MAX_UNIX_MILLIS: i64 = 253_402_300_799_999;

/// How a field is stored and shown. Every kind but `Text` is stored as an integer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FieldKind {
    Text,
    Id,
    /// Stored as milliseconds since 1970.
    Time,
    /// Stored as microseconds, and shown as milliseconds.
    Duration,
    Count,
    Flag,
}

/// Whether the record of every ended flow has a value for a field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Required,
    Optional,
}

/// The value of a text field. It is stored as it displays, and logged as it serializes.
pub trait FieldText: Display + Serialize + Hash + Eq + Clone {}

impl<T: Display + Serialize + Hash + Eq + Clone> FieldText for T {}

/// Receives from [`Field::visit`] the function that reads one field of a record. The methods are
/// generic, so that a loop over many records compiles to direct reads.
pub trait FieldVisitor<'a> {
    type Output;

    fn number(self, read: impl Fn(&'a Record) -> Option<i64>) -> Self::Output;

    fn text<T: FieldText>(self, read: impl Fn(&'a Record) -> Option<T>) -> Self::Output;
}

/// Defines [`Field`] from rows of `Variant: "name", Presence, FieldKind, function that reads it;`.
macro_rules! fields {
    (@visit Text, $visitor:ident, $read:expr) => { $visitor.text($read) };
    (@visit $kind:ident, $visitor:ident, $read:expr) => { $visitor.number($read) };
    ($($variant:ident: $name:literal, $presence:ident, $kind:ident, $read:expr;)*) => {
        words! {
            /// A field of a record, as filters, queries and the store's columns name it.
            Field { $($variant = $name,)* }
        }

        impl Field {
            pub const fn kind(self) -> FieldKind {
                match self { $(Self::$variant => FieldKind::$kind,)* }
            }

            pub const fn presence(self) -> Presence {
                match self { $(Self::$variant => Presence::$presence,)* }
            }

            pub fn visit<'a, V: FieldVisitor<'a>>(self, visitor: V) -> V::Output {
                match self { $(Self::$variant => fields!(@visit $kind, visitor, $read),)* }
            }
        }
    };
}
pub(crate) use fields;

words! {
    /// How much of a client's address is recorded.
    ClientDetail {
        Full = "full",
        Prefix = "prefix",
        None = "none",
    }
}

impl FieldKind {
    /// Returns the JSON form of a stored integer of this kind.
    pub fn format(self, number: i64) -> impl Serialize {
        FormattedNumber { kind: self, number }
    }
}

struct FormattedNumber {
    kind: FieldKind,
    number: i64,
}

impl Serialize for FormattedNumber {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { kind, number } = *self;
        match kind {
            FieldKind::Id => FlowId(number as u64).serialize(serializer),
            FieldKind::Time => {
                serializer.collect_str(&humantime::format_rfc3339_millis(from_unix_millis(number)))
            }
            FieldKind::Duration => serializer.serialize_f64(number as f64 / 1e3),
            FieldKind::Flag => serializer.serialize_bool(number != 0),
            FieldKind::Count | FieldKind::Text => serializer.serialize_i64(number),
        }
    }
}

impl Field {
    /// Returns every value of a field that is an enumeration.
    pub fn allowed_values(self) -> Option<Vec<&'static str>> {
        match self {
            Self::Protocol => Some(Protocol::ALL.iter().map(|value| value.word()).collect()),
            Self::End => Some(CloseCode::ALL.iter().map(|value| value.word()).collect()),
            Self::EndedBy => Some(Party::ALL.iter().map(|value| value.word()).collect()),
            _ => None,
        }
    }
}

impl std::str::FromStr for Field {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let names: Vec<_> = Self::ALL.iter().map(|field| field.word()).collect();
        Self::from_word(text.trim()).ok_or_else(|| {
            ParseError::with_suggestion(format!("a record has no field {text:?}"), text, &names)
        })
    }
}

/// Returns the milliseconds since 1970, or 0 for an earlier time.
pub fn unix_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// The result is clamped to the times that RFC 3339 can express.
pub fn from_unix_millis(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.clamp(0, MAX_UNIX_MILLIS) as u64)
}
