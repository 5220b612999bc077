//! Founding a mesh, and joining one.

use std::fs;

use serde_json::Value;

use super::*;

/// Every test has its own loopback, so this port is free.
pub const HUB: &str = "listen = '127.0.0.1:7443'";

/// Starts a node called hub that has founded a mesh. `node` and `rest` follow `[node]` and
/// `[mesh]`.
pub fn start_hub(node: &str, rest: &str) -> Node {
    let mut hub = Node::new("hub", &format!("{node}\n[mesh]\n{HUB}\n{rest}"));
    hub.cli("mesh init").success();
    hub.start();
    hub
}

/// Starts two nodes in one mesh. The first founds it, so its configuration must have [`HUB`].
pub fn start_pair(names: [&str; 2], hub: &str, spoke: &str) -> [Node; 2] {
    let mut nodes = [Node::new(names[0], hub), Node::new(names[1], spoke)];
    let [hub, spoke] = &mut nodes;
    form_mesh(hub, spoke);
    nodes
}

pub fn join_as(name: &str, token: &str) -> Output {
    Node::new(name, "").cli(&format!("mesh join {token}"))
}

/// Waits until `node` has stored the advertisements of `count` nodes, including its own.
pub fn await_stored(node: &Node, count: usize) {
    eventually("the mesh to be stored", || {
        let stored: Value =
            serde_json::from_slice(&fs::read(node.path("state/mesh.json")).ok()?).ok()?;
        (stored["frames"].as_array()?.len() >= count).then_some(())
    });
}
