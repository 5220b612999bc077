//! Requests over netlink(7). The kernel answers during the call that sends, so a read never waits.

use std::io::{self, Read};
use std::net::IpAddr;

use socket2::{Socket, Type};

/// From linux/sock_diag.h.
pub(crate) const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of an `nlmsghdr`.
const HEADER_LEN: usize = 16;
/// Only this much of a reply is read. An error goes on to quote the request, which is of no use.
const REPLY_LEN: usize = 512;

pub(crate) struct Netlink(Socket);

/// The body of a reply, padded with zeros.
pub(crate) type NetlinkReply = [u8; REPLY_LEN - HEADER_LEN];

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Self> {
        Socket::new(libc::AF_NETLINK.into(), Type::DGRAM.nonblocking(), Some(protocol.into()))
            .map(Self)
    }

    /// Sends a request and returns its reply. One that has no reply must set `NLM_F_ACK` in
    /// `flags`.
    pub fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<NetlinkReply> {
        self.send(kind, flags, body)?;
        let mut reply = [0; REPLY_LEN];
        let _length = (&self.0).read(&mut reply)?;
        let body: NetlinkReply = std::array::from_fn(|at| reply[HEADER_LEN + at]);
        match i32::from_ne_bytes([body[0], body[1], body[2], body[3]]) {
            error @ ..0 if reply[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() => {
                Err(io::Error::from_raw_os_error(-error))
            }
            _ => Ok(body),
        }
    }

    /// Requests a dump, and passes each datagram to `on_datagram` until that returns false.
    pub fn dump(
        &self,
        kind: u16,
        body: &[u8],
        mut on_datagram: impl FnMut(&[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        self.send(kind, libc::NLM_F_DUMP, body)?;
        // The kernel's datagrams are at most half this size.
        let mut datagram = vec![0; 64 << 10];
        loop {
            let length = (&self.0).read(&mut datagram)?;
            if !on_datagram(&datagram[..length])? {
                return Ok(());
            }
        }
    }

    fn send(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        let length = (HEADER_LEN + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        let sequence_and_port = [0; 8];
        let message = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &sequence_and_port,
            body,
        ];
        self.0.send(&message.concat()).map(drop)
    }
}

/// Encodes an `nlattr`, with its padding.
pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut attribute =
        [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    attribute
}

pub(crate) fn address_attribute(kind: u16, ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => attribute(kind, &ip.octets()),
        IpAddr::V6(ip) => attribute(kind, &ip.octets()),
    }
}

/// Returns the address family of `ip`, as a netlink header has it.
pub(crate) fn family(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

/// Returns the kinds of the attributes in `bytes`, up to the zeros that pad a reply.
pub(crate) fn attribute_kinds(mut bytes: &[u8]) -> impl Iterator<Item = u16> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = Some(usize::from(u16::from_ne_bytes([a, b]))).filter(|&length| length >= 4)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(u16::from_ne_bytes([c, d]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_padded_and_read_back_up_to_the_zeros() {
        let bytes = [attribute(7, b"odd"), address_attribute(9, [10, 0, 0, 1].into()), vec![0; 8]];
        assert_eq!(bytes[0].len(), 8);
        assert!(attribute_kinds(&bytes.concat()).eq([7, 9]));
    }
}
