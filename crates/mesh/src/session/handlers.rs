//! What takes each kind of flow that a peer opens.

use std::collections::HashMap;
use std::time::Instant;

use farspan_flow::FarEnd;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason};
use farspan_wire::requests::Request;
use farspan_wire::trunk::Open;
use parking_lot::RwLock;

use super::Channel;
use super::limits::RequestLimits;

/// A flow that a peer has opened.
pub struct Incoming<R> {
    /// Authenticated by its certificate.
    pub entry: NodeName,
    pub protocol: Protocol,
    pub request: R,
    pub channel: Channel,
}

type Handler = Box<dyn Fn(&NodeName, Open, Channel) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Handlers {
    by_kind: RwLock<HashMap<u64, Handler>>,
    limits: RequestLimits,
}

impl Handlers {
    pub fn add<R: Request>(&self, handler: impl Fn(Incoming<R>) + Send + Sync + 'static) {
        let decoding =
            move |entry: &NodeName, Open { protocol, request, .. }, channel| match R::decode(
                request,
            ) {
                Ok(request) => {
                    handler(Incoming { entry: entry.clone(), protocol, request, channel })
                }
                Err(error) => refuse(channel, error),
            };
        self.by_kind.write().insert(R::KIND, Box::new(decoding));
    }

    pub(super) fn dispatch(&self, now: Instant, entry: &NodeName, open: Open, channel: Channel) {
        let handlers = self.by_kind.read();
        let Some(handler) = handlers.get(&open.kind) else {
            return refuse(channel, "that node does not take this kind of flow; it may be too old");
        };
        match self.limits.admit(now, entry, open.kind) {
            Ok(Some(slot)) => channel.occupy(slot),
            Ok(None) => {}
            Err(ending) => return channel.close(&ending),
        }
        handler(entry, open, channel)
    }
}

fn refuse(channel: Channel, why: impl std::fmt::Display) {
    channel.close(&Ending::new(Reason::Unsupported, Party::Node).because(why));
}
