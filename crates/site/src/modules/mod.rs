//! A site's `modules`. The modules of each kind form one [`Layer`](farspan_http::Layer), in which
//! they run in the order of the file. `handler.rs` has the order of the layers.

mod auth;
mod error_page;
mod headers;
mod rate_limit;
mod reroute;
mod sessions;

use anyhow::Result;
use auth::{Auth, AuthModules};
use error_page::{ErrorPage, ErrorPages};
use farspan_http::proto::path::{PathPrefix, RequestPath};
use headers::{RequestHeaders, ResponseHeaders};
use http::Method;
use rate_limit::{RateLimit, RateLimits};
use reroute::{Reroute, Reroutes};
pub(crate) use sessions::AuthGuard;

use crate::config::{ModuleConfig, ModuleKind, RequestFilter};

#[derive(Default)]
pub(crate) struct Modules {
    pub reroutes: Reroutes,
    pub rate_limits: RateLimits,
    pub auth: Auth,
    pub request_headers: RequestHeaders,
    pub error_pages: ErrorPages,
    pub response_headers: ResponseHeaders,
}

/// An action, and the requests that it applies to.
#[derive(Clone)]
pub(crate) struct Module<A> {
    filter: RequestFilter,
    action: A,
}

/// The parts of a request that a filter looks at.
#[derive(Clone, Copy)]
pub(crate) struct RequestInfo<'a> {
    pub method: &'a Method,
    pub host: &'a str,
    pub path: Option<&'a RequestPath>,
    pub rewritten_path: Option<&'a RequestPath>,
}

impl Modules {
    /// Reads the secrets and the pages that `configs` name.
    pub fn load(configs: &[ModuleConfig]) -> Result<Self> {
        let mut modules = Self { auth: Auth::new(AuthModules::load(configs)?), ..Self::default() };
        for ModuleConfig { filter, kind } in configs {
            match kind {
                ModuleKind::Redirect { to, status } => {
                    let redirect = Reroute::Redirect { to: to.clone(), status: *status };
                    modules.reroutes.0.push(Module::new(filter, redirect));
                }
                ModuleKind::Rewrite { to } => {
                    modules
                        .reroutes
                        .0
                        .push(Module::new(filter, Reroute::Rewrite { to: to.clone() }));
                }
                ModuleKind::RateLimit(rate) => {
                    modules.rate_limits.0.push(Module::new(filter, RateLimit::new(*rate)));
                }
                ModuleKind::Auth { .. } => {}
                ModuleKind::RequestHeaders(edits) => {
                    modules.request_headers.0.push(Module::new(filter, edits.clone()));
                }
                ModuleKind::ResponseHeaders(edits) => {
                    modules.response_headers.0.push(Module::new(filter, edits.clone()));
                }
                ModuleKind::ErrorPage { statuses, file } => {
                    modules
                        .error_pages
                        .0
                        .push(Module::new(filter, ErrorPage::load(statuses, file)?));
                }
            }
        }
        Ok(modules)
    }

    /// Takes over the counts of each unchanged rate limit, and the open requests that have logged in.
    pub fn inherit(&mut self, previous: &Self) {
        self.rate_limits.inherit(&previous.rate_limits);
        self.auth.registry = previous.auth.registry.clone();
    }
}

impl<A> Module<A> {
    fn new(filter: &RequestFilter, action: A) -> Self {
        Self { filter: filter.clone(), action }
    }

    fn applies_to(&self, request: RequestInfo<'_>) -> bool {
        self.matches(request, RequestPath::is_under)
    }

    /// For a module that keeps requests out, which a change of case must not get around.
    fn guards(&self, request: RequestInfo<'_>) -> bool {
        self.matches(request, RequestPath::is_under_ignore_case)
    }

    fn matches(
        &self,
        request: RequestInfo<'_>,
        is_under: fn(&RequestPath, &PathPrefix) -> bool,
    ) -> bool {
        let RequestFilter { path: prefix, hosts, methods } = &self.filter;
        // A WebSocket is a GET to its origin, however it was asked for.
        let method =
            if request.method == Method::CONNECT { "GET" } else { request.method.as_str() };
        // Either path counts, so that a rewrite neither gets around a module nor leads away from one.
        let mut paths = request.path.into_iter().chain(request.rewritten_path);
        (prefix.is_root() || paths.any(|path| is_under(path, prefix)))
            && (hosts.is_empty() || hosts.iter().any(|rule| rule.matches(request.host)))
            // Some origins turn a method into capitals.
            && (methods.is_empty() || methods.iter().any(|own| own.as_str().eq_ignore_ascii_case(method)))
    }
}
