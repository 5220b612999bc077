//! One of a node's ways to the internet.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use crate::ParseError;

/// Linux's `IFNAMSIZ`, less the terminating zero.
const MAX_INTERFACE_NAME: usize = 15;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Uplink {
    /// Packets leave by this interface, whichever route the kernel would prefer.
    Interface(Arc<str>),
    /// Packets have this source address, and the kernel's rules choose their route.
    Address(IpAddr),
}

impl FromStr for Uplink {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let hint = "write an interface such as \"eth0\", or one of this machine's addresses";
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return match ip.is_unspecified() || ip.is_multicast() {
                true => Err(ParseError::new("packets cannot come from this address", hint)),
                false => Ok(Self::Address(ip.to_canonical())),
            };
        }
        let is_name = (1..=MAX_INTERFACE_NAME).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:,".contains(&byte))
            && !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        match is_name {
            true => Ok(Self::Interface(text.into())),
            false => Err(ParseError::new("this is neither an interface nor an IP address", hint)),
        }
    }
}

impl fmt::Display for Uplink {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(name) => name.fmt(out),
            Self::Address(ip) => ip.fmt(out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_address_is_not_taken_for_an_interface() {
        assert_eq!("eth0.100".parse(), Ok(Uplink::Interface("eth0.100".into())));
        assert_eq!("[2001:db8::1]".parse(), Ok(Uplink::Address("2001:db8::1".parse().unwrap())));
        for text in ["", "192.0.2", "192.0.2.1/24", "192.0.2.1:80", "0.0.0.0", "eth0,eth1", "a b"] {
            assert!(text.parse::<Uplink>().is_err(), "{text}");
        }
    }
}
