//! Addresses and targets whose port may be a range.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::address::parse_port;
use crate::{Host, ParseError, Target, parse_listen};

/// The value `first`, followed by the same value with each of the next `extra_ports` ports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WithPortRange<T> {
    pub first: T,
    pub extra_ports: u16,
}

/// An address to connect from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceAddress {
    pub ip: IpAddr,
    /// The source ports, or `None` for the kernel's ephemeral ports.
    pub ports: Option<RangeInclusive<u16>>,
}

impl<T> WithPortRange<T> {
    fn parse(text: &str, parse_one: fn(&str) -> Result<T, ParseError>) -> Result<Self, ParseError> {
        let (address, node) = text.split_at(text.find('@').unwrap_or(text.len()));
        match address.rsplit_once(':') {
            Some((host, ports))
                if ports.contains('-') && !text.starts_with("unix:") && !text.contains("://") =>
            {
                let (first, last) = parse_ports(ports)?.into_inner();
                if first == 0 {
                    return Err(ParseError::new(
                        "a range cannot start at port 0",
                        "start at 1 or above",
                    ));
                }
                Ok(Self {
                    first: parse_one(&format!("{host}:{first}{node}"))?,
                    extra_ports: last - first,
                })
            }
            _ => Ok(Self { first: parse_one(text)?, extra_ports: 0 }),
        }
    }

    fn write_end(&self, f: &mut fmt::Formatter<'_>, first: u16) -> fmt::Result {
        if self.extra_ports > 0 { write!(f, "-{}", first + self.extra_ports) } else { Ok(()) }
    }
}

impl WithPortRange<SocketAddr> {
    /// Returns each address, with its port's offset from the first.
    pub fn iter(self) -> impl Iterator<Item = (SocketAddr, u16)> {
        (0..=self.extra_ports)
            .map(move |offset| ((self.first.ip(), self.first.port() + offset).into(), offset))
    }
}

impl FromStr for WithPortRange<SocketAddr> {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text, parse_listen)
    }
}

impl FromStr for WithPortRange<Target> {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text, str::parse)
    }
}

impl fmt::Display for WithPortRange<SocketAddr> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.fmt(f)?;
        self.write_end(f, self.first.port())
    }
}

impl fmt::Display for WithPortRange<Target> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target::Net { authority, exit } = &self.first else { return self.first.fmt(f) };
        authority.fmt(f)?;
        self.write_end(f, authority.port)?;
        exit.as_ref().map_or(Ok(()), |exit| write!(f, "@{exit}"))
    }
}

impl FromStr for SourceAddress {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let source = match (text.parse(), text.parse::<WithPortRange<SocketAddr>>()) {
            (Ok(Host::Ip(ip)), _) => Some(Self { ip, ports: None }),
            (_, Ok(WithPortRange { first, extra_ports })) if first.port() > 0 => Some(Self {
                ip: first.ip(),
                ports: Some(first.port()..=first.port() + extra_ports),
            }),
            _ => None,
        };
        source.filter(|source| !source.ip.is_unspecified()).ok_or_else(|| {
            ParseError::new(
                format!("{text:?} is not an address to connect from"),
                "write one of this machine's, like 192.0.2.10 or 192.0.2.10:20000-29999",
            )
        })
    }
}

pub(crate) fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, ParseError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = parse_port(first)?;
    let last = parse_port(last)?;
    if first > last {
        return Err(ParseError::new(
            format!("the port range {text:?} runs backwards"),
            format!("write {last}-{first}"),
        ));
    }
    Ok(first..=last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_shown_as_it_was_written() {
        for text in ["a-b:1-65535@home-1", "[::1]:5-6", "a-b:80", "unix:/run/a:1-2"] {
            assert_eq!(text.parse::<WithPortRange<Target>>().unwrap().to_string(), text);
        }
        let listen: WithPortRange<SocketAddr> = "[::]:65534-65535".parse().unwrap();
        let ports: Vec<_> =
            listen.iter().map(|(address, offset)| (address.port(), offset)).collect();
        assert_eq!(ports, [(65534, 0), (65535, 1)]);
    }

    #[test]
    fn a_source_is_one_address_with_ports_or_without() {
        assert_eq!("::1".parse::<SourceAddress>().unwrap().ports, None);
        assert_eq!("[::1]:5-9".parse::<SourceAddress>().unwrap().ports, Some(5..=9));
        for text in ["0.0.0.0", "host", "10.0.0.0/8", "10.0.0.1:0", "10.0.0.1:0-9", "10.0.0.1:9-5"]
        {
            assert!(text.parse::<SourceAddress>().is_err(), "{text}");
        }
    }
}
