//! The codecs of HTTP and its extensions, with no I/O and no clock.

pub mod capsule;
pub mod connect_ip;
pub mod credentials;
pub mod grpc;
pub mod h1;
pub mod h3;
pub mod location;
pub mod masque;
pub mod proxy_status;
pub mod tlv;

/// The most that the head of an HTTP message may take, in any version.
pub const MAX_HEAD: usize = 32 << 10;
