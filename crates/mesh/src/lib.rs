//! The mesh: who the nodes are ([`trust`]), the ways between them, and the flows on those.
//!
//! Flows belong to a session between two workers, which outlives any one way. A way is a trunk, or a
//! circuit through transit nodes.

mod circuit;
mod enrol;
mod link_state;
mod member;
mod neighbours;
mod path;
mod path_selection;
mod peer;
pub mod proto;
mod renew;
mod roll;
mod session;
pub mod speedtest;
pub mod transport;
mod trunk;
pub mod trust;

pub use enrol::{JoinError, is_member, join, rejoin};
pub use link_state::stored_names;
pub use member::{MemberSetup, MeshMember};
pub use neighbours::backoff;
pub use roll::{Mesh, MeshSettings, NodeStatus, RouteStatus};
pub use session::{IncomingFlow, MeshChannel};
