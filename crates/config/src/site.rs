//! What a compiled `[[site]]` has beside what every service does.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::units::Rate;
use farspan_model::{Clients, HttpVersion, NameRule, Offer};
use farspan_wire::location::Prefix;
use http::{HeaderName, HeaderValue, Method, StatusCode};

use crate::{Forward, Secret};

/// How long an origin may take to answer, and a client to go on with its body.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Site {
    /// Those that `routes` are for.
    pub hosts: Vec<NameRule>,
    pub routes: Vec<Route>,
    /// In the file's order.
    pub modules: Vec<Module>,
    pub redirect_from: Vec<SocketAddr>,
    pub accept_publish: Vec<Offer>,
    /// The senders whose word on the client is taken.
    pub trust_forwarded: Option<Clients>,
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct Route {
    pub path: Prefix,
    pub source: RouteSource,
}

#[derive(Debug)]
pub enum RouteSource {
    Files(Arc<Files>),
    Origin {
        targets: Arc<Forward>,
        /// When absent, it is 2 for gRPC and 1.1 for the rest.
        http: Option<HttpVersion>,
        timeout: Duration,
    },
}

#[derive(Debug)]
pub struct Files {
    pub root: PathBuf,
    pub index: Vec<String>,
    /// What is served in place of a page that is missing.
    pub fallback: Option<PathBuf>,
    pub shows_dotfiles: bool,
    pub is_precompressed: bool,
}

#[derive(Debug, Clone)]
pub struct Module {
    pub filter: Filter,
    pub kind: ModuleKind,
}

/// An empty list stands for all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter {
    pub path: Prefix,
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

impl Site {
    pub fn origins(&self) -> impl Iterator<Item = &Arc<Forward>> {
        self.routes.iter().filter_map(|route| match &route.source {
            RouteSource::Origin { targets, .. } => Some(targets),
            RouteSource::Files(_) => None,
        })
    }
}
