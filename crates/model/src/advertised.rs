//! The addresses that a node advertises, and the transports that a trunk to it can use.

use std::fmt;
use std::str::FromStr;

use crate::words::words;
use crate::{Authority, Host, ParseError};

const MAX_PATH: usize = 200;

words! {
    /// The transports of a trunk, in order of preference.
    TransportKind {
        Quic = "quic",
        Tls = "tls",
        WebSocket = "websocket",
    }
}

/// `HOST:PORT` for the mesh port itself, or the URL of an HTTP proxy in front of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AdvertisedAddress {
    pub authority: Authority,
    pub websocket: Option<WebSocketPath>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WebSocketPath {
    pub is_secure: bool,
    pub path: String,
}

impl<T: Into<Authority>> From<T> for AdvertisedAddress {
    fn from(authority: T) -> Self {
        Self { authority: authority.into(), websocket: None }
    }
}

impl FromStr for AdvertisedAddress {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let advertised = match text.split_once("://") {
            None => text.parse::<Authority>()?.into(),
            Some((scheme, rest)) => {
                let (host, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
                let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~%".contains(&byte);
                if !["ws", "wss"].contains(&scheme)
                    || path.len() > MAX_PATH
                    || !path.bytes().all(is_plain)
                {
                    return Err(ParseError::new(
                        format!("{text:?} is not a WebSocket URL"),
                        "write it like wss://example.com/farspan",
                    ));
                }
                let is_secure = scheme == "wss";
                let authority = match host.parse::<Host>() {
                    Ok(host) => Authority { host, port: if is_secure { 443 } else { 80 } },
                    Err(_) => host.parse()?,
                };
                Self { authority, websocket: Some(WebSocketPath { is_secure, path: path.into() }) }
            }
        };
        match advertised.authority.host {
            Host::Ip(ip) if ip.is_unspecified() => Err(ParseError::new(
                format!("other nodes cannot dial {ip}"),
                "give this machine's public address or host name",
            )),
            _ => Ok(advertised),
        }
    }
}

impl fmt::Display for AdvertisedAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.websocket {
            None => self.authority.fmt(f),
            Some(WebSocketPath { is_secure, path }) => {
                write!(f, "ws{}://{}{path}", if *is_secure { "s" } else { "" }, self.authority)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gets_its_port_and_path_and_holds_nothing_that_could_forge_a_header() {
        for (text, full) in [
            ("wss://a.test", "wss://a.test:443/"),
            ("ws://[::1]/x", "ws://[::1]:80/x"),
            ("ws://a:81/", "ws://a:81/"),
            ("a:1", "a:1"),
        ] {
            assert_eq!(text.parse::<AdvertisedAddress>().unwrap().to_string(), full);
        }
        for text in
            ["https://a.test", "ws://a/b c", "ws://a/\r\nX: y", "ws://0.0.0.0", "ws://", "a"]
        {
            assert!(text.parse::<AdvertisedAddress>().is_err(), "{text}");
        }
    }
}
