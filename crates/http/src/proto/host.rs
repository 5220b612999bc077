//! The host that a request names, in normal form (RFC 9110 §7.2).

use std::borrow::Cow;
use std::net::Ipv6Addr;

use farspan_model::codec::Malformed;
use http::header::HOST;
use http::uri::Authority;
use http::{HeaderValue, Request, Version};

use super::parse_decimal;

const BAD_HOST: Malformed = Malformed("it does not name exactly one valid host");

/// Returns the host in lower case, and the port if there is one. Only HTTP/1.0 may omit the host.
pub fn parse<B>(request: &Request<B>) -> Result<(Cow<'_, str>, Option<u16>), Malformed> {
    let mut fields = request.headers().get_all(HOST).iter();
    let field = fields.next().map(HeaderValue::to_str).transpose().map_err(|_| BAD_HOST)?;
    let authority = match (request.uri().authority().map(Authority::as_str), field) {
        _ if fields.next().is_some() => return Err(BAD_HOST),
        // In HTTP/1.1 an absolute URL overrides the field. Later versions forbid them to differ.
        (Some(authority), Some(field))
            if request.version() >= Version::HTTP_2 && !authority.eq_ignore_ascii_case(field) =>
        {
            return Err(BAD_HOST);
        }
        (Some(authority), _) | (None, Some(authority)) => authority,
        (None, None) if request.version() == Version::HTTP_10 => return Ok(("".into(), None)),
        (None, None) => return Err(BAD_HOST),
    };
    let (host, port) = match authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
        Some((host, "")) => (host, None),
        Some((host, port)) => (host, Some(parse_decimal(port).ok_or(BAD_HOST)?)),
        None => (authority, None),
    };
    let host = host.strip_suffix('.').unwrap_or(host);
    if !is_valid_host(host) {
        return Err(BAD_HOST);
    }
    let has_uppercase = host.bytes().any(|byte| byte.is_ascii_uppercase());
    Ok((if has_uppercase { host.to_ascii_lowercase().into() } else { host.into() }, port))
}

fn is_valid_host(host: &str) -> bool {
    if let Some(literal) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return literal.parse::<Ipv6Addr>().is_ok();
    }
    (1..=253).contains(&host.len())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && !host.ends_with('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_names_one_plain_host() {
        let named = |target: &str, fields: &[&str]| {
            let request = fields
                .iter()
                .fold(Request::get(target), |request, field| request.header(HOST, *field));
            parse(&request.body(()).unwrap()).map(|(host, port)| format!("{host} {port:?}")).ok()
        };
        assert_eq!(named("/", &["A.test.:8080"]).unwrap(), "a.test Some(8080)");
        assert_eq!(named("http://[::1]/", &["b.test"]).unwrap(), "[::1] None");
        for fields in [
            &[][..],
            &["a", "a"],
            &[""],
            &["a b"],
            &["a:x"],
            &["u@a"],
            &["a/b"],
            &["a.."],
            &["a\""],
        ] {
            assert_eq!(named("/", fields), None, "{fields:?}");
        }
    }
}
