//! The VPN (CONNECT-IP), and what its tests share.

mod client;
mod rules;
mod traffic;
mod wire;

use std::net::{SocketAddr, TcpStream};

use farspan_lab::vpn::{OFFICE, OPEN, POOL, VpnTestbed};

use crate::support::*;

fn testbed() -> (VpnTestbed, Node) {
    let testbed = VpnTestbed::build();
    let hub = testbed.serve(&format!("{OPEN}\nvpn = {{ {POOL} }}"));
    (testbed, hub)
}

/// The output of one ping.
fn ping(from: &Host, arguments: &str) -> String {
    let output = from.run(&format!("ping -n -c 1 -W 5 {arguments}"));
    output.stdout + &output.stderr
}

#[track_caller]
fn await_ping(from: &Host, to: &str) {
    wait_until(&format!("a reply from {to}"), || {
        from.run(&format!("ping -n -c 1 -W 0.3 {to}")).code == Some(0)
    });
}

/// Both ends of a connection from `from` to `address` on `to`.
fn flow(from: &Host, to: &Host, address: &str) -> [TcpStream; 2] {
    let origin =
        to.within(|| Origin::on(&SocketAddr::new(address.parse().unwrap(), 0).to_string()));
    [from.within(|| connect(origin.address)), origin.accept()]
}

fn tunnel_record(hub: &Node) -> serde_json::Value {
    serde_json::from_str(hub.cli("flows --json").success().lines().next().unwrap()).unwrap()
}
