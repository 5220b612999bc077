//! How a session ends, for its record and for its client.

use farspan_model::{Ending, Party, Reason, printable};
use farspan_wire::Malformed;
use farspan_wire::postgres::{Error, Note};

use super::availability::is_outage;

/// The SQLSTATE that makes a client try its next host.
pub(super) const CANNOT_CONNECT_NOW: &str = "57P03";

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

    /// The server's words may quote a value, so the record does without them.
    pub fn of_settings(error: Error) -> Self {
        let why = format!("the database has refused its settings ({})", error.code);
        Self::new(Ending::new(Reason::BadRequest, Party::Client).because(why), error)
    }

    /// For a client that has not been greeted, if `ending` says that it should try another host.
    pub fn unavailable(ending: &Ending) -> Option<Self> {
        let is_barred = matches!(ending.reason, Reason::TlsError | Reason::NotExposed);
        (is_outage(ending) || is_barred && ending.by != Party::Client).then(|| {
            let why = format!("the connection to the database has failed: {ending}");
            Self::new(ending.clone(), Error::fatal(CANNOT_CONNECT_NOW, why))
        })
    }

    /// The SQLSTATE that the client is to get.
    pub fn code(&self) -> Option<&str> {
        self.0.1.as_ref().map(|error| &*error.code)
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
            (Reason::Shutdown, Party::Node) => Error::fatal(CANNOT_CONNECT_NOW, &ending),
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
