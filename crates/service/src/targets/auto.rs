//! `@auto`. Each exit is asked to connect to the target now and then, and the time from asking to
//! its word that it has connected is that of the whole path. The quickest gets the flows.
//! A pool belongs beside its database, so for one only the exit's own part of that time counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_mesh::proto::requests::DialTimeRequest;
use farspan_mesh::proto::routing::{Cost, cost, is_much_cheaper};
use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_net::DialOptions;
use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::Targets;
use super::pool::TargetEndpoint;
use crate::{FlowInfo, FlowKind, Tcp, Udp, wait_connected};

/// The pause between two rounds doubles between these, since paths settle soon after a start.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// An exit's last two times. The better counts, so that one lost packet changes nothing.
struct ExitLatency {
    key: u64,
    endpoint: Arc<TargetEndpoint>,
    costs: [Cost; 2],
}

impl Targets {
    pub(super) async fn measure_exits_loop(self: Arc<Self>) {
        let mut previous = HashMap::new();
        let mut pause = MIN_PROBE_INTERVAL;
        loop {
            let places = self.pool.endpoints().into_iter().filter(|(_, place)| place.is_auto);
            let timed =
                join_all(places.map(async |(key, endpoint): (u64, Arc<TargetEndpoint>)| {
                    let time = match self.service.protocols {
                        _ if self.config.is_pooled_at_exit => {
                            timeout(PROBE_TIMEOUT, self.measure_from_exit(&endpoint)).await
                        }
                        [Protocol::Udp] => {
                            timeout(PROBE_TIMEOUT, self.measure::<Udp>(&endpoint)).await
                        }
                        _ => timeout(PROBE_TIMEOUT, self.measure::<Tcp>(&endpoint)).await,
                    };
                    let latest = time.ok().flatten().map(|time| cost(time, 0.0));
                    let costs = latest.map_or([Cost::MAX; 2], |latest| {
                        [latest, *previous.get(&key).unwrap_or(&latest)]
                    });
                    ExitLatency { key, endpoint, costs }
                }));
            let mut timed = timed.await;
            previous = timed.iter().map(|it| (it.key, it.costs[0])).collect();
            timed.sort_by_cached_key(|it| {
                (it.endpoint.target.authority().map(ToString::to_string), it.cost())
            });
            timed
                .chunk_by_mut(|a, b| a.endpoint.target.authority() == b.endpoint.target.authority())
                .for_each(|exits| self.rank_exits(exits));
            sleep(pause).await;
            pause = (2 * pause).min(MAX_PROBE_INTERVAL);
        }
    }

    /// `exits` are those of one target, the quickest first. The one in use stays unless it is clearly slower.
    fn rank_exits(&self, exits: &mut [ExitLatency]) {
        let is_first =
            |exit: &ExitLatency| self.pool.with_member(exit.key, |seat| seat.priority) == Some(0);
        let is_decided = exits.iter().filter(|exit| is_first(exit)).count() == 1;
        match exits
            .iter()
            .position(is_first)
            .filter(|&at| is_decided && !is_much_cheaper(exits[at].cost(), exits[0].cost()))
        {
            Some(at) => exits[..=at].rotate_right(1),
            None if exits[0].cost() == Cost::MAX => return,
            None => {
                info!(
                    "service {}: {} has the best path",
                    self.service.name, exits[0].endpoint.label
                )
            }
        }
        exits.iter().enumerate().for_each(|(rank, exit)| {
            _ = self.pool.with_member(exit.key, |seat| seat.priority = rank)
        });
    }

    async fn measure_from_exit(&self, place: &TargetEndpoint) -> Option<Duration> {
        let router = &self.connector.router;
        let (Some(exit), Some(target)) = (router.exit_of(&place.target), place.target.authority())
        else {
            return self.measure::<Tcp>(place).await;
        };
        let mut reply = router
            .mesh
            .open(exit, Protocol::Tcp, &DialTimeRequest(target.clone()), PROBE_TIMEOUT)
            .await
            .ok()?
            .into_io();
        reply.read_u64().await.ok().map(Duration::from_micros)
    }

    async fn measure<K: FlowKind>(&self, place: &TargetEndpoint) -> Option<Duration> {
        let dial_options = DialOptions { resolved: &place.addresses, ..DialOptions::default() };
        let before = Instant::now();
        let (end, address) = self
            .connector
            .connect::<K>(FlowInfo::internal(&self.service.name), &place.target, dial_options)
            .await
            .ok()?;
        // The wait for a way to the exit does not count.
        let start = if address.is_some() { before } else { Instant::now() };
        wait_connected(&end).await.ok()?;
        farspan_flow::Channel::close(&end, &CloseReason::new(CloseCode::Finished, Party::Client));
        Some(start.elapsed())
    }
}

impl ExitLatency {
    fn cost(&self) -> Cost {
        self.costs[0].min(self.costs[1])
    }
}
