//! Active health checks. A check connects to the first port of a target as a flow would, with the
//! same source address, trunk, PROXY header and TLS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_net::proto::health::HealthThresholds;
use farspan_net::proto::proxy_protocol;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::pool::TargetEndpoint;
use super::{TargetHandshake, Targets};
use crate::config::HealthCheckConfig;
use crate::{EndOf, FlowInfo, Tcp, Udp, close_gracefully, wait_connected};

/// The most checks of one service that run at once.
const MAX_CONCURRENT_CHECKS: usize = 256;
/// How many bytes of a reply are searched for `expect`.
const MAX_REPLY: usize = 16 << 10;
const UNEXPECTED: &str = "got a reply without what `expect` names";

impl Targets {
    pub(super) async fn health_check_loop(self: Arc<Self>, health: HealthCheckConfig) {
        loop {
            let round = async {
                stream::iter(self.pool.endpoints())
                    .for_each_concurrent(MAX_CONCURRENT_CHECKS, |(key, endpoint)| {
                        self.check(&health, key, endpoint)
                    })
                    .await;
                self.pool.close_unhealthy_flows();
            };
            tokio::join!(round, sleep(health.interval));
        }
    }

    /// Connects to `endpoint` for a check or a probe, which has no client.
    pub async fn connect_internal<K: TargetHandshake>(
        &self,
        endpoint: &TargetEndpoint,
        time_limit: Duration,
    ) -> Result<EndOf<K>, CloseReason> {
        let flow_info = FlowInfo::internal(&self.service.name);
        let header = self.local_proxy_header();
        let (end, _) =
            self.connect::<K>(flow_info, endpoint, &endpoint.target, &header, time_limit).await?;
        Ok(end)
    }

    /// The PROXY header of a connection that has no client. It is empty if the service sends none.
    fn local_proxy_header(&self) -> Vec<u8> {
        let version = self.config.send_proxy_protocol;
        version.map_or(Vec::new(), |version| proxy_protocol::encode(version, Protocol::Tcp, None))
    }

    async fn check(&self, health: &HealthCheckConfig, key: u64, endpoint: Arc<TargetEndpoint>) {
        let start = Instant::now();
        let is_udp = self.service.protocols == [Protocol::Udp];
        let outcome = match is_udp {
            true => timeout(health.timeout, self.check_udp(health, &endpoint)).await,
            false => timeout(health.timeout, self.check_tcp(health, &endpoint)).await,
        };
        let latency = matches!(outcome, Ok(Ok(()))).then(|| start.elapsed());
        let outcome = outcome.unwrap_or_else(|_| match is_udp && health.expect.is_none() {
            // Many UDP servers ignore what they cannot parse, so only an ICMP error shows a dead
            // one.
            true => self.connector.router.unreachable_reason(&endpoint.target).map_or(Ok(()), Err),
            false => Err(failure(&endpoint, &format!("had no answer within {:?}", health.timeout))),
        });
        if outcome.as_ref().is_err_and(is_local_shortage) {
            return;
        }
        let now = Instant::now();
        let thresholds = HealthThresholds { fall: health.fall, rise: health.rise };
        let mut has_changed = false;
        let mut has_recovered = false;
        self.pool.with_member(key, |member| {
            if let Some(latency) = latency {
                member.record_latency(now, latency);
            }
            let had_failed = member.health.failure().is_some();
            has_changed = member.health.on_check(now, outcome.as_ref().err(), thresholds);
            has_recovered = had_failed && member.health.failure().is_none();
        });
        if has_recovered {
            self.state.clear_fault();
        }
        if has_changed {
            self.pool.close_unhealthy_flows();
            match outcome {
                Ok(()) => info!("service {}: {} is up", self.service.name, endpoint.label),
                Err(why) => {
                    warn!("service {}: {} is down: {why}", self.service.name, endpoint.label)
                }
            }
        }
    }

    async fn check_tcp(
        &self,
        health: &HealthCheckConfig,
        endpoint: &TargetEndpoint,
    ) -> Result<(), CloseReason> {
        let end = self.connect_internal::<Tcp>(endpoint, health.timeout).await?;
        end.write_all(Party::Target, health.send.as_bytes()).await?;
        wait_connected(&end).await?;
        let mut reply = vec![0; health.expect.as_ref().map_or(0, |_| MAX_REPLY)];
        let mut length = 0;
        while !is_expected(health, &reply[..length]) {
            match end.read(Party::Target, &mut reply[length..]).await? {
                count if count > 0 && length + count < MAX_REPLY => length += count,
                _ => return Err(failure(endpoint, UNEXPECTED)),
            }
        }
        close_gracefully(end);
        Ok(())
    }

    async fn check_udp(
        &self,
        health: &HealthCheckConfig,
        endpoint: &TargetEndpoint,
    ) -> Result<(), CloseReason> {
        let end = self.connect_internal::<Udp>(endpoint, health.timeout).await?;
        let datagram = [&self.local_proxy_header(), health.send.as_bytes()].concat();
        end.send(&[&datagram]);
        match is_expected(health, &end.receive(Party::Target).await?.concat()) {
            true => Ok(()),
            false => Err(failure(endpoint, UNEXPECTED)),
        }
    }
}

/// A shortage on this node says nothing about the target.
fn is_local_shortage(reason: &CloseReason) -> bool {
    use CloseCode::{OutOfDescriptors, OutOfMemory, OutOfPorts};
    matches!(reason.code, OutOfDescriptors | OutOfPorts | OutOfMemory)
}

fn is_expected(health: &HealthCheckConfig, reply: &[u8]) -> bool {
    let expected = health.expect.as_deref().unwrap_or_default().as_bytes();
    expected.is_empty() || reply.windows(expected.len()).any(|part| part == expected)
}

fn failure(endpoint: &TargetEndpoint, what: &str) -> CloseReason {
    CloseCode::Unreachable
        .by(Party::Target)
        .with_detail(format_args!("the check of {} {what}", endpoint.label))
}
