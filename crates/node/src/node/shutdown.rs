//! The ways in which a node ends: it drains, retires in favour of a new worker, or stops at once.

use std::time::Duration;

use farspan_model::Protocol;
use farspan_service::RunningService;
use tokio::time::sleep;
use tracing::info;

use super::{Node, NodePhase};
use crate::text::plural;

/// How often a draining node looks whether its last flow has ended.
const DRAIN_POLL: Duration = Duration::from_millis(50);

impl Node {
    /// Takes no new TCP flows, and returns when the open ones have ended. UDP flows have no end to
    /// wait for, and are served meanwhile.
    pub async fn drain(&self) {
        let mut state = self.state.lock().await;
        self.phase.send_if_modified(|phase| {
            *phase == NodePhase::Serving && std::mem::replace(phase, NodePhase::Draining) != *phase
        });
        state.services.stop_accepting().await;
        self.exit.state.stop_admitting();
        drop(state);
        if let count @ 1.. = self.open_tcp_flows() {
            info!(
                "waiting for {count} open flow{} to end; another SIGTERM, or SIGINT, stops at once",
                plural(count as u64)
            );
        }
        self.wait_for_flows().await;
        self.state.lock().await.services.stop_serving().await;
        self.wait_for_connections().await;
    }

    /// Returns when `service` has no open TCP flow.
    pub async fn drain_service(service: &RunningService) {
        while service.state.flow_count(Protocol::Tcp) > 0 {
            sleep(DRAIN_POLL).await;
        }
    }

    /// Leaves all new flows to a successor, and returns when the open TCP flows have ended.
    pub async fn retire(&self) {
        let mut state = self.state.lock().await;
        self.exit.retire();
        let release_sockets = state.services.retire(self.mesh().linger_time()).await;
        state.mesh_listener = None;
        self.mesh().start_drain();
        self.shield.retire();
        self.phase.send_replace(NodePhase::Retired);
        drop(state);
        release_sockets.await;
        self.wait_for_flows().await;
        self.wait_for_connections().await;
    }

    /// Resets every flow, tells every peer, and returns when the last record is out.
    pub async fn stop(&self) {
        self.mesh().leave().await;
        self.abort();
    }

    /// As [`Self::stop`], but the peers must find out for themselves.
    pub fn abort(&self) {
        self.runtimes.stop();
    }

    /// Waits until no TCP flow is open, and none can still be on its way over a trunk.
    async fn wait_for_flows(&self) {
        loop {
            while self.open_tcp_flows() > 0 {
                sleep(DRAIN_POLL).await;
            }
            sleep(self.mesh().linger_time()).await;
            if self.open_tcp_flows() == 0 {
                return;
            }
        }
    }

    /// Waits for the connections of proxies and to relays, which close when their last flow has ended.
    async fn wait_for_connections(&self) {
        while self.registry.services().iter().any(|service| service.has_drain_guards()) {
            sleep(DRAIN_POLL).await;
        }
    }

    fn open_tcp_flows(&self) -> usize {
        self.registry.services().iter().map(|service| service.flow_count(Protocol::Tcp)).sum()
    }
}
