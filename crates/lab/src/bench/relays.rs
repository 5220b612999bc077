//! The relays that the one-node rows compare. Each has one thread, on the first core.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use farspan_lab::load::LoadGenerator;
use farspan_lab::{Node, Process, ProcessHandle, on_core, peers};

pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8000));

/// Limits that are all checked and counted, and never reached.
const LIMITS: &str = "allow = '127.0.0.0/8'\ndeny = '127.0.0.9'\nlimits = { flows = 100000, \
    flows_per_client = 100000, new_flows_per_client = '1000000/s', bandwidth = '1000Gbit/s' }";

pub enum Relay {
    Ours(Node),
    Peer(Process),
}

impl Relay {
    pub fn handle(&self) -> ProcessHandle {
        match self {
            Self::Ours(node) => node.worker(),
            Self::Peer(process) => process.handle(),
        }
    }

    /// The user and system time of all the relay's processes and threads.
    pub fn cpu_time(&self) -> Duration {
        match self {
            Self::Ours(node) => node.worker().cpu_time() + node.process().handle().cpu_time(),
            Self::Peer(process) => process.handle().cpu_time(),
        }
    }
}

/// Starts farspan with no tuning, and with metrics and limits on. It logs every flow, as it does by
/// default.
pub fn ours(forward: &str, origin: SocketAddr) -> Relay {
    let config = format!(
        "threads = 1\n[admin]\nlisten = '127.0.0.1:9180'\n\
         [[forward]]\nname = 'bench'\nlisten = '{ADDRESS}'\nto = '{origin}'\n{LIMITS}\n{forward}"
    );
    Relay::Ours(on_core(0, || Node::running("bench", &config)))
}

/// The microseconds of CPU for a connection, with each of these keys. Both nodes run at once, so
/// that drift affects them alike.
pub fn cpu_per_connection(keys: [&str; 2], time: Duration) -> [f64; 2] {
    let measure = |keys| {
        crate::one_node::fresh(|| {
            let load = on_core(1, LoadGenerator::start);
            let relay = ours(keys, load.echo_origin());
            let meter = load.connections(ADDRESS, 32);
            let before = relay.handle().cpu_time();
            let flows = meter.rate(time) * time.as_secs_f64();
            let spent = relay.handle().cpu_time() - before;
            drop(load);
            1e6 * spent.as_secs_f64() / flows
        })
    };
    std::thread::scope(|scope| {
        keys.map(|keys| scope.spawn(move || measure(keys))).map(|thread| thread.join().unwrap())
    })
}

pub fn haproxy(global: &str, bind: &str, proxy: &str, origin: SocketAddr) -> Relay {
    let section = format!("bind {ADDRESS} {bind}\n {proxy}\n server origin {origin}");
    Relay::Peer(on_core(0, || peers::haproxy(ADDRESS.port(), global, &section)))
}

pub fn nginx(listen: &str, server: &str, origin: SocketAddr) -> Relay {
    let server = format!("listen {ADDRESS} {listen}; proxy_pass {origin}; {server}");
    Relay::Peer(on_core(0, || peers::nginx(ADDRESS.port(), &server)))
}
