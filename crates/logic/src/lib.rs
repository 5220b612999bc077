//! State machines with no I/O and no clock. Time is an argument, so a test of an hour takes
//! no wait.

pub mod anomaly;
pub mod balance;
pub mod congestion;
pub mod fairness;
pub mod flight;
pub mod flood;
pub mod fragments;
pub mod health;
pub mod lanes;
pub mod leases;
pub mod limits;
pub mod link;
pub mod memory;
pub mod postgres;
pub mod prefixes;
pub mod pulse;
pub mod ration;
pub mod routing;
pub mod sampling;
pub mod seen;
pub mod sojourn;
pub mod stream;

/// Where a test's virtual clock starts.
#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "an `Instant` has no other constructor")]
fn epoch() -> std::time::Instant {
    std::time::Instant::now()
}
