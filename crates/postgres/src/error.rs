//! How a session fails: the reason for its flow record, and the error for its client.

use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};

use crate::availability::is_outage;
use crate::proto::PoolMessageLevel;
use crate::proto::wire::{ErrorResponse, PoolMessage, sqlstate};

/// The contents are boxed, so that the results on the data path stay small.
#[derive(Debug)]
pub struct SessionError(Box<Inner>);

#[derive(Debug)]
struct Inner {
    close_reason: CloseReason,
    response: Option<ErrorResponse>,
}

impl SessionError {
    pub fn new(close_reason: CloseReason, error: ErrorResponse) -> Self {
        let response = Some(ErrorResponse { is_fatal: true, ..error });
        Self(Box::new(Inner { close_reason, response }))
    }

    /// A failure with no message, since the client has had one already or has gone.
    pub fn silent(close_reason: CloseReason) -> Self {
        Self(Box::new(Inner { close_reason, response: None }))
    }

    pub fn from_client(reason: CloseCode, error: ErrorResponse) -> Self {
        Self::new(CloseReason::new(reason, Party::Client).with_detail(&error.message), error)
    }

    pub fn malformed(why: Malformed, side: Party) -> Self {
        match side {
            Party::Client => Self::from_client(CloseCode::BadRequest, why.into()),
            _ => CloseReason::new(CloseCode::BadResponse, side).with_detail(why).into(),
        }
    }

    /// The server's message may quote a setting's value, so the record leaves it out.
    pub fn bad_settings(error: ErrorResponse) -> Self {
        let why = format!("the database has refused its settings ({})", error.code);
        Self::new(CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(why), error)
    }

    /// The failure that sends a client to its next host, if `close_reason` calls for that. It works
    /// only before the login completes.
    pub fn unavailable(close_reason: &CloseReason) -> Option<Self> {
        let is_barred = matches!(close_reason.code, CloseCode::TlsError | CloseCode::NotExposed);
        (is_outage(close_reason) || is_barred && close_reason.by != Party::Client).then(|| {
            let why = format!("the connection to the database has failed: {close_reason}");
            Self::new(close_reason.clone(), ErrorResponse::fatal(sqlstate::CANNOT_CONNECT_NOW, why))
        })
    }

    /// The SQLSTATE that the client is to get.
    pub fn code(&self) -> Option<&str> {
        self.0.response.as_ref().map(|error| &*error.code)
    }

    pub fn close_reason(&self) -> &CloseReason {
        &self.0.close_reason
    }

    /// The reason for the record of a session that has ended with `outcome`.
    pub fn reason_of(outcome: &Result<(), Self>) -> CloseReason {
        match outcome {
            Ok(()) => CloseReason::new(CloseCode::Finished, Party::Client),
            Err(failure) => failure.close_reason().clone(),
        }
    }

    /// Appends the error for the client, after the reason for its entry node if it has one.
    pub fn put(&self, pool_messages: PoolMessageLevel, out: &mut Vec<u8>) {
        if pool_messages > PoolMessageLevel::None {
            PoolMessage::Closed(self.0.close_reason.clone()).put(out);
        }
        if let Some(response) = &self.0.response {
            response.put(out);
        }
    }
}

impl From<CloseReason> for SessionError {
    fn from(close_reason: CloseReason) -> Self {
        let error = match (close_reason.code, close_reason.by) {
            (_, Party::Client) => return Self::silent(close_reason),
            (CloseCode::IdleTimeout, _) => ErrorResponse::fatal(
                sqlstate::IDLE_SESSION_TIMEOUT,
                "the session has been idle for too long",
            ),
            (CloseCode::FlowLimit | CloseCode::ClientLimit | CloseCode::RateLimit, _) => {
                ErrorResponse::fatal(
                    sqlstate::TOO_MANY_CONNECTIONS,
                    format_args!("too many connections: {close_reason}"),
                )
            }
            (CloseCode::OutOfMemory, _) => {
                ErrorResponse::fatal(sqlstate::OUT_OF_MEMORY, &close_reason)
            }
            (CloseCode::Shutdown, Party::Node) => {
                ErrorResponse::fatal(sqlstate::CANNOT_CONNECT_NOW, &close_reason)
            }
            _ => ErrorResponse::fatal(
                sqlstate::CONNECTION_FAILURE,
                format_args!("the connection to the database has failed: {close_reason}"),
            ),
        };
        Self::new(close_reason, error)
    }
}

/// The protocol state machine reports a client's fault as an error for that client.
impl From<ErrorResponse> for SessionError {
    fn from(error: ErrorResponse) -> Self {
        Self::from_client(CloseCode::BadRequest, error)
    }
}
