//! Receiving with `recvmmsg`. Each slot fits the largest possible message, so none is truncated.

use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use socket2::Socket;

use super::UdpAddresses;
use super::cmsg::CmsgBuffer;

const SLOTS: usize = 32;
/// A slot is larger than any datagram or coalesced message. The extra cache line keeps the starts
/// of the slots in different cache sets.
const SLOT_SIZE: usize = (64 << 10) + 64;

/// The buffers for one call, which all sockets of a thread should share. Pages that no datagram has
/// reached take no memory.
pub struct RecvBatch {
    /// The headers are built once, since most calls use few of them. They point into the other
    /// vectors, which are never resized and which only the kernel writes to.
    headers: Vec<libc::mmsghdr>,
    _buffers: Vec<libc::iovec>,
    data: Vec<u8>,
    addresses: Vec<libc::sockaddr_in6>,
    controls: Vec<CmsgBuffer>,
    count: usize,
}

// SAFETY: the pointers lead only to memory that the batch owns.
unsafe impl Send for RecvBatch {}
// SAFETY: nothing is written through the pointers without a mutable reference to the batch.
unsafe impl Sync for RecvBatch {}

/// One or more datagrams from one sender.
#[derive(Debug, Clone, Copy)]
pub struct RecvMessage<'a> {
    pub addresses: UdpAddresses,
    pub data: &'a [u8],
    /// The size of each datagram but the last, which may be shorter. It is never zero.
    pub segment_size: usize,
}

impl Default for RecvBatch {
    fn default() -> Self {
        let mut data = vec![0; SLOTS * SLOT_SIZE];
        // SAFETY: a socket address is plain integers, for which zero is valid.
        let mut addresses: Vec<libc::sockaddr_in6> = vec![unsafe { mem::zeroed() }; SLOTS];
        let mut controls = vec![CmsgBuffer::EMPTY; SLOTS];
        let buffer = |slot: &mut [u8]| libc::iovec {
            iov_base: slot.as_mut_ptr().cast(),
            iov_len: slot.len(),
        };
        let mut buffers: Vec<_> = data.chunks_mut(SLOT_SIZE).map(buffer).collect();
        // SAFETY: a header is integers and raw pointers, for which zero is valid.
        let mut headers: Vec<libc::mmsghdr> = vec![unsafe { mem::zeroed() }; SLOTS];
        let slots = buffers.iter_mut().zip(&mut addresses).zip(&mut controls);
        for (header, ((buffer, address), control)) in headers.iter_mut().zip(slots) {
            let header = &mut header.msg_hdr;
            header.msg_iov = buffer;
            header.msg_iovlen = 1;
            header.msg_name = ptr::from_mut(address).cast();
            header.msg_control = control.bytes.as_mut_ptr().cast();
            reset_lengths(header);
        }
        Self { headers, _buffers: buffers, data, addresses, controls, count: 0 }
    }
}

impl RecvBatch {
    /// Replaces the batch with what `socket` has queued.
    pub fn receive(&mut self, socket: &Socket) -> io::Result<()> {
        let used = mem::take(&mut self.count);
        self.headers[..used].iter_mut().for_each(|header| reset_lengths(&mut header.msg_hdr));
        let fd = socket.as_raw_fd();
        let flags = libc::MSG_WAITFORONE;
        // SAFETY: each header points at buffers of the lengths that it states, which the batch owns
        // and which nothing else uses during the call.
        let count = unsafe {
            libc::recvmmsg(fd, self.headers.as_mut_ptr(), SLOTS as _, flags as _, ptr::null_mut())
        };
        self.count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        Ok(())
    }

    /// Whether every slot was used, so that the socket may have more.
    pub fn is_full(&self) -> bool {
        self.count == SLOTS
    }

    /// Whether no other message of the batch comes from the port of the one at `index`.
    pub fn has_unique_port(&self, index: usize) -> bool {
        let port = self.addresses[index].sin6_port;
        self.addresses[..self.count].iter().filter(|other| other.sin6_port == port).count() == 1
    }

    pub fn messages(&self) -> impl Iterator<Item = RecvMessage<'_>> {
        (0..self.count).map(|slot| {
            let header = &self.headers[slot];
            let control =
                CmsgBuffer { length: header.msg_hdr.msg_controllen as _, ..self.controls[slot] };
            let length = header.msg_len as usize;
            RecvMessage {
                addresses: UdpAddresses {
                    remote: decode_address(&self.addresses[slot]),
                    local: control.local_ip(),
                },
                data: &self.data[slot * SLOT_SIZE..][..length],
                segment_size: control.segment_size().unwrap_or(length).max(1),
            }
        })
    }
}

impl<'a> RecvMessage<'a> {
    pub fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let empty_datagram = self.data.is_empty().then_some(self.data);
        self.data.chunks(self.segment_size).chain(empty_datagram)
    }
}

/// The kernel replaces these lengths with those of what it has received.
fn reset_lengths(header: &mut libc::msghdr) {
    header.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
    header.msg_controllen = CmsgBuffer::EMPTY.bytes.len() as _;
}

fn decode_address(address: &libc::sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(address.sin6_port);
    if i32::from(address.sin6_family) == libc::AF_INET {
        // A `sockaddr_in` has its address where a `sockaddr_in6` has its flow label.
        return (address.sin6_flowinfo.to_ne_bytes(), port).into();
    }
    SocketAddrV6::new(address.sin6_addr.s6_addr.into(), port, 0, address.sin6_scope_id).into()
}
