//! The path that every flow takes: admission, ends, pumps, the memory budget, and the permit that
//! turns into its record.

mod account;
mod admission;
mod budget;
mod capability;
mod channel;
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
pub use capability::{CloseNotify, EarlyData, FileRange, FileSource, Sendfile, Trailers, Transit};
pub use channel::{Channel, DatagramChannel, DropReport, StreamChannel, StreamRead, StreamWrite};
pub use datagrams::with_header;
pub use end::{Datagrams, End, Stream};
pub use fault::close_reason_for;
pub use inbox::DatagramQueue;
pub use owner::{Attribution, FlowHandle};
pub use permit::Permit;
pub use pump::{OnConnected, PumpOptions, poll_yield, pump_datagrams, pump_stream};
pub use quota::UserQuota;
pub use socket::{Socket, poll_batch};
pub use stream::StreamIo;
