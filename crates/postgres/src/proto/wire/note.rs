//! What the two nodes of a session tell each other between its messages, so that the entry node
//! can greet clients and keep results. A note is a message of a type that PostgreSQL does not use.

use std::time::Duration;

use farspan_model::codec::Malformed;

use super::{Digest, FieldReader, put};

/// A set of tables. Each has one of the bits, by its name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TableSet(pub u128);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolMessage<'a> {
    /// The ParameterStatus messages that start the session.
    ServerParams(&'a [u8]),
    /// The next message may confirm a write.
    Wrote(TableSet),
    /// What a name stands for from now on. The entry sends it when a Query has ended the unnamed statement.
    Statement { name: &'a [u8], identity: Option<Digest> },
    /// No named statement is left.
    DeallocateAll,
    /// The response that has just ended may be kept.
    Cacheable { key: Digest, reads: TableSet, age: Duration, shape: Option<u64> },
    /// The entry's first `consumed` bytes have been answered, and no transaction is open. `context` is the
    /// digest of the session's settings, unless it is pinned.
    Idle { consumed: u64, context: Option<Digest> },
    /// Why the error that follows ends the session: the words of a reason and a party, and the detail.
    Closed([&'a [u8]; 3]),
    /// From the entry: it has confirmed a write this long ago, which the exit may not have seen.
    LastWrite(Duration),
    /// After the greeting of a flow that keeps a pool ready: the database may have stopped or changed its role.
    Changed,
    /// From the entry, which has answered this Parse itself.
    Parsed { shape: Option<u64>, name: &'a [u8], statement: &'a [u8] },
}

impl TableSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u128::MAX);

    pub fn of(table: &[u8]) -> Self {
        Self(1 << (crc32c::crc32c(table) % u128::BITS))
    }
}

impl std::ops::BitOrAssign for TableSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl<'a> PoolMessage<'a> {
    pub const TAG: u8 = b'!';

    /// Nothing for one of a later version.
    pub fn decode(body: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let fields = &mut FieldReader(body);
        let number = |fields: &mut FieldReader<'_>| fields.array().map(u64::from_be_bytes);
        let tables =
            |fields: &mut FieldReader<'_>| fields.array().map(u128::from_be_bytes).map(TableSet);
        let shape =
            |fields: &mut FieldReader<'_>| number(fields).map(|it| Some(it).filter(|&it| it != 0));
        let digest = |fields: &mut FieldReader<'_>| {
            fields.array().map(|it| Some(it).filter(|&it| it != [0; 32]))
        };
        Ok(Some(match fields.array()? {
            [1] => Self::ServerParams(fields.0),
            [2] => Self::Wrote(tables(fields)?),
            [3] => Self::Statement { name: fields.cstr()?, identity: digest(fields)? },
            [4] => Self::DeallocateAll,
            [5] => Self::Cacheable {
                key: fields.array()?,
                reads: tables(fields)?,
                age: Duration::from_micros(number(fields)?),
                shape: shape(fields)?,
            },
            [6] => Self::Idle { consumed: number(fields)?, context: digest(fields)? },
            [7] => {
                Self::Parsed { shape: shape(fields)?, name: fields.name()?, statement: fields.0 }
            }
            [8] => Self::Closed([fields.cstr()?, fields.cstr()?, fields.0]),
            [9] => Self::LastWrite(Duration::from_micros(number(fields)?)),
            [10] => Self::Changed,
            _ => return Ok(None),
        }))
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        let mut put = |pieces: &[&[u8]]| put(out, Self::TAG, pieces);
        let bytes = |shape: Option<u64>| shape.unwrap_or(0).to_be_bytes();
        match *self {
            Self::ServerParams(messages) => put(&[&[1], messages]),
            Self::Wrote(tables) => put(&[&[2], &tables.0.to_be_bytes()]),
            Self::Statement { name, identity } => {
                put(&[&[3], name, &[0], &identity.unwrap_or_default()])
            }
            Self::DeallocateAll => put(&[&[4]]),
            Self::Changed => put(&[&[10]]),
            Self::LastWrite(ago) => put(&[&[9], &(ago.as_micros() as u64).to_be_bytes()]),
            Self::Closed([reason, by, detail]) => put(&[&[8], reason, &[0], by, &[0], detail]),
            Self::Cacheable { key, reads, age, shape } => put(&[
                &[5],
                &key,
                &reads.0.to_be_bytes(),
                &(age.as_micros() as u64).to_be_bytes(),
                &bytes(shape),
            ]),
            Self::Idle { consumed, context } => {
                put(&[&[6], &consumed.to_be_bytes(), &context.unwrap_or_default()])
            }
            Self::Parsed { shape, name, statement } => {
                put(&[&[7], &bytes(shape), name, &[0], statement])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_survive_a_round_trip_and_later_ones_are_skipped() {
        for note in [
            PoolMessage::ServerParams(b"S"),
            PoolMessage::Wrote(TableSet::of(b"users")),
            PoolMessage::Statement { name: b"", identity: None },
            PoolMessage::DeallocateAll,
            PoolMessage::Changed,
            PoolMessage::LastWrite(Duration::from_secs(1)),
            PoolMessage::Closed([b"reset", b"target", b""]),
            PoolMessage::Cacheable {
                key: [1; 32],
                reads: TableSet::ALL,
                age: Duration::from_secs(3),
                shape: Some(7),
            },
            PoolMessage::Idle { consumed: 9, context: Some([2; 32]) },
            PoolMessage::Parsed { shape: None, name: b"s", statement: b"SELECT\0\0\0" },
        ] {
            let mut out = Vec::new();
            note.put(&mut out);
            assert_eq!(PoolMessage::decode(&out[5..]), Ok(Some(note)));
        }
        assert_eq!(PoolMessage::decode(&[99]), Ok(None));
    }
}
