//! Graceful shutdown. A worker drains until its flows have ended or its deadline has passed. The
//! deadline only ever moves closer, so SIGTERM shortens the wait of `farspan drain`.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Worker;
use crate::node::NodePhase;
use crate::state_dir;
use crate::supervisor::WorkerEvent;

/// How often a drained worker checks whether the other workers have ended.
const WORKERS_POLL: Duration = Duration::from_millis(20);

/// The time by which the worker must stop. It is unset until the worker is told to stop.
#[derive(Default)]
pub(super) struct StopDeadline(watch::Sender<Option<Instant>>);

impl StopDeadline {
    pub fn is_set(&self) -> bool {
        self.0.borrow().is_some()
    }

    async fn reached(&self) {
        let mut deadline = self.0.subscribe();
        loop {
            let current = *deadline.borrow_and_update();
            tokio::select! {
                () = sleep_until(current.unwrap_or_else(Instant::now)), if current.is_some() => return,
                _ = deadline.changed() => {}
            }
        }
    }
}

impl Worker {
    /// Starts `farspan drain`, and returns its time limit, which defaults to `drain_timeout`.
    pub async fn drain(&self, limit: Option<Duration>) -> Duration {
        let limit = limit.unwrap_or(self.settings.lock().drain_timeout());
        if let Some(supervisor) = &self.supervisor {
            supervisor.send(&WorkerEvent::Draining).await;
        }
        self.stop_within(limit);
        limit
    }

    pub(super) fn stop_within(&self, limit: Duration) {
        let deadline = Instant::now() + limit;
        self.deadline
            .0
            .send_modify(|current| *current = Some(current.unwrap_or(deadline).min(deadline)));
    }

    /// Waits until the worker is told to stop, and then drains it.
    pub(super) async fn drain_on_request(self: Arc<Self>) {
        let _ = self.deadline.0.subscribe().wait_for(Option::is_some).await;
        let drain = async {
            let is_serving = *self.node.phase.borrow() == NodePhase::Serving;
            self.node.drain().await;
            // Commands reach the node through the worker that served last, so that one ends last.
            while is_serving && self.has_other_workers() {
                sleep(WORKERS_POLL).await;
            }
        };
        tokio::select! {
            () = drain => {}
            () = self.deadline.reached() => {}
        }
    }

    /// Leaves new flows to a successor, and waits up to `drain_timeout` for the open ones to end.
    pub(super) async fn retire(self: Arc<Self>) {
        let limit = self.settings.lock().drain_timeout();
        let _ = timeout(limit, self.node.retire()).await;
    }

    fn has_other_workers(&self) -> bool {
        self.supervisor.is_some()
            && state_dir::workers(&self.state_dir).iter().any(|&pid| pid != std::process::id())
    }
}
