//! Whether a service's database can be reached. A client that has several hosts tries the next only
//! if it is refused with 57P03 before its login has succeeded, and `pg_isready` only looks at what
//! comes before the password. So a service must know this before it asks for one.

use std::time::{Duration, Instant};

use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::Error;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::failure::{CANNOT_CONNECT_NOW, Failure};

/// How long a client waits for a check of a database that is not known to be up.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Availability {
    /// A client waits for the next check.
    pub demand: Notify,
    state: watch::Sender<State>,
}

#[derive(Clone)]
enum State {
    Up,
    /// A pool has seen a change, and no check has ended since.
    Unknown,
    Down {
        why: Ending,
        /// When the check began.
        at: Instant,
    },
}

impl Availability {
    pub fn new() -> Self {
        Self { demand: Notify::new(), state: watch::Sender::new(State::Up) }
    }

    pub fn set_up(&self) {
        self.state.send_replace(State::Up);
    }

    pub fn set_unknown(&self) {
        self.state.send_replace(State::Unknown);
    }

    pub fn set_down(&self, why: Ending, at: Instant) {
        self.state.send_replace(State::Down { why, at });
    }

    /// Fails if the database cannot be reached. It is checked anew first, since it may be back.
    pub async fn admit(&self) -> Result<(), Failure> {
        if matches!(*self.state.borrow(), State::Up) {
            return Ok(());
        }
        let arrival = Instant::now();
        let is_settled = |state: &State| match state {
            State::Up => true,
            State::Unknown => false,
            State::Down { at, .. } => *at >= arrival,
        };
        self.demand.notify_one();
        let mut states = self.state.subscribe();
        let _ = timeout(PATIENCE, states.wait_for(is_settled)).await;
        let State::Down { why, .. } = self.state.borrow().clone() else { return Ok(()) };
        // The client has not logged in, so it learns no detail.
        Err(Failure::new(why, Error::fatal(CANNOT_CONNECT_NOW, "the database cannot be reached")))
    }
}

/// Whether `ending` says that the database or the way to it is down, which holds for every login.
pub(super) fn is_outage(ending: &Ending) -> bool {
    ending.by != Party::Client
        && matches!(
            ending.reason,
            Reason::ConnectionRefused
                | Reason::ConnectionTimeout
                | Reason::Unreachable
                | Reason::DnsError
                | Reason::DnsTimeout
                | Reason::HandshakeTimeout
                | Reason::Reset
                | Reason::RelayError
                | Reason::UnknownNode
                | Reason::NodeDown
                | Reason::TrunkLost
        )
}
