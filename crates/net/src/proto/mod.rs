//! The codecs of handshakes, and the choice among targets, with no I/O and no clock.

pub mod balance;
pub mod client_hello;
pub mod health;
pub mod proxy_protocol;
pub mod socks;
