//! `farspan probe` on a running node, for its own commands and for the nodes that it publishes on.

use std::sync::Arc;

use anyhow::Result;
use farspan_services::Service;
use farspan_services::probe::{self, Step};
use tokio::runtime::Handle;

use super::Node;

impl Node {
    pub async fn probe(&self, name: &str) -> Result<Vec<Step>> {
        probe::by_name(&self.router, &self.services().await, name).await
    }

    pub(super) fn answer_probes(self: &Arc<Self>) {
        let weak = Arc::downgrade(self);
        let runtime = Handle::current();
        self.mesh().serve(move |incoming| {
            if let Some(node) = weak.upgrade() {
                runtime.spawn(async move { probe::answer(&node.services().await, incoming).await });
            }
        });
    }

    async fn services(&self) -> Vec<Arc<Service>> {
        self.state.lock().await.all().cloned().collect()
    }
}
