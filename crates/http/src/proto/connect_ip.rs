//! The capsules by which the ends of an IP tunnel agree on addresses and routes (RFC 9484 §4.7).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, WireWriter};
use farspan_model::{IpRange, IpRoutes};
use ipnet::IpNet;

const ADDRESS_ASSIGN: u64 = 1;
const ADDRESS_REQUEST: u64 = 2;
const ROUTE_ADVERTISEMENT: u64 = 3;

/// An assignment or an advertisement replaces the one before it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum IpCapsule {
    AddressAssign(Vec<AssignedAddress>),
    AddressRequest(Vec<AssignedAddress>),
    RouteAdvertisement(IpRoutes),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AssignedAddress {
    /// The ID is 0 in an assignment that answers no request.
    pub request_id: u64,
    pub prefix: IpNet,
}

impl AssignedAddress {
    /// In a request, this asks for any address of the family. In an assignment, it is a refusal.
    pub fn unspecified(request_id: u64, is_ipv4: bool) -> Self {
        let ip: IpAddr =
            if is_ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        Self { request_id, prefix: ip.into() }
    }

    pub fn is_unspecified(&self) -> bool {
        self.prefix.addr().is_unspecified()
    }
}

impl IpCapsule {
    /// Builds an ADDRESS_ASSIGN that lists all of `assigned`, and answers each of `requests`.
    pub fn assign(assigned: &[IpNet], requests: &[AssignedAddress]) -> Self {
        let answer = |request: &AssignedAddress| {
            let is_ipv4 = request.prefix.addr().is_ipv4();
            let granted = assigned.iter().find(|&prefix| {
                prefix.addr().is_ipv4() == is_ipv4
                    && (request.is_unspecified() || request.prefix.contains(prefix))
            });
            match granted {
                Some(&prefix) => AssignedAddress { prefix, ..*request },
                None => AssignedAddress::unspecified(request.request_id, is_ipv4),
            }
        };
        let mut addresses: Vec<_> = requests.iter().map(answer).collect();
        for &prefix in assigned {
            if addresses[..requests.len()].iter().all(|answer| answer.prefix != prefix) {
                addresses.push(AssignedAddress { request_id: 0, prefix });
            }
        }
        Self::AddressAssign(addresses)
    }

    pub(crate) fn is_kind(kind: u64) -> bool {
        (ADDRESS_ASSIGN..=ROUTE_ADVERTISEMENT).contains(&kind)
    }

    /// Appends the whole capsule.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let kind = match self {
            Self::AddressAssign(_) => ADDRESS_ASSIGN,
            Self::AddressRequest(_) => ADDRESS_REQUEST,
            Self::RouteAdvertisement(_) => ROUTE_ADVERTISEMENT,
        };
        WireWriter(out).frame(kind, 0, |out| match self {
            Self::AddressAssign(addresses) | Self::AddressRequest(addresses) => {
                for AssignedAddress { request_id, prefix } in addresses {
                    put_ips(out.varint(*request_id), &[prefix.addr()]);
                    out.array(&[prefix.prefix_len()]);
                }
            }
            Self::RouteAdvertisement(routes) => {
                for range in routes.ranges() {
                    put_ips(out, &[range.first, range.last]);
                    out.array(&[range.protocol]);
                }
            }
        });
    }

    pub(crate) fn decode(kind: u64, value: Bytes) -> Result<Self, Malformed> {
        match kind {
            ADDRESS_ASSIGN => read_all(value, read_address).map(Self::AddressAssign),
            ADDRESS_REQUEST => {
                let requests = read_all(value, read_address)?;
                if requests.is_empty() || requests.iter().any(|request| request.request_id == 0) {
                    return Err(Malformed("a request lacks an address or its ID"));
                }
                Ok(Self::AddressRequest(requests))
            }
            _ => IpRoutes::new(read_all(value, read_range)?)
                .map(Self::RouteAdvertisement)
                .ok_or(Malformed("routes are out of order, or overlap")),
        }
    }
}

fn read_all<T>(
    value: Bytes,
    item: fn(&mut WireReader) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let mut fields = WireReader(value);
    std::iter::from_fn(|| (!fields.0.is_empty()).then(|| item(&mut fields))).collect()
}

