//! The one table from the reason of a refusal to what a proxy's client is told, and back.

use farspan_model::{Ending, Party, Reason, printable};
use http::header::{HeaderName, PROXY_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};

use crate::socks::Code;

pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
/// The most of an error's words that goes into a header, or is taken from one.
const MAX_DETAILS: usize = 300;

/// The status, the error type of RFC 9209 §2.3, and the reply of RFC 1928 §6.
fn row(reason: Reason) -> (u16, &'static str, Code) {
    use Reason::*;
    match reason {
        BadRequest | BadHandshake | UnknownSni => (400, "http_request_error", Code::FAILURE),
        Denied | Blocked | TargetDenied | NotExposed => {
            (403, "http_request_denied", Code::NOT_ALLOWED)
        }
        Unauthorized => (407, "http_request_denied", Code::NOT_ALLOWED),
        Unsupported => (501, "http_request_error", Code::UNKNOWN_COMMAND),
        DnsError => (502, "dns_error", Code::HOST_UNREACHABLE),
        AddressProhibited => (502, "destination_ip_prohibited", Code::NOT_ALLOWED),
        Unreachable => (502, "destination_ip_unroutable", Code::NETWORK_UNREACHABLE),
        ConnectionRefused => (502, "connection_refused", Code::REFUSED),
        LoopDetected => (502, "proxy_loop_detected", Code::NOT_ALLOWED),
        Finished | IncompleteClose | Reset => (502, "connection_terminated", Code::FAILURE),
        BadResponse => (502, "http_protocol_error", Code::FAILURE),
        TlsError => (502, "tls_protocol_error", Code::FAILURE),
        FlowLimit | QueueTimeout | ClientLimit | RateLimit | OutOfDescriptors | OutOfPorts
        | OutOfAddresses | OutOfMemory => (503, "connection_limit_reached", Code::FAILURE),
        UnknownNode | NodeDown | TrunkLost | RelayError | Shutdown | Closed | Upgraded => {
            (503, "destination_unavailable", Code::FAILURE)
        }
        DnsTimeout => (504, "dns_timeout", Code::HOST_UNREACHABLE),
        ConnectionTimeout | HandshakeTimeout => (504, "connection_timeout", Code::HOST_UNREACHABLE),
        IdleTimeout | ResponseTimeout => (504, "http_response_timeout", Code::EXPIRED),
        IoError => (500, "proxy_internal_error", Code::FAILURE),
    }
}

/// What a relay can say of its target. The rest of its refusals are of the relay itself.
const OF_THE_TARGET: [Reason; 6] = [
    Reason::ConnectionRefused,
    Reason::Unreachable,
    Reason::ConnectionTimeout,
    Reason::DnsError,
    Reason::DnsTimeout,
    Reason::LoopDetected,
];

/// The status and the error type, for a client that is to be told no more.
pub fn status(reason: Reason) -> (StatusCode, &'static str) {
    let (status, error, _) = row(reason);
    (StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), error)
}

pub fn socks_code(reason: Reason) -> Code {
    row(reason).2
}

/// The response that tells a client of `ending`. Its body says the same in words.
pub fn response(ending: &Ending) -> Response<String> {
    let (status, error) = status(ending.reason);
    let words = printable(&ending.to_string());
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
    if ending.reason == Reason::Unauthorized {
        for challenge in ["Basic realm=\"farspan\", charset=\"UTF-8\"", "Bearer realm=\"farspan\""]
        {
            headers.append(PROXY_AUTHENTICATE, HeaderValue::from_static(challenge));
        }
    }
    response
}

/// What an HTTP relay's refusal means.
pub fn from_response(response: &Response<()>) -> Ending {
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
    interpret(|row| Some(row.1) == error)
        .because(format_args!("it answered {}{said}{hint}", response.status()))
}

pub fn from_socks_code(code: Code) -> Ending {
    let ending = match code {
        Code::HOST_UNREACHABLE => Ending::new(Reason::Unreachable, Party::Target),
        Code::REFUSED | Code::NETWORK_UNREACHABLE => interpret(|row| row.2 == code),
        _ => interpret(|_| false),
    };
    ending.because(format_args!("it answered: {code}"))
}

fn interpret(matches: impl Fn((u16, &str, Code)) -> bool) -> Ending {
    match OF_THE_TARGET.into_iter().find(|&reason| matches(row(reason))) {
        Some(reason) => Ending::new(reason, Party::Target),
        None => Ending::new(Reason::RelayError, Party::Peer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_has_a_proxy_status_whatever_its_words() {
        for &reason in Reason::ALL {
            let refusal = response(&Ending::new(reason, Party::Node).because("a\"; error=x\r\né"));
            assert_eq!(refusal.headers()[PROXY_STATUS].to_str().unwrap().matches('"').count(), 2);
            let understood = from_response(&refusal.map(drop)).reason;
            assert!(understood == reason || !OF_THE_TARGET.contains(&reason), "{reason}");
        }
    }
}
