//! Keeps listed, banned and flooding clients out. The threads that carry flows see only a [`Sentry`],
//! which reads an immutable snapshot and leaves samples. Lists, detection, scores, the mesh and XDP
//! all work elsewhere, and a flow waits for none of them.

mod anomaly;
mod ban_file;
mod bans;
mod book;
mod detector;
mod fingerprint;
mod guard;
mod lists;
mod report;
mod sentry;
mod share;
mod shield;
mod xdp;

pub use bans::parse_ban;
pub use book::Rule;
pub use guard::Cause;
pub use lists::ListStatus;
pub use report::{Anomaly, Report};
pub use sentry::Sentry;
pub use shield::{Legacy, Prepared, Setup, Shield};
pub use xdp::{Entrance, Locker};
