//! QUIC packets of jumbo size on a path of ordinary size, each sent as six UDP datagrams.
//!
//! Half of QUIC's cost is for each packet, whatever its size, while the kernel moves a batch of
//! datagrams almost as cheaply as one. A lost fragment loses its whole packet, so this suits only a
//! connection that is used while its path loses next to nothing. Only two farspan nodes speak it.
//!
//! A fragment has the long header of RFC 8999, with a version of our own and the start of the
//! packet's connection ID. Steering to sockets and workers therefore treats it like its packet.

use std::collections::VecDeque;
use std::net::SocketAddr;

use bytes::BytesMut;

/// The UDP payload of a full fragment, which fits an MTU of 1,500 with IPv6.
pub const FRAGMENT_SIZE: u16 = 1452;
/// The size of a large packet, which exactly fills its fragments.
pub const PACKET_SIZE: u16 = 6 * PAYLOAD as u16;
/// The version in a fragment's header. A client also puts it into its first connection ID, after
/// the bytes that steer, to ask for large packets.
pub const MARKER: [u8; 4] = *b"fsp1";
/// The bytes of a connection ID that name a socket and a worker.
pub const STEERING_SIZE: usize = 3;

const PREFIX: [u8; 6] = [0xc0, MARKER[0], MARKER[1], MARKER[2], MARKER[3], STEERING_SIZE as u8];
/// After the prefix come the steering bytes, the packet's number, and the fragment's position.
const HEADER: usize = PREFIX.len() + STEERING_SIZE + 3;
const PAYLOAD: usize = FRAGMENT_SIZE as usize - HEADER;
/// This bit of the position marks a packet's last fragment.
const LAST: u8 = 0x80;
/// The most senders whose packets are reassembled at once on one socket.
const MAX_PARTIAL: usize = 16;

#[derive(Default)]
pub struct Fragmenter {
    next_packet: u16,
}

/// Fragments must come in order. A path that reorders them shows loss, and gets small packets.
#[derive(Default)]
pub struct Reassembler(VecDeque<PartialPacket>);

struct PartialPacket {
    from: SocketAddr,
    number: [u8; 2],
    data: BytesMut,
}

pub fn is_fragment(datagram: &[u8]) -> bool {
    datagram.starts_with(&PREFIX)
}

impl Fragmenter {
    /// Appends the fragments of `packet` to `out`. All but the last have [`FRAGMENT_SIZE`] bytes.
    pub fn split(&mut self, packet: &[u8], out: &mut Vec<u8>) {
        let id = super::connection_id(packet).and_then(<[u8]>::first_chunk::<STEERING_SIZE>);
        let Some(steering) = id else { return };
        self.next_packet = self.next_packet.wrapping_add(1);
        let count = packet.len().div_ceil(PAYLOAD);
        for (index, payload) in packet.chunks(PAYLOAD).enumerate() {
            out.extend(PREFIX);
            out.extend(steering);
            out.extend(self.next_packet.to_be_bytes());
            out.push(index as u8 | if index + 1 == count { LAST } else { 0 });
            out.extend_from_slice(payload);
        }
    }
}

impl Reassembler {
    /// Returns the packet that `fragment` completes. QUIC authenticates it like any other.
    pub fn insert(&mut self, from: SocketAddr, fragment: &[u8]) -> Option<BytesMut> {
        let (&[.., high, low, position], payload) = fragment.split_first_chunk::<HEADER>()?;
        let number = [high, low];
        let offset = usize::from(position & !LAST) * PAYLOAD;
        let known = self.0.iter().position(|partial| partial.from == from);
        let mut partial = match known.and_then(|index| self.0.remove(index)) {
            _ if offset + payload.len() > PACKET_SIZE.into() => return None,
            _ if offset == 0 => {
                let size = if position == LAST { payload.len() } else { PACKET_SIZE.into() };
                PartialPacket { from, number, data: BytesMut::with_capacity(size) }
            }
            Some(partial) if partial.number == number && partial.data.len() == offset => partial,
            _ => return None,
        };
        partial.data.extend_from_slice(payload);
        if position & LAST != 0 {
            return Some(partial.data);
        }
        self.0.truncate(MAX_PARTIAL - 1);
        self.0.push_front(partial);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_of_two_senders_arrive_whole_unless_a_fragment_is_lost() {
        let mut rng = fastrand::Rng::with_seed(1);
        let senders = ["192.0.2.1:1", "192.0.2.1:2"].map(|text| text.parse().unwrap());
        let mut fragmenters = [Fragmenter::default(), Fragmenter::default()];
        let mut reassembler = Reassembler::default();
        for _ in 0..2000 {
            let packets = [(); 2].map(|()| {
                let size = rng.choice([20, 1440, 1441, 5000, PACKET_SIZE.into()]).unwrap();
                std::iter::repeat_with(|| rng.u8(..)).take(size).collect::<Vec<_>>()
            });
            let mut wires = [Vec::new(), Vec::new()];
            (0..2).for_each(|end| fragmenters[end].split(&packets[end], &mut wires[end]));
            let mut is_whole = [true; 2];
            let mut arrived = [None, None];
            for (index, end) in (0..6).flat_map(|index| [(index, 0), (index, 1)]) {
                let Some(fragment) = wires[end].chunks(FRAGMENT_SIZE.into()).nth(index) else {
                    continue;
                };
                assert!(is_fragment(fragment));
                let steering = |packet| super::super::connection_id(packet).unwrap()[..3].to_vec();
                assert_eq!(steering(fragment), steering(&packets[end]));
                match rng.u8(..10) {
                    0 => is_whole[end] = false,
                    _ => arrived[end] = reassembler.insert(senders[end], fragment),
                }
            }
            for end in 0..2 {
                assert_eq!(arrived[end].as_deref(), is_whole[end].then_some(&packets[end][..]));
            }
        }
    }

    #[test]
    fn unfinished_packets_take_bounded_memory() {
        let mut wire = Vec::new();
        Fragmenter::default().split(&[0; 5000], &mut wire);
        let mut reassembler = Reassembler::default();
        for port in 0..1000 {
            assert_eq!(reassembler.insert(([192, 0, 2, 1], port).into(), &wire[..1452]), None);
        }
        assert_eq!(reassembler.0.len(), MAX_PARTIAL);
    }
}
