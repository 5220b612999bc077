//! `Forwarded` (RFC 7239) and `X-Forwarded-*`, which tell an origin whom a request is from.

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
    /// This hop's element of `Forwarded`, up to the value of `host`.
    element: String,
}

/// Returns the nearest untrusted address in the chain, or the farthest if all are trusted.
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
    // No trusted proxy vouches for what stands before an entry that cannot be parsed.
    let mut vouched = chain.into_iter().rev().map_while(|address| address);
    vouched.clone().find(|&ip| !is_trusted(ip)).or_else(|| vouched.by_ref().last())
}

/// Removes an untrusted sender's forwarding fields. Variants such as `X_Forwarded_For`, which CGI
/// reads as the same, are always removed, since a trusted proxy passes them on unchecked.
pub fn strip(headers: &mut HeaderMap, is_trusted: bool) {
    remove_if(headers, |name| {
        let is_forwarding = name == FORWARDED
            || has_cgi_prefix(name, "x-forwarded-")
            || has_cgi_prefix(name, "x-real-ip");
        is_forwarding
            && (!is_trusted || name.as_str().bytes().any(|byte| cgi_normalize(byte) != byte))
    });
}

/// Removes the field `name`, and each variant that CGI reads as the same.
pub fn remove(headers: &mut HeaderMap, name: &HeaderName) {
    remove_if(headers, |field| {
        field.as_str().len() == name.as_str().len() && has_cgi_prefix(field, name.as_str())
    });
}

fn remove_if(headers: &mut HeaderMap, predicate: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| predicate(name)).cloned().collect::<Vec<_>>() {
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
        let element = match sender {
            IpAddr::V4(ip) => format!("for={ip};proto={scheme};host=\""),
            IpAddr::V6(ip) => format!("for=\"[{ip}]\";proto={scheme};host=\""),
        };
        let address = sender.to_string().parse().unwrap_or(HeaderValue::from_static("unknown"));
        Self { address, scheme: HeaderValue::from_static(scheme), element }
    }

    /// Appends this hop to the forwarding fields. `Host` must have been validated.
    pub fn add_to(&self, headers: &mut HeaderMap) {
        let host = headers.get(HOST).cloned().unwrap_or(HeaderValue::from_static(""));
        append_to_list(headers, FOR, self.address.clone());
        let element = [self.element.as_bytes(), host.as_bytes(), b"\""].concat();
        if let Ok(element) = HeaderValue::from_bytes(&element) {
            append_to_list(headers, FORWARDED, element);
        }
        headers.entry(PROTO).or_insert_with(|| self.scheme.clone());
        headers.entry(ORIGINAL_HOST).or_insert(host);
    }
}

/// Appends `item` to the list in `name` as a single line, since many programs read only the first.
fn append_to_list(headers: &mut HeaderMap, name: HeaderName, item: HeaderValue) {
    if !headers.contains_key(&name) {
        headers.insert(name, item);
        return;
    }
    let items = headers.get_all(&name).iter().chain([&item]).map(HeaderValue::as_bytes);
    if let Ok(list) = HeaderValue::from_bytes(&items.collect::<Vec<_>>().join(&b", "[..])) {
        headers.insert(name, list);
    }
}

fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?.trim_matches('"');
    let with_port = |_| text.parse().map(|address: SocketAddr| address.ip());
    let ip = text.trim_matches(['[', ']']).parse().or_else(with_port);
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
