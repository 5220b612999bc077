//! A VPN's device, its leases and its open tunnels, which last through reloads. The leases are also
//! in the state folder, so an address outlasts an upgrade or a restart.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use farspan_config::Vpn;
use farspan_flow::{Account, Budget};
use farspan_logic::leases::{Lease, Leases};
use farspan_model::{DropCause, Ending, Party, Reason};
use farspan_transport::Cores;
use farspan_transport::http::Capsules;
use farspan_transport::tun::{Device, Outlet};
use farspan_wire::ip::segment::Bundle;
use http::HeaderValue;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::{JoinSet, spawn_blocking};
use tracing::{error, warn};

use super::pool::Pool;

/// Between two writes of the leases.
const SAVE_PAUSE: Duration = Duration::from_millis(100);

/// A tunnel that has been told to end is gone within one pause, unless its thread is busy.
const DISPLACE_PAUSE: Duration = Duration::from_millis(2);
const DISPLACE_TRIES: usize = 100;

/// What a node gives a gateway.
pub(crate) struct Grounds<'a> {
    pub state_dir: &'a Path,
    pub cores: &'a Cores,
    /// An earlier worker may have the device.
    pub has_elders: bool,
}

pub(crate) struct Gateway {
    account: Arc<Account>,
    cores: Cores,
    file: PathBuf,
    table: RwLock<Table>,
    leases: Mutex<Leases>,
    unsaved: Notify,
    trouble: Mutex<Option<Ending>>,
}

struct Table {
    plan: Arc<Vpn>,
    /// Until it is closed.
    device: Result<Arc<Device>, Ending>,
    tasks: JoinSet<()>,
    /// By their places.
    outlets: HashMap<usize, Outlet>,
}

/// Whom a lease is for.
pub(super) struct Holder {
    user: Arc<str>,
    device: Option<Arc<str>>,
}

/// One tunnel's hold on its place.
pub(super) struct Tenancy {
    gateway: Arc<Gateway>,
    pub place: usize,
    outlet: Option<Outlet>,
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
struct Stored {
    leases: Vec<Lease>,
}

impl Gateway {
    /// `earlier` itself if it has the same device. A new one carries nothing until it is started.
    pub fn for_plan(
        plan: &Arc<Vpn>,
        account: &Arc<Account>,
        grounds: &Grounds<'_>,
        earlier: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let held = earlier
            .and_then(|it| it.table.read().device.clone().ok())
            .filter(|it| it.name() == plan.device);
        let device = held.clone().map_or_else(
            || Device::open(&plan.device, grounds.cores.count(), !grounds.has_elders),
            Ok,
        )?;
        ensure!(
            device.has_ipv6() || plan.pools.iter().all(|it| it.addr().is_ipv4()),
            "its `pool` has IPv6, which is off on this host; remove that prefix, or run `sysctl -w net.ipv6.conf.all.disable_ipv6=0`"
        );
        if let Some(same) = held.and(earlier) {
            return Ok(same.clone());
        }
        let file = grounds.state_dir.join(format!("vpn/{}.json", account.name));
        let Stored { leases } = farspan_store::read_json(&file)?.unwrap_or_default();
        // An earlier worker's device must stay as it is, until this one is sure to take over.
        if !grounds.has_elders {
            configure(&device, plan)?;
        }
        let table = Table {
            plan: plan.clone(),
            device: Ok(device),
            tasks: JoinSet::new(),
            outlets: HashMap::new(),
        };
        Ok(Arc::new(Self {
            account: account.clone(),
            cores: grounds.cores.clone(),
            file,
            table: table.into(),
            leases: Leases::restore(leases).into(),
            unsaved: Notify::new(),
            trouble: None.into(),
        }))
    }

    pub fn start(self: &Arc<Self>, plan: &Arc<Vpn>) {
        let Table { plan: own, device: Ok(device), tasks, .. } = &mut *self.table.write() else {
            return;
        };
        *self.trouble.lock() = configure(device, plan).err().map(|error| self.fault(&error));
        *own = plan.clone();
        if !tasks.is_empty() {
            return;
        }
        for (queue, core) in self.cores.each().take(device.queues()).enumerate() {
            let (reader, watcher) = (self.clone(), self.clone());
            let read =
                device.read(queue, self.account.clone(), move |bundle| reader.deliver(bundle));
            tasks.spawn_on(async move { watcher.fail(&read.await) }, core);
        }
        tasks.spawn(self.clone().save());
    }

