//! The path that every flow takes once it has a client and a target: ends, pumps, the memory
//! budget, and the permit that turns into its record.

mod budget;
mod end;
mod fault;
mod inbox;
mod permit;
mod pump;
mod socket;

pub use budget::{Budget, Charge};
pub use end::{DatagramChannel, Datagrams, End, FarEnd, Stream, StreamChannel};
pub use fault::ending_for;
pub use inbox::Inbox;
pub use permit::{Account, Ledger, Permit, Tally};
pub use pump::{carry_datagrams, carry_stream, give_way};
pub use socket::{Socket, poll_batch};
