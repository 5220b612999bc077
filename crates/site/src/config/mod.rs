//! The configuration of a `[[site]]`, beyond what every service has.

mod modules;
mod reachability;
mod site;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_config::Secret;
use farspan_http::proto::path::PathPrefix;
use farspan_model::units::Rate;
use farspan_model::{ClientAcl, HttpVersion, NameRule};
use farspan_service::config::{TargetsConfig, VirtualHosts};
use http::{HeaderName, HeaderValue, Method, StatusCode};
pub(crate) use reachability::modules::check_shared_ports;
pub(crate) use site::parse;

/// How long an origin may take to answer, and a client to go on with its body.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct SiteConfig {
    pub virtual_hosts: Arc<VirtualHosts>,
    /// If present, a client from a private address may ask only for these and for local names.
    pub allowed_hosts: Option<Vec<NameRule>>,
    pub routes: Vec<RouteConfig>,
    /// The modules are in the file's order.
    pub modules: Vec<ModuleConfig>,
    /// The senders whose `Forwarded` and `X-Forwarded-*` fields are believed.
    pub trust_forwarded: Option<ClientAcl>,
    pub timeout: Duration,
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
        targets: Arc<TargetsConfig>,
        /// `None` means HTTP/2 for gRPC, and HTTP/1.1 for everything else.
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

/// The requests that a module applies to. An empty list matches all.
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
    /// `challenge` is the value of `WWW-Authenticate`, and `users` has names and secrets.
    Auth {
        challenge: HeaderValue,
        users: Vec<(Arc<str>, Secret)>,
    },
    RequestHeaders(Arc<HeaderEdits>),
    ResponseHeaders(Arc<HeaderEdits>),
    /// With no statuses, the page is for every error.
    ErrorPage {
        statuses: Vec<StatusCode>,
        file: PathBuf,
    },
}

/// The edits are applied in the order of these fields.
#[derive(Debug)]
pub struct HeaderEdits {
    pub remove: Vec<HeaderName>,
    pub set: Vec<(HeaderName, HeaderValue)>,
    pub add: Vec<(HeaderName, HeaderValue)>,
}

impl SiteConfig {
    pub fn origins(&self) -> impl Iterator<Item = &Arc<TargetsConfig>> {
        self.routes.iter().filter_map(|route| match &route.action {
            RouteAction::Origin { targets, .. } => Some(targets),
            RouteAction::Files(_) => None,
        })
    }
}
