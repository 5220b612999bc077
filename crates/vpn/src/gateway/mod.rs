//! The server side of a VPN: its device, leases and open tunnels, which all last through reloads.
//! The leases are also saved in the state folder, so an address outlasts an upgrade or a restart.

mod preflight;
mod tunnel;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use farspan_flow::{Budget, ServiceState};
use farspan_http::MasqueTunnel;
use farspan_model::{CloseCode, CloseReason, DropCause, Party};
use farspan_net::Runtimes;
use farspan_service::NodeContext;
use http::HeaderValue;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::{JoinSet, spawn_blocking};
use tracing::{error, warn};
pub use tunnel::{GatewayTunnel, ResolvedScope};

use crate::VpnConfig;
use crate::proto::ip::segment::GsoPacket;
use crate::proto::leases::{AddressLease, LeaseTable};
use crate::tun::{TunDevice, TunEndpoint};

/// The least time between two writes of the leases.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);

/// An aborted tunnel is gone within one interval, unless its thread is busy.
const EVICT_INTERVAL: Duration = Duration::from_millis(2);
const EVICT_ATTEMPTS: usize = 100;

pub struct VpnGateway {
    state: Arc<ServiceState>,
    runtimes: Runtimes,
    file: PathBuf,
    table: RwLock<TunnelTable>,
    leases: Mutex<LeaseTable>,
    unsaved: Notify,
    last_error: Mutex<Option<CloseReason>>,
}

struct TunnelTable {
    config: Arc<VpnConfig>,
    /// The device, or the reason why the gateway has closed.
    device: Result<Arc<TunDevice>, CloseReason>,
    tasks: JoinSet<()>,
    /// The open tunnels, by their index in the pool.
    endpoints: HashMap<usize, TunEndpoint>,
}

/// The user and machine that a lease is for.
pub struct LeaseOwner {
    user: Arc<str>,
    device: Option<Arc<str>>,
}

/// One tunnel's hold on its index in the pool.
pub struct LeaseGuard {
    gateway: Arc<VpnGateway>,
    index: usize,
}

/// The JSON form of this is public.
#[derive(Serialize, Deserialize)]
pub struct VpnStatus {
    pub dev: String,
    pub tunnels: usize,
    /// The clients that the pool has room for.
    pub capacity: usize,
}

#[derive(Default, Serialize, Deserialize)]
struct StoredLeases {
    leases: Vec<AddressLease>,
}

impl VpnGateway {
    /// Returns `previous` if it has the same device. A new gateway carries nothing until it is started.
    pub fn for_config(
        config: &Arc<VpnConfig>,
        state: &Arc<ServiceState>,
        node: &NodeContext,
        previous: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let existing = previous
            .and_then(|gateway| gateway.table.read().device.clone().ok())
            .filter(|device| device.name() == config.device);
        let device = match &existing {
            Some(device) => device.clone(),
            None => TunDevice::open(&config.device, node.runtimes.count(), !node.is_taking_over)?,
        };
        ensure!(
            device.has_ipv6() || config.pools.iter().all(|pool| pool.addr().is_ipv4()),
            "its `pool` has IPv6, which is off on this host; remove that prefix, or run `sysctl -w net.ipv6.conf.all.disable_ipv6=0`"
        );
        if let Some(same) = existing.and(previous) {
            return Ok(same.clone());
        }
        let file = node.state_dir.join(format!("vpn/{}.json", state.name));
        let StoredLeases { leases } = farspan_state::read_json(&file)?.unwrap_or_default();
        // An earlier worker's device must stay as it is, until this one is sure to take over.
        if !node.is_taking_over {
            configure(&device, config)?;
        }
        let table = TunnelTable {
            config: config.clone(),
            device: Ok(device),
            tasks: JoinSet::new(),
            endpoints: HashMap::new(),
        };
        Ok(Arc::new(Self {
            state: state.clone(),
            runtimes: node.runtimes.clone(),
            file,
            table: table.into(),
            leases: LeaseTable::restore(leases).into(),
            unsaved: Notify::new(),
            last_error: None.into(),
        }))
    }

    /// Applies `config` to the device, and starts reading it if that has not been done.
    pub fn start(self: &Arc<Self>, config: &Arc<VpnConfig>) {
        let table = &mut *self.table.write();
        let TunnelTable { device: Ok(device), tasks, .. } = table else { return };
        *self.last_error.lock() =
            configure(device, config).err().map(|error| self.log_error(&error));
        table.config = config.clone();
        if !tasks.is_empty() {
            return;
        }
        for (queue, runtime) in self.runtimes.iter().take(device.queues()).enumerate() {
            let reader = self.clone();
            let watcher = self.clone();
            let read = device.read(queue, self.state.clone(), move |gso| reader.deliver(gso));
            tasks.spawn_on(async move { watcher.fail(&read.await) }, runtime);
        }
        tasks.spawn(self.clone().save_leases());
    }

    /// Ends every tunnel, and releases the device.
    pub fn close(&self, reason: &CloseReason) {
        let mut table = self.table.write();
        table.endpoints.drain().for_each(|(_, endpoint)| endpoint.abort(reason.clone()));
        table.device = Err(reason.clone());
        table.tasks = JoinSet::new();
    }

