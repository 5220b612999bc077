//! A whole request that could be answered from memory: one Query, or one statement's messages up to
//! their Sync.

use super::{FieldReader, FrontendMessage, Message, ObjectName, put};

/// A longer one is not looked up.
const MAX_BATCH: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct QueryBatch<'a> {
    pub length: usize,
    pub query: Option<&'a [u8]>,
    /// Of the statement that it parses or binds.
    pub name: &'a [u8],
    /// As its Parse has it.
    pub statement: Option<&'a [u8]>,
    /// Absent if it binds nothing.
    pub parameters: Option<Vec<Option<&'a [u8]>>>,
    /// Its messages, without the name.
    pub canonical: Vec<u8>,
}

impl<'a> QueryBatch<'a> {
    /// The one that `input` starts with, if all of it is there.
    pub fn peek(input: &'a [u8]) -> Option<Self> {
        let mut batch = Self::default();
        let mut stage = 0;
        for message in Message::iter(&input[..input.len().min(MAX_BATCH)]) {
            batch.length += message.length;
            let command = message.command().ok()??;
            let (next, name, essence) = match (stage, command) {
                (0, FrontendMessage::Query(text)) => {
                    message.put(&mut batch.canonical);
                    return Some(Self { query: Some(text), ..batch });
                }
                (0, FrontendMessage::Parse { name, statement }) => {
                    (1, name, *batch.statement.insert(statement))
                }
                (0 | 1, FrontendMessage::Describe(ObjectName::Statement(name))) => {
                    (2, name, &b"S"[..])
                }
                (0..=2, FrontendMessage::Bind { portal: [], name, rest }) => {
                    batch.parameters = Some(FieldReader(rest).parameters().ok()?);
                    (3, name, rest)
                }
                (3, FrontendMessage::Describe(ObjectName::Portal([]))) => {
                    (4, batch.name, message.body)
                }
                (3 | 4, FrontendMessage::Execute) if message.body[0] == 0 => {
                    (5, batch.name, message.body)
                }
                (5, FrontendMessage::Flush) => continue,
                (1 | 5, FrontendMessage::Sync) => return Some(batch),
                _ => return None,
            };
            (stage == 0 || name == batch.name).then_some(())?;
            (stage, batch.name) = (next, name);
            put(&mut batch.canonical, message.tag, &[essence]);
        }
        None
    }

    /// It is a Parse and a Sync.
    pub fn is_parse_only(&self) -> bool {
        self.query.is_none() && self.parameters.is_none()
    }
}
