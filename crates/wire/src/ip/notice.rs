//! The capsules by which the ends of an IP tunnel agree on addresses and routes (RFC 9484 §4.7).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::Bytes;
use farspan_model::{Routes, Span};
use ipnet::IpNet;

use crate::Malformed;
use crate::fields::{Reader, Writer};

const ADDRESS_ASSIGN: u64 = 1;
const ADDRESS_REQUEST: u64 = 2;
const ROUTE_ADVERTISEMENT: u64 = 3;

/// An assignment or an advertisement replaces the one before it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notice {
    Assign(Vec<Address>),
    Request(Vec<Address>),
    Advertise(Routes),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    /// Zero in an assignment that answers no request.
    pub request: u64,
    pub prefix: IpNet,
}

impl Address {
    /// In a request it asks for any of its family, and in an assignment it refuses.
    pub fn blank(request: u64, is_ipv4: bool) -> Self {
        let ip: IpAddr =
            if is_ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        Self { request, prefix: ip.into() }
    }

    pub fn is_blank(&self) -> bool {
        self.prefix.addr().is_unspecified()
    }
}

impl Notice {
    /// Assigns all of `held`, with an answer to each of `requests`.
    pub fn assign(held: &[IpNet], requests: &[Address]) -> Self {
        let answer = |asked: &Address| {
            let is_ipv4 = asked.prefix.addr().is_ipv4();
            let suits = |it: &&IpNet| {
                it.addr().is_ipv4() == is_ipv4 && (asked.is_blank() || asked.prefix.contains(*it))
            };
            held.iter().find(suits).map_or(Address::blank(asked.request, is_ipv4), |&prefix| {
                Address { prefix, ..*asked }
            })
        };
        let answers: Vec<_> = requests.iter().map(answer).collect();
        let unasked = held.iter().filter(|&&prefix| answers.iter().all(|it| it.prefix != prefix));
        Self::Assign(
            [
                &answers[..],
                &unasked.map(|&prefix| Address { request: 0, prefix }).collect::<Vec<_>>(),
            ]
            .concat(),
        )
    }

    pub(crate) fn is_kind(kind: u64) -> bool {
        (ADDRESS_ASSIGN..=ROUTE_ADVERTISEMENT).contains(&kind)
    }

    /// Appends the whole capsule.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let addresses = |out: &mut Writer<'_>, all: &[Address]| {
            for Address { request, prefix } in all {
                put_ips(out.number(*request), &[prefix.addr()]).array(&[prefix.prefix_len()]);
            }
        };
        match self {
            Self::Assign(all) => Writer(out).frame(ADDRESS_ASSIGN, 0, |out| addresses(out, all)),
            Self::Request(all) => Writer(out).frame(ADDRESS_REQUEST, 0, |out| addresses(out, all)),
            Self::Advertise(routes) => Writer(out).frame(ROUTE_ADVERTISEMENT, 0, |out| {
                for span in routes.spans() {
                    put_ips(out, &[span.first, span.last]).array(&[span.protocol]);
                }
            }),
        }
    }

    pub(crate) fn decode(kind: u64, value: Bytes) -> Result<Self, Malformed> {
        match kind {
            ADDRESS_ASSIGN => each(value, address).map(Self::Assign),
            ADDRESS_REQUEST => match each(value, address)? {
                all if all.is_empty() || all.iter().any(|it| it.request == 0) => {
                    Err(Malformed("a request lacks an address or its ID"))
                }
                all => Ok(Self::Request(all)),
            },
            _ => Routes::new(each(value, span)?)
                .map(Self::Advertise)
                .ok_or(Malformed("routes are out of order, or overlap")),
        }
    }
}

fn each<T>(
    value: Bytes,
    item: fn(&mut Reader) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let mut fields = Reader(value);
    std::iter::from_fn(|| (!fields.0.is_empty()).then(|| item(&mut fields))).collect()
}

fn address(fields: &mut Reader) -> Result<Address, Malformed> {
    let (request, [version]) = (fields.number()?, fields.array()?);
    let (ip, [length]) = (ip(fields, version)?, fields.array()?);
    let prefix = IpNet::new(ip, length).ok().filter(|it| *it == it.trunc());
    Ok(Address {
        request,
        prefix: prefix.ok_or(Malformed("an address does not suit its prefix length"))?,
    })
}

fn span(fields: &mut Reader) -> Result<Span, Malformed> {
    let [version] = fields.array()?;
    let (first, last, [protocol]) = (ip(fields, version)?, ip(fields, version)?, fields.array()?);
    Ok(Span { first, last, protocol })
}

fn ip(fields: &mut Reader, version: u8) -> Result<IpAddr, Malformed> {
    match version {
        4 => fields.array::<4>().map(IpAddr::from),
        6 => fields.array::<16>().map(IpAddr::from),
        _ => Err(Malformed("an address is neither IPv4 nor IPv6")),
    }
}

/// Their version, and then each.
fn put_ips<'a, 'b>(out: &'a mut Writer<'b>, ips: &[IpAddr]) -> &'a mut Writer<'b> {
    ips.iter().fold(out.array(&[if ips[0].is_ipv4() { 4 } else { 6 }]), |out, ip| match ip {
        IpAddr::V4(ip) => out.array(&ip.octets()),
        IpAddr::V6(ip) => out.array(&ip.octets()),
    })
}
