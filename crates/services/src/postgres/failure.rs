//! How a session ends, for its record and for its client.

use farspan_model::{Ending, Party, Reason, printable};
use farspan_wire::Malformed;
use farspan_wire::postgres::{Error, Note};

#[derive(Debug)]
pub(super) struct Failure(pub Box<(Ending, Option<Error>)>);

impl Failure {
    pub fn new(ending: Ending, error: Error) -> Self {
        Self((ending, Some(Error { is_fatal: true, ..error })).into())
    }

    /// The client has been told, or has gone.
    pub fn silent(ending: Ending) -> Self {
        Self((ending, None).into())
    }

    pub fn of_client(reason: Reason, error: Error) -> Self {
        Self::new(Ending::new(reason, Party::Client).because(&error.message), error)
    }

    pub fn malformed(why: Malformed, side: Party) -> Self {
        match side {
            Party::Client => Self::of_client(Reason::BadRequest, why.into()),
            _ => Ending::new(Reason::BadResponse, side).because(why).into(),
        }
    }

    pub fn ending(&self) -> &Ending {
        &self.0.0
    }

    /// Tells the client, and if `has_entry` its entry node too.
    pub fn put(&self, has_entry: bool, out: &mut Vec<u8>) {
        let (Ending { reason, by, detail }, error) = &*self.0;
        has_entry.then(|| {
            Note::Ended(
                [reason.word(), by.word(), detail.as_deref().unwrap_or_default()]
                    .map(str::as_bytes),
            )
            .put(out)
        });
        error.iter().for_each(|error| error.put(out));
    }

    /// From a [`Note::Ended`].
    pub fn ending_of(words: [&[u8]; 3]) -> Ending {
        let [reason, by, detail] = words.map(String::from_utf8_lossy);
        Ending {
            reason: Reason::from_word(&reason).unwrap_or(Reason::IoError),
            by: Party::from_word(&by).map_or(Party::Peer, Party::seen_from_peer),
            detail: (!detail.is_empty()).then(|| printable(&detail).into()),
        }
    }
}

impl From<Ending> for Failure {
    fn from(ending: Ending) -> Self {
        let error = match (ending.reason, ending.by) {
            (_, Party::Client) => return Self::silent(ending),
            (Reason::IdleTimeout, _) => {
                Error::fatal("57P05", "the session has been idle for too long")
            }
            (Reason::FlowLimit | Reason::ClientLimit | Reason::RateLimit, _) => {
                Error::fatal("53300", format_args!("too many connections: {ending}"))
            }
            (Reason::OutOfMemory, _) => Error::fatal("53200", &ending),
            (Reason::Shutdown, Party::Node) => Error::fatal("57P03", &ending),
            _ => Error::fatal(
                "08006",
                format_args!("the connection to the database has failed: {ending}"),
            ),
        };
        Self::new(ending, error)
    }
}

/// What a conversation has found wrong with its client.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::of_client(Reason::BadRequest, error)
    }
}
