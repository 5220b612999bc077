//! The steps from a table in the file to a service: parse, load and build. None of them changes
//! what the node runs, so a failure in any leaves it as it was.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use farspan_config::reader::{self, Value};

use crate::config::ParseContext;
use crate::{NodeContext, RunningService, Service, ServiceConfig, ServiceContext};

/// A kind of service, as the node's list of kinds has it. What all services of a kind share is in
/// [`NodeContext::shared`], and the methods with defaults look after that.
pub trait ServiceKind: Sync {
    /// The key of the kind's tables, such as `site` for `[[site]]`.
    fn key(&self) -> &'static str;

    /// Reads one table, and does no I/O.
    fn parse(
        &self,
        table: Value<'_>,
        context: &mut ParseContext<'_>,
    ) -> reader::Result<ServiceConfig>;

    /// Called when a node starts, whether or not it has a service of this kind.
    fn init(&self, _node: &NodeContext) {}

    /// Called after each change, with all the services that the node then runs.
    fn on_commit(&self, _node: &NodeContext, _services: &[Arc<RunningService>]) {}

    /// Called when the node retires all of its services.
    fn retire(&self, _node: &NodeContext) {}
}

/// The settings that only one kind of service has.
pub trait KindConfig: Any + Debug + Send + Sync {
    /// Reads the secrets and files that the settings name. `farspan check` does this without a node.
    fn load(self: Arc<Self>) -> anyhow::Result<ServiceBuilder>;

    /// What the service does on `addresses`, as the log says it after the service's name.
    fn describe(&self, service: &ServiceConfig, addresses: &str) -> String;

    /// Checks `service`, which was read from `table`, against `all` the services of its file.
    fn check_among(
        &self,
        _table: Value<'_>,
        _service: &ServiceConfig,
        _all: &[Arc<ServiceConfig>],
    ) -> reader::Result<()> {
        Ok(())
    }

    /// What the operator should know about this host before the service runs on it.
    fn advice(&self) -> Advice {
        Advice::default()
    }

    /// Whether the sandbox must let the service open a TUN device.
    fn needs_tun(&self) -> bool {
        false
    }
}

/// Makes a service that takes no flows yet, from what [`KindConfig::load`] has read.
pub type ServiceBuilder =
    Box<dyn FnOnce(&ServiceContext<'_>) -> anyhow::Result<Arc<dyn Service>> + Send>;

#[derive(Default)]
pub struct Advice {
    /// Problems that are known to stop traffic.
    pub warnings: Vec<String>,
    /// Requirements that cannot be checked from here.
    pub notes: Vec<String>,
}

impl ServiceConfig {
    /// The kind's advice, with the service's name before each line.
    pub fn advice(&self) -> Advice {
        let Advice { warnings, notes } = self.kind_config.advice();
        let named = |text| format!("service {}: {text}", self.name);
        Advice {
            warnings: warnings.into_iter().map(named).collect(),
            notes: notes.into_iter().map(named).collect(),
        }
    }
}
