//! QUIC as a carrier of unordered messages and datagrams. This is the only module that names the
//! QUIC library.
//!
//! Each message travels on a stream of its own, so a lost packet holds up that message alone, and
//! no stream is long enough to reach the library's limit of 1,024 gaps. The library's sans-I/O core
//! is driven directly, which lets a [`Cargo`](crate::carrier::Cargo) be asked for data only when that can leave at once.
//! Nothing then queues inside QUIC, and every choice of what goes next is the cargo's.

mod connection;
mod controller;
mod lineage;
mod listener;
mod messages;
mod port;
mod settings;

pub use connection::Connection;
pub use lineage::Lineage;
pub(crate) use listener::listen;
pub(crate) use port::dial;
pub use settings::{ClientTls, ServerTls};

use crate::carrier::{Cargo, Closed, Loaded, MAX_MESSAGE, Parcel, Path, Peer, gate};
