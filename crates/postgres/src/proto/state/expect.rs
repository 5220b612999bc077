//! The reply that a message sent to the backend awaits, with what it takes to undo the message.

use super::PreparedStatement;
use crate::proto::wire::{Digest, ErrorResponse};

pub(super) enum Expect {
    /// A client's Parse, with the unnamed statement that it replaces.
    Parse {
        name: Box<[u8]>,
        id: u64,
        key: Option<Digest>,
        replaced: Option<Box<PreparedStatement>>,
    },
    /// A client's Close, with the statement that it removes.
    CloseStatement {
        name: Box<[u8]>,
        closed: Option<Box<PreparedStatement>>,
    },
    ClosePortal,
    /// The pool's own Parse or Close, and the stale statement that it closes.
    Internal(Option<Vec<u8>>),
    /// The pool's own Parse under a client's name. Its failure is not shown.
    Alias,
    InternalSync,
    /// The pool's own DISCARD SEQUENCES, or a BEGIN that has been answered already.
    InternalQuery,
    /// A Describe of a statement. The client sees the reply only if it has asked.
    Describe {
        name: Box<[u8]>,
        id: u64,
        origin: DescribeOrigin,
    },
    /// A Bind, which may name a statement that the pool has prepared.
    Bind {
        is_pool_statement: bool,
    },
    /// An Execute, or a Describe of a portal.
    Reply,
    /// An error that the pool has provoked, and that the client sees as this one.
    Failure(Box<ErrorResponse>),
    Sync,
    /// A Query or a FunctionCall.
    Query {
        ends_unnamed: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) enum DescribeOrigin {
    Client,
    /// The pool describes what it has just parsed, as `backend_id` and under the settings `salt`.
    Parsed {
        backend_id: u64,
        salt: Digest,
    },
}

impl Expect {
    /// Whether the message refers to a statement by the name that the pool has given it.
    pub fn names_pool_statement(&self) -> bool {
        match self {
            Self::Bind { is_pool_statement } => *is_pool_statement,
            Self::Describe { name, id, .. } => !name.is_empty() && *id != 0,
            _ => false,
        }
    }

    /// Where this holds the statement `id`, to put it back if the message is skipped.
    pub fn displaced(&mut self, id: u64) -> Option<&mut Option<Box<PreparedStatement>>> {
        let (Self::Parse { replaced: place, .. } | Self::CloseStatement { closed: place, .. }) =
            self
        else {
            return None;
        };
        Some(place).filter(|place| place.as_ref().is_some_and(|statement| statement.id == id))
    }
}
