//! What `farspan status` reports. Its JSON form is public.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Account, Ledger, Tally};
use farspan_services::forward::Forward;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    pub pid: u32,
    /// Of every service, and of the exit.
    pub flows: u64,
    pub memory: Memory,
    pub services: Vec<Service>,
    /// The flows that this node dials for others.
    pub exit: Counts,
}

#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub used: usize,
    pub limit: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub kind: String,
    pub listen: Vec<SocketAddr>,
    pub protocols: Vec<String>,
    /// `up`, or `degraded` while there is an error.
    pub state: String,
    pub error: Option<String>,
    pub targets: Vec<Target>,
    /// A forward claims no ports on other nodes.
    pub claims: Vec<serde_json::Value>,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Serialize, Deserialize)]
pub struct Target {
    pub target: String,
    pub flows: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Counts {
    pub flows: u64,
    /// By reason.
    pub ended: BTreeMap<String, u64>,
    /// Datagrams, of flows that have ended and at full listening sockets.
    pub dropped: u64,
}

impl Status {
    pub fn of(ledger: &Ledger, forwards: &[Arc<Forward>], exit: &Account) -> Self {
        let services: Vec<_> = forwards.iter().map(|forward| Service::of(forward)).collect();
        let (usage, exit) = (ledger.budget.usage(), Counts::of(&exit.tally()));
        Self {
            node: ledger.node.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            flows: exit.flows + services.iter().map(|service| service.counts.flows).sum::<u64>(),
            memory: Memory { used: usage.used, limit: usage.limit },
            services,
            exit,
        }
    }
}

impl Service {
    fn of(forward: &Forward) -> Self {
        let tally = forward.tally();
        let error = forward.targets().find_map(|(_, _, obstacle)| obstacle).or(tally.fault.clone());
        Self {
            name: forward.plan().name.to_string(),
            kind: "forward".into(),
            listen: forward.addresses().into(),
            protocols: forward.plan().protocols.iter().map(ToString::to_string).collect(),
            state: if error.is_some() { "degraded" } else { "up" }.into(),
            error: error.map(|ending| ending.to_string()),
            targets: forward
                .targets()
                .map(|(target, flows, _)| Target { target: target.to_string(), flows })
                .collect(),
            claims: Vec::new(),
            counts: Counts::of(&tally),
        }
    }
}

impl Counts {
    fn of(tally: &Tally) -> Self {
        let ended =
            tally.ended.iter().map(|(reason, count)| (reason.to_string(), *count)).collect();
        Self { flows: tally.open, ended, dropped: tally.dropped }
    }
}
