//! `Forwarded` (RFC 7239) and `X-Forwarded-*`, which tell an origin whom a request is from.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use farspan_http::proto::h1::tokens;
use http::header::{FORWARDED, HOST, HeaderName};
use http::{HeaderMap, HeaderValue};

pub const USER: HeaderName = HeaderName::from_static("x-forwarded-user");
const FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const ORIGINAL_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// What one connection adds to each of its requests.
pub struct ForwardedHeaders {
    address: HeaderValue,
    scheme: HeaderValue,
    /// The element of `Forwarded`, up to its host.
    element: String,
}

/// The nearest address before a trusted sender that is not trusted itself.
pub fn client_ip(headers: &HeaderMap, is_trusted: impl Fn(IpAddr) -> bool) -> Option<IpAddr> {
    let chain: Vec<_> = match headers.contains_key(FOR) {
        true => tokens(headers, FOR).map(parse_address).collect(),
        false => {
            let sender = |element: &[u8]| {
                let mut pairs = element
                    .split(|&byte| byte == b';')
                    .filter_map(|pair| pair.trim_ascii().split_at_checked(4));
                parse_address(pairs.find(|(name, _)| name.eq_ignore_ascii_case(b"for="))?.1)
            };
            tokens(headers, FORWARDED).map(sender).collect()
        }
    };
    // What stands before an entry that cannot be read is nobody's word.
    let mut vouched = chain.into_iter().rev().map_while(|it| it);
    vouched.clone().find(|&ip| !is_trusted(ip)).or_else(|| vouched.by_ref().last())
}

/// Removes what a stranger says of itself, also in the spellings that CGI takes for the same.
/// A trusted sender passes those on unread, so they go even then.
pub fn strip(headers: &mut HeaderMap, is_trusted: bool) {
    remove_if(headers, |name| {
        let is_claim = name == FORWARDED
            || has_cgi_prefix(name, "x-forwarded-")
            || has_cgi_prefix(name, "x-real-ip");
        is_claim && (!is_trusted || name.as_str().bytes().any(|byte| cgi_normalize(byte) != byte))
    });
}

/// Removes the field `name`, in each such spelling.
pub fn remove(headers: &mut HeaderMap, name: &HeaderName) {
    remove_if(headers, |own| {
        own.as_str().len() == name.as_str().len() && has_cgi_prefix(own, name.as_str())
    });
}

fn remove_if(headers: &mut HeaderMap, is_to_go: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| is_to_go(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

fn has_cgi_prefix(name: &HeaderName, start: &str) -> bool {
    name.as_str().bytes().take(start.len()).map(cgi_normalize).eq(start.bytes().map(cgi_normalize))
}

/// CGI and PHP turn punctuation in a name into one and the same character.
fn cgi_normalize(byte: u8) -> u8 {
    if byte.is_ascii_alphanumeric() { byte } else { b'-' }
}

impl ForwardedHeaders {
    pub fn new(sender: IpAddr, is_secure: bool) -> Self {
        let scheme = if is_secure { "https" } else { "http" };
        let mut element = String::new();
        let _ = if sender.is_ipv6() {
            write!(element, "for=\"[{sender}]\"")
        } else {
            write!(element, "for={sender}")
        };
        let address = sender.to_string().parse().unwrap_or(HeaderValue::from_static("unknown"));
        Self {
            address,
            scheme: HeaderValue::from_static(scheme),
            element: element + ";proto=" + scheme + ";host=\"",
        }
    }

    /// Goes after whatever `headers` say already. Their `Host` must be valid.
    pub fn add_to(&self, headers: &mut HeaderMap) {
        let host = headers.get(HOST).cloned().unwrap_or(HeaderValue::from_static(""));
        let element =
            HeaderValue::from_bytes(&[self.element.as_bytes(), host.as_bytes(), b"\""].concat());
        for (name, own) in [(FOR, Ok(self.address.clone())), (FORWARDED, element)] {
            // As one line, since many programs read only the first.
            let value = own.and_then(|own| match headers.contains_key(&name) {
                true => HeaderValue::from_bytes(
                    &headers
                        .get_all(&name)
                        .iter()
                        .chain([&own])
                        .map(HeaderValue::as_bytes)
                        .collect::<Vec<_>>()
                        .join(&b", "[..]),
                ),
                false => Ok(own),
            });
            value.into_iter().for_each(|value| _ = headers.insert(&name, value));
        }
        headers.entry(PROTO).or_insert_with(|| self.scheme.clone());
        headers.entry(ORIGINAL_HOST).or_insert(host);
    }
}

fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?.trim_matches('"');
    let ip = text
        .trim_matches(['[', ']'])
        .parse()
        .or_else(|_| text.parse().map(|it: SocketAddr| it.ip()));
    ip.ok().map(|ip| ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_is_the_nearest_that_is_not_trusted() {
        for (name, value, expected) in [
            (FOR, "203.0.113.9, 192.0.2.1:80, 10.0.0.2", Some("192.0.2.1")),
            (FOR, "10.0.0.3, 10.0.0.2", Some("10.0.0.3")),
            (FOR, "192.0.2.1, unknown", None),
            (FORWARDED, "for=192.0.2.1, proto=http;For=\"[2001:db8::1]:80\"", Some("2001:db8::1")),
        ] {
            let headers = HeaderMap::from_iter([(name, value.parse().unwrap())]);
            assert_eq!(
                client_ip(&headers, |ip| ip.to_string().starts_with("10.")),
                expected.map(|ip| ip.parse().unwrap()),
                "{value}"
            );
        }
    }
}
