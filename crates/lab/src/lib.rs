//! A network on one machine, for the end-to-end tests and the benchmarks. Everything runs in a
//! [`sandbox`] that has no route out and that takes its processes with it when it ends.
//!
//! Nothing here returns an error. A failure panics with a description.

mod certificates;
pub mod etcd;
pub mod frontend;
mod host;
mod link;
pub mod load;
mod nat;
mod network;
mod node;
pub mod open_loop;
mod pair;
pub mod peers;
pub mod postgres;
mod process;
mod process_handle;
pub mod sandbox;
pub mod socket_buffers;
pub mod vpn;

use std::time::{Duration, Instant, SystemTime};

pub use certificates::{Ca, Issued};
pub use farspan_lab_macros::{test, test_as_root};
use farspan_model::{CloseCode, FlowId, Party, Protocol, Record};
pub use farspan_quic::proto::link_model::{LinkParams, Policer};
pub use host::{Host, on_core};
pub use link::EmulatedLink;
pub use nat::{NatRouter, PortMapping};
pub use network::{LISTENS, Network};
pub use node::{Node, farspan, form_mesh, privileged_farspan};
pub use pair::{NodePair, PairOptions, UplinkKind};
pub use process::{Output, Process, build_folder, run, tool, tools_folder};
pub use process_handle::ProcessHandle;

/// How long anything may take before it counts as stuck. A loaded machine stays far below it.
pub const TIMEOUT: Duration = Duration::from_secs(40);

/// Polls `check` until it yields something.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "waited in vain for {what}");
        // Most checks run a command, so a long wait would otherwise take a whole core.
        std::thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        );
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// The record of a flow that has just finished and carried nothing, to make others from.
pub fn finished_flow(service: &str) -> Record {
    let node = "ams".parse().unwrap();
    let client = ([192, 0, 2, 1], 1).into();
    Record {
        close_reason: Some(CloseCode::Finished.by(Party::Client)),
        ..Record::new(FlowId(1), SystemTime::now(), node, service.into(), Protocol::Tcp, client)
    }
}
