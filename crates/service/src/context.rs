//! What a node hands to a service that is being built.

use std::path::PathBuf;
use std::sync::Arc;

use farspan_acme::AcmeManager;
use farspan_flow::{FlowRegistry, ServiceState};
use farspan_net::Runtimes;
use farspan_shield::{Shield, ShieldHandle};
use futures_util::future::BoxFuture;
use http::Extensions;
use parking_lot::Mutex;

use crate::{Connector, Exit, Router, RunningService, Service, ServiceConfig};

/// The parts of a node that all of its services use.
pub struct NodeContext {
    pub registry: Arc<FlowRegistry>,
    pub router: Arc<Router>,
    pub exit: Arc<Exit>,
    pub shield: Arc<Shield>,
    pub acme: Arc<AcmeManager>,
    pub published_names: Arc<dyn PublishedNames>,
    pub runtimes: Runtimes,
    pub state_dir: PathBuf,
    /// True until this worker first runs its services, if an earlier worker runs them meanwhile.
    pub is_taking_over: bool,
    /// See [`Self::shared`].
    pub extensions: Mutex<Extensions>,
}

/// The host names under which other nodes publish this machine's services.
pub trait PublishedNames: Send + Sync {
    fn contains<'a>(&'a self, host: &'a str) -> BoxFuture<'a, bool>;
}

/// The parts that every service has, made from the settings that all kinds share.
pub struct ServiceContext<'a> {
    pub node: &'a NodeContext,
    pub config: &'a Arc<ServiceConfig>,
    pub state: &'a Arc<ServiceState>,
    pub shield: &'a Arc<ShieldHandle>,
    pub connector: &'a Connector,
    pub(crate) previous: Option<&'a RunningService>,
}

impl NodeContext {
    /// The node's one `T`, which `init` makes at the first call.
    pub fn shared<T: Send + Sync + 'static>(&self, init: impl FnOnce() -> Arc<T>) -> Arc<T> {
        self.extensions.lock().get_or_insert_with(init).clone()
    }
}

impl<'a> ServiceContext<'a> {
    /// The service of the same name that the new one is to replace, if that is a `T`.
    pub fn previous<T: Service>(&self) -> Option<&'a T> {
        self.previous?.downcast_ref()
    }
}
