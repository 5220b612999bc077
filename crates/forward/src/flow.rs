//! One admitted flow, from the choice of its target to its end. The flow is retried on another target
//! for as long as none of its data has reached one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Waker};

use farspan_flow::{Channel, End, Permit, PumpOptions};
use farspan_model::{CloseCode, CloseReason, Target};
use farspan_net::proto::proxy_protocol;
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_service::targets::{
    Attempt, RetryState, TargetHandshake, TargetLease, Targets, is_target_failure,
};
use farspan_service::{EndOf, FlowInfo, FlowKind, HandoverSlot, UdpUpstream};

pub(crate) struct ForwardFlow<K: FlowKind> {
    pub options: PumpOptions,
    /// This must be dropped before `client`, whose drop lets the same sender begin another flow.
    pub handover: Option<Box<HandoverSlot>>,
    client: EndOf<K>,
    targets: Arc<Targets>,
    /// How far the listening port is from the first of its range.
    offset: u16,
    retries: RetryState,
}

impl<K: TargetHandshake> ForwardFlow<K> {
    /// `addresses` are what a PROXY header would say.
    pub fn new(
        targets: &Arc<Targets>,
        offset: u16,
        client: EndOf<K>,
        addresses: Option<ProxyAddresses>,
    ) -> Self {
        let config = &targets.config;
        let header = config
            .send_proxy_protocol
            .map(|version| proxy_protocol::encode(version, K::PROTOCOL, addresses));
        let idle_timeout = Some(targets.service.common.idle_timeout_for(K::PROTOCOL));
        let options = PumpOptions {
            idle_timeout,
            header: header.unwrap_or_default().into(),
            ..PumpOptions::default()
        };
        Self {
            options,
            handover: None,
            client,
            targets: targets.clone(),
            offset,
            retries: RetryState::default(),
        }
    }

    /// The flow's whole task.
    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    pub fn run(mut self, permit: Permit) -> impl Future<Output = ()> + Send {
        async move {
            // Boxed, so that an open flow does not carry the state of a dial.
            while let Some((lease, target)) = &Box::pin(self.connect(&permit)).await {
                let on_connected = || lease.on_connected();
                let ends = [&self.client, target];
                let outcome =
                    K::carry_leased(&permit, ends, &mut self.options, &on_connected, lease).await;
                if !self.should_retry(&permit, lease, outcome) {
                    return;
                }
            }
        }
    }

    /// Connects to the first target that can be reached. If there is none, this closes the flow.
    async fn connect(&mut self, permit: &Permit) -> Option<(TargetLease, EndOf<K>)> {
        if let Some(resumed) = self.resume(permit) {
            return Some(resumed);
        }
        // An end that is polled counts what it buffers against this flow. The pump meets any reset.
        let _ = self.client.poll_reset(&mut Context::from_waker(Waker::noop()));
        let targets = self.targets.clone();
        let mut flow =
            FlowInfo { server: self.server_addr(), ..FlowInfo::internal(&targets.service.name) };
        {
            let record = permit.record();
            flow.id = record.id;
            flow.client = record.client;
        }
        loop {
            let Attempt { lease, can_retry, timeout } =
                match self.retries.next_attempt(&targets, permit, flow.client.ip()) {
                    Ok(attempt) => attempt,
                    Err(reason) => {
                        permit.close(&[&self.client], reason);
                        return None;
                    }
                };
            self.options.has_fallback = can_retry;
            let target = match self.offset {
                0 => lease.endpoint.target.clone(),
                offset => lease.endpoint.target.with_port_offset(offset).into(),
            };
            permit.record().target = Some(target.clone());

            match targets
                .connect::<K>(flow, &lease.endpoint, &target, &self.options.header, timeout)
                .await
            {
                Ok((end, address)) => {
                    self.record_target(permit, &lease, &end, address);
                    return Some((lease, end));
                }
                Err(reason) => {
                    if !self.should_retry(permit, &lease, Err(reason)) {
                        return None;
                    }
                }
            }
        }
    }

    /// The address that the client has called, if a node that has claimed it needs to know.
    fn server_addr(&self) -> Option<SocketAddr> {
        let config = &self.targets.config;
        let Target::Published { .. } = config.to.first()?.target.first else { return None };
        let ip = match &self.handover {
            Some(slot) => slot.local_ip()?,
            None => self.client.socket()?.raw().local_addr().ok()?.as_socket()?.ip(),
        };
        let port = self.targets.service.listen.first()?.first.port() + self.offset;
        Some(SocketAddr::new(ip.to_canonical(), port))
    }

    /// Carries on from where an earlier worker had this flow, if one did and its port can be had.
    fn resume(&mut self, permit: &Permit) -> Option<(TargetLease, EndOf<K>)> {
        let UdpUpstream { target, member, source, address } =
            self.handover.as_mut()?.inherited.take()?;
        let connector =
            Some(&self.targets.connector).filter(|connector| connector.relays.is_none())?;
        let end = End::Socket(connector.egress.udp_takeover(source, address).ok()?);
        let lease = self.targets.pool.resume(member, target.parse().ok()?);
        permit.record().target = Some(lease.endpoint.target.clone());
        self.record_target(permit, &lease, &end, Some(address));
        Some((lease, end))
    }

    fn record_target(
        &self,
        permit: &Permit,
        lease: &TargetLease,
        end: &EndOf<K>,
        address: Option<SocketAddr>,
    ) {
        let mut record = permit.record();
        record.address = address;
        if let (Some(slot), Some(target), Some(address)) = (&self.handover, &record.target, address)
            && let Some(source) =
                end.socket().and_then(|socket| socket.raw().local_addr().ok()?.as_socket())
        {
            slot.store(UdpUpstream {
                target: target.to_string(),
                member: lease.key,
                source,
                address,
            });
        }
    }

    /// Tells the pool how an attempt went, and closes the flow unless another is to follow.
    fn should_retry(
        &mut self,
        permit: &Permit,
        lease: &TargetLease,
        outcome: Result<(), CloseReason>,
    ) -> bool {
        let reason =
            outcome.as_ref().err().cloned().or_else(|| permit.record().close_reason.clone());
        if let Some(reason) = reason
            && is_target_failure(&reason, outcome.is_err())
            // Few ports of a range may be in use, and a scanner tries them all.
            && (self.offset == 0 || reason.code != CloseCode::ConnectionRefused)
        {
            lease.on_failure(&reason);
        }
        match outcome {
            Ok(()) => return false,
            Err(_) if self.options.has_fallback => self.retries.exclude(lease),
            Err(reason) => permit.close(&[&self.client], reason),
        }
        self.options.has_fallback
    }
}

#[cfg(test)]
mod tests {
    use farspan_service::Tcp;

    use super::*;

    #[test]
    fn the_task_of_a_flow_stays_small() {
        fn size_of_result<A, B, F>(_: fn(A, B) -> F) -> usize {
            size_of::<F>()
        }
        // With Tokio's own 128 bytes or so, the task then fits the allocator's class of 1,024.
        let size = size_of_result(ForwardFlow::<Tcp>::run);
        assert!(size <= 912, "every idle flow holds {size} bytes for its task alone");
    }
}
