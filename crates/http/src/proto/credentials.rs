//! What a client offers in `Authorization` or `Proxy-Authorization` (RFC 7617 and RFC 6750).

use base64::prelude::*;
use http::HeaderValue;

/// It has no `Debug`, so that it cannot reach a log.
pub enum Credentials<'a> {
    Basic { user: Vec<u8>, password: Vec<u8> },
    Bearer(&'a str),
}

impl<'a> Credentials<'a> {
    pub fn parse(value: &'a HeaderValue) -> Option<Self> {
        let (scheme, rest) = str::from_utf8(value.as_bytes()).ok()?.split_once(' ')?;
        if scheme.eq_ignore_ascii_case("bearer") {
            return Some(Self::Bearer(rest.trim()));
        } else if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let pair = BASE64_STANDARD_NO_PAD.decode(rest.trim().trim_end_matches('=')).ok()?;
        let colon = pair.iter().position(|&byte| byte == b':')?;
        Some(Self::Basic { user: pair[..colon].into(), password: pair[colon + 1..].into() })
    }
}