    pub fn last_error(&self) -> Option<CloseReason> {
        self.last_error.lock().clone()
    }

    pub fn status(&self) -> VpnStatus {
        let TunnelTable { config, endpoints, .. } = &*self.table.read();
        let capacity = config.pool().capacity();
        VpnStatus { dev: config.device.clone(), tunnels: endpoints.len(), capacity }
    }

    /// Ends the tunnel that this machine has left behind, which would count against its limits.
    pub async fn evict(&self, LeaseOwner { user, device }: &LeaseOwner) {
        for _ in 0..EVICT_ATTEMPTS {
            let held = device.as_ref().and_then(|device| self.leases.lock().held_by(user, device));
            let Some(index) = held else { return };
            self.table.read().endpoints.get(&index).inspect(|previous| previous.abort(evicted()));
            tokio::time::sleep(EVICT_INTERVAL).await;
        }
    }

    pub fn lease(self: &Arc<Self>, owner: &LeaseOwner) -> Result<LeaseGuard, CloseReason> {
        let table = &*self.table.read();
        table.device.as_ref().map_err(CloseReason::clone)?;
        let capacity = table.config.pool().capacity();
        let allocated = self.leases.lock().allocate(&owner.user, owner.device.as_ref(), capacity);
        let Some(allocated) = allocated else {
            return Err(CloseCode::OutOfAddresses.by(Party::Node).with_detail(format_args!(
                "all {capacity} addresses of the VPN's pool are in use; widen `pool` in the proxy's `vpn`, or end a tunnel with `farspan flows --close`"
            )));
        };
        if allocated.is_new {
            self.unsaved.notify_one();
        }
        Ok(LeaseGuard { gateway: self.clone(), index: allocated.index })
    }

    /// Sends the packets for `index` to `tunnel` from now on, and ends the tunnel that had them.
    fn register(
        &self,
        index: usize,
        tunnel: MasqueTunnel,
        budget: &Budget,
    ) -> Result<TunEndpoint, CloseReason> {
        let mut table = self.table.write();
        let endpoint = TunEndpoint::new(table.device.clone()?, tunnel, Party::Target, budget);
        if let Some(previous) = table.endpoints.insert(index, endpoint.clone()) {
            previous.abort(evicted());
        }
        Ok(endpoint)
    }

    fn unregister(&self, index: usize, endpoint: &TunEndpoint) {
        let endpoints = &mut self.table.write().endpoints;
        if endpoints.get(&index).is_some_and(|current| current.ptr_eq(endpoint)) {
            endpoints.remove(&index);
        }
    }

    /// Hands a packet from the device to the tunnel of its destination.
    fn deliver(&self, gso: GsoPacket<'_>) {
        let TunnelTable { config, endpoints, .. } = &*self.table.read();
        let index = config.pool().index_of(gso.packet.destination);
        match index.and_then(|index| endpoints.get(&index)) {
            Some(endpoint) => endpoint.deliver(gso),
            // No ICMP error is sent, since the client may only be between two tunnels.
            None => self.state.count_drops(DropCause::NoRoute, gso.count() as u64),
        }
    }

    async fn save_leases(self: Arc<Self>) {
        loop {
            self.unsaved.notified().await;
            let file = self.file.clone();
            let stored = StoredLeases { leases: self.leases.lock().all().to_vec() };
            let write = spawn_blocking(move || farspan_state::write_json(&file, &stored));
            if let Ok(Err(error)) = write.await {
                let name = &self.state.name;
                warn!(
                    "service {name}: its clients may get other addresses after a restart: {error:#}"
                );
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    fn fail(&self, error: &anyhow::Error) {
        let reason = self.log_error(&anyhow::anyhow!("{error}; `farspan reload` makes it again"));
        self.close(&reason);
        *self.last_error.lock() = Some(reason);
    }

    fn log_error(&self, error: &anyhow::Error) -> CloseReason {
        error!("service {}: {error:#}", self.state.name);
        CloseCode::IoError.by(Party::Node).with_detail(format_args!("{error:#}"))
    }
}

impl LeaseOwner {
    pub fn new(user: Option<&str>, device: Option<&HeaderValue>, client: IpAddr) -> Self {
        // Only a hash is stored, so that reading the file does not help to claim an address.
        let device: Option<Arc<str>> = device.map(|id| {
            BASE64_STANDARD.encode(&digest(&SHA256, id.as_bytes()).as_ref()[..15]).into()
        });
        // No user's name has a colon, so this cannot collide with one.
        let anonymous = || format!(":{}", device.as_deref().unwrap_or(&client.to_string())).into();
        Self { user: user.map_or_else(anonymous, Arc::from), device }
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        self.gateway.leases.lock().release(self.index);
    }
}

fn evicted() -> CloseReason {
    CloseCode::Closed.by(Party::Client).with_detail("its machine has opened another tunnel")
}

fn configure(device: &TunDevice, config: &VpnConfig) -> Result<()> {
    device.set_offloads(config.has_offloads);
    device.configure(&config.pool().gateways(), BTreeSet::new())
}
