//! The path that every flow takes: admission, ends, pumps, the memory budget, and the permit that
//! turns into its record.

mod account;
mod admission;
mod budget;
mod datagrams;
pub mod descriptors;
mod end;
mod fault;
mod idle;
mod inbox;
mod owner;
mod permit;
pub mod proto;
mod pump;
mod quota;
mod shedding;
mod socket;
mod stream;
mod throttle;

pub use account::{DrainGuard, FlowRegistry, FlowStats, ServiceState};
pub use budget::{Budget, Charge};
pub use datagrams::with_header;
pub use end::{
    Channel, DatagramChannel, Datagrams, DropReport, End, FileRange, Stream, StreamChannel,
};
pub use fault::close_reason_for;
pub use inbox::DatagramQueue;
pub use owner::{Attribution, FlowHandle};
pub use permit::Permit;
pub use pump::{OnConnected, PumpOptions, poll_yield, pump_datagrams, pump_stream};
pub use quota::UserQuota;
pub use socket::{Socket, poll_batch};
pub use stream::StreamIo;
