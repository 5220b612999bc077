//! Keeps the XDP filter in step with the shield, and attached to its interfaces. XDP only saves
//! work: user space checks every client anyway, so after any failure the filter is detached.

mod program;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::Result;
use farspan_model::{Protocol, printable};
use farspan_sys::xdp::DropCounts;
use program::XdpProgram;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::lifecycle::POLL_INTERVAL;
use crate::{Shield, ShieldConfig};

/// The BPF link of each interface, by its name. The filter stays attached while a link is open.
type XdpLinks = BTreeMap<String, OwnedFd>;

/// A port that a service listens on.
pub struct ProtectedPort {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub service: Arc<str>,
}

/// Keeps the links open from one worker to the next. Both calls block.
pub trait XdpLinkStore: Send + Sync {
    fn load(&self) -> XdpLinks;

    /// Replaces all stored links.
    fn store(&self, descriptors: &XdpLinks);
}

/// Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct XdpStatus {
    pub interfaces: Vec<XdpInterface>,
    /// The dropped packets by cause: `list`, `rule` (which includes bans) and `syn_limit`.
    pub dropped: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct XdpInterface {
    pub name: String,
    pub attached: bool,
    pub error: Option<String>,
}

struct XdpManager {
    shield: Arc<Shield>,
    link_store: Option<Arc<dyn XdpLinkStore>>,
    links: XdpLinks,
    /// A program that failed to load is tried again only after a change.
    program: Option<Result<XdpProgram, String>>,
    status: XdpStatus,
}

/// Returns after the first attempt to attach.
pub(crate) async fn start(shield: &Arc<Shield>, link_store: Option<Arc<dyn XdpLinkStore>>) {
    let links = link_store.as_ref().map(|store| store.load()).unwrap_or_default();
    let mut changes = shield.changes();
    let manager = XdpManager {
        shield: shield.clone(),
        link_store,
        links,
        program: None,
        status: XdpStatus::default(),
    };
    let mut manager = manager.step(true).await;
    tokio::spawn(async move {
        while let Some(current) = manager {
            let is_changed = timeout(POLL_INTERVAL, changes.changed()).await.is_ok();
            if current.shield.is_retired() {
                return;
            }
            manager = current.step(is_changed).await;
        }
    });
}

impl XdpManager {
    /// Reconciles on a blocking thread, unless XDP is not in use.
    async fn step(mut self, is_changed: bool) -> Option<Self> {
        if self.links.is_empty() && self.program.is_none() && self.shield.config().xdp.is_empty() {
            return Some(self);
        }
        let reconcile = move || {
            self.reconcile(is_changed);
            self
        };
        spawn_blocking(reconcile).await.ok()
    }

    /// Sets this worker's program on every link again. That is free if it is already there, and it
    /// undoes what a failed successor has changed.
    fn reconcile(&mut self, is_changed: bool) {
        let config = self.shield.config();
        self.program = match self.program.take() {
            _ if config.xdp.is_empty() => None,
            Some(Err(error)) if !is_changed => Some(Err(error)),
            previous => Some(
                self.update(previous.and_then(Result::ok), &config, is_changed)
                    .map_err(describe_error),
            ),
        };
        let mut previous = std::mem::take(&mut self.links);
        let mut links_changed = false;
        let mut interfaces = Vec::new();
        for (name, program) in config.xdp.iter().zip(self.program.iter().cycle()) {
            let mut attach = |program: &XdpProgram| {
                if let Some(link) = previous.remove(name) {
                    if program.filter.replace_on(link.as_fd()).is_ok() {
                        return Ok(link);
                    }
                    links_changed = true;
                }
                let link = program.filter.attach(name)?;
                links_changed = true;
                Ok(link)
            };
            let link = program
                .as_ref()
                .map_err(String::clone)
                .and_then(|program| attach(program).map_err(describe_error));
            let error = link.map(|link| self.links.insert(name.clone(), link)).err();
            interfaces.push(XdpInterface { name: name.clone(), attached: error.is_none(), error });
        }
        if let Some(store) =
            self.link_store.as_ref().filter(|_| links_changed || !previous.is_empty())
        {
            store.store(&self.links);
        }
        for XdpInterface { name, error, .. } in
            interfaces.iter().filter(|interface| !self.status.interfaces.contains(interface))
        {
            match error {
                Some(error) => {
                    warn!("no XDP on {name}, so the shield filters in user space: {error}")
                }
                None => info!("the shield drops packets by XDP on {name}"),
            }
        }
        self.status.interfaces = interfaces;
        self.shield.xdp_status.lock().clone_from(&self.status);
    }

    fn update(
        &mut self,
        mut previous: Option<XdpProgram>,
        config: &ShieldConfig,
        is_changed: bool,
    ) -> Result<XdpProgram> {
        let DropCounts { list, rule, syn_limit } =
            previous.as_mut().map(XdpProgram::collect_drops).transpose()?.unwrap_or_default();
        for (cause, count) in [("list", list), ("rule", rule), ("syn_limit", syn_limit)] {
            *self.status.dropped.entry(cause.into()).or_default() += count;
        }
        let snapshot = self.shield.snapshot.load_full();
        let reusable = previous.filter(|program| {
            Arc::ptr_eq(&program.lists, &snapshot.lists)
                && program.syn_limit == config.syns_per_client
        });
        let is_due = is_changed || reusable.is_none();
        let mut program = reusable
            .map_or_else(|| XdpProgram::load(snapshot.lists.clone(), config.syns_per_client), Ok)?;
        if is_due {
            program.set_rules(&snapshot, &config.never_block, &self.shield.ports.load())?;
        }
        program.filter.set_local_addresses(farspan_sys::host::addresses()?)?;
        Ok(program)
    }
}

fn describe_error(error: anyhow::Error) -> String {
    printable(&farspan_sys::xdp::explain(&error)).chars().take(500).collect()
}
