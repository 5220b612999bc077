//! What every kind of service is made of.
//!
//! A kind is one crate. Its [`ServiceKind`] reads a table of the file into a [`ServiceConfig`], whose
//! [`KindConfig`] builds a [`Service`]. The node hands that service what its listeners accept. The
//! service picks a target from its [`Targets`], and reaches it by its [`Connector`], so any kind works
//! with any egress.

mod accept;
mod client_limit;
pub mod config;
mod context;
mod coverage;
mod exit;
mod flow_kind;
mod frontend;
mod handover;
mod kind;
pub mod login;
mod router;
mod running;
pub mod targets;

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;

pub use accept::{AcceptedQuic, AcceptedTcp, AcceptedUdp, Binding, ListenerState, called_address};
pub use client_limit::{ClientLimiter, ConnectionGuard};
pub use config::ServiceConfig;
pub use context::{NodeContext, PublishedNames, ServiceContext};
pub use exit::{Exit, FlowOrigin};
use farspan_flow::{Permit, ServiceState};
use farspan_model::{CloseCode, CloseReason, Party};
pub use flow_kind::{EndOf, FlowKind, Tcp, Udp};
pub use frontend::{Frontend, HttpConnection};
pub use handover::{HandoverSlot, UdpHandover, UdpUpstream, UdpUpstreams};
pub use kind::{Advice, KindConfig, ServiceBuilder, ServiceKind};
pub use router::{Connector, FlowInfo, Router, close_gracefully, wait_connected};
pub use running::{LoadedService, RunningService};
use targets::Targets;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

/// The part of a running service that its kind supplies.
///
/// A service never changes. New settings make a new service, which takes over from its predecessor
/// whatever must last. The `accept_` methods must not block: each spawns a task on its thread.
pub trait Service: Any + Send + Sync {
    /// Decides on a new TCP connection by its client's address. The default applies `allow` and `deny`,
    /// and leaves `limits` until the service can tell the client why it is refused.
    fn admit(&self, permit: &Permit, state: &ServiceState) -> Result<(), CloseReason> {
        let client = permit.record().client.ip();
        state.allows(client).then_some(()).ok_or(CloseCode::Denied.by(Party::Node))
    }

    /// Counts a connection that will carry many flows against its client, before TLS is spent on it.
    fn reserve_connection(
        &self,
        _client: IpAddr,
        _listener: &ListenerState,
    ) -> Result<ConnectionGuard, CloseReason> {
        Ok(ConnectionGuard::default())
    }

    /// Takes a TCP connection, after the listener's handshake.
    fn accept_tcp(self: Arc<Self>, permit: Permit, accepted: AcceptedTcp<'_>);

    /// Takes a flow of datagrams that has been admitted.
    fn accept_udp(self: Arc<Self>, permit: Permit, accepted: AcceptedUdp) {
        permit.close(&[&accepted.client], CloseCode::Unsupported.by(Party::Node));
    }

    /// Takes a QUIC connection, before its handshake. See [`ServiceConfig::has_quic`].
    fn accept_quic(self: Arc<Self>, _accepted: AcceptedQuic<'_>) {}

    /// The service's pools of targets. The node starts them, probes them and reports on them.
    fn targets(&self) -> Vec<&Arc<Targets>> {
        Vec::new()
    }

    /// Why none of the service's flows can get through, if that is known.
    fn error(&self) -> Option<CloseReason> {
        None
    }

    /// Puts the settings in force, and returns how many open flows they forbade. `tasks` run until the
    /// service is replaced, and `runtime` is for those that carry traffic.
    fn start(self: Arc<Self>, _tasks: &mut JoinSet<()>, _runtime: &Handle) -> usize {
        0
    }

    /// Whether a reload that finds the same settings and files may leave the service as it is.
    fn is_reusable(&self) -> bool {
        true
    }

    /// Closes the open flows that the service's own rules have come to forbid, and returns how many. A
    /// reload calls this in place of [`Self::start`] on a service that it leaves as it is.
    fn recheck_flows(&self) -> usize {
        0
    }

    /// Closes the open flows that the logins and rules in `config` forbid, and returns how many. This
    /// is for flows that no successor takes over. `config` is absent if the service has been removed,
    /// and may be of another kind.
    fn enforce(&self, _config: Option<&ServiceConfig>) -> anyhow::Result<usize> {
        Ok(0)
    }

    /// Tells clients to take their next requests elsewhere, because the node is stopping.
    fn drain(&self) {}

    /// Lets go of whatever `successor` does not take over. Open flows run on.
    fn retire(&self, _successor: Option<&RunningService>, _reason: CloseCode) {}
}
