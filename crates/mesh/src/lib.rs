//! The mesh: who the nodes are ([`trust`]), the trunks between them, and the flows on those.

mod enrol;
mod peers;
mod session;
mod trunk;
pub mod trust;

pub use enrol::{JoinError, join};
pub use peers::{Mesh, NodeStatus};
pub use session::{Channel, Handler, Handlers, Incoming};
pub use trunk::{backoff, start_trunks};
