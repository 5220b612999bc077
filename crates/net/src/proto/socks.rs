//! The messages of SOCKS5 (RFC 1928) and of its password authentication (RFC 1929). Each parser
//! also returns the number of bytes that it has used.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{Authority, Host};

pub const VERSION: u8 = 5;
pub const NO_AUTH: u8 = 0;
pub const PASSWORD: u8 = 2;
pub const NO_ACCEPTABLE_METHOD: u8 = 0xff;
/// The version of the password exchange.
pub const AUTH_VERSION: u8 = 1;
pub const CONNECT: u8 = 1;
pub const UDP_ASSOCIATE: u8 = 3;
const IPV4: u8 = 1;
const DOMAIN_NAME: u8 = 3;
const IPV6: u8 = 4;

type ParseResult<T> = Result<Parsed<(T, usize)>, Malformed>;

/// A request, whose `code` is its command, or a reply.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SocksMessage {
    pub code: u8,
    /// This is `None` if the host is not valid, as when a client sends "0" for an unknown address.
    pub host: Option<Host>,
    pub port: u16,
}

/// A client's credentials (RFC 1929 §2). Its `Debug` form leaves the password out.
#[derive(PartialEq, Eq)]
pub struct Login {
    pub user: Vec<u8>,
    pub password: Vec<u8>,
}

/// The code of a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplyCode(pub u8);

impl ReplyCode {
    pub const SUCCEEDED: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    pub const NOT_ALLOWED: Self = Self(2);
    pub const NETWORK_UNREACHABLE: Self = Self(3);
    pub const HOST_UNREACHABLE: Self = Self(4);
    pub const REFUSED: Self = Self(5);
    pub const TTL_EXPIRED: Self = Self(6);
    pub const UNKNOWN_COMMAND: Self = Self(7);
    pub const UNKNOWN_ADDRESS_TYPE: Self = Self(8);
}

pub const UNKNOWN_ADDRESS_TYPE: Malformed = Malformed("SOCKS5 has no such type of address");
const NOT_SOCKS5: Malformed = Malformed("it does not speak SOCKS5");

/// Parses the authentication methods that a client offers.
pub fn parse_methods(input: &[u8]) -> ParseResult<Vec<u8>> {
    match *input {
        [version, ..] if version != VERSION => Err(NOT_SOCKS5),
        _ => Ok(length_prefixed(input, 1).map_or_else(Parsed::Incomplete, |(methods, end)| {
            Parsed::Complete((methods.into(), end))
        })),
    }
}

pub fn parse_login(input: &[u8]) -> ParseResult<Login> {
    if input.first().is_some_and(|&version| version != AUTH_VERSION) {
        return Err(NOT_SOCKS5);
    }
    let login = length_prefixed(input, 1).and_then(|(user, at)| {
        length_prefixed(input, at)
            .map(|(password, end)| (Login { user: user.into(), password: password.into() }, end))
    });
    Ok(login.map_or_else(Parsed::Incomplete, Parsed::Complete))
}

/// Parses a server's reply to the methods or to a login, and returns its method or status.
pub fn parse_auth_reply(input: &[u8]) -> ParseResult<u8> {
    match *input {
        [VERSION | AUTH_VERSION, answer, ..] => Ok(Parsed::Complete((answer, 2))),
        [] | [VERSION | AUTH_VERSION] => Ok(Parsed::Incomplete(2)),
        _ => Err(NOT_SOCKS5),
    }
}

/// Returns `None` if the user or the password is longer than 255 bytes.
pub fn encode_login(user: &str, password: &str) -> Option<Vec<u8>> {
    let mut login = vec![AUTH_VERSION];
    for field in [user, password] {
        login.push(field.len().try_into().ok()?);
        login.extend(field.bytes());
    }
    Some(login)
}

/// Whether `input` starts with a message of an unknown address type, which has its own reply code.
pub fn has_unknown_address_type(input: &[u8]) -> bool {
    matches!(*input, [VERSION, _, _, kind, ..] if !matches!(kind, IPV4 | DOMAIN_NAME | IPV6))
}

impl SocksMessage {
    pub fn new(code: u8, authority: &Authority) -> Self {
        Self { code, host: Some(authority.host.clone()), port: authority.port }
    }

