//! A request that the cache could answer: one Query, or one statement's messages up to their Sync.

use super::FrontendMessage::*;
use super::ObjectName::{Portal, Statement};
use super::{FieldReader, Message, put};

/// A longer request is not looked up in the cache.
const MAX_BATCH: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct QueryBatch<'a> {
    pub length: usize,
    pub query: Option<&'a [u8]>,
    /// The name of the statement that the batch parses or binds.
    pub name: &'a [u8],
    /// The statement as its Parse has it, if the batch has one.
    pub statement: Option<&'a [u8]>,
    /// The values of the Bind, if the batch has one.
    pub parameters: Option<Vec<Option<&'a [u8]>>>,
    /// The messages without the statement's name, which is what the cache key covers.
    pub canonical: Vec<u8>,
}

/// The last message that a batch has had, in the only order that is cached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Start,
    Parse,
    DescribeStatement,
    Bind,
    DescribePortal,
    Execute,
}

impl<'a> QueryBatch<'a> {
    /// Returns the batch that `input` starts with, if all of it has arrived.
    pub fn peek(input: &'a [u8]) -> Option<Self> {
        let mut batch = Self::default();
        let mut stage = Stage::Start;
        for message in Message::iter(&input[..input.len().min(MAX_BATCH)]) {
            batch.length += message.length;
            let (next, name, keyed) = match (stage, message.decode_frontend().ok()??) {
                (Stage::Start, Query(text)) => {
                    message.put(&mut batch.canonical);
                    return Some(Self { query: Some(text), ..batch });
                }
                (Stage::Start, Parse { name, statement }) => {
                    (Stage::Parse, name, *batch.statement.insert(statement))
                }
                (Stage::Start | Stage::Parse, Describe(Statement(name))) => {
                    (Stage::DescribeStatement, name, &b"S"[..])
                }
                (
                    Stage::Start | Stage::Parse | Stage::DescribeStatement,
                    Bind { portal: [], name, rest },
                ) => {
                    batch.parameters = Some(FieldReader(rest).parameters().ok()?);
                    (Stage::Bind, name, rest)
                }
                (Stage::Bind, Describe(Portal([]))) => {
                    (Stage::DescribePortal, batch.name, message.body)
                }
                (Stage::Bind | Stage::DescribePortal, Execute) if message.body[0] == 0 => {
                    (Stage::Execute, batch.name, message.body)
                }
                (Stage::Execute, Flush) => continue,
                (Stage::Parse | Stage::Execute, Sync) => return Some(batch),
                _ => return None,
            };
            if stage != Stage::Start && name != batch.name {
                return None;
            }
            stage = next;
            batch.name = name;
            put(&mut batch.canonical, message.tag, &[keyed]);
        }
        None
    }

    /// Whether the batch is only a Parse and a Sync.
    pub fn is_parse_only(&self) -> bool {
        self.query.is_none() && self.parameters.is_none()
    }
}
