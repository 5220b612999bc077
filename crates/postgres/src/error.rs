//! How a session fails: the reason for its flow record, and the error for its client.

use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};

use crate::availability::is_outage;
use crate::proto::PoolMessageLevel;
use crate::proto::wire::sqlstate::*;
use crate::proto::wire::{ErrorResponse, PoolMessage};

const CONNECTION_FAILED: &str = "the connection to the database has failed";

/// The contents are boxed, so that the results on the data path stay small.
#[derive(Debug)]
pub struct SessionError(Box<Inner>);

#[derive(Debug)]
struct Inner {
    reason: CloseReason,
    response: Option<ErrorResponse>,
}

impl SessionError {
    pub fn new(reason: CloseReason, error: ErrorResponse) -> Self {
        let response = Some(ErrorResponse { is_fatal: true, ..error });
        Self(Box::new(Inner { reason, response }))
    }

    /// A failure with no message, since the client has had one already or has gone.
    pub fn silent(reason: CloseReason) -> Self {
        Self(Box::new(Inner { reason, response: None }))
    }

    pub fn from_client(code: CloseCode, error: ErrorResponse) -> Self {
        Self::new(code.by(Party::Client).with_detail(&error.message), error)
    }

    pub fn malformed(why: Malformed, side: Party) -> Self {
        match side {
            Party::Client => Self::from_client(CloseCode::BadRequest, why.into()),
            _ => CloseCode::BadResponse.by(side).with_detail(why).into(),
        }
    }

    /// The server's message may quote a setting's value, so the record leaves it out.
    pub fn bad_settings(error: ErrorResponse) -> Self {
        let why = format!("the database has refused its settings ({})", error.code);
        Self::new(CloseCode::BadRequest.by(Party::Client).with_detail(why), error)
    }

    /// The failure that sends a client to its next host, if `reason` calls for that. It works
    /// only before the login completes.
    pub fn unavailable(reason: &CloseReason) -> Option<Self> {
        let is_barred = matches!(reason.code, CloseCode::TlsError | CloseCode::NotExposed);
        (is_outage(reason) || is_barred && reason.by != Party::Client).then(|| {
            let why = format!("{CONNECTION_FAILED}: {reason}");
            Self::new(reason.clone(), ErrorResponse::fatal(CANNOT_CONNECT_NOW, why))
        })
    }

    /// The SQLSTATE that the client is to get.
    pub fn code(&self) -> Option<&str> {
        self.0.response.as_ref().map(|error| &*error.code)
    }

    pub fn close_reason(&self) -> &CloseReason {
        &self.0.reason
    }

    /// The reason for the record of a session that has ended with `outcome`.
    pub fn reason_of(outcome: &Result<(), Self>) -> CloseReason {
        match outcome {
            Ok(()) => CloseCode::Finished.by(Party::Client),
            Err(failure) => failure.close_reason().clone(),
        }
    }

    /// Appends the error for the client, after the reason for its entry node if it has one.
    pub fn put(&self, pool_messages: PoolMessageLevel, out: &mut Vec<u8>) {
        if pool_messages > PoolMessageLevel::None {
            PoolMessage::Closed(self.0.reason.clone()).put(out);
        }
        if let Some(response) = &self.0.response {
            response.put(out);
        }
    }
}

impl From<CloseReason> for SessionError {
    fn from(reason: CloseReason) -> Self {
        let (code, why) = match (reason.code, reason.by) {
            (_, Party::Client) => return Self::silent(reason),
            (CloseCode::IdleTimeout, _) => {
                (IDLE_SESSION_TIMEOUT, "the session has been idle for too long".into())
            }
            (CloseCode::FlowLimit | CloseCode::ClientLimit | CloseCode::RateLimit, _) => {
                (TOO_MANY_CONNECTIONS, format!("too many connections: {reason}"))
            }
            (CloseCode::OutOfMemory, _) => (OUT_OF_MEMORY, reason.to_string()),
            (CloseCode::Shutdown, Party::Node) => (CANNOT_CONNECT_NOW, reason.to_string()),
            _ => (CONNECTION_FAILURE, format!("{CONNECTION_FAILED}: {reason}")),
        };
        Self::new(reason, ErrorResponse::fatal(code, why))
    }
}

/// The protocol state machine reports a client's fault as an error for that client.
impl From<ErrorResponse> for SessionError {
    fn from(error: ErrorResponse) -> Self {
        Self::from_client(CloseCode::BadRequest, error)
    }
}
