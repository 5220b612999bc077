//! The one table from the reason of a refusal to what a proxy's client is told, and back.

use farspan_model::{CloseCode, CloseReason, Party, printable};
use farspan_net::proto::socks::ReplyCode;
use http::header::{HeaderName, PROXY_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};

pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
/// The most of an error's words that goes into a header, or is taken from one.
const MAX_DETAILS: usize = 300;

/// The status, the error type of RFC 9209 §2.3, and the reply of RFC 1928 §6.
fn codes_for(reason: CloseCode) -> (u16, &'static str, ReplyCode) {
    use CloseCode::*;
    match reason {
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
    }
}

/// What a relay can say of its target. The rest of its refusals are of the relay itself.
const TARGET_ERRORS: [CloseCode; 6] = [
    CloseCode::ConnectionRefused,
    CloseCode::Unreachable,
    CloseCode::ConnectionTimeout,
    CloseCode::DnsError,
    CloseCode::DnsTimeout,
    CloseCode::LoopDetected,
];

/// The status and the error type, for a client that is to be told no more.
pub fn status(reason: CloseCode) -> (StatusCode, &'static str) {
    let (status, error, _) = codes_for(reason);
    (StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), error)
}

pub fn socks_code(reason: CloseCode) -> ReplyCode {
    codes_for(reason).2
}

/// The response that tells a client of `ending`. Its body says the same in words.
pub fn response(close_reason: &CloseReason) -> Response<String> {
    let (status, error) = status(close_reason.code);
    let words = printable(&close_reason.to_string());
    let quotable =
        |c: char| if matches!(c, ' '..='~') && !matches!(c, '"' | '\\') { c } else { '?' };
    let details: String = words.chars().take(MAX_DETAILS).map(quotable).collect();
    let mut response = Response::new(words + "\n");
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.extend(
        format!("farspan; error={error}; details=\"{details}\"")
            .parse()
            .map(|value| (PROXY_STATUS, value)),
    );
    if close_reason.code == CloseCode::Unauthorized {
        for challenge in ["Basic realm=\"farspan\", charset=\"UTF-8\"", "Bearer realm=\"farspan\""]
        {
            headers.append(PROXY_AUTHENTICATE, HeaderValue::from_static(challenge));
        }
    }
    response
}

/// What an HTTP relay's refusal means.
pub fn from_response(response: &Response<()>) -> CloseReason {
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
    let said = printable(&header[..header.len().min(MAX_DETAILS)]);
    let said = if said.is_empty() { said } else { format!(" ({said})") };
    find_reason(|row| Some(row.1) == error)
        .with_detail(format_args!("it answered {}{said}{hint}", response.status()))
}

pub fn from_socks_code(code: ReplyCode) -> CloseReason {
    let close_reason = match code {
        ReplyCode::HOST_UNREACHABLE => CloseReason::new(CloseCode::Unreachable, Party::Target),
        ReplyCode::REFUSED | ReplyCode::NETWORK_UNREACHABLE => find_reason(|row| row.2 == code),
        _ => find_reason(|_| false),
    };
    close_reason.with_detail(format_args!("it answered: {code}"))
}

fn find_reason(matches: impl Fn((u16, &str, ReplyCode)) -> bool) -> CloseReason {
    match TARGET_ERRORS.into_iter().find(|&reason| matches(codes_for(reason))) {
        Some(reason) => CloseReason::new(reason, Party::Target),
        None => CloseReason::new(CloseCode::RelayError, Party::Peer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_has_a_proxy_status_whatever_its_words() {
        for &reason in CloseCode::ALL {
            let refusal =
                response(&CloseReason::new(reason, Party::Node).with_detail("a\"; error=x\r\né"));
            assert_eq!(refusal.headers()[PROXY_STATUS].to_str().unwrap().matches('"').count(), 2);
            let understood = from_response(&refusal.map(drop)).code;
            assert!(understood == reason || !TARGET_ERRORS.contains(&reason), "{reason}");
        }
    }
}
