//! Sending with `sendmmsg`. Consecutive datagrams of one size go as one message, which the kernel
//! segments.

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use socket2::{SockAddr, Socket};

use super::UdpAddresses;
use super::cmsg::CmsgBuffer;

/// The kernel's `UDP_MAX_SEGMENTS`, on the oldest versions that segment.
pub const MAX_SEGMENTS: usize = 64;
/// The most that one message may hold, segmented or not, over IPv4.
const MAX_MESSAGE: usize = 65_507;
/// A segment must fit the path unfragmented. This size fits a jumbo frame, and a narrower path
/// costs one failed call.
const MAX_SEGMENT_SIZE: usize = 8972;
/// The most messages in one system call.
const MESSAGES: usize = 16;

/// The result of sending a batch. Datagrams that are not counted as sent were dropped whole.
#[derive(Debug, Default)]
pub struct SendOutcome {
    pub datagrams: usize,
    pub bytes: usize,
    /// How many of the dropped datagrams were too large for the path.
    pub oversized: usize,
    /// Why the rest of the batch was dropped, unless the socket was merely full.
    pub error: Option<io::Error>,
}

/// Sends `datagrams` in order, between `addresses` or else to the socket's peer. This never blocks.
pub fn send(
    socket: &Socket,
    addresses: Option<UdpAddresses>,
    mut datagrams: &[&[u8]],
) -> SendOutcome {
    let mut sent = SendOutcome::default();
    let mut use_gso = true;
    while !datagrams.is_empty() {
        match send_messages(socket, addresses, datagrams, use_gso) {
            Ok(count) => {
                sent.datagrams += count;
                sent.bytes += datagrams[..count].iter().map(|data| data.len()).sum::<usize>();
                datagrams = &datagrams[count..];
            }
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::INTR) => {}
                Some(Errno::AGAIN | Errno::NOBUFS) => break,
                // The device cannot segment, or the path is narrower than a segment.
                Some(Errno::IO | Errno::INVAL | Errno::MSGSIZE) if use_gso => use_gso = false,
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

/// Makes one system call, and returns how many datagrams the kernel took.
fn send_messages(
    socket: &Socket,
    addresses: Option<UdpAddresses>,
    datagrams: &[&[u8]],
    use_gso: bool,
) -> io::Result<usize> {
    // The plain calls have no header for the kernel to copy and check.
    match (datagrams, addresses) {
        ([only], None) => return Ok(net::send(socket, only, SendFlags::empty()).map(|_| 1)?),
        ([only], Some(UdpAddresses { remote, local: None })) => {
            return Ok(net::sendto(socket, only, SendFlags::empty(), &remote).map(|_| 1)?);
        }
        _ => {}
    }
    let address = addresses.map(|addresses| SockAddr::from(addresses.remote));
    let source = addresses.and_then(|addresses| addresses.local);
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
        let count = if use_gso { run_length(&datagrams[start..]) } else { 1 };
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

/// Returns how many leading datagrams can share a message. All but the last must have one size.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_takes_equal_datagrams_and_one_shorter() {
        let data = [0; MAX_SEGMENT_SIZE + 1];
        for (sizes, expected) in [
            (&[5, 5, 3, 3][..], 3),
            (&[5, 5, 6], 2),
            (&[5, 0], 1),
            (&[0, 0], 1),
            (&[MAX_SEGMENT_SIZE + 1; 2], 1),
            (&[MAX_SEGMENT_SIZE; 9], 7),
        ] {
            let datagrams: Vec<_> = sizes.iter().map(|&size| &data[..size]).collect();
            assert_eq!(run_length(&datagrams), expected, "{sizes:?}");
        }
    }
}
