//! From a target to an end: this node dials it, or a trunk leads to the node that does.

use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{Datagrams, End, Permit, Stream, carry_datagrams, carry_stream};
use farspan_mesh::{Channel, Mesh};
use farspan_model::{Authority, Ending, NodeName, Protocol, Target};
use farspan_transport::{Dialer, Policy};
use farspan_wire::trunk::Dial;

pub struct Router {
    pub dialer: Arc<Dialer>,
    pub mesh: Arc<Mesh>,
}

/// What differs between a byte stream and datagrams, so that the rest is written once.
pub(crate) trait Carried: Sized + Send + Sync + 'static {
    const PROTOCOL: Protocol;

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        policy: Policy<'_>,
    ) -> impl Future<Output = Result<Self, Ending>> + Send;

    fn on_trunk(channel: Channel) -> Self;

    fn refuse(self, permit: &mut Permit, ending: Ending);

    fn carry(
        permit: &mut Permit,
        client: &Self,
        target: &Self,
        idle_timeout: Option<Duration>,
    ) -> impl Future<Output = ()> + Send;
}

impl Router {
    pub(crate) async fn reach<E: Carried>(
        &self,
        permit: &mut Permit,
        target: &Arc<Target>,
    ) -> Result<E, Ending> {
        permit.record.target = Some(target.clone());
        let Some(exit) = self.exit_of(target) else {
            // The operator wrote this target, so every address of it is allowed.
            return E::dial(&self.dialer, &target.authority, &|_| Ok(())).await;
        };
        let record = &permit.record;
        let request = Dial {
            id: record.id,
            service: record.service.to_string(),
            client: record.client,
            target: target.authority.clone(),
        }
        .encode();
        // Boxed, so that a local flow does not carry its state.
        Box::pin(self.mesh.open(exit, Dial::KIND, E::PROTOCOL, request)).await.map(E::on_trunk)
    }

    /// What would keep a flow from setting out for `target` now.
    pub(crate) fn obstacle(&self, target: &Target) -> Option<Ending> {
        self.mesh.obstacle(self.exit_of(target)?)
    }

    fn exit_of<'a>(&self, target: &'a Target) -> Option<&'a NodeName> {
        target.exit.as_ref().filter(|&exit| exit != self.mesh.name())
    }
}

impl Carried for Stream {
    const PROTOCOL: Protocol = Protocol::Tcp;

    async fn dial(dialer: &Dialer, target: &Authority, policy: Policy<'_>) -> Result<Self, Ending> {
        dialer.tcp(target, policy).await.map(End::Socket)
    }

    fn on_trunk(channel: Channel) -> Self {
        End::Boxed(Box::new(channel))
    }

    fn refuse(self, permit: &mut Permit, ending: Ending) {
        permit.close(&[&self], ending);
    }

    fn carry(
        permit: &mut Permit,
        client: &Self,
        target: &Self,
        idle_timeout: Option<Duration>,
    ) -> impl Future<Output = ()> + Send {
        carry_stream(permit, client, target, idle_timeout)
    }
}

impl Carried for Datagrams {
    const PROTOCOL: Protocol = Protocol::Udp;

    async fn dial(dialer: &Dialer, target: &Authority, policy: Policy<'_>) -> Result<Self, Ending> {
        dialer.udp(target, policy).await.map(End::Socket)
    }

    fn on_trunk(channel: Channel) -> Self {
        End::Boxed(Box::new(channel))
    }

    fn refuse(self, permit: &mut Permit, ending: Ending) {
        permit.close(&[&self], ending);
    }

    fn carry(
        permit: &mut Permit,
        client: &Self,
        target: &Self,
        idle_timeout: Option<Duration>,
    ) -> impl Future<Output = ()> + Send {
        carry_datagrams(permit, client, target, idle_timeout)
    }
}
