//! What a module can ask to be given. It names one of these, or a pair.

use std::net::IpAddr;
use std::time::Instant;

use farspan_config::Filter;
use farspan_wire::location::{Path, Prefix};
use http::{Request, StatusCode};

/// All that is known of a request. No module gets this whole.
pub(in crate::site) struct Facts<'a> {
    pub client: IpAddr,
    pub host: &'a str,
    /// As it was asked for, unless that is not valid, and as it has been rewritten.
    pub paths: &'a [Option<Path>],
    pub head: &'a Request<()>,
    pub status: Option<StatusCode>,
}

pub(super) trait Input<'a> {
    fn of(facts: &Facts<'a>) -> Self;
}

pub(super) struct Client(pub IpAddr);
pub(super) struct Now(pub Instant);
/// Absent before there is a response.
pub(super) struct Status(pub Option<StatusCode>);

/// As it was asked for.
pub(super) struct Url<'a> {
    pub path: Option<&'a Path>,
    pub query: Option<&'a str>,
}

impl Facts<'_> {
    /// Either path counts, so that a rewrite leads neither around a module nor away from one.
    pub(super) fn pass(
        &self,
        Filter { path, hosts, methods }: &Filter,
        is_under: impl Fn(&Path, &Prefix) -> bool,
    ) -> bool {
        // Some origins turn a method into capitals.
        let is_method =
            |method: &http::Method| method.as_str().eq_ignore_ascii_case(self.method().as_str());
        (path.is_root() || self.paths.iter().flatten().any(|own| is_under(own, path)))
            && (hosts.is_empty() || hosts.iter().any(|rule| rule.covers(self.host)))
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

impl Input<'_> for () {
    fn of(_: &Facts<'_>) {}
}

impl<'a, A: Input<'a>, B: Input<'a>> Input<'a> for (A, B) {
    fn of(facts: &Facts<'a>) -> Self {
        (A::of(facts), B::of(facts))
    }
}

impl Input<'_> for Client {
    fn of(facts: &Facts<'_>) -> Self {
        Self(facts.client)
    }
}

impl Input<'_> for Now {
    fn of(_: &Facts<'_>) -> Self {
        Self(Instant::now())
    }
}

impl Input<'_> for Status {
    fn of(facts: &Facts<'_>) -> Self {
        Self(facts.status)
    }
}

impl<'a> Input<'a> for Url<'a> {
    fn of(facts: &Facts<'a>) -> Self {
        Self { path: facts.paths.first().and_then(Option::as_ref), query: facts.head.uri().query() }
    }
}
