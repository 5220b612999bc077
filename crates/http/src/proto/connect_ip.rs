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
    /// Zero in an assignment that answers no request.
    pub request_id: u64,
    pub prefix: IpNet,
}

impl AssignedAddress {
    /// In a request it asks for any of its family, and in an assignment it refuses.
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
    /// Assigns all of `held`, with an answer to each of `requests`.
    pub fn assign(held: &[IpNet], requests: &[AssignedAddress]) -> Self {
        let answer = |asked: &AssignedAddress| {
            let is_ipv4 = asked.prefix.addr().is_ipv4();
            let suits = |it: &&IpNet| {
                it.addr().is_ipv4() == is_ipv4
                    && (asked.is_unspecified() || asked.prefix.contains(*it))
            };
            held.iter()
                .find(suits)
                .map_or(AssignedAddress::unspecified(asked.request_id, is_ipv4), |&prefix| {
                    AssignedAddress { prefix, ..*asked }
                })
        };
        let answers: Vec<_> = requests.iter().map(answer).collect();
        let unasked = held.iter().filter(|&&prefix| answers.iter().all(|it| it.prefix != prefix));
        Self::AddressAssign(
            [
                &answers[..],
                &unasked
                    .map(|&prefix| AssignedAddress { request_id: 0, prefix })
                    .collect::<Vec<_>>(),
            ]
            .concat(),
        )
    }

    pub(crate) fn is_kind(kind: u64) -> bool {
        (ADDRESS_ASSIGN..=ROUTE_ADVERTISEMENT).contains(&kind)
    }

    /// Appends the whole capsule.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let addresses = |out: &mut WireWriter<'_>, all: &[AssignedAddress]| {
            for AssignedAddress { request_id, prefix } in all {
                put_ips(out.varint(*request_id), &[prefix.addr()]).array(&[prefix.prefix_len()]);
            }
        };
        match self {
            Self::AddressAssign(all) => {
                WireWriter(out).frame(ADDRESS_ASSIGN, 0, |out| addresses(out, all))
            }
            Self::AddressRequest(all) => {
                WireWriter(out).frame(ADDRESS_REQUEST, 0, |out| addresses(out, all))
            }
            Self::RouteAdvertisement(routes) => {
                WireWriter(out).frame(ROUTE_ADVERTISEMENT, 0, |out| {
                    for span in routes.ranges() {
                        put_ips(out, &[span.first, span.last]).array(&[span.protocol]);
                    }
                })
            }
        }
    }

    pub(crate) fn decode(kind: u64, value: Bytes) -> Result<Self, Malformed> {
        match kind {
            ADDRESS_ASSIGN => read_all(value, read_address).map(Self::AddressAssign),
            ADDRESS_REQUEST => match read_all(value, read_address)? {
                all if all.is_empty() || all.iter().any(|it| it.request_id == 0) => {
                    Err(Malformed("a request lacks an address or its ID"))
                }
                all => Ok(Self::AddressRequest(all)),
            },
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
    let prefix = IpNet::new(ip, length).ok().filter(|it| *it == it.trunc());
    Ok(AssignedAddress {
        request_id,
        prefix: prefix.ok_or(Malformed("an address does not suit its prefix length"))?,
    })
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

/// Their version, and then each.
fn put_ips<'a, 'b>(out: &'a mut WireWriter<'b>, ips: &[IpAddr]) -> &'a mut WireWriter<'b> {
    ips.iter().fold(out.array(&[if ips[0].is_ipv4() { 4 } else { 6 }]), |out, ip| match ip {
        IpAddr::V4(ip) => out.array(&ip.octets()),
        IpAddr::V6(ip) => out.array(&ip.octets()),
    })
}
