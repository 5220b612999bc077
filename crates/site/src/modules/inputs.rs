//! What a module can ask to be given. It names one of these, or a pair.

use std::net::IpAddr;
use std::time::Instant;

use farspan_http::proto::location::{PathPrefix, RequestPath};
use http::{Request, StatusCode};

use crate::config::RequestFilter;

/// All that is known of a request. No module gets this whole.
pub(crate) struct RequestInfo<'a> {
    pub client: IpAddr,
    pub host: &'a str,
    /// As it was asked for, unless that is not valid, and as it has been rewritten.
    pub paths: &'a [Option<RequestPath>],
    pub head: &'a Request<()>,
    pub status: Option<StatusCode>,
}

pub(super) trait FromRequest<'a> {
    fn extract(facts: &RequestInfo<'a>) -> Self;
}

pub(super) struct ClientIp(pub IpAddr);
pub(super) struct Now(pub Instant);
/// Absent before there is a response.
pub(super) struct ResponseStatus(pub Option<StatusCode>);

/// As it was asked for.
pub(super) struct RequestUrl<'a> {
    pub path: Option<&'a RequestPath>,
    pub query: Option<&'a str>,
}

impl RequestInfo<'_> {
    /// Either path counts, so that a rewrite leads neither around a module nor away from one.
    pub(super) fn matches(
        &self,
        RequestFilter { path, hosts, methods }: &RequestFilter,
        is_under: impl Fn(&RequestPath, &PathPrefix) -> bool,
    ) -> bool {
        // Some origins turn a method into capitals.
        let is_method =
            |method: &http::Method| method.as_str().eq_ignore_ascii_case(self.method().as_str());
        (path.is_root() || self.paths.iter().flatten().any(|own| is_under(own, path)))
            && (hosts.is_empty() || hosts.iter().any(|rule| rule.matches(self.host)))
            && (methods.is_empty() || methods.iter().any(is_method))
    }

    /// A WebSocket is a GET to its origin, however it was asked for.
    fn method(&self) -> &http::Method {
        if self.head.method() == http::Method::CONNECT {
            &http::Method::GET
        } else {
            self.head.method()
        }
    }
}

impl FromRequest<'_> for () {
    fn extract(_: &RequestInfo<'_>) {}
}

impl<'a, A: FromRequest<'a>, B: FromRequest<'a>> FromRequest<'a> for (A, B) {
    fn extract(facts: &RequestInfo<'a>) -> Self {
        (A::extract(facts), B::extract(facts))
    }
}

impl FromRequest<'_> for ClientIp {
    fn extract(facts: &RequestInfo<'_>) -> Self {
        Self(facts.client)
    }
}

impl FromRequest<'_> for Now {
    fn extract(_: &RequestInfo<'_>) -> Self {
        Self(Instant::now())
    }
}

impl FromRequest<'_> for ResponseStatus {
    fn extract(facts: &RequestInfo<'_>) -> Self {
        Self(facts.status)
    }
}

impl<'a> FromRequest<'a> for RequestUrl<'a> {
    fn extract(facts: &RequestInfo<'a>) -> Self {
        Self { path: facts.paths.first().and_then(Option::as_ref), query: facts.head.uri().query() }
    }
}
