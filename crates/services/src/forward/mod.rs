//! `[[forward]]`: every flow that arrives goes to a fixed set of targets.

mod pool;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Account, Ledger, Permit, Tally};
use farspan_model::{Ending, Protocol, Target};
use farspan_transport::{Bound, Cores, TcpListener, UdpListener};
use pool::Pool;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Router;
use crate::route::Carried;

/// A running forward. Dropping it closes its sockets and resets its flows.
pub struct Forward {
    service: Arc<Service>,
    addresses: Vec<SocketAddr>,
    accepting: watch::Sender<bool>,
    /// One task for each socket, which owns the flows that came in by it.
    listeners: JoinSet<()>,
    udp: Vec<UdpListener>,
}

struct Service {
    plan: farspan_config::Forward,
    account: Arc<Account>,
    pool: Pool,
    router: Arc<Router>,
}

impl Forward {
    pub fn start(
        plan: farspan_config::Forward,
        ledger: Arc<Ledger>,
        router: Arc<Router>,
        cores: &Cores,
    ) -> io::Result<Self> {
        let (account, pool) = (Account::new(ledger, plan.name.clone()), Pool::new(&plan.to));
        let service = Arc::new(Service { plan, account, pool, router });
        let accepting = watch::Sender::new(true);
        let mut forward = Self {
            service: service.clone(),
            addresses: Vec::new(),
            accepting,
            listeners: JoinSet::new(),
            udp: Vec::new(),
        };
        for &(mut address) in &service.plan.listen {
            for &protocol in service.plan.protocols {
                let bound = Bound::new(protocol, address, cores)?;
                // If the kernel chose the port, the other protocol takes the same one.
                address = bound.address;
                forward.listen(protocol, bound, cores)?;
            }
            forward.addresses.push(address);
        }
        Ok(forward)
    }

    pub fn plan(&self) -> &farspan_config::Forward {
        &self.service.plan
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.service.account
    }

    pub fn tally(&self) -> Tally {
        let mut tally = self.service.account.tally();
        tally.dropped += self.udp.iter().map(UdpListener::overflowed).sum::<u64>();
        tally
    }

    /// Each target, its open flows, and what would keep a new flow from setting out for it.
    pub fn targets(&self) -> impl Iterator<Item = (&Target, usize, Option<Ending>)> {
        let Service { pool, router, .. } = &*self.service;
        pool.members()
            .iter()
            .map(|member| (&*member.target, member.flows(), router.obstacle(&member.target)))
    }

    /// Closes the TCP listeners, and lets open flows run on.
    pub fn stop_accepting(&self) {
        self.accepting.send_replace(false);
    }

    fn listen(&mut self, protocol: Protocol, bound: Bound, cores: &Cores) -> io::Result<()> {
        for (socket, core) in bound.sockets.into_iter().zip(cores.each()) {
            let _on_core = core.enter();
            let (service, account) = (self.service.clone(), self.service.account.clone());
            match protocol {
                Protocol::Tcp => self.listeners.spawn(
                    service
                        .accept_tcp(TcpListener::new(socket, account)?, self.accepting.subscribe()),
                ),
                Protocol::Udp => {
                    let listener = UdpListener::new(socket, account)?;
                    self.udp.push(listener.clone());
                    self.listeners.spawn(service.accept_udp(listener))
                }
            };
        }
        Ok(())
    }
}

impl Service {
    async fn accept_tcp(
        self: Arc<Self>,
        listener: TcpListener,
        mut accepting: watch::Receiver<bool>,
    ) {
        let mut flows = JoinSet::new();
        let accept = async {
            loop {
                tokio::select! {
                    biased;
                    Some(_) = flows.join_next() => {}
                    (permit, client) = listener.accept() => drop(flows.spawn(self.clone().serve(permit, client))),
                }
            }
        };
        tokio::select! {
            () = accept => {}
            _ = accepting.wait_for(|accepting| !accepting) => {}
        }
        drop(listener);
        while flows.join_next().await.is_some() {}
    }

    async fn accept_udp(self: Arc<Self>, listener: UdpListener) {
        let mut flows = JoinSet::new();
        listener
            .run(|permit, client| {
                while flows.try_join_next().is_some() {}
                flows.spawn(self.clone().serve(permit, client));
            })
            .await;
    }

    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    fn serve<E: Carried>(
        self: Arc<Self>,
        mut permit: Permit,
        client: E,
    ) -> impl Future<Output = ()> + Send {
        async move {
            let mut failure = None;
            for lease in self.pool.leases() {
                match self.router.reach::<E>(&mut permit, &lease.0.target).await {
                    Ok(target) => {
                        let idle_timeout = self.plan.idle_timeout_for(E::PROTOCOL);
                        return E::carry(&mut permit, &client, &target, Some(idle_timeout)).await;
                    }
                    Err(ending) => failure = Some(ending),
                }
            }
            if let Some(ending) = failure {
                client.refuse(&mut permit, ending);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use farspan_flow::Stream;

    use super::*;

    #[test]
    fn the_task_of_a_flow_stays_small() {
        fn size_of_result<A, B, C, F>(_: fn(A, B, C) -> F) -> usize {
            size_of::<F>()
        }
        let size = size_of_result(Service::serve::<Stream>);
        assert!(size <= 1024, "every idle flow holds {size} bytes for its task alone");
    }
}
