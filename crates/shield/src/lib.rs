//! Keeps listed, banned and flooding clients out. The threads that carry flows see only a
//! [`ShieldHandle`], which checks a client against an immutable snapshot and takes samples. Lists,
//! detection, scoring, replication and XDP run on other threads, and a flow never waits for them.

mod anomaly;
mod ban_file;
mod bans;
mod config;
mod detector;
mod handle;
mod lifecycle;
mod lists;
pub mod proto;
mod replication;
mod rule;
mod rule_table;
mod snapshot;
mod status;
mod xdp;

pub use bans::parse_ban;
pub use config::ShieldConfig;
pub use handle::ShieldHandle;
pub use lifecycle::{PreparedShield, Shield, ShieldContext, ShieldHandover};
pub use lists::ListStatus;
pub use rule::ShieldRule;
pub use snapshot::BlockReason;
pub use status::{Anomaly, ShieldStatus};
pub use xdp::{ProtectedPort, XdpLinkStore};
