//! Keeps the XDP program in step with the shield, and on its interfaces. It only ever saves work:
//! user space judges every client all the same, so after any failure the program is taken off.

mod program;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use aya::util::KernelVersion;
use farspan_model::Protocol;
use farspan_sys::Errno;
use farspan_sys::bpf::{attach_xdp, replace_program};
use program::XdpProgram;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::Shield;
use crate::shield::POLL_INTERVAL;

/// What ties the program to each interface, by its name.
type XdpLinks = BTreeMap<String, OwnedFd>;

/// A port of a service.
pub struct ProtectedPort {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub service: Arc<str>,
}

/// Holds descriptors for a node's workers, one after another. Both calls block.
pub trait XdpLinkStore: Send + Sync {
    fn load(&self) -> XdpLinks;

    /// In place of all that it had.
    fn store(&self, descriptors: &XdpLinks);
}

/// Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct XdpStatus {
    pub interfaces: Vec<XdpInterface>,
    /// Packets, by `list`, `rule` (bans too) and `syn_limit`.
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
    /// A failure to load is tried again only after a change.
    program: Option<Result<XdpProgram, String>>,
    status: XdpStatus,
}

/// Returns after the first try.
pub(crate) async fn start(shield: &Arc<Shield>, link_store: Option<Arc<dyn XdpLinkStore>>) {
    let links = link_store.as_ref().map(|it| it.load()).unwrap_or_default();
    let mut changes = shield.changes();
    let keeper = XdpManager {
        shield: shield.clone(),
        link_store,
        links,
        program: None,
        status: XdpStatus::default(),
    };
    let step = async |mut keeper: XdpManager, is_changed| match keeper.links.is_empty()
        && keeper.program.is_none()
        && keeper.shield.config().xdp.is_empty()
    {
        true => Some(keeper),
        false => spawn_blocking(move || {
            keeper.reconcile(is_changed);
            keeper
        })
        .await
        .ok(),
    };
    let mut keeper = step(keeper, true).await;
    tokio::spawn(async move {
        while let Some(own) = keeper {
            let is_changed = timeout(POLL_INTERVAL, changes.changed()).await.is_ok();
            if own.shield.is_retired() {
                return;
            }
            keeper = step(own, is_changed).await;
        }
    });
}

impl XdpManager {
    /// Each round puts this worker's program on every link again. That costs nothing if it is
    /// there, and mends what a successor that failed has left.
    fn reconcile(&mut self, is_changed: bool) {
        let config = self.shield.config();
        self.program = match self.program.take() {
            _ if config.xdp.is_empty() => None,
            Some(Err(why)) if !is_changed => Some(Err(why)),
            previous => Some(
                self.update(previous.and_then(Result::ok), &config, is_changed)
                    .map_err(describe_error),
            ),
        };
        let mut previous = std::mem::take(&mut self.links);
        let mut is_news = false;
        let mut interfaces = Vec::new();
        for (name, program) in config.xdp.iter().zip(self.program.iter().cycle()) {
            let mut attach = |program: &XdpProgram| {
                let program = program.fd()?;
                if let Some(link) = previous.remove(name) {
                    if replace_program(link.as_fd(), program).is_ok() {
                        return Ok(link);
                    }
                    is_news = true;
                }
                let link = attach_xdp(program, farspan_sys::host::ethernet_index(name)?)?;
                is_news = true;
                Ok(link)
            };
            let link = program
                .as_ref()
                .map_err(String::clone)
                .and_then(|program| attach(program).map_err(describe_error));
            let error = link.map(|link| self.links.insert(name.clone(), link)).err();
            interfaces.push(XdpInterface { name: name.clone(), attached: error.is_none(), error });
        }
        if let Some(locker) = self.link_store.as_ref().filter(|_| is_news || !previous.is_empty()) {
            locker.store(&self.links);
        }
        for XdpInterface { name, error, .. } in
            interfaces.iter().filter(|it| !self.status.interfaces.contains(it))
        {
            match error {
                Some(why) => warn!("no XDP on {name}, so the shield filters in user space: {why}"),
                None => info!("the shield drops packets by XDP on {name}"),
            }
        }
        self.status.interfaces = interfaces;
        self.shield.xdp_status.lock().clone_from(&self.status);
    }

    fn update(
        &mut self,
        mut previous: Option<XdpProgram>,
        config: &farspan_config::ShieldConfig,
        is_changed: bool,
    ) -> Result<XdpProgram> {
        let fresh = previous.as_mut().map_or(Ok([0; 3]), XdpProgram::collect_drops)?;
        for (cause, count) in ["list", "rule", "syn_limit"].into_iter().zip(fresh) {
            *self.status.dropped.entry(cause.into()).or_default() += count;
        }
        let guard = self.shield.snapshot.load_full();
        let kept = previous.filter(|it| {
            Arc::ptr_eq(&it.lists, &guard.lists) && it.syn_limit == config.syns_per_client
        });
        let is_due = is_changed || kept.is_none();
        let mut program =
            kept.map_or_else(|| XdpProgram::load(guard.lists.clone(), config.syns_per_client), Ok)?;
        if is_due {
            program.set_rules(&guard, &config.never_block, &self.shield.ports.load())?;
        }
        program.set_local_addresses(farspan_sys::host::addresses()?).map(|()| program)
    }
}

/// Before Linux 5.11, BPF's maps count against `RLIMIT_MEMLOCK`, and fail with `EPERM` past it.
fn counts_as_locked_memory() -> bool {
    KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(5, 11, 0))
}

fn describe_error(error: anyhow::Error) -> String {
    let errno =
        error.chain().find_map(|cause| Errno::from_io_error(cause.downcast_ref::<io::Error>()?));
    let why = match errno {
        Some(Errno::PERM) if counts_as_locked_memory() => anyhow!(
            "permission denied; it needs root, or CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, and on this kernel also `ulimit -l unlimited`"
        ),
        Some(Errno::PERM) => {
            anyhow!("permission denied; it needs root, or CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN")
        }
        Some(Errno::NODEV) => anyhow!("there is no such interface"),
        Some(Errno::BUSY | Errno::EXIST) => anyhow!("another XDP program is attached to it"),
        _ => error,
    };
    farspan_model::printable(&format!("{why:#}")).chars().take(500).collect()
}
