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
mod pump;
mod quota;
mod shedding;
mod socket;
mod stream;
mod throttle;

pub use account::{Account, Hold, Ledger, Tally};
pub use budget::{Budget, Charge};
pub use datagrams::with_header;
pub use end::{DatagramChannel, Datagrams, DropReport, End, Extent, FarEnd, Stream, StreamChannel};
pub use fault::ending_for;
pub use inbox::Inbox;
pub use owner::{Attribution, Owner};
pub use permit::Permit;
pub use pump::{OnReached, Terms, carry_datagrams, carry_stream, give_way};
pub use quota::Quota;
pub use socket::{Socket, poll_batch};
pub use stream::StreamIo;
