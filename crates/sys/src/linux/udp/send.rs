//! Sending with `sendmmsg`. Neighbours of equal size go as one message for the kernel to segment.

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use socket2::{SockAddr, Socket};

use super::UdpAddresses;
use super::control::CmsgBuffer;

/// The kernel's `UDP_MAX_SEGMENTS`, on the oldest versions that segment.
pub const MAX_SEGMENTS: usize = 64;
/// The most that one message may hold, segmented or not, over IPv4.
const MAX_MESSAGE: usize = 65_507;
/// A segment must fit the path unfragmented. This fits a jumbo frame, and a narrower path
/// costs one call that fails.
const MAX_SEGMENT_SIZE: usize = 8972;
/// Messages in one system call.
const MESSAGES: usize = 16;

/// What became of a batch. Datagrams that are not counted here were dropped whole.
#[derive(Debug, Default)]
pub struct SendOutcome {
    pub datagrams: usize,
    pub bytes: usize,
    /// Of those that were dropped, the ones too large for the path.
    pub oversized: usize,
    /// Why the rest of the batch was given up, unless the socket was merely full.
    pub error: Option<io::Error>,
}

/// Sends `datagrams` in order, along `route` or else to the socket's peer. Never blocks.
pub fn send(socket: &Socket, route: Option<UdpAddresses>, mut datagrams: &[&[u8]]) -> SendOutcome {
    let mut sent = SendOutcome::default();
    let mut segmenting = true;
    while !datagrams.is_empty() {
        match send_messages(socket, route, datagrams, segmenting) {
            Ok(count) => {
                sent.datagrams += count;
                sent.bytes += datagrams[..count].iter().map(|data| data.len()).sum::<usize>();
                datagrams = &datagrams[count..];
            }
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::INTR) => {}
                Some(Errno::AGAIN | Errno::NOBUFS) => break,
                // The device cannot segment, or the path is narrower than a segment.
                Some(Errno::IO | Errno::INVAL | Errno::MSGSIZE) if segmenting => segmenting = false,
                Some(Errno::MSGSIZE) => {
                    sent.oversized += 1;
                    datagrams = &datagrams[1..];
                }
                _ => return SendOutcome { error: Some(error), ..sent },
            },
        }
    }
    sent
}

/// Makes one system call, and returns how many datagrams it took.
fn send_messages(
    socket: &Socket,
    route: Option<UdpAddresses>,
    datagrams: &[&[u8]],
    segmenting: bool,
) -> io::Result<usize> {
    // The plain calls have no header for the kernel to copy and check.
    match (datagrams, route) {
        ([lone], None) => return Ok(net::send(socket, lone, SendFlags::empty()).map(|_| 1)?),
        ([lone], Some(UdpAddresses { remote, local: None })) => {
            return Ok(net::sendto(socket, lone, SendFlags::empty(), &remote).map(|_| 1)?);
        }
        _ => {}
    }
    let address = route.map(|route| SockAddr::from(route.remote));
    let source = route.and_then(|route| route.local);
    let datagrams = &datagrams[..datagrams.len().min(MAX_SEGMENTS)];
    let mut buffers = [IoSlice::new(&[]); MAX_SEGMENTS];
    buffers.iter_mut().zip(datagrams).for_each(|(buffer, data)| *buffer = IoSlice::new(data));
    let mut controls = [CmsgBuffer::EMPTY; MESSAGES];
    // SAFETY: a header is integers and raw pointers, for which zero is valid.
    let mut headers: [libc::mmsghdr; MESSAGES] = unsafe { mem::zeroed() };
    let mut ends = [0; MESSAGES + 1];
    let mut messages = 0;
    for (header, control) in headers.iter_mut().zip(&mut controls) {
        let start = ends[messages];
        let Some(first) = datagrams.get(start) else { break };
        let count = if segmenting { run_length(&datagrams[start..]) } else { 1 };
        *control = CmsgBuffer::for_sending((count > 1).then_some(first.len() as u16), source);
        let header = &mut header.msg_hdr;
        header.msg_iov = buffers[start..].as_ptr().cast_mut().cast();
        header.msg_iovlen = count as _;
        header.msg_controllen = control.length as _;
        header.msg_control = control.bytes.as_mut_ptr().cast();
        if let Some(address) = &address {
            header.msg_name = address.as_ptr().cast_mut().cast();
            header.msg_namelen = address.len();
        }
        messages += 1;
        ends[messages] = start + count;
    }
    // SAFETY: the first `messages` headers point at buffers, controls and an address that outlive
    // the call and that the kernel only reads. An `IoSlice` has the layout of an `iovec`.
    let taken =
        unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), messages as _, 0) };
    usize::try_from(taken).map(|taken| ends[taken]).map_err(|_| io::Error::last_os_error())
}

/// How many datagrams at the front can share a message: all of one size, bar a shorter last one.
fn run_length(datagrams: &[&[u8]]) -> usize {
    let size = datagrams[0].len();
    if size == 0 || size > MAX_SEGMENT_SIZE {
        return 1;
    }
    let candidates = &datagrams[..datagrams.len().min(MAX_MESSAGE / size)];
    let equal = candidates.iter().take_while(|data| data.len() == size).count();
    let shorter = candidates.get(equal).is_some_and(|data| (1..size).contains(&data.len()));
    equal + usize::from(shorter)
}
