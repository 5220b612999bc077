//! Chooses the exit for an `@auto` target. Each exit is periodically asked to connect to the
//! target. The time until it confirms covers the whole path, and the fastest exit gets the flows.
//!
//! A PostgreSQL pool belongs next to its database, so there only the exit's own dial time counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_mesh::proto::requests::DialTimeRequest;
use farspan_mesh::proto::routing::{Cost, cost, is_much_cheaper};
use farspan_model::{Authority, CloseCode, Party, Protocol};
use farspan_net::DialOptions;
use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::Targets;
use super::pool::TargetEndpoint;
use crate::{FlowInfo, FlowKind, Tcp, Udp, wait_connected};

/// The interval between rounds doubles within these limits, since paths settle soon after a start.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// An exit's last two measurements. The better one counts, so that one lost packet changes nothing.
struct ExitLatency {
    key: u64,
    endpoint: Arc<TargetEndpoint>,
    latest: Cost,
    previous: Cost,
}

impl Targets {
    pub(super) async fn measure_exits_loop(self: Arc<Self>) {
        let mut previous = HashMap::new();
        let mut interval = MIN_PROBE_INTERVAL;
        loop {
            let endpoints =
                self.pool.endpoints().into_iter().filter(|(_, endpoint)| endpoint.is_auto);
            let measure = async |(key, endpoint): (u64, Arc<TargetEndpoint>)| {
                let Ok(Some(time)) = timeout(PROBE_TIMEOUT, self.measure(&endpoint)).await else {
                    return ExitLatency { key, endpoint, latest: Cost::MAX, previous: Cost::MAX };
                };
                let latest = cost(time, 0.0);
                ExitLatency {
                    key,
                    endpoint,
                    latest,
                    previous: *previous.get(&key).unwrap_or(&latest),
                }
            };
            let mut exits = join_all(endpoints.map(measure)).await;
            previous = exits.iter().map(|exit| (exit.key, exit.latest)).collect();
            exits.sort_by_cached_key(|exit| {
                (exit.authority().map(ToString::to_string), exit.cost())
            });
            for of_target in exits.chunk_by_mut(|a, b| a.authority() == b.authority()) {
                self.rank_exits(of_target);
            }
            sleep(interval).await;
            interval = (2 * interval).min(MAX_PROBE_INTERVAL);
        }
    }

    /// Sets the priorities of the `exits` of one target, which are sorted by cost. The exit in use
    /// stays first unless it is clearly slower.
    fn rank_exits(&self, exits: &mut [ExitLatency]) {
        let is_first = |exit: &ExitLatency| {
            self.pool.with_member(exit.key, |member| member.priority) == Some(0)
        };
        let is_decided = exits.iter().filter(|exit| is_first(exit)).count() == 1;
        let current = exits.iter().position(is_first).filter(|_| is_decided);
        match current.filter(|&at| !is_much_cheaper(exits[at].cost(), exits[0].cost())) {
            Some(at) => exits[..=at].rotate_right(1),
            None if exits[0].cost() == Cost::MAX => return,
            None => {
                info!(
                    "service {}: {} has the best path",
                    self.service.name, exits[0].endpoint.label
                )
            }
        }
        for (rank, exit) in exits.iter().enumerate() {
            self.pool.with_member(exit.key, |member| member.priority = rank);
        }
    }

    async fn measure(&self, endpoint: &TargetEndpoint) -> Option<Duration> {
        match self.service.protocols {
            _ if self.config.is_pooled_at_exit => self.measure_from_exit(endpoint).await,
            [Protocol::Udp] => self.measure_dial::<Udp>(endpoint).await,
            _ => self.measure_dial::<Tcp>(endpoint).await,
        }
    }

    async fn measure_from_exit(&self, endpoint: &TargetEndpoint) -> Option<Duration> {
        let router = &self.connector.router;
        let (Some(exit), Some(target)) =
            (router.exit_of(&endpoint.target), endpoint.target.authority())
        else {
            return self.measure_dial::<Tcp>(endpoint).await;
        };
        let request = DialTimeRequest(target.clone());
        let channel = router.mesh.open(exit, Protocol::Tcp, &request, PROBE_TIMEOUT).await.ok()?;
        channel.into_io().read_u64().await.ok().map(Duration::from_micros)
    }

    async fn measure_dial<K: FlowKind>(&self, endpoint: &TargetEndpoint) -> Option<Duration> {
        let options = DialOptions { resolved: &endpoint.addresses, ..DialOptions::default() };
        let before = Instant::now();
        let flow_info = FlowInfo::internal(&self.service.name);
        let (end, address) =
            self.connector.connect::<K>(flow_info, &endpoint.target, options).await.ok()?;
        // The wait for a route to the exit does not count.
        let start = if address.is_some() { before } else { Instant::now() };
        wait_connected(&end).await.ok()?;
        farspan_flow::Channel::close(&end, &CloseCode::Finished.by(Party::Client));
        Some(start.elapsed())
    }
}

impl ExitLatency {
    fn authority(&self) -> Option<&Authority> {
        self.endpoint.target.authority()
    }

    fn cost(&self) -> Cost {
        self.latest.min(self.previous)
    }
}
