//! One netlink(7) request, and its reply. The kernel answers within the call that sends.

use std::io::{self, Read};

use socket2::{Socket, Type};

/// From linux/sock_diag.h.
pub(crate) const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// An `nlmsghdr`.
const HEADER_LEN: usize = 16;
/// The start of a reply. An error goes on to quote the request, which is of no use.
const REPLY_LEN: usize = 512;

pub(crate) struct Netlink(Socket);

/// Without its header, and padded with zeros.
pub(crate) type NetlinkReply = [u8; REPLY_LEN - HEADER_LEN];

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Self> {
        Socket::new(libc::AF_NETLINK.into(), Type::DGRAM.nonblocking(), Some(protocol.into()))
            .map(Self)
    }

    /// Unless `flags` ask for an acknowledgement, the request must have a reply.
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

    /// Hands `take` each datagram of a dump, for as long as it asks for more.
    pub fn dump(
        &self,
        kind: u16,
        body: &[u8],
        mut take: impl FnMut(&[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        self.send(kind, libc::NLM_F_DUMP, body)?;
        // The kernel puts at most half of this in one.
        let mut datagram = vec![0; 64 << 10];
        loop {
            let length = (&self.0).read(&mut datagram)?;
            if !take(&datagram[..length])? {
                return Ok(());
            }
        }
    }

    fn send(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        let length = (HEADER_LEN + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        self.0
            .send(
                &[
                    &length.to_ne_bytes()[..],
                    &kind.to_ne_bytes(),
                    &flags.to_ne_bytes(),
                    &[0; 8],
                    body,
                ]
                .concat(),
            )
            .map(drop)
    }
}

/// An `nlattr`, padded.
pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut out =
        [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    out.resize(out.len().next_multiple_of(4), 0);
    out
}

/// The kinds of the attributes in `bytes`, up to the zeros that pad a reply.
pub(crate) fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = u16> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = Some(usize::from(u16::from_ne_bytes([a, b]))).filter(|&it| it >= 4)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(u16::from_ne_bytes([c, d]))
    })
}
