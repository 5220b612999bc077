//! Codecs with no I/O. `docs/trunk-protocol.md` describes the formats.
//!
//! Decoders take input from the network, so none of them panics or allocates more than it was
//! given. Each skips what a later version may add: unknown frames, and fields at the end of one.

pub mod enrol;
mod fields;
mod token;
pub mod trunk;

pub use fields::Malformed;
pub use token::Token;
