//! The services that a node runs, changed all at once or not at all. [`Services::build`] and
//! [`Services::prepare`] do whatever can fail, and [`Services::commit`] nothing that can.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::mem::discriminant;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_flow::Ledger;
use farspan_model::{Ending, Party, Protocol, Ranged, Reason};
use farspan_shield::Shield;
use farspan_transport::acme::{Acme, Settings};
use farspan_transport::carrier::Lineage;
use farspan_transport::{Binder, Cores, Spot};
use futures_util::future::join_all;
use tokio::task::JoinSet;

use crate::Exit;
use crate::Router;
use crate::Tie;
use crate::door::{Door, WayIn};
use crate::port::{Port, Premises, Unopened};
use crate::postgres::Pools;
use crate::proxy::vpn::Grounds;
use crate::publish::Publisher;
use crate::service::{Materials, Service, Workshop};
use crate::siblings::Siblings;
use crate::site::Tenants;
use crate::validation::{HTTP_PORT, Validations};

/// A longer range has one socket for each port, dealt out among the threads, to save descriptors.
const SHORT_RANGE: u16 = 16;
/// How long a worker that has been replaced keeps its sockets: for replies that are under way, and
/// for attached commands and claims to move to its successor.
const LINGER: Duration = Duration::from_secs(1);

pub struct Services {
    pub acme: Arc<Acme>,
    pub publisher: Arc<Publisher>,
    pub pools: Arc<Pools>,
    siblings: Arc<Siblings>,
    validations: Arc<Validations>,
    tenants: Arc<Tenants>,
    premises: Premises,
    ledger: Arc<Ledger>,
    shield: Arc<Shield>,
    router: Arc<Router>,
    state_dir: PathBuf,
    ports: HashMap<Spot, Port>,
    running: Vec<Running>,
    /// From an earlier worker, until the first commit.
    is_taking_over: bool,
}

pub struct Prepared {
    services: Vec<Running>,
    doors: HashMap<Spot, Door>,
    new_ports: HashMap<Spot, Unopened>,
}

struct Running {
    service: Arc<Service>,
    /// With the ports that the kernel chose.
    addresses: Vec<Ranged<SocketAddr>>,
    upkeep: JoinSet<()>,
}

impl Services {
    pub fn new(
        state_dir: &Path,
        (router, exit): (&Arc<Router>, &Arc<Exit>),
        ledger: &Arc<Ledger>,
        shield: &Arc<Shield>,
        binder: Arc<dyn Binder>,
        cores: Cores,
        lineage: Arc<Lineage>,
    ) -> Self {
        let siblings = Arc::new(Siblings::new(router.clone()));
        let asked = siblings.clone();
        let acme = Arc::new(Acme::new(
            state_dir,
            Box::new(move |name| Box::pin(asked.clone().ask(name.into()))),
        ));
        siblings.serve(Arc::downgrade(&acme));
        Self {
            validations: Validations::start(&acme, &siblings, shield, &binder, &ledger.budget),
            acme,
            publisher: Publisher::new(&router.mesh),
            pools: Pools::start(&router.mesh, exit),
            siblings,
            tenants: Arc::default(),
            is_taking_over: !lineage.elders.is_empty(),
            premises: Premises { binder, cores, lineage },
            ledger: ledger.clone(),
            shield: shield.clone(),
            router: router.clone(),
            state_dir: state_dir.into(),
            ports: HashMap::new(),
            running: Vec::new(),
        }
    }

    /// Services that take no flows yet. Each takes over from a running one of its name.
    pub fn build(
        &self,
        plans: Vec<(farspan_config::Service, Materials)>,
    ) -> Result<Vec<Arc<Service>>> {
        let earlier: HashMap<_, _> =
            self.running.iter().map(|it| (&it.service.plan.name, &*it.service)).collect();

        let workshop = Workshop {
            ledger: &self.ledger,
            router: &self.router,
            shield: &self.shield,
            acme: &self.acme,
            tenants: &self.tenants,
            publisher: &self.publisher,
            pools: &self.pools,
            grounds: Grounds {
                state_dir: &self.state_dir,
                cores: &self.premises.cores,
                has_elders: self.is_taking_over,
            },
        };
        let build = |(plan, materials): (farspan_config::Service, _)| {
            let earlier = earlier.get(&plan.name).copied();
            Service::new(plan, materials, &workshop, earlier).map(Arc::new)
        };
        plans.into_iter().map(build).collect()
    }

