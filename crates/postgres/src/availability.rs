//! Whether a service's database can be reached. A client that has several hosts tries the next only
//! if it is refused with 57P03 before its login has succeeded, and `pg_isready` only looks at what
//! comes before the password. So a service must know this before it asks for one.

use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason, Party};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::failure::{CANNOT_CONNECT_NOW, SessionError};
use crate::proto::wire::Error;

/// How long a client waits for a check of a database that is not known to be up.
const CHECK_WAIT: Duration = Duration::from_secs(3);

pub(super) struct Availability {
    /// A client waits for the next check.
    pub check_now: Notify,
    state: watch::Sender<State>,
}

#[derive(Clone)]
enum State {
    Up,
    /// A pool has seen a change, and no check has ended since.
    Unknown,
    Down {
        why: CloseReason,
        /// When the check began.
        at: Instant,
    },
}

impl Availability {
    pub fn new() -> Self {
        Self { check_now: Notify::new(), state: watch::Sender::new(State::Up) }
    }

    pub fn set_up(&self) {
        self.state.send_replace(State::Up);
    }

    pub fn set_unknown(&self) {
        self.state.send_replace(State::Unknown);
    }

    pub fn set_down(&self, why: CloseReason, at: Instant) {
        self.state.send_replace(State::Down { why, at });
    }

    /// Fails if the database cannot be reached. It is checked anew first, since it may be back.
    pub async fn admit(&self) -> Result<(), SessionError> {
        if matches!(*self.state.borrow(), State::Up) {
            return Ok(());
        }
        let arrival = Instant::now();
        let is_settled = |state: &State| match state {
            State::Up => true,
            State::Unknown => false,
            State::Down { at, .. } => *at >= arrival,
        };
        self.check_now.notify_one();
        let mut states = self.state.subscribe();
        let _ = timeout(CHECK_WAIT, states.wait_for(is_settled)).await;
        let State::Down { why, .. } = self.state.borrow().clone() else { return Ok(()) };
        // The client has not logged in, so it learns no detail.
        Err(SessionError::new(
            why,
            Error::fatal(CANNOT_CONNECT_NOW, "the database cannot be reached"),
        ))
    }
}

/// Whether `ending` says that the database or the way to it is down, which holds for every login.
pub(super) fn is_outage(close_reason: &CloseReason) -> bool {
    close_reason.by != Party::Client
        && matches!(
            close_reason.code,
            CloseCode::ConnectionRefused
                | CloseCode::ConnectionTimeout
                | CloseCode::Unreachable
                | CloseCode::DnsError
                | CloseCode::DnsTimeout
                | CloseCode::HandshakeTimeout
                | CloseCode::Reset
                | CloseCode::RelayError
                | CloseCode::UnknownNode
                | CloseCode::NodeDown
                | CloseCode::TrunkLost
        )
}
