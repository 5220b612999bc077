//! Active health checks. A check takes the way that a flow would, with its source address, trunk,
//! PROXY header and TLS, to the first port of the target.

use std::sync::Arc;
use std::time::Instant;

use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_net::proto::health::HealthThresholds;
use farspan_net::proto::proxy_protocol;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Targets;
use super::pool::TargetEndpoint;
use crate::config::HealthCheckConfig;
use crate::{FlowInfo, Tcp, Udp, close_gracefully, wait_connected};

/// Checks of one service at once.
const MAX_CONCURRENT_CHECKS: usize = 256;
/// How far into a reply `expect` is looked for.
const MAX_REPLY: usize = 16 << 10;
const UNEXPECTED: &str = "got a reply without what `expect` names";

impl Targets {
    pub(super) async fn health_check_loop(self: Arc<Self>, health: HealthCheckConfig) {
        loop {
            let round = async {
                let mut checks = FuturesUnordered::new();
                for (key, place) in self.pool.endpoints() {
                    if checks.len() == MAX_CONCURRENT_CHECKS {
                        checks.next().await;
                    }
                    checks.push(self.check(&health, key, place));
                }
                while checks.next().await.is_some() {}
                self.pool.close_unhealthy_flows();
            };
            tokio::join!(round, sleep(health.interval));
        }
    }

    async fn check(&self, health: &HealthCheckConfig, key: u64, place: Arc<TargetEndpoint>) {
        let start = Instant::now();
        let is_udp = self.service.protocols == [Protocol::Udp];
        let header = self
            .config
            .send_proxy_protocol
            .map(|version| proxy_protocol::encode(version, Protocol::Tcp, None));
        let header = header.unwrap_or_default();
        let outcome = match is_udp {
            true => timeout(health.timeout, self.check_udp(health, &place, &header)).await,
            false => timeout(health.timeout, self.check_tcp(health, &place, &header)).await,
        };
        let latency = matches!(outcome, Ok(Ok(()))).then(|| start.elapsed());
        let outcome = outcome.unwrap_or_else(|_| match is_udp && health.expect.is_none() {
            // Many UDP servers ignore what they cannot read. A dead one is told by its ICMP error.
            true => self.connector.router.unreachable_reason(&place.target).map_or(Ok(()), Err),
            false => Err(failure(&place, &format!("had no answer within {:?}", health.timeout))),
        });
        // That this node is short of something says nothing of the target.
        if outcome.as_ref().is_err_and(|it| {
            matches!(
                it.code,
                CloseCode::OutOfDescriptors | CloseCode::OutOfPorts | CloseCode::OutOfMemory
            )
        }) {
            return;
        }
        let now = Instant::now();
        let streaks = HealthThresholds { fall: health.fall, rise: health.rise };
        let noted = self.pool.with_member(key, |seat| {
            latency.inspect(|&latency| seat.record_latency(now, latency));
            let had_failed = seat.health.failure().is_some();
            let has_changed = seat.health.on_check(now, outcome.as_ref().err(), streaks);
            (has_changed, had_failed && seat.health.failure().is_none())
        });
        let (has_changed, has_recovered) = noted.unwrap_or_default();
        if has_recovered {
            self.state.clear_fault();
        }
        if has_changed {
            self.pool.close_unhealthy_flows();
            match outcome {
                Ok(()) => info!("service {}: {} is up", self.service.name, place.label),
                Err(why) => warn!("service {}: {} is down: {why}", self.service.name, place.label),
            }
        }
    }

    async fn check_tcp(
        &self,
        health: &HealthCheckConfig,
        place: &TargetEndpoint,
        header: &[u8],
    ) -> Result<(), CloseReason> {
        let (end, _) = self
            .connect::<Tcp>(
                FlowInfo::internal(&self.service.name),
                place,
                &place.target,
                header,
                health.timeout,
            )
            .await?;
        end.write_all(Party::Target, health.send.as_bytes()).await?;
        wait_connected(&end).await?;
        let mut reply = vec![0; health.expect.as_ref().map_or(0, |_| MAX_REPLY)];
        let mut length = 0;
        while !is_expected(health, &reply[..length]) {
            match end.read(Party::Target, &mut reply[length..]).await? {
                count if count > 0 && length + count < MAX_REPLY => length += count,
                _ => return Err(failure(place, UNEXPECTED)),
            }
        }
        close_gracefully(end);
        Ok(())
    }

    async fn check_udp(
        &self,
        health: &HealthCheckConfig,
        place: &TargetEndpoint,
        header: &[u8],
    ) -> Result<(), CloseReason> {
        let (end, _) = self
            .connect::<Udp>(
                FlowInfo::internal(&self.service.name),
                place,
                &place.target,
                header,
                health.timeout,
            )
            .await?;
        let question = [header, health.send.as_bytes()].concat();
        end.send(&[&question]);
        match is_expected(health, &end.receive(Party::Target).await?.concat()) {
            true => Ok(()),
            false => Err(failure(place, UNEXPECTED)),
        }
    }
}

fn is_expected(health: &HealthCheckConfig, reply: &[u8]) -> bool {
    let expected = health.expect.as_deref().unwrap_or_default().as_bytes();
    expected.is_empty() || reply.windows(expected.len()).any(|part| part == expected)
}

fn failure(place: &TargetEndpoint, what: &str) -> CloseReason {
    CloseReason::new(CloseCode::Unreachable, Party::Target)
        .with_detail(format_args!("the check of {} {what}", place.label))
}
