//! What the entry and the exit of a session tell each other between PostgreSQL's own messages, so
//! that the entry can complete logins and cache results. `docs/trunk-protocol.md` has the format.

use std::time::Duration;

use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party, printable};

use super::{Digest, FieldReader, put, tag};

/// A set of tables. Each table hashes by its name to one of the bits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TableSet(pub u128);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PoolMessage<'a> {
    /// The ParameterStatus messages that start the session.
    ServerParams(&'a [u8]),
    /// The next message may confirm a write to these tables.
    Wrote(TableSet),
    /// What a statement's name stands for from here on. The entry sends this when a cached Query
    /// has ended the unnamed statement.
    Statement { name: &'a [u8], identity: Option<Digest> },
    /// No named statement is left.
    DeallocateAll,
    /// The response that has just ended may be cached.
    Cacheable { key: Digest, reads: TableSet, age: Duration, shape: Option<u64> },
    /// The entry's first `consumed` bytes have been answered, and no transaction is open.
    /// `settings` is the digest of the session's settings, or `None` while the client is pinned.
    Idle { consumed: u64, settings: Option<Digest> },
    /// Why the error that follows ends the session. It is decoded as the receiving node sees it.
    Closed(CloseReason),
    /// The entry has confirmed a write this long ago, which this exit may not have seen.
    LastWrite(Duration),
    /// The database may have stopped or changed its role. Only a health check is sent this.
    Changed,
    /// The entry has answered this Parse from its cache.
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
    /// Returns `None` for a kind of message that a later version has added.
    pub fn decode(body: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let fields = &mut FieldReader(body);
        let number = |fields: &mut FieldReader<'_>| fields.array().map(u64::from_be_bytes);
        let tables =
            |fields: &mut FieldReader<'_>| fields.array().map(u128::from_be_bytes).map(TableSet);
        let shape = |fields: &mut FieldReader<'_>| {
            number(fields).map(|shape| (shape != 0).then_some(shape))
        };
        let digest = |fields: &mut FieldReader<'_>| {
            fields.array().map(|digest| (digest != [0; 32]).then_some(digest))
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
            [6] => Self::Idle { consumed: number(fields)?, settings: digest(fields)? },
            [7] => {
                Self::Parsed { shape: shape(fields)?, name: fields.name()?, statement: fields.0 }
            }
            [8] => Self::Closed(decode_close_reason(fields)?),
            [9] => Self::LastWrite(Duration::from_micros(number(fields)?)),
            [10] => Self::Changed,
            _ => return Ok(None),
        }))
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        let mut put = |pieces: &[&[u8]]| put(out, tag::POOL_MESSAGE, pieces);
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
            Self::Closed(CloseReason { code, by, ref detail }) => {
                let words = [code.word(), by.word(), detail.as_deref().unwrap_or_default()];
                put(&[&[8], words.join("\0").as_bytes()])
            }
            Self::Cacheable { key, reads, age, shape } => put(&[
                &[5],
                &key,
                &reads.0.to_be_bytes(),
                &(age.as_micros() as u64).to_be_bytes(),
                &bytes(shape),
            ]),
            Self::Idle { consumed, settings } => {
                put(&[&[6], &consumed.to_be_bytes(), &settings.unwrap_or_default()])
            }
            Self::Parsed { shape, name, statement } => {
                put(&[&[7], &bytes(shape), name, &[0], statement])
            }
        }
    }
}

fn decode_close_reason(fields: &mut FieldReader<'_>) -> Result<CloseReason, Malformed> {
    let code = CloseCode::from_word(&String::from_utf8_lossy(fields.cstr()?));
    let by = Party::from_word(&String::from_utf8_lossy(fields.cstr()?));
    let detail = String::from_utf8_lossy(fields.0);
    Ok(CloseReason {
        code: code.unwrap_or(CloseCode::IoError),
        by: by.map_or(Party::Peer, Party::seen_from_peer),
        detail: (!detail.is_empty()).then(|| printable(&detail).into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_a_round_trip_and_unknown_kinds_are_skipped() {
        for message in [
            PoolMessage::ServerParams(b"S"),
            PoolMessage::Wrote(TableSet::of(b"users")),
            PoolMessage::Statement { name: b"", identity: None },
            PoolMessage::DeallocateAll,
            PoolMessage::Changed,
            PoolMessage::LastWrite(Duration::from_secs(1)),
            PoolMessage::Closed(CloseCode::Reset.by(Party::Target).with_detail("gone")),
            PoolMessage::Cacheable {
                key: [1; 32],
                reads: TableSet::ALL,
                age: Duration::from_secs(3),
                shape: Some(7),
            },
            PoolMessage::Idle { consumed: 9, settings: Some([2; 32]) },
            PoolMessage::Parsed { shape: None, name: b"s", statement: b"SELECT\0\0\0" },
        ] {
            let mut out = Vec::new();
            message.put(&mut out);
            assert_eq!(PoolMessage::decode(&out[5..]), Ok(Some(message)));
        }
        assert_eq!(PoolMessage::decode(&[99]), Ok(None));
    }
}
