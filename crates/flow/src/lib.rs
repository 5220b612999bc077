//! The path that every flow takes.
//!
//! A service opens a [`Permit`] for each flow, and admits it against its limits. A pump
//! ([`pump_stream`] or [`pump_datagrams`]) then moves data between two [`End`]s, with every buffer
//! charged to the node's [`Budget`]. Dropping the permit emits the flow's record.

mod admission;
mod attribution;
mod budget;
mod capability;
mod channel;
mod datagram_queue;
mod datagrams;
pub mod descriptors;
mod direction;
mod end;
mod flow;
mod idle;
mod io_error;
mod permit;
pub mod proto;
mod pump;
mod quota;
mod reclaim;
mod registry;
mod service;
mod shedding;
mod socket;
mod stream;
#[cfg(test)]
mod testing;
mod throttle;

pub use attribution::Attribution;
pub use budget::{Budget, Charge};
pub use capability::{CloseNotify, EarlyData, FileRange, FileSource, Sendfile, Trailers, Transit};
pub use channel::{Channel, DatagramChannel, DropReport, StreamChannel, StreamRead, StreamWrite};
pub use datagram_queue::DatagramQueue;
pub use datagrams::with_header;
pub use end::{Datagrams, End, Stream};
pub use flow::FlowHandle;
pub use io_error::close_reason_for;
pub use permit::{Permit, UploadMeter};
pub use pump::{FastPath, OnConnected, PumpOptions, poll_yield, pump_datagrams, pump_stream};
pub use quota::UserQuota;
pub use reclaim::reclaim_memory;
pub use registry::FlowRegistry;
pub use service::{DrainGuard, FlowStats, ServiceState};
pub use socket::{Socket, poll_batch};
pub use stream::StreamIo;
