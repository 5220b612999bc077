//! How a session ends, for its record and for its client.

use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party, printable};

use super::availability::is_outage;
use crate::proto::wire::{Error, PoolMessage};

/// The SQLSTATE that makes a client try its next host.
pub(super) const CANNOT_CONNECT_NOW: &str = "57P03";

#[derive(Debug)]
pub(super) struct SessionError(pub Box<(CloseReason, Option<Error>)>);

impl SessionError {
    pub fn new(close_reason: CloseReason, error: Error) -> Self {
        Self((close_reason, Some(Error { is_fatal: true, ..error })).into())
    }

    /// The client has been told, or has gone.
    pub fn silent(close_reason: CloseReason) -> Self {
        Self((close_reason, None).into())
    }

    pub fn from_client(reason: CloseCode, error: Error) -> Self {
        Self::new(CloseReason::new(reason, Party::Client).with_detail(&error.message), error)
    }

    pub fn malformed(why: Malformed, side: Party) -> Self {
        match side {
            Party::Client => Self::from_client(CloseCode::BadRequest, why.into()),
            _ => CloseReason::new(CloseCode::BadResponse, side).with_detail(why).into(),
        }
    }

    /// The server's words may quote a value, so the record does without them.
    pub fn bad_settings(error: Error) -> Self {
        let why = format!("the database has refused its settings ({})", error.code);
        Self::new(CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(why), error)
    }

    /// For a client that has not been greeted, if `ending` says that it should try another host.
    pub fn unavailable(close_reason: &CloseReason) -> Option<Self> {
        let is_barred = matches!(close_reason.code, CloseCode::TlsError | CloseCode::NotExposed);
        (is_outage(close_reason) || is_barred && close_reason.by != Party::Client).then(|| {
            let why = format!("the connection to the database has failed: {close_reason}");
            Self::new(close_reason.clone(), Error::fatal(CANNOT_CONNECT_NOW, why))
        })
    }

    /// The SQLSTATE that the client is to get.
    pub fn code(&self) -> Option<&str> {
        self.0.1.as_ref().map(|error| &*error.code)
    }

    pub fn close_reason(&self) -> &CloseReason {
        &self.0.0
    }

    /// Tells the client, and if `has_entry` its entry node too.
    pub fn put(&self, has_entry: bool, out: &mut Vec<u8>) {
        let (CloseReason { code, by, detail }, error) = &*self.0;
        has_entry.then(|| {
            PoolMessage::Closed(
                [code.word(), by.word(), detail.as_deref().unwrap_or_default()].map(str::as_bytes),
            )
            .put(out)
        });
        error.iter().for_each(|error| error.put(out));
    }

    /// From a [`PoolMessage::Ended`].
    pub fn parse_close_reason(words: [&[u8]; 3]) -> CloseReason {
        let [reason, by, detail] = words.map(String::from_utf8_lossy);
        CloseReason {
            code: CloseCode::from_word(&reason).unwrap_or(CloseCode::IoError),
            by: Party::from_word(&by).map_or(Party::Peer, Party::seen_from_peer),
            detail: (!detail.is_empty()).then(|| printable(&detail).into()),
        }
    }
}

impl From<CloseReason> for SessionError {
    fn from(close_reason: CloseReason) -> Self {
        let error = match (close_reason.code, close_reason.by) {
            (_, Party::Client) => return Self::silent(close_reason),
            (CloseCode::IdleTimeout, _) => {
                Error::fatal("57P05", "the session has been idle for too long")
            }
            (CloseCode::FlowLimit | CloseCode::ClientLimit | CloseCode::RateLimit, _) => {
                Error::fatal("53300", format_args!("too many connections: {close_reason}"))
            }
            (CloseCode::OutOfMemory, _) => Error::fatal("53200", &close_reason),
            (CloseCode::Shutdown, Party::Node) => Error::fatal(CANNOT_CONNECT_NOW, &close_reason),
            _ => Error::fatal(
                "08006",
                format_args!("the connection to the database has failed: {close_reason}"),
            ),
        };
        Self::new(close_reason, error)
    }
}

/// What a conversation has found wrong with its client.
impl From<Error> for SessionError {
    fn from(error: Error) -> Self {
        Self::from_client(CloseCode::BadRequest, error)
    }
}
