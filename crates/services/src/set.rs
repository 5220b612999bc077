//! The services that a node runs, changed all at once or not at all. [`Services::prepare`] does
//! whatever can fail, and [`Services::commit`] nothing that can.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_model::{Ending, Party, Protocol, Ranged, Reason};
use farspan_transport::acme::{Acme, Settings};
use farspan_transport::{Binder, Cores, Spot};
use futures_util::future::join_all;
use tokio::task::JoinSet;

use crate::Router;
use crate::Tie;
use crate::door::{Door, Way};
use crate::forward::Forward;
use crate::port::{Closed, Port};
use crate::publish::Publisher;
use crate::siblings::Siblings;

/// A longer range has one socket for each port, dealt out among the threads, to save descriptors.
const SHORT_RANGE: u16 = 16;
/// How long a worker that has been replaced keeps its sockets: for replies that are under way, and
/// for attached commands and claims to move to its successor.
const LINGER: Duration = Duration::from_secs(1);

pub struct Services {
    pub acme: Arc<Acme>,
    pub publisher: Arc<Publisher>,
    siblings: Arc<Siblings>,
    binder: Arc<dyn Binder>,
    cores: Cores,
    ports: HashMap<Spot, Port>,
    running: Vec<Running>,
}

pub struct Prepared {
    services: Vec<Running>,
    doors: HashMap<Spot, Door>,
    new_ports: HashMap<Spot, Closed>,
}

struct Running {
    forward: Arc<Forward>,
    /// With the ports that the kernel chose.
    addresses: Vec<Ranged<SocketAddr>>,
    upkeep: JoinSet<()>,
}

impl Services {
    pub fn new(
        state_dir: &Path,
        router: &Arc<Router>,
        binder: Arc<dyn Binder>,
        cores: Cores,
    ) -> Self {
        let siblings = Arc::new(Siblings::new(router.clone()));
        let asked = siblings.clone();
        let acme = Arc::new(Acme::new(
            state_dir,
            Box::new(move |name| Box::pin(asked.clone().ask(name.into()))),
        ));
        siblings.serve(Arc::downgrade(&acme));
        Self {
            acme,
            publisher: Publisher::new(&router.mesh),
            siblings,
            binder,
            cores,
            ports: HashMap::new(),
            running: Vec::new(),
        }
    }

    /// Binds what `forwards` listen on and the running services do not.
    pub fn prepare<'a>(
        &self,
        forwards: impl Iterator<Item = &'a Arc<Forward>>,
    ) -> Result<Prepared> {
        let mut prepared =
            Prepared { services: Vec::new(), doors: HashMap::new(), new_ports: HashMap::new() };
        for forward in forwards {
            let ranges = forward.plan.listen.iter().enumerate();
            let addresses: Result<_> = ranges
                .map(|(index, &range)| self.listen(&mut prepared, forward, index, range))
                .collect();
            let addresses = addresses.with_context(|| format!("service {}", forward.plan.name))?;
            prepared.services.push(Running {
                forward: forward.clone(),
                addresses,
                upkeep: JoinSet::new(),
            });
        }
        Ok(prepared)
    }

    /// Makes the change, takes over the UDP flows in `ties`, and returns how many open flows the
    /// new rules forbade.
    pub async fn commit(&mut self, prepared: Prepared, acme: Settings, ties: Vec<Tie>) -> usize {
        let Prepared { mut services, doors, mut new_ports } = prepared;
        let mut earlier: HashMap<_, _> =
            self.running.drain(..).map(|it| (it.forward.plan.name.clone(), it)).collect();
        let mut closed = 0;
        for Running { forward, upkeep, .. } in &mut services {
            match earlier.remove(&forward.plan.name).filter(|it| Arc::ptr_eq(&it.forward, forward))
            {
                Some(same) => *upkeep = same.upkeep,
                None => closed += forward.start(upkeep),
            }
        }
        self.running = services;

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
        self.publisher.tend(self.running.iter().map(|it| &it.forward), &self.acme);
        *self.siblings.listed.lock() = acme.nodes.clone();
        // The ports are open by now, for the CA to call.
        let by_acme = self.running.iter().filter_map(|it| {
            Some((it.forward.acme_names()?.clone(), it.forward.certificate.clone()?))
        });
        self.acme.tend(acme, by_acme.collect());
        close(unwanted, Reason::Shutdown).await;
        closed
    }

    /// Each service, and where it listens.
    pub fn each(&self) -> impl Iterator<Item = (&Arc<Forward>, &[Ranged<SocketAddr>])> {
        self.running.iter().map(|running| (&running.forward, &running.addresses[..]))
    }

    /// Brings the services' counts up to date with the kernel's.
    pub fn audit(&self) {
        self.ports.values().for_each(Port::audit);
    }

    /// The UDP flows that a successor can take over.
    pub fn ties(&self) -> Vec<Tie> {
        self.ports.values().flat_map(Port::ties).collect()
    }

    /// Closes the TCP listeners. UDP flows have no end to wait for, and are served on.
    pub async fn stop_accepting(&mut self) {
        self.publisher.withdraw();
        close(self.ports.extract_if(|spot, _| !spot.udp).collect(), Reason::Shutdown).await;
    }

    /// Leaves every port to a successor at once. Awaiting what it returns lets go of them.
    pub async fn retire(&mut self, settling: Duration) -> impl Future<Output = ()> + use<> {
        join_all(self.ports.values_mut().map(Port::stop)).await;
        self.running.iter_mut().for_each(|running| running.upkeep.abort_all());
        self.acme.tend(Settings::default(), HashMap::new());
        let (ports, publisher) = (self.ports.drain().collect(), self.publisher.clone());
        async move {
            tokio::time::sleep(LINGER + 2 * settling).await;
            publisher.withdraw();
            close(ports, Reason::Upgraded).await;
        }
    }

    /// Sets up doors for entry number `index` of the service's `listen`.
    fn listen(
        &self,
        prepared: &mut Prepared,
        forward: &Arc<Forward>,
        index: usize,
        mut range: Ranged<SocketAddr>,
    ) -> Result<Ranged<SocketAddr>> {
        let threads = if range.more < SHORT_RANGE { self.cores.count() } else { 1 };
        for &protocol in forward.plan.protocols {
            for (address, offset) in range.each() {
                let spot =
                    Spot::new(protocol, address, format_args!("{} {index}", forward.plan.name));
                let spot = Spot { mptcp: forward.plan.mptcp && protocol == Protocol::Tcp, ..spot };
                let address = match (self.ports.get(&spot), prepared.new_ports.entry(spot.clone()))
                {
                    (Some(port), _) => port.address(),
                    (None, Entry::Occupied(port)) => port.get().address(),
                    (None, Entry::Vacant(place)) => place
                        .insert(Closed::bind(
                            &self.binder,
                            &spot,
                            threads,
                            &self.cores,
                            forward.account.budget(),
                        )?)
                        .address(),
                };
                // If the kernel chose the port, the other protocol takes the same one.
                range.first.set_port(address.port() - offset);
                let way = Way { forward: forward.clone(), offset };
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
