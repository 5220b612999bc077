//! PostgreSQL's wire protocol, version 3. This file has the framing, and the few messages that a
//! pool must read or write itself. All others pass unchanged, and large ones are never buffered.

mod batch;
mod error;
mod pool_message;
pub mod request;
pub mod scram;
pub mod sqlstate;
pub mod startup;
pub mod tag;

pub use batch::QueryBatch;
pub use error::ErrorResponse;
use farspan_model::codec::Malformed;
pub use pool_message::{PoolMessage, TableSet};

/// The limit for a message that is buffered whole: a statement, or an error that quotes one.
pub const MAX_BUFFERED: usize = 64 << 20;
/// These two are the server's `PQ_LARGE_MESSAGE_LIMIT` and `PQ_SMALL_MESSAGE_LIMIT`, near enough.
const MAX_STREAMED: usize = 1 << 30;
const MAX_SMALL: usize = 10_000;
/// The server truncates a longer name (`NAMEDATALEN` - 1).
pub const MAX_NAME: usize = 63;
const HEADER: usize = 5;

/// ReadyForQuery, outside a transaction.
pub const READY: &[u8] = b"Z\0\0\0\x05I";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";

const TRUNCATED: Malformed = Malformed("a message ends inside a field");

/// A SHA-256 digest.
pub type Digest = [u8; 32];

/// The message at the start of some input, which may be incomplete.
#[derive(Debug, Clone, Copy)]
pub struct Message<'a> {
    pub tag: u8,
    /// The length of the whole message, with its header.
    pub length: usize,
    /// As much of the body as has arrived.
    pub body: &'a [u8],
}