fn read_address(fields: &mut WireReader) -> Result<AssignedAddress, Malformed> {
    let request_id = fields.varint()?;
    let [version] = fields.array()?;
    let ip = read_ip(fields, version)?;
    let [length] = fields.array()?;
    match IpNet::new(ip, length) {
        Ok(prefix) if prefix == prefix.trunc() => Ok(AssignedAddress { request_id, prefix }),
        _ => Err(Malformed("an address does not suit its prefix length")),
    }
}

fn read_range(fields: &mut WireReader) -> Result<IpRange, Malformed> {
    let [version] = fields.array()?;
    let first = read_ip(fields, version)?;
    let last = read_ip(fields, version)?;
    let [protocol] = fields.array()?;
    Ok(IpRange { first, last, protocol })
}

fn read_ip(fields: &mut WireReader, version: u8) -> Result<IpAddr, Malformed> {
    match version {
        4 => fields.array::<4>().map(IpAddr::from),
        6 => fields.array::<16>().map(IpAddr::from),
        _ => Err(Malformed("an address is neither IPv4 nor IPv6")),
    }
}

/// Writes the IP version, which `ips` share, and then each address.
fn put_ips(out: &mut WireWriter<'_>, ips: &[IpAddr]) {
    out.array(&[if ips[0].is_ipv4() { 4 } else { 6 }]);
    for ip in ips {
        match ip {
            IpAddr::V4(ip) => out.array(&ip.octets()),
            IpAddr::V6(ip) => out.array(&ip.octets()),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::capsule::{Capsule, CapsuleDecoder};
    use crate::proto::masque::MasqueKind;

    fn decode(capsule: &[u8]) -> Result<Option<Capsule>, Malformed> {
        CapsuleDecoder::new(MasqueKind::Ip).next(&mut Bytes::copy_from_slice(capsule))
    }

    #[test]
    fn every_request_is_answered_and_no_assigned_address_is_left_out() {
        let net = |text: &str| text.parse().unwrap();
        let address = |request_id, text| AssignedAddress { request_id, prefix: net(text) };
        let requests = [address(7, "0.0.0.0/24"), address(8, "fd00::9/128")];
        let assignment = IpCapsule::assign(&["10.0.0.2/32", "fd00::2/128"].map(net), &requests);
        let expected = [address(7, "10.0.0.2/32"), address(8, "::/128"), address(0, "fd00::2/128")];
        assert_eq!(assignment, IpCapsule::AddressAssign(expected.into()));
        let routes = IpRoutes::from_prefixes(["fd00::/8", "10.0.0.0/8"].map(net), 6);
        for capsule in [
            assignment,
            IpCapsule::AddressAssign(Vec::new()),
            IpCapsule::AddressRequest(vec![AssignedAddress::unspecified(1, true)]),
            IpCapsule::RouteAdvertisement(routes),
        ] {
            let mut bytes = Vec::new();
            capsule.encode(&mut bytes);
            assert_eq!(decode(&bytes), Ok(Some(Capsule::Control(capsule))));
        }
    }

    #[test]
    fn malformed_capsules_are_errors() {
        let range = |first, last| [4, 10, 0, 0, first, 10, 0, 0, last, 0];
        let routes = |all: &[[u8; 10]]| [&[3, 10 * all.len() as u8][..], &all.concat()].concat();
        assert!(decode(&routes(&[range(1, 2), range(3, 3)])).is_ok());
        for capsule in [
            routes(&[range(2, 1)]),
            routes(&[range(1, 2), range(2, 3)]),
            vec![2, 0],
            vec![2, 7, 0, 4, 0, 0, 0, 0, 32],
            vec![1, 7, 0, 5, 0, 0, 0, 0, 32],
            vec![1, 7, 0, 4, 0, 0, 0, 1, 24],
            vec![1, 7, 0, 4, 0, 0, 0, 0, 33],
            vec![1, 2, 0, 4],
            vec![3, 0x80, 2, 0, 0],
        ] {
            assert!(decode(&capsule).is_err(), "{capsule:?}");
        }
    }
}
