//! QUIC, for trunks and for HTTP/3. The library's sans-I/O core is driven directly, which lets an
//! [`Application`] be asked for data only when that can leave at once. Nothing then queues inside
//! QUIC, and every choice of what goes next is the application's.

mod connection;
mod controller;
mod courier;
mod lineage;
mod listener;
mod messages;
mod port;
mod settings;

pub(crate) use connection::{Application, Connection, Fault, Turn};
pub use courier::Courier;
pub use lineage::Lineage;
pub(crate) use listener::{Listener, Usher};
pub(crate) use port::dial_through;
pub use settings::{ClientTls, ServerTls};
