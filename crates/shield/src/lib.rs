//! Keeps listed, banned and flooding clients out. The threads that carry flows see only a [`ShieldHandle`],
//! which reads an immutable snapshot and leaves samples. Lists, detection, scores, the mesh and XDP
//! all work elsewhere, and a flow waits for none of them.

mod anomaly;
mod ban_file;
mod bans;
mod book;
mod detector;
mod fingerprint;
mod guard;
mod handle;
mod lists;
pub mod proto;
mod report;
mod share;
mod shield;
mod xdp;

pub use bans::parse_ban;
pub use book::ShieldRule;
pub use guard::BlockReason;
pub use handle::ShieldHandle;
pub use lists::ListStatus;
pub use report::{Anomaly, ShieldStatus};
pub use shield::{PreparedShield, Shield, ShieldContext, ShieldHandover};
pub use xdp::{ProtectedPort, XdpLinkStore};