/// A decoded message from a client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrontendMessage<'a> {
    Query(&'a [u8]),
    /// `statement` is the SQL text, a zero byte and the types of the parameters.
    Parse {
        name: &'a [u8],
        statement: &'a [u8],
    },
    /// `rest` is as much of the formats and values as has arrived.
    Bind {
        portal: &'a [u8],
        name: &'a [u8],
        rest: &'a [u8],
    },
    Describe(ObjectName<'a>),
    Close(ObjectName<'a>),
    Execute,
    Sync,
    Flush,
    CopyData,
    /// CopyDone or CopyFail.
    CopyEnd,
    FunctionCall,
    Terminate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectName<'a> {
    Statement(&'a [u8]),
    Portal(&'a [u8]),
}

/// Reads the fields of a message's body in order.
pub struct FieldReader<'a>(pub &'a [u8]);

impl<'a> Message<'a> {
    /// Returns `None` until the header has arrived.
    pub fn peek(input: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Some((&[tag, length @ ..], rest)) = input.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        match u32::from_be_bytes(length) as usize {
            length @ 4..MAX_STREAMED => Ok(Some(Self {
                tag,
                length: length + 1,
                body: &rest[..rest.len().min(length - 4)],
            })),
            _ => Err(Malformed("a message has a length that is not valid")),
        }
    }

    /// Like [`Self::peek`], but refuses a type or a length that a client may not send.
    pub fn from_client(input: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Some(message) = Self::peek(input)? else { return Ok(None) };
        let (limit, why) = match message.tag {
            tag::BIND | tag::COPY_DATA | tag::FUNCTION_CALL => return Ok(Some(message)),
            tag::QUERY | tag::PARSE => (MAX_BUFFERED, "a statement is longer than 64 MiB"),
            tag::CLOSE
            | tag::DESCRIBE
            | tag::EXECUTE
            | tag::FLUSH
            | tag::SYNC
            | tag::TERMINATE
            | tag::COPY_DONE
            | tag::COPY_FAIL => (MAX_SMALL, "a message is too long for its type"),
            _ => (0, "a message has a type that is not known"),
        };
        if message.length <= limit { Ok(Some(message)) } else { Err(Malformed(why)) }
    }

    /// Returns `None` until the whole message has arrived.
    pub fn peek_complete(input: &'a [u8]) -> Result<Option<Self>, Malformed> {
        match Self::peek(input)? {
            Some(message) if message.length > MAX_BUFFERED => {
                Err(Malformed("a message is longer than 64 MiB"))
            }
            message => Ok(message.filter(Self::is_complete)),
        }
    }

    /// Iterates over the complete messages that `input` starts with.
    pub fn iter(mut input: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            Self::peek_complete(input).ok()?.inspect(|message| input = &input[message.length..])
        })
    }

    pub fn is_complete(&self) -> bool {
        self.missing() == 0
    }

    pub fn missing(&self) -> usize {
        self.length - HEADER - self.body.len()
    }

    /// Decodes a client's message. Returns `None` until enough of it has arrived.
    pub fn decode_frontend(&self) -> Result<Option<FrontendMessage<'a>>, Malformed> {
        let mut fields = FieldReader(self.body);
        let decoded = match self.tag {
            tag::COPY_DATA => return Ok(Some(FrontendMessage::CopyData)),
            tag::FUNCTION_CALL => return Ok(Some(FrontendMessage::FunctionCall)),
            tag::BIND => {
                return match (fields.cstr(), fields.name()) {
                    (Ok(portal), Ok(name)) => {
                        Ok(Some(FrontendMessage::Bind { portal, name, rest: fields.0 }))
                    }
                    _ if self.is_complete() || self.body.len() > MAX_SMALL => Err(TRUNCATED),
                    _ => Ok(None),
                };
            }
            _ if !self.is_complete() => return Ok(None),
            tag::QUERY => FrontendMessage::Query(fields.cstr()?),
            tag::PARSE => {
                let name = fields.name()?;
                let statement = fields.0;
                let _ = fields.cstr()?;
                let count = fields.int16()?;
                fields.take(4 * count)?;
                FrontendMessage::Parse { name, statement }
            }
            tag::DESCRIBE => FrontendMessage::Describe(fields.object()?),
            tag::CLOSE => FrontendMessage::Close(fields.object()?),
            tag::EXECUTE => {
                fields.cstr().and_then(|_| fields.int32()).map(|_| FrontendMessage::Execute)?
            }
            tag::COPY_FAIL => fields.cstr().map(|_| FrontendMessage::CopyEnd)?,
            tag::COPY_DONE => FrontendMessage::CopyEnd,
            tag::SYNC => FrontendMessage::Sync,
            tag::FLUSH => FrontendMessage::Flush,
            _ => FrontendMessage::Terminate,
        };
        if fields.0.is_empty() {
            Ok(Some(decoded))
        } else {
            Err(Malformed("a message goes on past its last field"))
        }
    }

    /// Appends the header, and as much of the body as has arrived.
    pub fn put(&self, out: &mut Vec<u8>) {
        put_partial(out, self.tag, &[self.body], self.missing());
    }
}

impl<'a> FrontendMessage<'a> {
    /// The message at the start of `input`, if it is valid and enough of it has arrived.
    pub fn peek(input: &'a [u8]) -> Option<Self> {
        Message::peek(input).ok()??.decode_frontend().ok()?
    }
}

