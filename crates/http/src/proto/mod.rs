//! The codecs of HTTP and its extensions, with no I/O and no clock.

pub mod capsule;
pub mod connect_ip;
pub mod credentials;
pub mod grpc;
pub mod h1;
pub mod h3;
pub mod host;
pub mod masque;
pub mod path;
pub mod proxy_status;
mod tlv;

/// The size limit of a message's head, in every version of HTTP.
pub const MAX_HEAD: usize = 32 << 10;

/// Parses an unsigned number. Unlike `str::parse`, HTTP's grammar has no leading `+`.
fn parse_decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}
