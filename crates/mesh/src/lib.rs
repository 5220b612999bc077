//! The mesh: who the nodes are ([`trust`]), the ways between them, and the flows on those.
//!
//! Flows belong to a session between two workers, which outlives any one way. A way is a trunk, or a
//! circuit through transit nodes.

mod board;
mod circuit;
mod enrol;
mod member;
mod neighbours;
mod peer;
mod renew;
mod roll;
mod session;
pub mod speedtest;
mod steer;
mod trunk;
pub mod trust;
mod way;

pub use board::stored_names;
pub use enrol::{JoinError, is_member, join, rejoin};
pub use member::{Member, Setup};
pub use neighbours::backoff;
pub use roll::{Mesh, NodeStatus, RouteStatus, Settings};
pub use session::{Channel, Incoming};