    /// Ends every tunnel, and lets go of the device.
    pub fn close(&self, ending: &Ending) {
        let mut table = self.table.write();
        table.outlets.drain().for_each(|(_, outlet)| outlet.end(ending.clone()));
        (table.device, table.tasks) = (Err(ending.clone()), JoinSet::new());
    }

    pub fn trouble(&self) -> Option<Ending> {
        self.trouble.lock().clone()
    }

    pub fn status(&self) -> VpnStatus {
        let Table { plan, outlets, .. } = &*self.table.read();
        VpnStatus {
            dev: plan.device.clone(),
            tunnels: outlets.len(),
            capacity: Pool(&plan.pools).capacity(),
        }
    }

    /// Ends the tunnel that this machine has left behind, which would count against its limits.
    pub(super) async fn displace(&self, Holder { user, device }: &Holder) {
        for _ in 0..DISPLACE_TRIES {
            let Some(place) =
                device.as_ref().and_then(|device| self.leases.lock().held_by(user, device))
            else {
                return;
            };
            self.table.read().outlets.get(&place).inspect(|earlier| earlier.end(displaced()));
            tokio::time::sleep(DISPLACE_PAUSE).await;
        }
    }

    pub(super) fn lease(
        self: &Arc<Self>,
        Holder { user, device }: &Holder,
    ) -> Result<Tenancy, Ending> {
        let Table { plan, device: own, .. } = &*self.table.read();
        own.as_ref().map_err(Ending::clone)?;
        let capacity = Pool(&plan.pools).capacity();
        let taken = self.leases.lock().take(user, device.as_ref(), capacity).ok_or_else(|| {
            Ending::new(Reason::OutOfAddresses, Party::Node).because(format_args!(
                "all {capacity} addresses of the VPN's pool are in use; widen `pool` in the proxy's `vpn`, or end a tunnel with `farspan flows --close`"))
        })?;
        if taken.is_new {
            self.unsaved.notify_one();
        }
        Ok(Tenancy { gateway: self.clone(), place: taken.place, outlet: None })
    }

    /// No ICMP tells that a client is away, since it may be only between two tunnels.
    fn deliver(&self, bundle: Bundle<'_>) {
        let Table { plan, outlets, .. } = &*self.table.read();
        match Pool(&plan.pools)
            .place(bundle.packet.destination)
            .and_then(|place| outlets.get(&place))
        {
            Some(outlet) => outlet.deliver(bundle),

            None => self.account.count_drops(DropCause::NoRoute, bundle.count() as u64),
        }
    }

    async fn save(self: Arc<Self>) {
        loop {
            self.unsaved.notified().await;
            let (file, leases) = (self.file.clone(), self.leases.lock().all().to_vec());
            if let Ok(Err(error)) =
                spawn_blocking(move || farspan_store::write_json(&file, &Stored { leases })).await
            {
                warn!(
                    "service {}: its clients may get other addresses after a restart: {error:#}",
                    self.account.name
                );
            }
            tokio::time::sleep(SAVE_PAUSE).await;
        }
    }

    fn fail(&self, error: &anyhow::Error) {
        let ending = self.fault(&anyhow::anyhow!("{error}; `farspan reload` makes it again"));
        self.close(&ending);
        *self.trouble.lock() = Some(ending);
    }

    fn fault(&self, error: &anyhow::Error) -> Ending {
        error!("service {}: {error:#}", self.account.name);
        Ending::new(Reason::IoError, Party::Node).because(format_args!("{error:#}"))
    }
}

impl Holder {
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

impl Tenancy {
    /// Has the place's packets go to `tunnel`, and ends the one that has had them.
    pub fn attach(&mut self, tunnel: Capsules, budget: &Budget) -> Result<Outlet, Ending> {
        let mut table = self.gateway.table.write();
        let outlet = Outlet::new(table.device.clone()?, tunnel, Party::Target, budget);
        if let Some(earlier) = table.outlets.insert(self.place, outlet.clone()) {
            earlier.end(displaced());
        }
        Ok(self.outlet.insert(outlet).clone())
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let outlets = &mut self.gateway.table.write().outlets;
        if outlets
            .get(&self.place)
            .zip(self.outlet.as_ref())
            .is_some_and(|(held, own)| held.is(own))
        {
            outlets.remove(&self.place);
        }
        self.gateway.leases.lock().release(self.place);
    }
}

fn displaced() -> Ending {
    Ending::new(Reason::Closed, Party::Client).because("its machine has opened another tunnel")
}

fn configure(device: &Device, plan: &Vpn) -> Result<()> {
    device.set_offloads(plan.has_offloads);
    device.configure(&Pool(&plan.pools).gateways(), BTreeSet::new())
}
