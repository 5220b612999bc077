//! Hosts and ports. A [`Host`] is an address or a valid lower-case DNS name. An IPv4 address has
//! only one form, so that another spelling cannot get around a rule.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use crate::ParseError;

/// These are the limits of RFC 1035 §2.3.4, less the length octet and the root label.
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// `host:port`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Authority {
    pub host: Host,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    Ip(IpAddr),
    Name(Arc<str>),
}

impl FromStr for Authority {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (host, port) = parse_host_port(text)?;
        if port == 0 {
            return Err(ParseError::new("port 0 cannot be dialled", "use a port from 1 to 65535"));
        }
        Ok(Self { host, port })
    }
}

impl From<SocketAddr> for Authority {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip().to_canonical()), port: address.port() }
    }
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            // Without the dot, this would parse back as the path of a Unix socket.
            Host::Name(name) if &**name == "unix" => write!(f, "unix.:{}", self.port),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl FromStr for Host {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let ip: Ipv6Addr = inner.parse().map_err(|_| {
                ParseError::new(
                    format!("{inner:?} is not an IPv6 address"),
                    "write it like [2001:db8::1]",
                )
            })?;
            return Ok(Self::Ip(ip.to_canonical()));
        }
        match text.parse::<IpAddr>() {
            Ok(ip) => Ok(Self::Ip(ip.to_canonical())),
            Err(_) => parse_dns_name(text).map(Self::Name),
        }
    }
}

/// Parses an address to listen on. Port 0 lets the kernel choose.
pub fn parse_listen(text: &str) -> Result<SocketAddr, ParseError> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Err(ParseError::new(
            format!("{text:?} names a port but no address"),
            format!(
                "write 127.0.0.1:{port} for this machine alone, or 0.0.0.0:{port} for everyone"
            ),
        ));
    }
    if text.starts_with("unix:/") {
        return Err(ParseError::new(
            "a Unix socket can only be a target",
            "listen on an address, such as 127.0.0.1:8080",
        ));
    }
    match parse_host_port(text)? {
        (Host::Ip(ip), port) => Ok(SocketAddr::new(ip, port)),
        (Host::Name(name), port) if &*name == "localhost" => Ok(([127, 0, 0, 1], port).into()),
        (Host::Name(name), port) => Err(ParseError::new(
            format!("cannot listen on the name {name:?}"),
            format!("use one of this machine's addresses, such as 0.0.0.0:{port}"),
        )),
    }
}

fn parse_host_port(text: &str) -> Result<(Host, u16), ParseError> {
    if text.contains("://") {
        return Err(ParseError::new(
            format!("{text:?} is a URL"),
            "write only HOST:PORT, such as example.com:443",
        ));
    }
    let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
        return Err(ParseError::new(
            format!("{text:?} has no port"),
            "write HOST:PORT, such as 127.0.0.1:8080",
        ));
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err(ParseError::new(
            format!("{text:?} has more than one colon"),
            "an IPv6 address takes brackets, as in [::1]:8080",
        ));
    }
    Ok((host.parse()?, parse_port(port)?))
}

pub(crate) fn parse_port(text: &str) -> Result<u16, ParseError> {
    text.parse().ok().filter(|_| !text.starts_with('+')).ok_or_else(|| {
        let is_range = text.split_once('-').is_some_and(|(first, _)| first.parse::<u16>().is_ok());
        let hint = if is_range {
            "a range cannot stand here; use one number"
        } else {
            "use a number from 1 to 65535"
        };
        ParseError::new(format!("{text:?} is not a port"), hint)
    })
}

/// Returns the domains that contain `name`, starting with the longest.
pub(crate) fn parent_domains(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

/// Whether `name` is below `parent`, at any depth.
pub(crate) fn is_subdomain(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|labels| labels.ends_with('.'))
}

pub(crate) fn parse_dns_name(text: &str) -> Result<Arc<str>, ParseError> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=MAX_LABEL).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A number in last place means a mistyped address, such as 10.0.0.256 or 127.1, or one in
    // a spelling that only some resolvers read, such as 0x7f000001.
    let ends_in_number =
        name.rsplit('.').next().is_some_and(|last| match last.split_at_checked(2) {
            Some(("0x" | "0X", digits)) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            _ => last.bytes().all(|byte| byte.is_ascii_digit()),
        });
    if name.len() > MAX_NAME || !name.split('.').all(is_label) || ends_in_number {
        return Err(ParseError::new(
            format!("{text:?} is neither an IP address nor a host name"),
            "write it like 192.0.2.1, [2001:db8::1] or db.example.com",
        ));
    }
    Ok(name.to_ascii_lowercase().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn authorities_have_one_spelling() {
        for (typed, shown) in [
            ("Example.COM.:443", "example.com:443"),
            ("unIx:93", "unix.:93"),
            ("[::ffff:10.0.0.1]:22", "10.0.0.1:22"),
            ("[2001:DB8:0::1]:53", "[2001:db8::1]:53"),
        ] {
            assert_eq!(typed.parse::<Authority>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (typed, problem) in [
            ("example.com", "has no port"),
            ("[::1]", "has no port"),
            ("::1:80", "more than one colon"),
            ("http://example.com:80", "is a URL"),
            ("example.com:65536", "is not a port"),
            ("example.com:0", "cannot be dialled"),
            ("10.0.0.256:80", "neither"),
            ("0x7f000001:80", "neither"),
            ("a..b:80", "neither"),
            (":80", "neither"),
        ] {
            let error = typed.parse::<Authority>().unwrap_err();
            assert!(error.problem.contains(problem), "{typed}: {error}");
        }
    }

    #[test]
    fn a_bare_port_is_not_guessed_to_be_public() {
        assert!(parse_listen("8080").unwrap_err().hint.contains("127.0.0.1:8080"));
        assert!(parse_listen(":8080").unwrap_err().hint.contains("0.0.0.0:8080"));
        assert_eq!(parse_listen("localhost:0").unwrap().to_string(), "127.0.0.1:0");
    }
}
