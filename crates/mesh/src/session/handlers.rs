//! Dispatches each flow that a peer opens to the handler for its kind of request.

use std::collections::HashMap;
use std::time::Instant;

use farspan_flow::Channel;
use farspan_model::{CloseCode, NodeName, Party, Protocol};
use parking_lot::RwLock;

use super::MeshChannel;
use super::limits::RequestLimits;
use crate::proto::frame::OpenFrame;
use crate::proto::requests::MeshRequest;

/// A flow that a peer has opened.
pub struct IncomingFlow<R> {
    /// The node that opened the flow, as authenticated by its certificate.
    pub entry: NodeName,
    pub protocol: Protocol,
    pub request: R,
    pub channel: MeshChannel,
}

type FlowHandler = Box<dyn Fn(&NodeName, OpenFrame, MeshChannel) + Send + Sync>;

#[derive(Default)]
pub(crate) struct FlowHandlers {
    by_kind: RwLock<HashMap<u64, FlowHandler>>,
    limits: RequestLimits,
}

impl FlowHandlers {
    pub fn add<R: MeshRequest>(&self, handler: impl Fn(IncomingFlow<R>) + Send + Sync + 'static) {
        let decoding = move |entry: &NodeName, open: OpenFrame, channel| {
            let OpenFrame { protocol, request, .. } = open;
            match R::decode(request) {
                Ok(request) => {
                    handler(IncomingFlow { entry: entry.clone(), protocol, request, channel })
                }
                Err(error) => refuse(channel, error),
            }
        };
        self.by_kind.write().insert(R::KIND, Box::new(decoding));
    }

    pub(super) fn dispatch(
        &self,
        now: Instant,
        entry: &NodeName,
        open: OpenFrame,
        channel: MeshChannel,
    ) {
        let handlers = self.by_kind.read();
        let Some(handler) = handlers.get(&open.kind) else {
            return refuse(
                channel,
                "that node does not take this kind of flow; upgrade the older node",
            );
        };
        match self.limits.admit(now, entry, open.kind) {
            Ok(Some(slot)) => channel.hold_slot(slot),
            Ok(None) => {}
            Err(reason) => return channel.close(&reason),
        }
        handler(entry, open, channel)
    }
}

fn refuse(channel: MeshChannel, detail: impl std::fmt::Display) {
    channel.close(&CloseCode::Unsupported.by(Party::Node).with_detail(detail));
}
