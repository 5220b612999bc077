//! A VPN's device, its leases and its open tunnels, which last through reloads. The leases are also
//! in the state folder, so an address outlasts an upgrade or a restart.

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

use super::pool::AddressPool;
use crate::VpnConfig;
use crate::proto::ip::segment::GsoPacket;
use crate::proto::leases::{AddressLease, LeaseTable};
use crate::tun::{TunDevice, TunEndpoint};

/// Between two writes of the leases.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);

/// A tunnel that has been told to end is gone within one pause, unless its thread is busy.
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
    /// Until it is closed.
    device: Result<Arc<TunDevice>, CloseReason>,
    tasks: JoinSet<()>,
    /// By their places.
    endpoints: HashMap<usize, TunEndpoint>,
}

/// Whom a lease is for.
pub struct LeaseOwner {
    user: Arc<str>,
    device: Option<Arc<str>>,
}

/// One tunnel's hold on its place.
pub struct LeaseGuard {
    gateway: Arc<VpnGateway>,
    pub index: usize,
    endpoint: Option<TunEndpoint>,
}

/// Its JSON form is public.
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
    /// `earlier` itself if it has the same device. A new one carries nothing until it is started.
    pub fn for_config(
        config: &Arc<VpnConfig>,
        account: &Arc<ServiceState>,
        node: &NodeContext,
        previous: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let held = previous
            .and_then(|it| it.table.read().device.clone().ok())
            .filter(|it| it.name() == config.device);
        let device = held.clone().map_or_else(
            || TunDevice::open(&config.device, node.runtimes.count(), !node.is_taking_over),
            Ok,
        )?;
        ensure!(
            device.has_ipv6() || config.pools.iter().all(|it| it.addr().is_ipv4()),
            "its `pool` has IPv6, which is off on this host; remove that prefix, or run `sysctl -w net.ipv6.conf.all.disable_ipv6=0`"
        );
        if let Some(same) = held.and(previous) {
            return Ok(same.clone());
        }
        let file = node.state_dir.join(format!("vpn/{}.json", account.name));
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
            state: account.clone(),
            runtimes: node.runtimes.clone(),
            file,
            table: table.into(),
            leases: LeaseTable::restore(leases).into(),
            unsaved: Notify::new(),
            last_error: None.into(),
        }))
    }

    pub fn start(self: &Arc<Self>, config: &Arc<VpnConfig>) {
        let TunnelTable { config: own, device: Ok(device), tasks, .. } = &mut *self.table.write()
        else {
            return;
        };
        *self.last_error.lock() =
            configure(device, config).err().map(|error| self.log_error(&error));
        *own = config.clone();
        if !tasks.is_empty() {
            return;
        }
        for (queue, core) in self.runtimes.iter().take(device.queues()).enumerate() {
            let reader = self.clone();
            let watcher = self.clone();
            let read = device.read(queue, self.state.clone(), move |bundle| reader.deliver(bundle));
            tasks.spawn_on(async move { watcher.fail(&read.await) }, core);
        }
        tasks.spawn(self.clone().save());
    }

    /// Ends every tunnel, and lets go of the device.
    pub fn close(&self, close_reason: &CloseReason) {
        let mut table = self.table.write();
        table.endpoints.drain().for_each(|(_, outlet)| outlet.abort(close_reason.clone()));
        (table.device, table.tasks) = (Err(close_reason.clone()), JoinSet::new());
    }

    pub fn last_error(&self) -> Option<CloseReason> {
        self.last_error.lock().clone()
    }

    pub fn status(&self) -> VpnStatus {
        let TunnelTable { config, endpoints, .. } = &*self.table.read();
        VpnStatus {
            dev: config.device.clone(),
            tunnels: endpoints.len(),
            capacity: AddressPool(&config.pools).capacity(),
        }
    }

    /// Ends the tunnel that this machine has left behind, which would count against its limits.
    pub async fn evict(&self, LeaseOwner { user, device }: &LeaseOwner) {
        for _ in 0..EVICT_ATTEMPTS {
            let Some(place) =
                device.as_ref().and_then(|device| self.leases.lock().held_by(user, device))
            else {
                return;
            };
            self.table.read().endpoints.get(&place).inspect(|previous| previous.abort(evicted()));
            tokio::time::sleep(EVICT_INTERVAL).await;
        }
    }

    pub fn lease(
        self: &Arc<Self>,
        LeaseOwner { user, device }: &LeaseOwner,
    ) -> Result<LeaseGuard, CloseReason> {
        let TunnelTable { config, device: own, .. } = &*self.table.read();
        own.as_ref().map_err(CloseReason::clone)?;
        let capacity = AddressPool(&config.pools).capacity();
        let taken = self.leases.lock().allocate(user, device.as_ref(), capacity).ok_or_else(|| {
            CloseReason::new(CloseCode::OutOfAddresses, Party::Node).with_detail(format_args!(
                "all {capacity} addresses of the VPN's pool are in use; widen `pool` in the proxy's `vpn`, or end a tunnel with `farspan flows --close`"))
        })?;
        if taken.is_new {
            self.unsaved.notify_one();
        }
        Ok(LeaseGuard { gateway: self.clone(), index: taken.index, endpoint: None })
    }

    /// No ICMP tells that a client is away, since it may be only between two tunnels.
    fn deliver(&self, bundle: GsoPacket<'_>) {
        let TunnelTable { config, endpoints, .. } = &*self.table.read();
        match AddressPool(&config.pools)
            .index_of(bundle.packet.destination)
            .and_then(|place| endpoints.get(&place))
        {
            Some(outlet) => outlet.deliver(bundle),

            None => self.state.count_drops(DropCause::NoRoute, bundle.count() as u64),
        }
    }

    async fn save(self: Arc<Self>) {
        loop {
            self.unsaved.notified().await;
            let file = self.file.clone();
            let leases = self.leases.lock().all().to_vec();
            if let Ok(Err(error)) =
                spawn_blocking(move || farspan_state::write_json(&file, &StoredLeases { leases }))
                    .await
            {
                warn!(
                    "service {}: its clients may get other addresses after a restart: {error:#}",
                    self.state.name
                );
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    fn fail(&self, error: &anyhow::Error) {
        let close_reason =
            self.log_error(&anyhow::anyhow!("{error}; `farspan reload` makes it again"));
        self.close(&close_reason);
        *self.last_error.lock() = Some(close_reason);
    }

    fn log_error(&self, error: &anyhow::Error) -> CloseReason {
        error!("service {}: {error:#}", self.state.name);
        CloseReason::new(CloseCode::IoError, Party::Node).with_detail(format_args!("{error:#}"))
    }
}

impl LeaseOwner {
    pub fn new(user: Option<&str>, device: Option<&HeaderValue>, client: IpAddr) -> Self {
        // A hash, so that the file is no means to claim an address.
        let device: Option<Arc<str>> = device.map(|it| {
            BASE64_STANDARD.encode(&digest(&SHA256, it.as_bytes()).as_ref()[..15]).into()
        });
        // No user's name has a colon.
        let stranger = || format!(":{}", device.as_deref().unwrap_or(&client.to_string())).into();
        Self { user: user.map_or_else(stranger, Arc::from), device }
    }
}

impl LeaseGuard {
    /// Has the place's packets go to `tunnel`, and ends the one that has had them.
    pub fn attach(
        &mut self,
        tunnel: MasqueTunnel,
        budget: &Budget,
    ) -> Result<TunEndpoint, CloseReason> {
        let mut table = self.gateway.table.write();
        let outlet = TunEndpoint::new(table.device.clone()?, tunnel, Party::Target, budget);
        if let Some(previous) = table.endpoints.insert(self.index, outlet.clone()) {
            previous.abort(evicted());
        }
        Ok(self.endpoint.insert(outlet).clone())
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        let outlets = &mut self.gateway.table.write().endpoints;
        if outlets
            .get(&self.index)
            .zip(self.endpoint.as_ref())
            .is_some_and(|(held, own)| held.ptr_eq(own))
        {
            outlets.remove(&self.index);
        }
        self.gateway.leases.lock().release(self.index);
    }
}

fn evicted() -> CloseReason {
    CloseReason::new(CloseCode::Closed, Party::Client)
        .with_detail("its machine has opened another tunnel")
}

fn configure(device: &TunDevice, config: &VpnConfig) -> Result<()> {
    device.set_offloads(config.has_offloads);
    device.configure(&AddressPool(&config.pools).gateways(), BTreeSet::new())
}
