//! One forward, called `test`, in any of the topologies that a flow can cross.

use std::fmt::Display;
use std::net::{SocketAddr, TcpStream};

use super::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topology {
    /// One node is both the entry and the exit.
    Local,
    /// The entry has dialled the trunk to the exit.
    ToHub,
    /// The exit has dialled the trunk, as a node behind NAT does.
    ToSpoke,
    /// The entry and the exit have trunks only to a third node.
    Transit,
    /// The exit is a proxy, and in no mesh.
    Relay(RelayProtocol),
}

#[derive(Clone, Copy)]
pub struct ForwardOptions<'a> {
    /// More keys for `[node]`.
    pub node: &'a str,
    /// More keys for `[[forward]]`.
    pub forward: &'a str,
    pub listen: &'a str,
    pub expose: &'a str,
}

pub const TCP: ForwardOptions<'_> = ForwardOptions {
    node: "",
    forward: "",
    listen: "127.0.0.1:0",
    expose: "['127.0.0.0/8', '::1']",
};
pub const UDP: ForwardOptions<'_> = ForwardOptions { forward: "protocol = 'udp'", ..TCP };

pub struct Testbed {
    /// The entry, and then the exit if that is another node.
    pub nodes: Vec<Node>,
    pub address: SocketAddr,
    pub hub: Option<Node>,
}

impl Testbed {
    pub fn new(topology: Topology, options: ForwardOptions<'_>, target: impl Display) -> Self {
        Self::pool(topology, options, &format!("'{target}@exit'"))
    }

    /// `to` is the value of the forward's key `to`. In [`Topology::Local`], each `@exit` is
    /// removed.
    pub fn pool(topology: Topology, options: ForwardOptions<'_>, to: &str) -> Self {
        let ForwardOptions { node, forward, listen, expose } = options;
        let forward = format!("[[forward]]\nname = 'test'\nlisten = '{listen}'\n{forward}");
        let mut hub = None;
        let nodes = if topology == Topology::Local {
            vec![Node::running(
                "entry",
                &format!("{node}\n{forward}\nto = {}", to.replace("@exit", "")),
            )]
        } else if let Topology::Relay(protocol) = topology {
            let exit = Proxy::new(protocol.is_secure(), &format!("allow_targets = {expose}"), node);
            let to = to.replace("@exit", "");
            let relay = exit.relay("exit", protocol);
            vec![
                Node::running(
                    "entry",
                    &format!("{node}\n{forward}\nto = {to}\nthrough = 'exit'\n{relay}"),
                ),
                exit.node,
            ]
        } else {
            let [at_entry, at_exit] = match topology {
                Topology::ToHub => ["", HUB],
                Topology::ToSpoke => [HUB, ""],
                _ => ["", ""],
            };
            let entry = format!("{node}\n[mesh]\n{at_entry}\n{forward}\nto = {to}");
            let exit = format!("{node}\n[mesh]\n{at_exit}\nexpose = {expose}");
            let mut entry = Node::new("entry", &entry);
            let mut exit = Node::new("exit", &exit);
            match topology {
                Topology::ToHub => form_mesh(&mut exit, &mut entry),
                Topology::ToSpoke => form_mesh(&mut entry, &mut exit),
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
    pub fn with_origin(topology: Topology, options: ForwardOptions<'_>) -> (Self, Origin) {
        let origin = Origin::on("127.0.0.1:0");
        (Self::new(topology, options, origin.address), origin)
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