impl<'a> FieldReader<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(TRUNCATED)
    }

    /// Reads a string, and returns it without its zero byte.
    pub fn cstr(&mut self) -> Result<&'a [u8], Malformed> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0).map_err(|_| TRUNCATED)?.to_bytes();
        self.take(text.len() + 1).map(|_| text)
    }

    pub fn int32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    fn int16(&mut self) -> Result<usize, Malformed> {
        self.array().map(|bytes| u16::from_be_bytes(bytes).into())
    }

    /// Reads the values of a DataRow or a Bind. A null is `None`.
    pub fn values(&mut self) -> Result<Vec<Option<&'a [u8]>>, Malformed> {
        let count = self.int16()?;
        let value = |_| match self.int32()? {
            u32::MAX => Ok(None),
            length => self.take(length as usize).map(Some),
        };
        (0..count).map(value).collect()
    }

    /// Reads the parameter values from the rest of a Bind, skipping their formats.
    pub fn parameters(&mut self) -> Result<Vec<Option<&'a [u8]>>, Malformed> {
        self.int16().and_then(|formats| self.take(2 * formats)).and_then(|_| self.values())
    }

    /// Reads the parts of a RowDescription that may not change under a prepared statement.
    pub fn columns(&mut self) -> Result<Vec<u8>, Malformed> {
        let mut columns = Vec::new();
        for _ in 0..self.int16()? {
            // The table and its column come before the type, and the format after it.
            columns.extend([self.cstr()?, &[0], &self.take(18)?[6..16]].concat());
        }
        Ok(columns)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| TRUNCATED)
    }

    fn name(&mut self) -> Result<&'a [u8], Malformed> {
        self.cstr().map(|name| &name[..name.len().min(MAX_NAME)])
    }

    fn object(&mut self) -> Result<ObjectName<'a>, Malformed> {
        match self.array()? {
            [b'S'] => self.name().map(ObjectName::Statement),
            [b'P'] => self.name().map(ObjectName::Portal),
            _ => Err(Malformed("a message names neither a statement nor a portal")),
        }
    }
}

/// Appends a message whose body is `pieces`.
pub fn put(out: &mut Vec<u8>, tag: u8, pieces: &[&[u8]]) {
    put_partial(out, tag, pieces, 0);
}

/// Appends the start of a message that has `more` bytes after `pieces`.
pub fn put_partial(out: &mut Vec<u8>, tag: u8, pieces: &[&[u8]], more: usize) {
    let length = 4 + pieces.iter().map(|piece| piece.len()).sum::<usize>();
    out.reserve(length + 1);
    out.push(tag);
    out.extend_from_slice(&((length + more) as u32).to_be_bytes());
    pieces.iter().for_each(|piece| out.extend_from_slice(piece));
}

/// Appends a ParameterStatus.
pub fn put_parameter(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    put(out, tag::PARAMETER_STATUS, &[name, &[0], value, &[0]]);
}

pub fn put_query(out: &mut Vec<u8>, sql: &[u8]) {
    put(out, tag::QUERY, &[sql, &[0]]);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode(input: &[u8]) -> Result<Option<FrontendMessage<'_>>, Malformed> {
        Message::from_client(input)?.map_or(Ok(None), |message| message.decode_frontend())
    }

    #[test]
    fn a_bind_is_understood_before_its_values_have_come_and_a_parse_is_not() {
        assert_eq!(
            decode(b"B\0\x10\0\0p\0s\0\0"),
            Ok(Some(FrontendMessage::Bind { portal: b"p", name: b"s", rest: &[0] }))
        );
        assert_eq!(decode(b"P\0\x10\0\0s\0SELECT 1\0\0\0"), Ok(None));
    }

    #[test]
    fn a_wrong_type_length_or_field_is_refused() {
        for input in [
            &b"!\0\0\0\x04"[..],
            b"S\0\0\0\x03",
            b"Q\x05\0\0\0",
            b"S\0\0\0\x05x",
            b"Q\0\0\0\x05x",
            b"D\0\0\0\x06X\0",
            b"P\0\0\0\x08\0\0\0\x01",
        ] {
            assert!(decode(input).is_err(), "{input:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_message_that_is_cut_anywhere_is_passed_on_as_it_came(body: Vec<u8>, tag: u8, cut: usize) {
            let mut whole = Vec::new();
            let mut copy = Vec::new();
            put(&mut whole, tag, &[&body]);
            let start = &whole[..HEADER + cut % (body.len() + 1)];
            let message = Message::peek(start).unwrap().unwrap();
            message.put(&mut copy);
            prop_assert_eq!((&copy[..], message.missing()), (start, whole.len() - start.len()));
        }
    }
}
