//! Whether a service's database can be reached. A client with several hosts tries the next only if
//! it is refused with 57P03 before its login succeeds, and `pg_isready` sees only what comes before
//! the password. So a service must know this before it asks for a password.

use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason, Party};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::error::SessionError;
use crate::proto::wire::{ErrorResponse, sqlstate};

/// How long a client waits for a check of a database that is not known to be up.
const CHECK_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Availability {
    /// A client uses this to ask for a health check at once.
    pub check_now: Notify,
    state: watch::Sender<Health>,
}

#[derive(Clone, Default)]
pub enum Health {
    #[default]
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
    pub fn set(&self, health: Health) {
        self.state.send_replace(health);
    }

    /// Fails if the database cannot be reached. It is checked again first, since it may be back.
    pub async fn admit(&self) -> Result<(), SessionError> {
        if matches!(*self.state.borrow(), Health::Up) {
            return Ok(());
        }
        let arrival = Instant::now();
        let is_settled = |state: &Health| match state {
            Health::Up => true,
            Health::Unknown => false,
            Health::Down { at, .. } => *at >= arrival,
        };
        self.check_now.notify_one();
        let mut states = self.state.subscribe();
        let _ = timeout(CHECK_WAIT, states.wait_for(is_settled)).await;
        let Health::Down { why, .. } = self.state.borrow().clone() else { return Ok(()) };
        // The client has not logged in, so it learns no detail.
        let message = "the database cannot be reached";
        Err(SessionError::new(why, ErrorResponse::fatal(sqlstate::CANNOT_CONNECT_NOW, message)))
    }
}

/// Whether `reason` says that the database or the path to it is down, for every login.
pub fn is_outage(reason: &CloseReason) -> bool {
    reason.by != Party::Client
        && matches!(
            reason.code,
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
