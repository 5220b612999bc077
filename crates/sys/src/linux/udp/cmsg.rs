//! The control messages that go with a UDP message: its segment size and its local address.
//! They are laid out as cmsg(3) says, and handled as plain bytes, which needs no `unsafe`.

use std::net::IpAddr;

/// A `cmsghdr` is a pointer-sized length, a level and a type. Its data is aligned to a pointer.
const WORD: usize = size_of::<usize>();
const HEADER: usize = WORD + 8;

/// A buffer with room for one segment size and one `in6_pktinfo`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct CmsgBuffer {
    pub bytes: [u8; 64],
    pub length: usize,
}

impl CmsgBuffer {
    pub const EMPTY: Self = Self { bytes: [0; 64], length: 0 };

    pub fn for_sending(segment: Option<u16>, source: Option<IpAddr>) -> Self {
        let mut control = Self::EMPTY;
        if let Some(segment) = segment {
            control.push(libc::SOL_UDP, libc::UDP_SEGMENT, &[&segment.to_ne_bytes()]);
        }
        let any_interface = &[0; 4];
        match source {
            Some(IpAddr::V4(ip)) => {
                let in_pktinfo: [&[u8]; 3] = [any_interface, &ip.octets(), &[0; 4]];
                control.push(libc::SOL_IP, libc::IP_PKTINFO, &in_pktinfo);
            }
            Some(IpAddr::V6(ip)) => {
                control.push(libc::SOL_IPV6, libc::IPV6_PKTINFO, &[&ip.octets(), any_interface]);
            }
            None => {}
        }
        control
    }

    /// Returns the size of each datagram, if the kernel has coalesced several.
    pub fn segment_size(&self) -> Option<usize> {
        let size = i32::from_ne_bytes(*self.find(libc::SOL_UDP, libc::UDP_GRO)?.first_chunk()?);
        usize::try_from(size).ok()
    }

    /// Returns the local address that a reply should come from.
    pub fn local_ip(&self) -> Option<IpAddr> {
        if let Some(info) = self.find(libc::SOL_IP, libc::IP_PKTINFO) {
            return Some((*info.get(4..)?.first_chunk::<4>()?).into());
        }
        Some((*self.find(libc::SOL_IPV6, libc::IPV6_PKTINFO)?.first_chunk::<16>()?).into())
    }

    fn push(&mut self, level: i32, kind: i32, fields: &[&[u8]]) {
        let length = HEADER + fields.iter().map(|field| field.len()).sum::<usize>();
        let header: [&[u8]; 3] = [&length.to_ne_bytes(), &level.to_ne_bytes(), &kind.to_ne_bytes()];
        for field in header.iter().chain(fields) {
            self.bytes[self.length..][..field.len()].copy_from_slice(field);
            self.length += field.len();
        }
        self.length = self.length.next_multiple_of(WORD);
    }

    fn find(&self, level: i32, kind: i32) -> Option<&[u8]> {
        let mut rest = self.bytes.get(..self.length)?;
        loop {
            let length = usize::from_ne_bytes(*rest.first_chunk()?);
            let data = rest.get(HEADER..length)?;
            if rest[WORD..WORD + 4] == level.to_ne_bytes()
                && rest[WORD + 4..HEADER] == kind.to_ne_bytes()
            {
                return Some(data);
            }
            rest = rest.get(length.next_multiple_of(WORD)..)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_address_is_found_behind_a_segment_size() {
        for source in ["192.0.2.1", "2001:db8::1"].map(|ip| ip.parse().ok()) {
            assert_eq!(CmsgBuffer::for_sending(Some(1200), source).local_ip(), source);
        }
        assert_eq!(CmsgBuffer::for_sending(Some(1200), None).local_ip(), None);
    }
}
