//! IP tunnels (RFC 9484), which end at a TUN device.

pub mod proto;
pub mod tun;
