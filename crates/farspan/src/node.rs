//! A running node: its cores, its place in the mesh, and its services.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_config::Plan;
use farspan_flow::{Account, Budget, Ledger};
use farspan_mesh::{Handlers, JoinError, Mesh, backoff, start_trunks};
use farspan_model::{Ending, NodeName, Protocol, Reason, Record};
use farspan_services::forward::Forward;
use farspan_services::{Router, exit};
use farspan_transport::{Bound, Cores, Dialer};
use farspan_wire::trunk::Dial;
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::membership::{Membership, Standing};
use crate::output::{join, plural};
use crate::status::Status;

/// How often a draining node looks whether its last flow has ended.
const DRAIN_POLL: Duration = Duration::from_millis(20);

pub struct Node {
    cores: Cores,
    ledger: Arc<Ledger>,
    router: Arc<Router>,
    /// The flows that this node dials for others.
    exit: Arc<Account>,
    /// Each runs for as long as whoever attached it holds it.
    services: Mutex<Vec<Weak<Forward>>>,
    pub mesh_address: Option<SocketAddr>,
}

/// The part of starting that may have to wait for another node.
pub struct Entry {
    standing: Standing,
    folder: PathBuf,
    bound: Option<Bound>,
}

impl Node {
    /// A node with no services yet. [`Node::enter_mesh`] brings up its trunks.
    pub fn start(
        plan: &Plan,
        membership: Membership,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Result<(Arc<Self>, Entry)> {
        let Membership { name, standing } = membership;
        farspan_sys::host::raise_descriptor_limit()
            .context("cannot raise the limit on open files")?;
        let cores = Cores::start(plan.node.threads).context("cannot start threads")?;
        let (budget, dialer) = (Budget::new(plan.node.memory_limit), Arc::new(Dialer::default()));
        let ledger = Arc::new(Ledger {
            node: name.clone(),
            budget: budget.clone(),
            recorder: Box::new(recorder),
        });
        let exit = Account::new(ledger.clone(), "mesh".into());
        let handlers = Handlers::from([(
            Dial::KIND,
            exit::handler(plan.mesh.expose.clone(), dialer.clone(), exit.clone()),
        )]);
        let router = Arc::new(Router { dialer, mesh: Mesh::new(name, budget, handlers) });
        let bound = plan
            .mesh
            .listen
            .map(|address| Bound::new(Protocol::Udp, address, &cores))
            .transpose()
            .context("[mesh]")?;
        let mesh_address = bound.as_ref().map(|bound| bound.address);
        let node = Self { cores, ledger, router, exit, services: Mutex::default(), mesh_address };
        Ok((node.into(), Entry { standing, folder: plan.node.state_dir.clone(), bound }))
    }

    /// Joins first if need be, trying for as long as the inviter cannot be reached. A node that has
    /// joined before never waits.
    pub async fn enter_mesh(&self, Entry { standing, folder, bound }: Entry) -> Result<()> {
        let Router { dialer, mesh } = &*self.router;
        let identity = match standing {
            Standing::Alone => return Ok(()),
            Standing::Member(identity) => *identity,
            Standing::Joining(token) => {
                mesh.expect(token.inviter.clone());
                let mut pauses = backoff();
                let identity = loop {
                    match farspan_mesh::join(&folder, &token, mesh.name().clone(), dialer).await {
                        Err(JoinError::Unreachable(why))
                            if mesh.note_failure(&token.inviter, &why) =>
                        {
                            warn!("{why}; still trying");
                        }
                        Err(JoinError::Unreachable(_)) => {}
                        outcome => break outcome?,
                    }
                    sleep(pauses.next().unwrap_or_default()).await;
                };
                info!("joined the mesh through {}, as {}", token.inviter, identity.name);
                identity
            }
        };
        start_trunks(mesh, &identity, &folder, bound, &self.cores, dialer.clone())?;
        self.mesh_address
            .inspect(|address| info!("node {} takes trunks on {address} (udp)", identity.name));
        Ok(())
    }

    /// Starts a service, which runs until the handle is dropped.
    pub fn attach(&self, plan: farspan_config::Forward) -> Result<Arc<Forward>> {
        let name = plan.name.clone();
        let forward = Forward::start(plan, self.ledger.clone(), self.router.clone(), &self.cores);
        let forward = Arc::new(forward.with_context(|| format!("service {name}"))?);
        let (addresses, plan) = (join(forward.addresses()), forward.plan());
        info!(
            "service {name} forwards {} from {addresses} to {}",
            join(plan.protocols),
            join(&plan.to)
        );
        let mut services = self.services.lock();
        if services.len() == services.capacity() {
            services.retain(|service| service.strong_count() > 0);
        }
        services.push(Arc::downgrade(&forward));
        Ok(forward)
    }

    pub fn mesh(&self) -> &Mesh {
        &self.router.mesh
    }

    /// Says so if `name` is neither this node nor one that it knows of.
    pub fn unknown(&self, name: &NodeName) -> Option<Ending> {
        self.mesh()
            .obstacle(name)
            .filter(|ending| ending.reason == Reason::UnknownNode && name != self.mesh().name())
    }

    pub fn status(&self) -> Status {
        Status::of(&self.ledger, &self.services(), &self.exit)
    }

    /// Takes no new TCP flows, and returns when the open ones have ended. UDP flows have no end to
    /// wait for, and are served meanwhile.
    pub async fn drain(&self) {
        self.services().iter().for_each(|service| service.stop_accepting());
        self.exit.close();
        let open = || {
            let services = self.services();
            let accounts = services.iter().map(|service| service.account()).chain([&self.exit]);
            accounts.map(|account| account.open_flows(Protocol::Tcp)).sum::<u64>()
        };
        if let count @ 1.. = open() {
            info!(
                "waiting for {count} open flow{} to end; another SIGTERM, or SIGINT, stops at once",
                plural(count)
            );
        }
        while open() > 0 {
            sleep(DRAIN_POLL).await;
        }
        sleep(self.mesh().settling_time()).await;
    }

    /// Resets every flow, tells every peer, and returns when the last record is out.
    pub fn stop(&self) {
        self.cores.stop();
    }

    fn services(&self) -> Vec<Arc<Forward>> {
        self.services.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
