//! The responses that a site makes itself. One for a failure names only its kind, because the
//! details would name the machines behind the site. The request's record has those.

use farspan_http::proto::proxy_status::{self, PROXY_STATUS};
use farspan_http::{Body, LocalReply};
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONTENT_TYPE, LOCATION};
use http::{HeaderValue, Response, StatusCode};

/// Returns a response whose body is its status in words.
pub(crate) fn status(status: StatusCode) -> Response<Body> {
    reply(status, CloseCode::Finished.by(Party::Node))
}

pub(crate) fn redirect(code: StatusCode, location: &str) -> Response<Body> {
    let Ok(location) = location.parse() else { return status(StatusCode::BAD_REQUEST) };
    let mut response = status(code);
    response.headers_mut().insert(LOCATION, location);
    response
}

pub(crate) fn bad_request(why: &str) -> Response<Body> {
    failure(CloseCode::BadRequest.by(Party::Client).with_detail(why))
}

pub(crate) fn failure(close_reason: CloseReason) -> Response<Body> {
    use CloseCode::*;
    let (status, error) = match (close_reason.code, close_reason.by) {
        (RateLimit | ClientLimit, _) => (StatusCode::TOO_MANY_REQUESTS, "http_request_denied"),
        (Unauthorized, Party::Node) => (StatusCode::UNAUTHORIZED, "http_request_denied"),
        (IdleTimeout, Party::Client) => (StatusCode::REQUEST_TIMEOUT, "http_request_error"),
        // To a client, each of these is an origin that cannot be reached.
        (
            NotExposed | TargetDenied | Unauthorized | UnknownNode | NodeDown | TrunkLost
            | RelayError,
            _,
        ) => (StatusCode::BAD_GATEWAY, "destination_unavailable"),
        (code, _) => proxy_status::status(code),
    };
    let mut response = reply(status, close_reason);
    if let Ok(value) = format!("farspan; error={error}").parse() {
        response.headers_mut().insert(PROXY_STATUS, value);
    }
    response
}

fn reply(status: StatusCode, close_reason: CloseReason) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = status;
    if !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        let plain_text = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, plain_text);
        *response.body_mut() = format!("{status}\n").into();
    }
    let closes_connection =
        matches!(close_reason.code, CloseCode::BadRequest | CloseCode::Blocked | CloseCode::Denied);
    let reply = LocalReply { close_reason, closes_connection, ends_flow_first: false };
    response.extensions_mut().insert(reply);
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_does_not_name_the_machines_behind_the_site() {
        let response = failure(CloseCode::NodeDown.by(Party::Peer).with_detail("node db1"));
        assert_eq!(response.headers()[PROXY_STATUS], "farspan; error=destination_unavailable");
        assert!(matches!(response.body(), Body::Bytes(body) if body == "502 Bad Gateway\n"));
    }
}
