//! The Basic and Bearer credentials in `Authorization` or `Proxy-Authorization` (RFC 7617, RFC 6750).

use base64::prelude::*;
use http::HeaderValue;

/// This type has no `Debug`, so that a secret cannot reach a log.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_may_hold_colons_and_any_bytes() {
        for text in ["Basic bWU6Ov8=", "bAsIc  bWU6Ov8"] {
            let value = HeaderValue::from_static(text);
            let Some(Credentials::Basic { user, password }) = Credentials::parse(&value) else {
                panic!("{text}")
            };
            assert_eq!((&user[..], &password[..]), (&b"me"[..], &b":\xff"[..]));
        }
        for text in ["Basic bWU=", "Basic *", "Digest bWU6", "Bearer"] {
            assert!(Credentials::parse(&HeaderValue::from_static(text)).is_none(), "{text}");
        }
    }
}