    pub fn parse(input: &[u8]) -> ParseResult<Self> {
        match *input {
            [version, ..] if version != VERSION => Err(NOT_SOCKS5),
            _ => Self::parse_fields(input),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        self.encode_after([VERSION, self.code, 0])
    }

    /// Returns the host and port, if they can be dialled.
    pub fn target(&self) -> Option<Authority> {
        Some(Authority {
            host: self.host.clone()?,
            port: Some(self.port).filter(|&port| port > 0)?,
        })
    }

    fn parse_fields(input: &[u8]) -> ParseResult<Self> {
        let fixed = |length: usize| {
            input.get(4..4 + length).map(|bytes| (bytes, 4 + length)).ok_or(6 + length)
        };
        let (kind, address) = match input.get(3) {
            None => return Ok(Parsed::Incomplete(4)),
            Some(&IPV4) => (IPV4, fixed(4)),
            Some(&IPV6) => (IPV6, fixed(16)),
            Some(&DOMAIN_NAME) => (DOMAIN_NAME, length_prefixed(input, 4)),
            Some(_) => return Err(UNKNOWN_ADDRESS_TYPE),
        };
        let (address, at) = match address {
            Ok(found) => found,
            Err(needed) => return Ok(Parsed::Incomplete(needed)),
        };
        let Some(&port) = input[at..].first_chunk() else { return Ok(Parsed::Incomplete(at + 2)) };
        let host = match kind {
            IPV4 => <[u8; 4]>::try_from(address).ok().map(|ip| Host::Ip(ip.into())),
            IPV6 => <[u8; 16]>::try_from(address)
                .ok()
                .map(|ip| Host::Ip(IpAddr::from(ip).to_canonical())),
            _ => str::from_utf8(address).ok().and_then(|name| name.parse().ok()),
        };
        let message = Self { code: input[1], host, port: u16::from_be_bytes(port) };
        Ok(Parsed::Complete((message, at + 2)))
    }

    fn encode_after(&self, start: [u8; 3]) -> Vec<u8> {
        let address = match self.host.as_ref().unwrap_or(&Host::Ip(Ipv4Addr::UNSPECIFIED.into())) {
            Host::Ip(IpAddr::V4(ip)) => [&[IPV4][..], &ip.octets()].concat(),
            Host::Ip(IpAddr::V6(ip)) => [&[IPV6][..], &ip.octets()].concat(),
            Host::Name(name) => [&[DOMAIN_NAME, name.len() as u8], name.as_bytes()].concat(),
        };
        [&start[..], &address, &self.port.to_be_bytes()].concat()
    }
}

/// Returns the header of each datagram to or from `target` (RFC 1928 §7).
pub fn datagram_header(target: &Authority) -> Vec<u8> {
    SocksMessage::new(0, target).encode_after([0; 3])
}

/// Returns the target and the payload of a datagram, unless it is malformed or a fragment.
pub fn parse_datagram(datagram: &[u8]) -> Option<(Authority, &[u8])> {
    match SocksMessage::parse_fields(datagram) {
        Ok(Parsed::Complete((header, length))) if datagram[2] == 0 => {
            Some((header.target()?, &datagram[length..]))
        }
        _ => None,
    }
}

/// Returns the bytes whose length is at offset `at`, and the offset of their end. The error is the
/// length of input that is needed.
fn length_prefixed(input: &[u8], at: usize) -> Result<(&[u8], usize), usize> {
    let end = at + 1 + usize::from(*input.get(at).ok_or(at + 1)?);
    Ok((input.get(at + 1..end).ok_or(end)?, end))
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}

impl fmt::Display for ReplyCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SUCCEEDED => "granted",
            Self::NOT_ALLOWED => "its rules do not allow that",
            Self::NETWORK_UNREACHABLE => "the network is unreachable",
            Self::HOST_UNREACHABLE => "the host is unreachable",
            Self::REFUSED => "the target has refused",
            Self::TTL_EXPIRED => "the time has run out",
            Self::UNKNOWN_COMMAND => "it does not support that command",
            Self::UNKNOWN_ADDRESS_TYPE => "it does not support that type of address",
            _ => "it has failed",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole_only<T: fmt::Debug + PartialEq>(
        parse: fn(&[u8]) -> ParseResult<T>,
        input: &[u8],
        expected: T,
    ) {
        for cut in 0..input.len() {
            assert!(
                matches!(parse(&input[..cut]), Ok(Parsed::Incomplete(needed)) if cut < needed && needed <= input.len())
            );
        }
        assert_eq!(
            parse(&[input, b"early"].concat()),
            Ok(Parsed::Complete((expected, input.len())))
        );
    }

    #[test]
    fn messages_come_whole_wherever_they_are_cut() {
        whole_only(parse_methods, &[5, 2, 0, 2], vec![0, 2]);
        whole_only(
            parse_login,
            &encode_login("me", "").unwrap(),
            Login { user: b"me".into(), password: Vec::new() },
        );
        for target in ["10.0.0.1:1", "[::1]:2", "a.test:65535"] {
            let target = target.parse().unwrap();
            let fragment = [0, 0, 1];
            let message = SocksMessage::new(CONNECT, &target);
            whole_only(SocksMessage::parse, &message.encode(), message.clone());
            assert_eq!(parse_datagram(&datagram_header(&target)), Some((target, &[][..])));
            assert_eq!(parse_datagram(&message.encode_after(fragment)), None);
        }
    }
}
