//! QUIC, for trunks and for HTTP/3. The library's sans-I/O core is driven directly, which lets an
//! [`QuicApplication`] be asked for data only when that can leave at once. Nothing then queues inside
//! QUIC, and every choice of what goes next is the application's.

pub mod connection;
pub mod controller;
mod listener;
pub mod port;
pub mod proto;
pub mod settings;
mod status;
mod worker_chain;

pub use connection::{ApplicationError, DriveContext, QuicApplication, QuicConnection};
pub use listener::{QuicAcceptor, QuicServer};
pub use port::dial_through;
pub use settings::{ClientTls, ServerTls};
pub use status::{Disconnect, PathStats, PeerInfo, SendStatus};
pub use worker_chain::WorkerChain;

/// The largest message.
pub const MAX_MESSAGE: usize = 65 << 10;
