//! The one table from a close code to what a proxy tells its client, in HTTP (RFC 9209) or SOCKS5,
//! and from a relay's refusal back to a close code.

use farspan_model::{CloseCode, CloseReason, Party, printable};
use farspan_net::proto::socks::ReplyCode;
use http::header::{HeaderName, PROXY_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};

pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
/// The longest `details` that is written to the header, or quoted from it.
const MAX_DETAILS: usize = 300;

struct ErrorCodes {
    status: u16,
    /// The error type of RFC 9209 §2.3.
    error: &'static str,
    socks: ReplyCode,
}

fn codes_for(code: CloseCode) -> ErrorCodes {
    use CloseCode::*;
    let (status, error, socks) = match code {
        BadRequest | BadHandshake | UnknownSni => (400, "http_request_error", ReplyCode::FAILURE),
        Denied | Blocked | TargetDenied | NotExposed => {
            (403, "http_request_denied", ReplyCode::NOT_ALLOWED)
        }
        Unauthorized => (407, "http_request_denied", ReplyCode::NOT_ALLOWED),
        Unsupported => (501, "http_request_error", ReplyCode::UNKNOWN_COMMAND),
        DnsError => (502, "dns_error", ReplyCode::HOST_UNREACHABLE),
        AddressProhibited => (502, "destination_ip_prohibited", ReplyCode::NOT_ALLOWED),
        Unreachable => (502, "destination_ip_unroutable", ReplyCode::NETWORK_UNREACHABLE),
        ConnectionRefused => (502, "connection_refused", ReplyCode::REFUSED),
        LoopDetected => (502, "proxy_loop_detected", ReplyCode::NOT_ALLOWED),
        Finished | IncompleteClose | Reset => (502, "connection_terminated", ReplyCode::FAILURE),
        BadResponse => (502, "http_protocol_error", ReplyCode::FAILURE),
        TlsError => (502, "tls_protocol_error", ReplyCode::FAILURE),
        FlowLimit | QueueTimeout | ClientLimit | RateLimit | OutOfDescriptors | OutOfPorts
        | OutOfAddresses | OutOfMemory => (503, "connection_limit_reached", ReplyCode::FAILURE),
        UnknownNode | NodeDown | TrunkLost | RelayError | Shutdown | Closed | Upgraded => {
            (503, "destination_unavailable", ReplyCode::FAILURE)
        }
        DnsTimeout => (504, "dns_timeout", ReplyCode::HOST_UNREACHABLE),
        ConnectionTimeout | HandshakeTimeout => {
            (504, "connection_timeout", ReplyCode::HOST_UNREACHABLE)
        }
        IdleTimeout | ResponseTimeout => (504, "http_response_timeout", ReplyCode::TTL_EXPIRED),
        IoError => (500, "proxy_internal_error", ReplyCode::FAILURE),
    };
    ErrorCodes { status, error, socks }
}

/// A relay's refusal with one of these codes is the target's fault. Any other is the relay's.
const TARGET_ERRORS: [CloseCode; 6] = [
    CloseCode::ConnectionRefused,
    CloseCode::Unreachable,
    CloseCode::ConnectionTimeout,
    CloseCode::DnsError,
    CloseCode::DnsTimeout,
    CloseCode::LoopDetected,
];

/// Returns the status and the error type, for a client that must not learn the details.
pub fn status(code: CloseCode) -> (StatusCode, &'static str) {
    let ErrorCodes { status, error, .. } = codes_for(code);
    (StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), error)
}

pub fn socks_code(code: CloseCode) -> ReplyCode {
    codes_for(code).socks
}

/// Builds the response that refuses a request. Its body repeats the reason as text.
pub fn response(reason: &CloseReason) -> Response<String> {
    let (status, error) = status(reason.code);
    let text = printable(&reason.to_string());
    let quotable =
        |c: char| if matches!(c, ' '..='~') && !matches!(c, '"' | '\\') { c } else { '?' };
    let details: String = text.chars().take(MAX_DETAILS).map(quotable).collect();
    let mut response = Response::new(text + "\n");
    *response.status_mut() = status;
    let headers = response.headers_mut();
    if let Ok(value) = format!("farspan; error={error}; details=\"{details}\"").parse() {
        headers.insert(PROXY_STATUS, value);
    }
    if reason.code == CloseCode::Unauthorized {
        for challenge in ["Basic realm=\"farspan\", charset=\"UTF-8\"", "Bearer realm=\"farspan\""]
        {
            headers.append(PROXY_AUTHENTICATE, HeaderValue::from_static(challenge));
        }
    }
    response
}

/// Interprets an HTTP relay's refusal.
pub fn from_response<B>(response: &Response<B>) -> CloseReason {
    let header = response
        .headers()
        .get(PROXY_STATUS)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let error =
        header.split([';', ',']).find_map(|parameter| parameter.trim().strip_prefix("error="));
    let hint = match response.status() {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => "; check its user and `secret`",
        _ => "",
    };
    let quote = printable(&header[..header.len().min(MAX_DETAILS)]);
    let quote = if quote.is_empty() { quote } else { format!(" ({quote})") };
    find_reason(|codes| Some(codes.error) == error)
        .with_detail(format_args!("it answered {}{quote}{hint}", response.status()))
}

pub fn from_socks_code(code: ReplyCode) -> CloseReason {
    let reason = match code {
        ReplyCode::HOST_UNREACHABLE => CloseCode::Unreachable.by(Party::Target),
        ReplyCode::REFUSED | ReplyCode::NETWORK_UNREACHABLE => {
            find_reason(|codes| codes.socks == code)
        }
        _ => CloseCode::RelayError.by(Party::Peer),
    };
    reason.with_detail(format_args!("it answered: {code}"))
}

fn find_reason(matches: impl Fn(ErrorCodes) -> bool) -> CloseReason {
    match TARGET_ERRORS.into_iter().find(|&code| matches(codes_for(code))) {
        Some(code) => code.by(Party::Target),
        None => CloseCode::RelayError.by(Party::Peer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_has_a_proxy_status_whatever_its_detail() {
        for &reason in CloseCode::ALL {
            let refusal = response(&reason.by(Party::Node).with_detail("a\"; error=x\r\né"));
            assert_eq!(refusal.headers()[PROXY_STATUS].to_str().unwrap().matches('"').count(), 2);
            let understood = from_response(&refusal.map(drop)).code;
            assert!(understood == reason || !TARGET_ERRORS.contains(&reason), "{reason}");
        }
    }
}
