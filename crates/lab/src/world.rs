//! Several nodes in one mesh, each on a host of its own, with cables between some of them.

use crate::{Cable, Host, Node, Shape};

/// What makes a node take trunks on each of its cables.
pub const LISTENS: &str = "[mesh]\nlisten = '0.0.0.0:7443'";

pub struct World {
    pub nodes: Vec<Node>,
    pub cables: Vec<Cable>,
    pub hosts: Vec<Host>,
}

impl World {
    /// Each node is a name and its file. The first founds the mesh on the current host, and needs
    /// a cable to each of the others. A cable joins two of them, by their indices.
    pub fn new(nodes: &[(&str, &str)], cables: &[([usize; 2], Shape)]) -> Self {
        let hosts: Vec<_> =
            [Host::current()].into_iter().chain(nodes[1..].iter().map(|_| Host::boot())).collect();
        let cables = cables
            .iter()
            .map(|(ends, shape)| Cable::lay(ends.map(|end| &hosts[end]), *shape))
            .collect();
        let mut nodes: Vec<_> = nodes
            .iter()
            .zip(&hosts)
            .map(|((name, config), host)| host.within(|| Node::new(name, config)))
            .collect();
        let (founder, others) = nodes.split_first_mut().unwrap();
        founder.cli("mesh init").success();
        founder.start();
        others.iter_mut().for_each(|node| node.join(founder));
        Self { nodes, cables, hosts }
    }
}
