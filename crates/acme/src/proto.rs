//! The parts of ACME (RFC 8555) that are read from the network outside its library: a CA's request
//! for an HTTP-01 token, `Retry-After`, and what nodes that share a name tell each other.

use std::time::{Duration, SystemTime};

use farspan_http::proto::{h1, host};
use farspan_mesh::proto::requests::{MeshRequest, kind};
use farspan_model::codec::{Flag, Inline, List, Malformed, Parsed, Text};
use farspan_model::message;
use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

/// A certificate has no more names.
const MAX_RESPONSES: usize = 100;
/// RFC 8555 §8.3.
const HTTP_CHALLENGE: &[u8] = b"GET /.well-known/acme-challenge/";

message! {
    /// The proof of one name to a CA. It is no secret, since anyone who asks is shown it.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct ChallengeResponse {
        name: String as Text,
        /// The token, a dot, and the thumbprint of the account's key (RFC 8555 §8.1).
        key_authorization: String as Text,
        /// Whether the challenge is HTTP-01, and not TLS-ALPN-01.
        is_http: bool as Flag,
    }

    /// Tells a node that a CA may call it about these names, for as long as the flow stays open.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct AcmeValidationRequest(
        responses: Vec<ChallengeResponse> as List<Inline, MAX_RESPONSES>
    ): MeshRequest = kind::ACME_VALIDATION;
}

/// A request for the answer to an HTTP-01 challenge.
#[derive(Debug, PartialEq, Eq)]
pub struct HttpChallenge {
    pub host: String,
    pub token: String,
}

impl ChallengeResponse {
    pub fn token(&self) -> &str {
        self.key_authorization.split('.').next().unwrap_or_default()
    }
}

/// Reads the start of a connection. It decides at the first byte that no such request has, and
/// never fails, so that anything else is left to the service.
pub fn parse_http_challenge(input: &[u8]) -> Result<Parsed<Option<HttpChallenge>>, Malformed> {
    if input.iter().zip(HTTP_CHALLENGE).any(|(byte, expected)| byte != expected) {
        return Ok(Parsed::Complete(None));
    }
    Ok(match h1::parse_request(input) {
        Ok(Parsed::Incomplete(length)) => Parsed::Incomplete(length),
        Ok(Parsed::Complete((head, _))) => {
            let token = head.uri().path().rsplit('/').next().unwrap_or_default().into();
            let host = host::parse(&head).ok();
            Parsed::Complete(host.map(|(host, _)| HttpChallenge { host: host.to_string(), token }))
        }
        Err(_) => Parsed::Complete(None),
    })
}

/// How long a response asks its client to wait (RFC 9110 §10.2.3). A date is measured by the
/// server's own clock, if the response shows that.
pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).ok(),
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::codec::Message;

    use super::*;

    const REQUEST: &[u8] =
        b"GET /.well-known/acme-challenge/t0-ken HTTP/1.1\r\nHost: A.test:80\r\n\r\n";

    #[test]
    fn a_challenge_is_read_once_it_is_whole_and_other_input_is_passed_over_at_once() {
        for length in 0..REQUEST.len() {
            assert!(matches!(parse_http_challenge(&REQUEST[..length]), Ok(Parsed::Incomplete(_))));
        }
        let Ok(Parsed::Complete(found)) = parse_http_challenge(REQUEST) else { panic!() };
        assert_eq!(found, Some(HttpChallenge { host: "a.test".into(), token: "t0-ken".into() }));
        for other in [&b"P"[..], b"GET /i", b"\x16", b"GET /.well-known/acme-challenge/\0\r\n\r\n"]
        {
            assert!(matches!(parse_http_challenge(other), Ok(Parsed::Complete(None))));
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock() {
        let wait = |fields: &[(_, &str)]| {
            let fields = fields.iter().cloned().map(|(name, value)| (name, value.parse().unwrap()));
            retry_after(&fields.collect(), SystemTime::UNIX_EPOCH).map(|wait| wait.as_secs())
        };
        let later = (RETRY_AFTER, "Thu, 01 Jan 1970 01:00:00 GMT");
        assert_eq!(wait(&[(RETRY_AFTER, "120")]), Some(120));
        assert_eq!(wait(&[later.clone(), (DATE, "Thu, 01 Jan 1970 00:59:00 GMT")]), Some(60));
        assert_eq!(wait(&[later]), Some(3600));
        assert_eq!(wait(&[(RETRY_AFTER, "soon")]), None);
    }

    #[test]
    fn a_validation_request_keeps_its_bytes_and_its_bound() {
        let response =
            ChallengeResponse { name: "h".into(), key_authorization: "t.k".into(), is_http: true };
        let request = |count| AcmeValidationRequest(vec![response.clone(); count]);
        assert_eq!(AcmeValidationRequest::KIND, 16);
        assert_eq!(request(1).encode(), "\x01\x01h\x03t.k\x01");
        assert_eq!(AcmeValidationRequest::decode(request(100).encode()), Ok(request(100)));
        assert!(AcmeValidationRequest::decode(request(101).encode()).is_err());
    }
}
