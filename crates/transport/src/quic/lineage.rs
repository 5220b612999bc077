//! Workers of one node that share its mesh port. QUIC state cannot be handed over, so each
//! connection ID carries its worker's tag. The newest worker reads the port, and passes what has
//! an older one's tag to that one's inlet while it drains.

use std::io::IoSlice;
use std::os::unix::net::UnixDatagram;

use farspan_sys::udp::{Message, Route};
use farspan_wire::trunk::Generation;

/// How far a successor's number may be ahead, since each failed upgrade uses one up.
const SUCCESSORS: u64 = 64;

/// This worker's place among the others.
pub struct Lineage {
    pub generation: Generation,
    /// Where a later worker will pass this one's packets.
    pub inlet: Option<UnixDatagram>,
    /// The inlets of those that are draining, by their generations' numbers.
    pub elders: Vec<(u64, UnixDatagram)>,
}

impl Lineage {
    /// The only worker of a new run.
    pub fn first() -> Self {
        Self {
            generation: Generation { run: fastrand::u64(..), number: 0 },
            inlet: None,
            elders: Vec::new(),
        }
    }

    /// Bytes 1 and 2 of each connection ID of this worker.
    pub(super) fn tag(&self) -> [u8; 2] {
        self.tag_of(self.generation.number)
    }

    /// Returns whether `message` is another worker's, and has been dealt with. Packets that the
    /// kernel has coalesced are from one socket, and a node dials each trunk from its own.
    pub(super) fn divert(&self, message: Message<'_>) -> bool {
        let Some(tag) = connection_id(message.data).and_then(|id| id.get(1..3)) else {
            return false;
        };
        // For a moment both read the port. This one must not reset its successor's connections.
        if (1..=SUCCESSORS).any(|step| tag == self.tag_of(self.generation.number + step)) {
            return message.data[0] & 0x80 == 0;
        }
        let Some((_, inlet)) = self.elders.iter().find(|(number, _)| tag == self.tag_of(*number))
        else {
            return false;
        };
        let Route { remote, local } = message.route;
        let local = local.map(|ip| ip.to_string()).unwrap_or_default();
        let header = format!("{remote} {local} {}\n", message.segment);
        match farspan_sys::tcp::write_vectored(
            inlet,
            &[header.as_bytes(), message.data].map(IoSlice::new),
        ) {
            Ok(_) => true,
            // A full inlet loses the packet. Once that worker has gone, this one answers with a reset.
            Err(error) => error.kind() == std::io::ErrorKind::WouldBlock,
        }
    }

    fn tag_of(&self, number: u64) -> [u8; 2] {
        (self.generation.run.wrapping_add(number) as u16).to_be_bytes()
    }
}

/// Reads what [`Lineage::divert`] wrote.
pub(super) fn unwrap(passed: &[u8]) -> Option<Message<'_>> {
    let (header, data) = passed.split_at(passed.iter().position(|&byte| byte == b'\n')?);
    let mut fields = str::from_utf8(header).ok()?.split(' ');
    let route = Route { remote: fields.next()?.parse().ok()?, local: fields.next()?.parse().ok() };
    Some(Message {
        route,
        data: &data[1..],
        segment: fields.next()?.parse().ok().filter(|&size| size > 0)?,
    })
}

/// The packet from its destination ID on (RFC 8999 §5).
pub(super) fn connection_id(packet: &[u8]) -> Option<&[u8]> {
    packet.get(if packet.first()? & 0x80 == 0 { 1 } else { 6 }..)
}
