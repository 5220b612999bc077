//! The relays that the one-node rows compare. Each has one thread, on the first core.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use farspan_lab::{Node, Process, Vitals, on_core, peers};

pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8000));

/// All of them are checked and counted, and none is reached.
const LIMITS: &str = "allow = '127.0.0.0/8'\ndeny = '127.0.0.9'\nlimits = { flows = 100000, \
    flows_per_client = 100000, new_flows_per_client = '1000000/s', bandwidth = '1000Gbit/s' }";

pub enum Relay {
    Ours(Node),
    Peer(Process),
}

impl Relay {
    pub fn vitals(&self) -> Vitals {
        match self {
            Self::Ours(node) => node.worker(),
            Self::Peer(process) => process.vitals(),
        }
    }
}

/// With no tuning, with metrics and limits on, and logging every flow as it does by default.
pub fn ours(forward: &str, origin: SocketAddr) -> Relay {
    let config = format!(
        "threads = 1\n[admin]\nlisten = '127.0.0.1:9180'\n\
         [[forward]]\nname = 'bench'\nlisten = '{ADDRESS}'\nto = '{origin}'\n{LIMITS}\n{forward}"
    );
    Relay::Ours(on_core(0, || Node::running("bench", &config)))
}

pub fn haproxy(global: &str, bind: &str, proxy: &str, origin: SocketAddr) -> Relay {
    let section = format!("bind {ADDRESS} {bind}\n {proxy}\n server origin {origin}");
    Relay::Peer(on_core(0, || peers::haproxy(ADDRESS.port(), global, &section)))
}

pub fn nginx(listen: &str, server: &str, origin: SocketAddr) -> Relay {
    let server = format!("listen {ADDRESS} {listen}; proxy_pass {origin}; {server}");
    Relay::Peer(on_core(0, || peers::nginx(ADDRESS.port(), &server)))
}
