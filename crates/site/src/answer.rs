//! The responses that a site makes itself. One for a failure says what kind it is and no more, since
//! the details name the machines behind the site. The record has those.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use farspan_http::CloseConnection;
use farspan_http::proto::proxy_status;
use farspan_http::proto::proxy_status::PROXY_STATUS;
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONTENT_TYPE, HeaderName, LOCATION};
use http::{HeaderValue, Response, StatusCode};

/// Boxed, so that the request which is served does not carry room for one.
pub(super) struct LocalReply {
    pub head: Response<()>,
    pub body: Bytes,
    pub close_reason: CloseReason,
}

impl LocalReply {
    /// Its body is the status in words.
    pub fn new(status: StatusCode) -> Box<Self> {
        let mut head = Response::new(());
        *head.status_mut() = status;
        let body = match status {
            StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED => Bytes::new(),
            _ => {
                head.headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
                format!("{status}\n").into()
            }
        };
        Box::new(Self {
            head,
            body,
            close_reason: CloseReason::new(CloseCode::Finished, Party::Node),
        })
    }

    pub fn redirect(status: StatusCode, to: &str) -> Box<Self> {
        to.parse().map_or_else(
            |_| Self::new(StatusCode::BAD_REQUEST),
            |to| Self::new(status).with_header(LOCATION, to),
        )
    }

    pub fn bad_request(why: &str) -> Box<Self> {
        CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(why).into()
    }

    pub fn with_header(mut self: Box<Self>, name: HeaderName, value: HeaderValue) -> Box<Self> {
        self.head.headers_mut().append(name, value);
        self
    }
}

impl From<CloseReason> for Box<LocalReply> {
    fn from(close_reason: CloseReason) -> Self {
        let (status, error) = match (close_reason.code, close_reason.by) {
            (CloseCode::RateLimit | CloseCode::ClientLimit, _) => {
                (StatusCode::TOO_MANY_REQUESTS, "http_request_denied")
            }
            (CloseCode::Unauthorized, Party::Node) => {
                (StatusCode::UNAUTHORIZED, "http_request_denied")
            }
            (CloseCode::IdleTimeout, Party::Client) => {
                (StatusCode::REQUEST_TIMEOUT, "http_request_error")
            }
            // To a visitor, these are all an origin that cannot be reached.
            (
                CloseCode::NotExposed
                | CloseCode::TargetDenied
                | CloseCode::Unauthorized
                | CloseCode::UnknownNode
                | CloseCode::NodeDown
                | CloseCode::TrunkLost
                | CloseCode::RelayError,
                _,
            ) => (StatusCode::BAD_GATEWAY, "destination_unavailable"),
            (reason, _) => proxy_status::status(reason),
        };
        let mut answer = LocalReply::new(status);
        answer
            .head
            .headers_mut()
            .extend(format!("farspan; error={error}").parse().map(|value| (PROXY_STATUS, value)));
        matches!(close_reason.code, CloseCode::BadRequest | CloseCode::Blocked | CloseCode::Denied)
            .then(|| answer.head.extensions_mut().insert(CloseConnection));
        answer.close_reason = close_reason;
        answer
    }
}

/// The value of `Date`, which each thread writes anew once a second.
pub(super) fn date() -> HeaderValue {
    thread_local!(static DATE: RefCell<(Duration, HeaderValue)> = const { RefCell::new((Duration::ZERO, HeaderValue::from_static(""))) });
    let now = Duration::from_secs(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    DATE.with_borrow_mut(|(then, value)| {
        if std::mem::replace(then, now) != now {
            *value = http_date(SystemTime::UNIX_EPOCH + now);
        }
        value.clone()
    })
}

pub(super) fn http_date(time: SystemTime) -> HeaderValue {
    httpdate::fmt_http_date(time).parse().unwrap_or(HeaderValue::from_static(""))
}
