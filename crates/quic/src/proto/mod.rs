//! Congestion control, and the model of a link that tests it, with no I/O and no clock.

pub mod congestion;
pub mod large_packet;
pub mod link_model;
pub mod nat_probe;
pub mod receive_limit;

/// The header form bit in a packet's first byte (RFC 8999 §5).
pub(crate) const LONG_HEADER: u8 = 0x80;

/// Returns the packet from its destination connection ID on (RFC 8999 §5).
pub(crate) fn connection_id(packet: &[u8]) -> Option<&[u8]> {
    packet.get(if packet.first()? & LONG_HEADER == 0 { 1 } else { 6 }..)
}
