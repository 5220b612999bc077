//! `farspan probe` on a running node, for its own commands and for the nodes that it publishes on.

use std::sync::Arc;

use anyhow::Result;
use farspan_service::RunningService;
use tokio::runtime::Handle;

use super::Node;
use crate::probe;
use crate::probe::StepReport;

impl Node {
    pub async fn probe(&self, name: &str) -> Result<Vec<StepReport>> {
        probe::by_name(&self.router, &self.services().await, name).await
    }

    pub(super) fn serve_probes(self: &Arc<Self>) {
        let weak = Arc::downgrade(self);
        let runtime = Handle::current();
        self.mesh().serve(move |incoming| {
            if let Some(node) = weak.upgrade() {
                runtime.spawn(async move { probe::serve(&node.services().await, incoming).await });
            }
        });
    }

    async fn services(&self) -> Vec<Arc<RunningService>> {
        self.state.lock().await.services.all().into()
    }
}
