//! Active health checks. A check takes the way that a flow would, with its source address, trunk,
//! PROXY header and TLS, to the first port of the target.

use std::sync::Arc;
use std::time::Instant;

use farspan_config::Health;
use farspan_logic::health::Streaks;
use farspan_model::{Ending, Party, Protocol, Reason};
use farspan_wire::proxy;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Targets;
use super::pool::Place;
use crate::kind::{Tcp, Udp};
use crate::route::{Errand, connected, part};

/// Checks of one service at once.
const PARALLEL: usize = 256;
/// How far into a reply `expect` is looked for.
const MAX_REPLY: usize = 16 << 10;
const UNEXPECTED: &str = "got a reply without what `expect` names";

impl Targets {
    pub(super) async fn check_for_ever(self: Arc<Self>, health: Health) {
        loop {
            let round = async {
                let mut checks = FuturesUnordered::new();
                for (key, place) in self.pool.places() {
                    if checks.len() == PARALLEL {
                        checks.next().await;
                    }
                    checks.push(self.check(&health, key, place));
                }
                while checks.next().await.is_some() {}
                self.pool.close_stranded_flows();
            };
            tokio::join!(round, sleep(health.interval));
        }
    }

    async fn check(&self, health: &Health, key: u64, place: Arc<Place>) {
        let (start, is_udp) = (Instant::now(), self.service.protocols == [Protocol::Udp]);
        let header = self
            .plan
            .send_proxy_protocol
            .map(|version| proxy::encode(version, Protocol::Tcp, None));
        let header = header.unwrap_or_default();
        let outcome = match is_udp {
            true => timeout(health.timeout, self.ask_by_udp(health, &place, &header)).await,
            false => timeout(health.timeout, self.ask_by_tcp(health, &place, &header)).await,
        };
        let latency = matches!(outcome, Ok(Ok(()))).then(|| start.elapsed());
        let outcome = outcome.unwrap_or_else(|_| match is_udp && health.expect.is_none() {
            // Many UDP servers ignore what they cannot read. A dead one is told by its ICMP error.
            true => self.way_out.router.obstacle(&place.target).map_or(Ok(()), Err),
            false => Err(failure(&place, &format!("had no answer within {:?}", health.timeout))),
        });
        // That this node is short of something says nothing of the target.
        if outcome.as_ref().is_err_and(|it| {
            matches!(it.reason, Reason::OutOfDescriptors | Reason::OutOfPorts | Reason::OutOfMemory)
        }) {
            return;
        }
        let now = Instant::now();
        let streaks = Streaks { fall: health.fall, rise: health.rise };
        let noted = self.pool.with(key, |seat| {
            latency.inspect(|&latency| seat.on_timed(now, latency));
            let had_failed = seat.health.failure().is_some();
            let has_changed = seat.health.on_check(now, outcome.as_ref().err(), streaks);
            (has_changed, had_failed && seat.health.failure().is_none())
        });
        let (has_changed, has_recovered) = noted.unwrap_or_default();
        if has_recovered {
            self.account.clear_fault();
        }
        if has_changed {
            self.pool.close_stranded_flows();
            match outcome {
                Ok(()) => info!("service {}: {} is up", self.service.name, place.label),
                Err(why) => warn!("service {}: {} is down: {why}", self.service.name, place.label),
            }
        }
    }

    async fn ask_by_tcp(
        &self,
        health: &Health,
        place: &Place,
        header: &[u8],
    ) -> Result<(), Ending> {
        let (end, _) = self
            .connect::<Tcp>(
                Errand::own(&self.service.name),
                place,
                &place.target,
                header,
                health.timeout,
            )
            .await?;
        end.write_all(Party::Target, health.send.as_bytes()).await?;
        connected(&end).await?;
        let (mut reply, mut length) = (vec![0; health.expect.as_ref().map_or(0, |_| MAX_REPLY)], 0);
        while !is_expected(health, &reply[..length]) {
            match end.attend(Party::Target, |cx| end.poll_read(cx, &mut reply[length..])).await? {
                count if count > 0 && length + count < MAX_REPLY => length += count,
                _ => return Err(failure(place, UNEXPECTED)),
            }
        }
        part(end);
        Ok(())
    }

    async fn ask_by_udp(
        &self,
        health: &Health,
        place: &Place,
        header: &[u8],
    ) -> Result<(), Ending> {
        let (end, _) = self
            .connect::<Udp>(
                Errand::own(&self.service.name),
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

fn is_expected(health: &Health, reply: &[u8]) -> bool {
    let expected = health.expect.as_deref().unwrap_or_default().as_bytes();
    expected.is_empty() || reply.windows(expected.len()).any(|part| part == expected)
}

fn failure(place: &Place, what: &str) -> Ending {
    Ending::new(Reason::Unreachable, Party::Target)
        .because(format_args!("the check of {} {what}", place.label))
}
