//! A whole request that could be answered from memory: one Query, or one statement's messages up to
//! their Sync.

use super::{Command, Fields, Message, Object, put};

/// A longer one is not looked up.
const MAX_BATCH: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct Batch<'a> {
    pub length: usize,
    pub query: Option<&'a [u8]>,
    /// Of the statement that it parses or binds.
    pub name: &'a [u8],
    /// As its Parse has it.
    pub statement: Option<&'a [u8]>,
    /// Absent if it binds nothing.
    pub parameters: Option<Vec<Option<&'a [u8]>>>,
    /// Its messages, without the name.
    pub essence: Vec<u8>,
}

impl<'a> Batch<'a> {
    /// The one that `input` starts with, if all of it is there.
    pub fn find(input: &'a [u8]) -> Option<Self> {
        let (mut batch, mut stage) = (Self::default(), 0);
        for message in Message::each(&input[..input.len().min(MAX_BATCH)]) {
            batch.length += message.length;
            let command = message.command().ok()??;
            let (next, name, essence) = match (stage, command) {
                (0, Command::Query(text)) => {
                    message.put(&mut batch.essence);
                    return Some(Self { query: Some(text), ..batch });
                }
                (0, Command::Parse { name, statement }) => {
                    (1, name, *batch.statement.insert(statement))
                }
                (0 | 1, Command::Describe(Object::Statement(name))) => (2, name, &b"S"[..]),
                (0..=2, Command::Bind { portal: [], name, rest }) => {
                    batch.parameters = Some(Fields(rest).parameters().ok()?);
                    (3, name, rest)
                }
                (3, Command::Describe(Object::Portal([]))) => (4, batch.name, message.body),
                (3 | 4, Command::Execute) if message.body[0] == 0 => (5, batch.name, message.body),
                (5, Command::Flush) => continue,
                (1 | 5, Command::Sync) => return Some(batch),
                _ => return None,
            };
            (stage == 0 || name == batch.name).then_some(())?;
            (stage, batch.name) = (next, name);
            put(&mut batch.essence, message.tag, &[essence]);
        }
        None
    }

    /// It is a Parse and a Sync.
    pub fn only_prepares(&self) -> bool {
        self.query.is_none() && self.parameters.is_none()
    }
}
