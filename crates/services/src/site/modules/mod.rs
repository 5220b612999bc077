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
use auth::Logins;
pub(super) use detour::Detour;
use detour::{Redirect, Rewrite};
use error_page::{ErrorPage, Page};
use farspan_config::{Filter, HeaderEdits, ModuleKind};
use farspan_flow::Permit;
use farspan_wire::location::Path;
use headers::Headers;
use http::HeaderMap;
pub(super) use inputs::Facts;
use inputs::Input;
use rate_limit::RateLimit;
pub(super) use sessions::Session;
use sessions::Sessions;

use super::answer::Answer;

trait Module: Send + Sync + 'static {
    type Input<'a>: Input<'a>;
    type Output;

    fn run(&self, input: Self::Input<'_>) -> Self::Output;
}

/// Lets a request pass, or answers it.
type Verdict<T = ()> = Result<T, Box<Answer>>;

/// The phases, in their order.
#[derive(Default)]
pub(super) struct Modules {
    /// The first that applies decides.
    detour: Phase<Detour>,
    /// Each must let the request pass. These come first, so that they also bound guesses at a secret.
    limit: Phase<Verdict>,
    logins: Arc<Logins>,
    request: Phase<Arc<HeaderEdits>>,
    /// The first that has a page decides.
    error: Phase<Option<Page>>,
    response: Phase<Arc<HeaderEdits>>,
    /// For a reload to carry over.
    limits: Vec<(Filter, RateLimit)>,
    sessions: Arc<Sessions>,
}

struct Phase<O>(Vec<(Filter, Step<O>)>);

type Step<O> = Box<dyn Fn(&Facts<'_>) -> O + Send + Sync>;

impl Modules {
    /// Reads the secrets and the pages that they name.
    pub fn load(plans: &[farspan_config::Module]) -> Result<Self> {
        let mut all = Self { logins: Logins::load(plans)?, ..Self::default() };
        for farspan_config::Module { filter, kind } in plans {
            match kind {
                ModuleKind::Redirect { to, status } => all.detour.add(
                    filter,
                    Redirect { from: filter.path.clone(), to: to.clone(), status: *status },
                ),
                ModuleKind::Rewrite { to } => {
                    all.detour.add(filter, Rewrite { from: filter.path.clone(), to: to.clone() })
                }
                ModuleKind::RateLimit(rate) => {
                    all.limits.push((filter.clone(), RateLimit::new(*rate)))
                }
                ModuleKind::Auth { .. } => {}
                ModuleKind::RequestHeaders(edits) => {
                    all.request.add(filter, Headers(edits.clone()))
                }
                ModuleKind::ResponseHeaders(edits) => {
                    all.response.add(filter, Headers(edits.clone()))
                }
                ModuleKind::ErrorPage { statuses, file } => {
                    all.error.add(filter, ErrorPage::load(statuses, file)?)
                }
            }
        }
        all.inherit(&Self { sessions: Sessions::new(all.logins.clone()), ..Self::default() });
        Ok(all)
    }

    /// Each rate limit that has not changed goes on counting where it was, and open requests stay known.
    pub fn inherit(&mut self, earlier: &Self) {
        self.sessions = earlier.sessions.clone();
        let mut earlier = earlier.limits.clone();
        self.limit = Phase::default();
        for (filter, limit) in &mut self.limits {
            let same = earlier.iter().position(|it| it.0 == *filter && it.1.rate == limit.rate);
            same.into_iter().for_each(|at| *limit = earlier.remove(at).1);
            self.limit.add(filter, limit.clone());
        }
    }

    pub fn detour(&self, facts: &Facts<'_>) -> Option<Detour> {
        self.detour.run(facts).next()
    }

    pub fn limit(&self, facts: &Facts<'_>) -> Verdict {
        self.limit.guard(facts).collect()
    }

    /// Returns the user, if a module has asked for one, and notes it in the record. While `session`
    /// lasts, a reload that withdraws the login ends the flow.
    pub async fn log_in(
        &self,
        facts: &Facts<'_>,
        permit: &Permit,
        session: &Session,
    ) -> Verdict<Option<Arc<String>>> {
        let identities = self.logins.authenticate(facts).await?;
        let Some(user) = identities.last().map(|it| it.name.clone()) else { return Ok(None) };
        permit.record().user = Some(user.clone());
        self.sessions.enter(session, permit, facts, &self.logins, identities)?;
        Ok(Some(user))
    }

    /// Takes the site's own secrets out of a request that is bound for an origin.
    pub async fn remove_secrets(&self, fields: &mut HeaderMap, client: IpAddr) -> Verdict {
        self.logins.remove_secrets(fields, client).await
    }

    pub fn has_auth(&self) -> bool {
        !self.logins.is_empty()
    }

    pub fn edit_request(&self, facts: &Facts<'_>, fields: &mut HeaderMap) {
        self.request.run(facts).for_each(|edits| headers::apply(&edits, fields));
    }

    pub fn error_page(&self, facts: &Facts<'_>) -> Option<Page> {
        self.error.run(facts).flatten().next()
    }

    pub fn edit_response(&self, facts: &Facts<'_>, fields: &mut HeaderMap) {
        self.response.run(facts).for_each(|edits| headers::apply(&edits, fields));
    }
}

impl<O> Phase<O> {
    fn add<M: Module<Output = O>>(&mut self, filter: &Filter, module: M) {
        self.0.push((filter.clone(), Box::new(move |facts| module.run(Input::of(facts)))));
    }

    fn run(&self, facts: &Facts<'_>) -> impl Iterator<Item = O> {
        self.0
            .iter()
            .filter(|(filter, _)| facts.pass(filter, Path::is_under))
            .map(|(_, step)| step(facts))
    }

    /// For modules that keep requests out, which a change of case must not lead around.
    fn guard(&self, facts: &Facts<'_>) -> impl Iterator<Item = O> {
        self.0
            .iter()
            .filter(|(filter, _)| facts.pass(filter, Path::is_under_in_any_case))
            .map(|(_, step)| step(facts))
    }
}

impl<O> Default for Phase<O> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
