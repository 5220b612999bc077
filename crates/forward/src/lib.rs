//! `[[forward]]` and `[[publish]]`: each TCP connection or flow of datagrams goes to one of a pool of
//! targets, byte for byte.

mod config;
mod flow;

use std::sync::Arc;

use config::ForwardConfig;
pub use config::{ForwardKind, PublishKind, claimed_service};
use farspan_flow::{Permit, ServiceState};
use farspan_model::CloseReason;
use farspan_net::ReadAhead;
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_service::targets::Targets;
use farspan_service::{
    AcceptedTcp, AcceptedUdp, KindConfig, Service, ServiceBuilder, ServiceConfig, Tcp, Udp,
};
use flow::ForwardFlow;

struct Forward {
    targets: Arc<Targets>,
}

impl KindConfig for ForwardConfig {
    fn load(self: Arc<Self>) -> anyhow::Result<ServiceBuilder> {
        let originator = self.targets.load_tls()?;
        Ok(Box::new(move |context| {
            let previous = context.previous::<Forward>().map(|forward| &*forward.targets);
            let targets = Targets::new(context, &self.targets, originator, previous).into();
            Ok(Arc::new(Forward { targets }))
        }))
    }

    fn describe(&self, service: &ServiceConfig, addresses: &str) -> String {
        let protocols: Vec<_> = service.protocols.iter().map(ToString::to_string).collect();
        format!("forwards {} from {addresses} to {}", protocols.join(", "), self.targets)
    }
}

impl Service for Forward {
    /// A forward has no way to tell a client why it is refused, so `limits` apply at once.
    fn admit(&self, permit: &Permit, _state: &ServiceState) -> Result<(), CloseReason> {
        permit.admit()
    }

    fn accept_tcp(self: Arc<Self>, permit: Permit, accepted: AcceptedTcp<'_>) {
        let own_addresses = || {
            Some(ProxyAddresses { client: accepted.sample.client, server: accepted.server_addr()? })
        };
        // Only a PROXY header needs the addresses, and finding them may cost a system call.
        let addresses = self
            .targets
            .config
            .send_proxy_protocol
            .and_then(|_| accepted.proxied.or_else(own_addresses));
        let mut flow =
            ForwardFlow::<Tcp>::new(&self.targets, accepted.offset, accepted.stream, addresses);
        flow.options.early_data = accepted.read_ahead.and_then(ReadAhead::into_remaining);
        permit.spawn(|permit| flow.run(permit));
    }

    fn accept_udp(self: Arc<Self>, permit: Permit, accepted: AcceptedUdp) {
        let AcceptedUdp { client, addresses, offset, handover } = accepted;
        let mut flow = ForwardFlow::<Udp>::new(&self.targets, offset, client, Some(addresses));
        flow.handover = handover.map(Box::new);
        permit.spawn(|permit| flow.run(permit));
    }

    fn targets(&self) -> Vec<&Arc<Targets>> {
        vec![&self.targets]
    }
}
