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
    data: Box<[u8]>,
    addresses: [libc::sockaddr_in6; SLOTS],
    controls: [CmsgBuffer; SLOTS],
    lengths: [usize; SLOTS],
    count: usize,
}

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
        Self {
            data: vec![0; SLOTS * SLOT_SIZE].into(),
            // SAFETY: a socket address is plain integers, for which zero is valid.
            addresses: unsafe { mem::zeroed() },
            controls: [CmsgBuffer::EMPTY; SLOTS],
            lengths: [0; SLOTS],
            count: 0,
        }
    }
}

impl RecvBatch {
    /// Replaces the batch with what `socket` has queued.
    pub fn receive(&mut self, socket: &Socket) -> io::Result<()> {
        self.count = 0;
        // SAFETY: a header is integers and raw pointers, for which zero is valid.
        let mut headers: [libc::mmsghdr; SLOTS] = unsafe { mem::zeroed() };
        let mut buffers = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; SLOTS];
        let slots =
            self.data.chunks_mut(SLOT_SIZE).zip(&mut self.addresses).zip(&mut self.controls);
        for ((header, buffer), ((data, address), control)) in
            headers.iter_mut().zip(&mut buffers).zip(slots)
        {
            *buffer = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.len() };
            let header = &mut header.msg_hdr;
            header.msg_iov = buffer;
            header.msg_iovlen = 1;
            header.msg_namelen = size_of_val(address) as _;
            header.msg_name = ptr::from_mut(address).cast();
            header.msg_controllen = control.bytes.len() as _;
            header.msg_control = control.bytes.as_mut_ptr().cast();
        }
        let fd = socket.as_raw_fd();
        let flags = libc::MSG_WAITFORONE;
        // SAFETY: each header points at buffers of the lengths that it states, which outlive the
        // call and which nothing else uses during it.
        let count = unsafe {
            libc::recvmmsg(fd, headers.as_mut_ptr(), SLOTS as _, flags as _, ptr::null_mut())
        };
        self.count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        for (slot, header) in headers.iter().enumerate().take(self.count) {
            self.lengths[slot] = header.msg_len as usize;
            self.controls[slot].length = header.msg_hdr.msg_controllen as _;
        }
        Ok(())
    }

    /// Whether every slot was used, so that the socket may have more.
    pub fn is_full(&self) -> bool {
        self.count == SLOTS
    }

    pub fn messages(&self) -> impl Iterator<Item = RecvMessage<'_>> {
        (0..self.count).map(|slot| {
            let control = &self.controls[slot];
            let length = self.lengths[slot];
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

fn decode_address(address: &libc::sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(address.sin6_port);
    if i32::from(address.sin6_family) == libc::AF_INET {
        // A `sockaddr_in` has its address where a `sockaddr_in6` has its flow label.
        return (address.sin6_flowinfo.to_ne_bytes(), port).into();
    }
    SocketAddrV6::new(address.sin6_addr.s6_addr.into(), port, 0, address.sin6_scope_id).into()
}
