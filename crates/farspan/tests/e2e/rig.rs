//! One forward, called `test`, on any of the paths that a flow can take.

use std::fmt::Display;
use std::net::{SocketAddr, TcpStream};

use farspan_lab::{Node, form_mesh};

use crate::proxies::{By, Proxy};
use crate::traffic::{Origin, connect};

/// Every test has its own loopback, so this port is free.
pub const HUB: &str = "listen = '127.0.0.1:7443'";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Local,
    ToHub,
    ToSpoke,
    Transit,
    /// The exit is a proxy, and in no mesh.
    Relay(By),
}

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// More keys for `[node]`.
    pub node: &'a str,
    /// More keys for `[[forward]]`.
    pub forward: &'a str,
    pub listen: &'a str,
    pub expose: &'a str,
}

pub const TCP: Setup<'_> =
    Setup { node: "", forward: "", listen: "127.0.0.1:0", expose: "['127.0.0.0/8', '::1']" };
pub const UDP: Setup<'_> = Setup { forward: "protocol = 'udp'", ..TCP };

pub struct Rig {
    /// From entry to exit.
    pub nodes: Vec<Node>,
    pub address: SocketAddr,
    pub hub: Option<Node>,
}

impl Rig {
    pub fn new(way: Way, setup: Setup<'_>, target: impl Display) -> Self {
        Self::pool(way, setup, &format!("'{target}@exit'"))
    }

    /// `to` is the value of that key. On the local way, each `@exit` in it is left out.
    pub fn pool(way: Way, setup: Setup<'_>, to: &str) -> Self {
        let Setup { node, forward, listen, expose } = setup;
        let forward = format!("[[forward]]\nname = 'test'\nlisten = '{listen}'\n{forward}");
        let mut hub = None;
        let nodes = if way == Way::Local {
            vec![Node::running(
                "entry",
                &format!("{node}\n{forward}\nto = {}", to.replace("@exit", "")),
            )]
        } else if let Way::Relay(by) = way {
            let exit = Proxy::new(by.is_secure(), &format!("allow_targets = {expose}"), node);
            let (to, relay) = (to.replace("@exit", ""), exit.relay("exit", by));
            vec![
                Node::running(
                    "entry",
                    &format!("{node}\n{forward}\nto = {to}\nthrough = 'exit'\n{relay}"),
                ),
                exit.node,
            ]
        } else {
            let [at_entry, at_exit] = match way {
                Way::ToHub => ["", HUB],
                Way::ToSpoke => [HUB, ""],
                _ => ["", ""],
            };
            let entry = format!("{node}\n[mesh]\n{at_entry}\n{forward}\nto = {to}");
            let exit = format!("{node}\n[mesh]\n{at_exit}\nexpose = {expose}");
            let (mut entry, mut exit) = (Node::new("entry", &entry), Node::new("exit", &exit));
            match way {
                Way::ToHub => form_mesh(&mut exit, &mut entry),
                Way::ToSpoke => form_mesh(&mut entry, &mut exit),
                _ => {
                    let hub = hub.insert(Node::new("hub", &format!("[mesh]\n{HUB}")));
                    form_mesh(hub, &mut exit);
                    entry.join(hub);
                    entry.await_path(&["entry", "hub", "exit"]);
                }
            }
            vec![entry, exit]
        };
        Self { address: nodes[0].address("test"), nodes, hub }
    }

    /// A TCP forward, and the origin that it leads to.
    pub fn with_origin(way: Way, setup: Setup<'_>) -> (Self, Origin) {
        let origin = Origin::on("127.0.0.1:0");
        (Self::new(way, setup, origin.address), origin)
    }

    pub fn entry(&self) -> &Node {
        &self.nodes[0]
    }

    /// The node that dials the target.
    pub fn exit(&self) -> &Node {
        self.nodes.last().unwrap()
    }

    /// A new flow, as its client and its target see it.
    pub fn flow(&self, origin: &Origin) -> [TcpStream; 2] {
        [connect(self.address), origin.accept()]
    }
}
