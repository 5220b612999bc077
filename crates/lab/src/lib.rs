//! A network on one machine, for the end-to-end tests and the benchmarks. Everything runs in a
//! [`sandbox`] that has no route out and that takes its processes with it when it ends.
//!
//! Nothing here returns an error. Whatever goes wrong panics, with what it knows.

mod cable;
mod certificates;
pub mod crowd;
pub mod etcd;
pub mod frontend;
mod host;
pub mod load;
mod node;
pub mod peers;
pub mod postgres;
mod process;
pub mod sandbox;
mod vitals;
pub mod vpn;
mod world;

use std::time::{Duration, Instant, SystemTime};

pub use cable::Cable;
pub use certificates::{Ca, Issued};
use farspan_model::{CloseCode, CloseReason, FlowId, Party, Protocol, Record};
pub use farspan_quic::proto::link_model::Shape;
pub use host::{Host, on_core};
pub use node::{Node, farspan, form_mesh, privileged_farspan};
pub use process::{Outcome, Process, build_folder, run, tool, tools_folder};
pub use vitals::Vitals;
pub use world::{LISTENS, World};

/// How long anything may take before it counts as stuck. A loaded machine stays far below it.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// Polls `check` until it yields something.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        // Most checks run a command, so a long wait would otherwise take a whole core.
        std::thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        );
    }
}

/// The record of a flow that has just finished and carried nothing, to make others from.
pub fn finished_flow(service: &str) -> Record {
    Record {
        id: FlowId(1),
        start: SystemTime::now(),
        duration: Duration::ZERO,
        node: "ams".parse().unwrap(),
        service: service.into(),
        protocol: Protocol::Tcp,
        client: ([192, 0, 2, 1], 1).into(),
        user: None,
        sni: None,
        target: None,
        address: None,
        entry: None,
        request: None,
        via: None,
        bytes_up: 0,
        bytes_down: 0,
        dropped: 0,
        connect: None,
        would_refuse: false,
        close_reason: Some(CloseReason::new(CloseCode::Finished, Party::Client)),
    }
}