    /// Binds what `services` listen on and the running services do not.
    pub fn prepare<'a>(
        &self,
        services: impl Iterator<Item = &'a Arc<Service>>,
    ) -> Result<Prepared> {
        let mut prepared =
            Prepared { services: Vec::new(), doors: HashMap::new(), new_ports: HashMap::new() };
        for service in services {
            let ranges = service.plan.listen.iter().enumerate();
            let listen = || {
                let mut addresses = ranges
                    .map(|(index, &range)| {
                        self.listen(&mut prepared, WayIn::to(service), index, range)
                    })
                    .collect::<Result<Vec<_>>>()?;
                let way = WayIn {
                    redirect_to: addresses.first().map(|own| own.first.port()),
                    ..WayIn::to(service)
                };
                for &first in service.plan.site().iter().flat_map(|site| &site.redirect_from) {
                    addresses.push(self.listen(
                        &mut prepared,
                        way.clone(),
                        addresses.len(),
                        Ranged { first, more: 0 },
                    )?);
                }
                anyhow::Ok(addresses)
            };
            let addresses = listen();
            let addresses = addresses.with_context(|| format!("service {}", service.plan.name))?;
            prepared.services.push(Running {
                service: service.clone(),
                addresses,
                upkeep: JoinSet::new(),
            });
        }
        Door::share_names(&mut prepared.doors);
        prepared.doors.iter_mut().try_for_each(|(spot, door)| self.complete(spot, door))?;
        Ok(prepared)
    }

    /// Makes the change, takes over the UDP flows in `ties`, and returns how many open flows the
    /// new rules forbade.
    pub async fn commit(&mut self, prepared: Prepared, acme: Settings, ties: Vec<Tie>) -> usize {
        let Prepared { mut services, doors, mut new_ports } = prepared;
        let mut earlier: HashMap<_, _> =
            self.running.drain(..).map(|it| (it.service.plan.name.clone(), it)).collect();
        let mut closed = 0;
        for Running { service, upkeep, .. } in &mut services {
            match earlier.remove(&service.plan.name) {
                Some(same) if Arc::ptr_eq(&same.service, service) => *upkeep = same.upkeep,
                replaced => {
                    if let Some(Running { service: replaced, .. }) = replaced {
                        replaced.retire(Some(service), Reason::Shutdown);
                        if discriminant(&replaced.role) != discriminant(&service.role) {
                            closed += replaced.withdraw_users();
                        }
                    }
                    closed += service.start(upkeep, self.premises.cores.next());
                }
            }
        }
        for removed in earlier.values() {
            closed += removed.service.withdraw_users();
            removed.service.retire(None, Reason::Shutdown);
        }
        (self.running, self.is_taking_over) = (services, false);
        self.tenants.set(self.running.iter().map(|it| &*it.service));

        let mut ties_by_port: HashMap<_, Vec<_>> = HashMap::new();
        ties.into_iter().for_each(|tie| ties_by_port.entry(tie.listen).or_default().push(tie));
        let unwanted: Vec<_> = self.ports.extract_if(|spot, _| !doors.contains_key(spot)).collect();
        for (spot, door) in doors {
            if let Some(port) = self.ports.get(&spot) {
                port.set_door(door);
            } else if let Some(port) = new_ports.remove(&spot) {
                let ties = ties_by_port.get(&port.address()).map_or(&[][..], Vec::as_slice);
                self.ports.insert(spot, port.open(door, ties));
            }
        }
        let entrance = |(spot, port): (&Spot, &Port)| {
            port.entrance(if spot.udp { Protocol::Udp } else { Protocol::Tcp })
        };
        self.publisher.tend(self.running.iter().map(|it| &it.service), &self.acme);
        *self.siblings.listed.lock() = acme.nodes.clone();
        // The ports are open by now, for the CA to call.
        let by_acme = self.running.iter().filter_map(|it| {
            Some((it.service.acme_names()?.clone(), it.service.certificate.clone()?))
        });
        let redirecting = self
            .running
            .iter()
            .filter(|it| it.service.plan.site().is_some_and(|site| !site.redirect_from.is_empty()));
        let has_http_port = redirecting.clone().next().is_some()
            || self.ports.keys().any(|spot| !spot.udp && spot.address.port() == HTTP_PORT);
        self.validations.set_ports(self.ports.iter().filter_map(entrance).collect(), has_http_port);
        self.acme.tend(
            acme,
            by_acme.collect(),
            redirecting.filter_map(|it| it.service.acme_names().cloned()).collect(),
        );
        close(unwanted, Reason::Shutdown).await;
        closed
    }

    /// Each service, and where it listens.
    pub fn each(&self) -> impl Iterator<Item = (&Arc<Service>, &[Ranged<SocketAddr>])> {
        self.running.iter().map(|running| (&running.service, &running.addresses[..]))
    }

    /// Brings the services' counts up to date with the kernel's.
    pub fn audit(&self) {
        self.ports.values().for_each(Port::audit);
    }

    /// Has each order that has failed tried again soon.
    pub fn retry_certificates(&self) {
        self.acme.retry();
    }

    /// Closes the open flows that the shield would now stop.
    pub fn sweep(&self) {
        for Running { service, .. } in &self.running {
            service.account.close_flows(|record| {
                service
                    .sentry
                    .objection(record.protocol, record.client.ip(), record.start)
                    .map(Ending::from)
            });
        }
        self.ports.values().for_each(Port::sweep);
    }

    /// The UDP flows that a successor can take over.
    pub fn ties(&self) -> Vec<Tie> {
        self.ports.values().flat_map(Port::ties).collect()
    }

    /// Closes the TCP listeners. UDP flows have no end to wait for, and are served on.
    pub async fn stop_accepting(&mut self) {
        self.publisher.withdraw();
        self.ports.values().for_each(Port::dismiss_visitors);
        self.running.iter().filter_map(|it| it.service.proxy()).for_each(|proxy| proxy.stop());
        close(self.ports.extract_if(|spot, _| !spot.udp).collect(), Reason::Shutdown).await;
    }

    /// Ends those UDP flows and the IP tunnels, and has the connections to relays close.
    pub async fn stop_serving(&mut self) {
        self.wind_down(Reason::Shutdown);
        close(self.ports.extract_if(|spot, _| !spot.quic).collect(), Reason::Shutdown).await;
    }

    /// Leaves every port to a successor at once. Awaiting what it returns lets go of them.
    pub async fn retire(&mut self, settling: Duration) -> impl Future<Output = ()> + use<> {
        join_all(self.ports.values_mut().map(Port::stop)).await;
        self.wind_down(Reason::Upgraded);
        self.acme.tend(Settings::default(), HashMap::new(), HashSet::new());
        let (ports, publisher) = (self.ports.drain().collect(), self.publisher.clone());
        async move {
            tokio::time::sleep(LINGER + 2 * settling).await;
            publisher.withdraw();
            close(ports, Reason::Upgraded).await;
        }
    }

    fn wind_down(&mut self, reason: Reason) {
        self.tenants.retire();
        for Running { service, upkeep, .. } in &mut self.running {
            upkeep.abort_all();
            service.retire(None, reason);
        }
    }

    fn complete(&self, spot: &Spot, door: &mut Door) -> Result<()> {
        let secret = || {
            anyhow::Ok(farspan_store::ensure_key(&self.state_dir.join("quic.key"))?.serialize_der())
        };
        if spot.quic { door.prepare_http3(&secret()?) } else { Ok(()) }
    }

    /// Sets up doors for the service's address number `index`.
    fn listen(
        &self,
        prepared: &mut Prepared,
        way: WayIn,
        index: usize,
        mut range: Ranged<SocketAddr>,
    ) -> Result<Ranged<SocketAddr>> {
        let threads = if range.more < SHORT_RANGE { self.premises.cores.count() } else { 1 };
        let service = &way.service;
        for &protocol in way.redirect_to.map_or(service.plan.protocols, |_| &[Protocol::Tcp]) {
            for (address, offset) in range.each() {
                let spot =
                    Spot::new(protocol, address, format_args!("{} {index}", service.plan.name));
                let spot = Spot {
                    mptcp: service.plan.mptcp && !spot.udp,
                    quic: service.forward().is_none() && spot.udp,
                    ..spot
                };
                let way = WayIn { offset, ..way.clone() };
                let address = match (self.ports.get(&spot), prepared.new_ports.entry(spot.clone()))
                {
                    (Some(port), _) => port.address(),
                    (None, Entry::Occupied(port)) => port.get().address(),
                    (None, Entry::Vacant(place)) => {
                        let mut door = Door::new(address, way.clone(), self.acme.clone());
                        self.complete(&spot, &mut door)?;
                        place
                            .insert(Unopened::bind(&self.premises, &spot, threads, door)?)
                            .address()
                    }
                };
                // If the kernel chose the port, the other protocol takes the same one.
                range.first.set_port(address.port() - offset);
                match prepared.doors.entry(spot) {
                    Entry::Occupied(door) => door.into_mut().add(way),
                    Entry::Vacant(place) => {
                        _ = place.insert(Door::new(address, way, self.acme.clone()))
                    }
                }
            }
        }
        Ok(range)
    }
}

async fn close(ports: Vec<(Spot, Port)>, reason: Reason) {
    let ending = Ending::new(reason, Party::Node);
    join_all(ports.into_iter().map(|(_, port)| port.close(&ending))).await;
}
