//! Several nodes in one mesh, each on a host of its own, with emulated links between some of them.

use crate::{EmulatedLink, Host, LinkParams, Node};

/// The table that makes a node accept trunks on each of its links.
pub const LISTENS: &str = "[mesh]\nlisten = '0.0.0.0:7443'";

pub struct Network {
    pub nodes: Vec<Node>,
    pub links: Vec<EmulatedLink>,
    pub hosts: Vec<Host>,
}

impl Network {
    /// Each node is a name and its configuration. The first founds the mesh on the current host,
    /// and needs a link to each of the others. A link names the two nodes that it joins by their
    /// indices.
    pub fn new(nodes: &[(&str, &str)], links: &[([usize; 2], LinkParams)]) -> Self {
        let hosts: Vec<_> = [Host::current()]
            .into_iter()
            .chain(nodes[1..].iter().map(|_| Host::create()))
            .collect();
        let links = links
            .iter()
            .map(|(ends, shape)| EmulatedLink::new(ends.map(|end| &hosts[end]), *shape))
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
        Self { nodes, links, hosts }
    }
}
