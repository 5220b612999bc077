//! Codecs with no I/O. `docs/trunk-protocol.md` describes the formats that are our own.
//!
//! Decoders take input from the network, so none of them panics, and each bounds what it
//! allocates. Those of our own formats skip what a later version may add: unknown frames, and
//! fields at the end of one.

pub mod acme;
pub mod capsule;
pub mod cookie;
pub mod credentials;
pub mod diag;
pub mod enrol;
pub mod feed;
mod fields;
pub mod filter;
pub mod forwarded;
pub mod framed;
pub mod gossip;
pub mod grpc;
pub mod hello;
pub mod http1;
pub mod http3;
pub mod hybrid;
pub mod ip;
pub mod location;
pub mod masque;
pub mod postgres;
pub mod preconditions;
pub mod probe;
pub mod proxy;
pub mod refusal;
pub mod requests;
pub mod socks;
mod tlv;
mod token;
pub mod trunk;

pub use fields::Malformed;
pub use token::Token;

/// The most that the head of an HTTP message may take, in any version.
pub const MAX_HEAD: usize = 32 << 10;

/// What a parser makes of the start of a stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Parsed<T> {
    Complete(T),
    /// Nothing can be said before there are this many bytes in all.
    Needs(usize),
}
