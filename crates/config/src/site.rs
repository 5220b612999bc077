//! What a compiled `[[site]]` has beside what every service does.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_http::proto::location::PathPrefix;
use farspan_model::units::Rate;
use farspan_model::{ClaimRule, ClientAcl, HttpVersion, NameRoutes, NameRule};
use http::{HeaderName, HeaderValue, Method, StatusCode};

use crate::{ForwardConfig, Secret};

/// How long an origin may take to answer, and a client to go on with its body.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct SiteConfig {
    /// Those that `routes` are for.
    pub hosts: Vec<NameRule>,
    /// If present, a client from a private address may ask only for these and for local names.
    pub allowed_hosts: Option<Vec<NameRule>>,
    pub routes: Vec<RouteConfig>,
    /// In the file's order.
    pub modules: Vec<ModuleConfig>,
    pub redirect_from: Vec<SocketAddr>,
    pub accept_publish: Vec<ClaimRule>,
    /// The senders whose word on the client is taken.
    pub trust_forwarded: Option<ClientAcl>,
    pub timeout: Duration,
}

/// Who answers for one of a site's host names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostUse {
    /// The site's own routes.
    Routes,
    /// The node that claims the name. Nobody else does, even while the name has no holder.
    Offered,
}

#[derive(Debug)]
pub struct RouteConfig {
    pub path: PathPrefix,
    pub action: RouteAction,
}

#[derive(Debug)]
pub enum RouteAction {
    Files(Arc<FilesConfig>),
    Origin {
        targets: Arc<ForwardConfig>,
        /// When absent, it is 2 for gRPC and 1.1 for the rest.
        http: Option<HttpVersion>,
        timeout: Duration,
        /// The origin gets the path without the route's own part.
        strips_path: bool,
    },
}

#[derive(Debug)]
pub struct FilesConfig {
    pub root: PathBuf,
    pub index: Vec<String>,
    /// What is served in place of a page that is missing.
    pub fallback: Option<PathBuf>,
    pub shows_dotfiles: bool,
    pub is_precompressed: bool,
    /// The files that are never served, wherever they are.
    pub secrets: Vec<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct ModuleConfig {
    pub filter: RequestFilter,
    pub kind: ModuleKind,
}

/// An empty list stands for all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestFilter {
    pub path: PathPrefix,
    pub hosts: Vec<NameRule>,
    pub methods: Vec<Method>,
}

#[derive(Debug, Clone)]
pub enum ModuleKind {
    /// `to` takes the place of the filter's path.
    Redirect {
        to: String,
        status: StatusCode,
    },
    Rewrite {
        to: String,
    },
    RateLimit(Rate),
    /// The challenge, and each user's name and secret.
    Auth {
        challenge: HeaderValue,
        users: Vec<(Arc<str>, Secret)>,
    },
    RequestHeaders(Arc<HeaderEdits>),
    ResponseHeaders(Arc<HeaderEdits>),
    /// With no statuses, it is for every error.
    ErrorPage {
        statuses: Vec<StatusCode>,
        file: PathBuf,
    },
}

/// In the order in which they are made.
#[derive(Debug)]
pub struct HeaderEdits {
    pub remove: Vec<HeaderName>,
    pub set: Vec<(HeaderName, HeaderValue)>,
    pub add: Vec<(HeaderName, HeaderValue)>,
}

impl SiteConfig {
    /// Each rule of `hosts` and `accept_publish`. Where both have the same rule, an exact name is
    /// the routes' and a wildcard is offered.
    pub fn host_rules(&self) -> impl Iterator<Item = (&NameRule, HostUse)> {
        let offered = self.accept_publish.iter().filter_map(ClaimRule::hosts);
        let is_exact = |rule: &NameRule| matches!(rule, NameRule::Exact(_));
        let own = self.hosts.iter().filter({
            let offered = offered.clone();
            move |&rule| is_exact(rule) || offered.clone().all(|other| other != rule)
        });
        let offered = offered.filter(move |&rule| !is_exact(rule) || !self.hosts.contains(rule));
        own.map(|rule| (rule, HostUse::Routes)).chain(offered.map(|rule| (rule, HostUse::Offered)))
    }

    /// [`Self::host_rules`], for looking up a name. The most specific rule decides.
    pub fn host_uses(&self) -> NameRoutes<HostUse> {
        let mut uses = NameRoutes::default();
        self.host_rules().for_each(|(rule, host_use)| _ = uses.insert(rule, host_use));
        uses
    }

    pub fn origins(&self) -> impl Iterator<Item = &Arc<ForwardConfig>> {
        self.routes.iter().filter_map(|route| match &route.action {
            RouteAction::Origin { targets, .. } => Some(targets),
            RouteAction::Files(_) => None,
        })
    }
}
