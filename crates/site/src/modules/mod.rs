//! A site's request logic, as small modules. A [`Module`] is a function from what it declares as its
//! input to a value that says what should happen. It sees nothing else, changes nothing itself and
//! does no I/O. Its kind fixes its phase, and it runs only if its filter passes.
//! `docs/modules.md` shows how to add one.

mod auth;
mod detour;
mod error_page;
mod headers;
mod inputs;
mod rate_limit;
mod sessions;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use auth::AuthModules;
pub(super) use detour::Reroute;
use detour::{Redirect, Rewrite};
use error_page::{ErrorBody, ErrorPage};
use farspan_flow::Permit;
use farspan_http::proto::location::RequestPath;
use headers::HeadersModule;
use http::HeaderMap;
use inputs::FromRequest;
pub(super) use inputs::RequestInfo;
use rate_limit::RateLimit;
pub(super) use sessions::AuthGuard;
use sessions::AuthRegistry;

use super::answer::LocalReply;
use crate::config::{HeaderEdits, ModuleConfig, ModuleKind, RequestFilter};

trait Module: Send + Sync + 'static {
    type Input<'a>: FromRequest<'a>;
    type Output;

    fn run(&self, input: Self::Input<'_>) -> Self::Output;
}

/// Lets a request pass, or answers it.
type ModuleResult<T = ()> = Result<T, Box<LocalReply>>;

/// The phases, in their order.
#[derive(Default)]
pub(super) struct Modules {
    /// The first that applies decides.
    reroute: ModulePhase<Reroute>,
    /// Each must let the request pass. These come first, so that they also bound guesses at a secret.
    limit: ModulePhase<ModuleResult>,
    auth: Arc<AuthModules>,
    request: ModulePhase<Arc<HeaderEdits>>,
    /// The first that has a page decides.
    error: ModulePhase<Option<ErrorBody>>,
    response: ModulePhase<Arc<HeaderEdits>>,
    /// For a reload to carry over.
    limits: Vec<(RequestFilter, RateLimit)>,
    auth_registry: Arc<AuthRegistry>,
}

struct ModulePhase<O>(Vec<(RequestFilter, ModuleFn<O>)>);

type ModuleFn<O> = Box<dyn Fn(&RequestInfo<'_>) -> O + Send + Sync>;

impl Modules {
    /// Reads the secrets and the pages that they name.
    pub fn load(plans: &[ModuleConfig]) -> Result<Self> {
        let mut all = Self { auth: AuthModules::load(plans)?, ..Self::default() };
        for ModuleConfig { filter, kind } in plans {
            match kind {
                ModuleKind::Redirect { to, status } => all.reroute.add(
                    filter,
                    Redirect { from: filter.path.clone(), to: to.clone(), status: *status },
                ),
                ModuleKind::Rewrite { to } => {
                    all.reroute.add(filter, Rewrite { from: filter.path.clone(), to: to.clone() })
                }
                ModuleKind::RateLimit(rate) => {
                    all.limits.push((filter.clone(), RateLimit::new(*rate)))
                }
                ModuleKind::Auth { .. } => {}
                ModuleKind::RequestHeaders(edits) => {
                    all.request.add(filter, HeadersModule(edits.clone()))
                }
                ModuleKind::ResponseHeaders(edits) => {
                    all.response.add(filter, HeadersModule(edits.clone()))
                }
                ModuleKind::ErrorPage { statuses, file } => {
                    all.error.add(filter, ErrorPage::load(statuses, file)?)
                }
            }
        }
        all.inherit(&Self {
            auth_registry: AuthRegistry::new(all.auth.clone()),
            ..Self::default()
        });
        Ok(all)
    }

    /// Each rate limit that has not changed goes on counting where it was, and open requests stay known.
    pub fn inherit(&mut self, previous: &Self) {
        self.auth_registry = previous.auth_registry.clone();
        let mut previous = previous.limits.clone();
        self.limit = ModulePhase::default();
        for (filter, limit) in &mut self.limits {
            let same = previous.iter().position(|it| it.0 == *filter && it.1.rate == limit.rate);
            same.into_iter().for_each(|at| *limit = previous.remove(at).1);
            self.limit.add(filter, limit.clone());
        }
    }

    pub fn reroute(&self, facts: &RequestInfo<'_>) -> Option<Reroute> {
        self.reroute.run(facts).next()
    }

    pub fn limit(&self, facts: &RequestInfo<'_>) -> ModuleResult {
        self.limit.run_ignore_case(facts).collect()
    }

    /// Returns the user, if a module has asked for one, and notes it in the record. While `session`
    /// lasts, a reload that withdraws the login ends the flow.
    pub async fn authenticate(
        &self,
        facts: &RequestInfo<'_>,
        permit: &Permit,
        session: &AuthGuard,
    ) -> ModuleResult<Option<Arc<String>>> {
        let identities = self.auth.authenticate(facts).await?;
        let Some(user) = identities.last().map(|it| it.name.clone()) else { return Ok(None) };
        permit.record().user = Some(user.clone());
        self.auth_registry.register(session, permit, facts, &self.auth, identities)?;
        Ok(Some(user))
    }

    /// Takes the site's own secrets out of a request that is bound for an origin.
    pub async fn strip_credentials(&self, fields: &mut HeaderMap, client: IpAddr) -> ModuleResult {
        self.auth.strip_credentials(fields, client).await
    }

    pub fn has_auth(&self) -> bool {
        !self.auth.is_empty()
    }

    pub fn edit_request(&self, facts: &RequestInfo<'_>, fields: &mut HeaderMap) {
        self.request.run(facts).for_each(|edits| headers::apply(&edits, fields));
    }

    pub fn error_page(&self, facts: &RequestInfo<'_>) -> Option<ErrorBody> {
        self.error.run(facts).flatten().next()
    }

    pub fn edit_response(&self, facts: &RequestInfo<'_>, fields: &mut HeaderMap) {
        self.response.run(facts).for_each(|edits| headers::apply(&edits, fields));
    }
}

impl<O> ModulePhase<O> {
    fn add<M: Module<Output = O>>(&mut self, filter: &RequestFilter, module: M) {
        self.0
            .push((filter.clone(), Box::new(move |facts| module.run(FromRequest::extract(facts)))));
    }

    fn run(&self, facts: &RequestInfo<'_>) -> impl Iterator<Item = O> {
        self.0
            .iter()
            .filter(|(filter, _)| facts.matches(filter, RequestPath::is_under))
            .map(|(_, step)| step(facts))
    }

    /// For modules that keep requests out, which a change of case must not lead around.
    fn run_ignore_case(&self, facts: &RequestInfo<'_>) -> impl Iterator<Item = O> {
        self.0
            .iter()
            .filter(|(filter, _)| facts.matches(filter, RequestPath::is_under_ignore_case))
            .map(|(_, step)| step(facts))
    }
}

impl<O> Default for ModulePhase<O> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
