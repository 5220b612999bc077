//! The mesh: the identity of nodes ([`trust`]), the paths between them, and the flows on those.
//!
//! A *trunk* joins two nodes directly, by one or more connections, and a *circuit* joins them through
//! transit nodes. Both are *paths*. Flows belong to a *session* between two workers, which outlives
//! any one path.
//!
//! ```text
//! pump ⇄ MeshChannel ⇄ Session ⇄ PeerPath ⇄ Transport (QUIC, TLS on a byte stream, or a circuit)
//! ```

mod circuit;
mod enrol;
mod gossip;
mod hole_punch;
mod link_state;
mod member;
mod mesh;
mod neighbours;
mod path;
mod peer;
pub mod proto;
mod renew;
mod session;
pub mod speedtest;
mod status;
pub mod transport;
pub mod trust;

pub use enrol::{JoinError, is_member, join, rejoin};
pub use link_state::stored_names;
pub use member::{MemberSetup, MeshMember};
pub use mesh::{Mesh, MeshSettings};
pub use neighbours::{MAX_UPLINKS, backoff};
pub use session::{IncomingFlow, MeshChannel};
pub use status::{HopStatus, NodeStatus, PathStatus, RouteStatus};
