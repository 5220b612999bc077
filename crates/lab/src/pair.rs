//! Two nodes of one mesh, `entry` and `exit`, and the usual networks between them. The entry is on
//! the current host. The exit has a host of its own, and exposes its loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{EmulatedLink, Host, LinkParams, NatRouter, Node, PortMapping, form_mesh};

const LISTEN: &str = "listen = '0.0.0.0:7443'";
const EXPOSE: &str = "expose = '127.0.0.1'";

pub struct NodePair {
    pub entry: Node,
    pub exit: Node,
    pub transits: Vec<Node>,
    /// Each constructor gives the order. End 0 of a link is the one nearer the entry.
    pub links: Vec<EmulatedLink>,
    /// The entry's router and the exit's, if they are behind NAT.
    pub routers: Vec<NatRouter>,
}

/// What every node of a [`NodePair`] is given.
#[derive(Clone, Copy, Default)]
pub struct PairOptions<'a> {
    /// Keys for `[node]`.
    pub node: &'a str,
    /// Keys for `[mesh]`.
    pub mesh: &'a str,
    /// See [`Node::cap_socket_buffers`].
    pub small_buffers: bool,
}

/// How `uplinks` names a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UplinkKind {
    Interface,
    SourceAddress,
}

impl NodePair {
    /// One link. The entry listens, and the exit dials.
    pub fn direct(shape: LinkParams, options: PairOptions<'_>) -> Self {
        let mut entry = options.node("entry", &Host::current(), LISTEN);
        let mut exit = options.node("exit", &Host::create(), EXPOSE);
        let links = vec![link(&entry, &exit, shape)];
        form_mesh(&mut entry, &mut exit);
        Self { entry, exit, transits: Vec::new(), links, routers: Vec::new() }
    }

    /// No direct link, but a route for each of `hops`, through `transit0`, `transit1` and so on.
    /// Both links of route `n` have the shape `hops[n]`, and are links `2n` and `2n + 1`. Only the
    /// transit nodes listen.
    pub fn through_transits(hops: &[LinkParams], options: PairOptions<'_>) -> Self {
        let mut entry = options.node("entry", &Host::current(), "");
        let mut exit = options.node("exit", &Host::create(), EXPOSE);
        let mut transits = Vec::new();
        let mut links = Vec::new();
        for (route, &shape) in hops.iter().enumerate() {
            let transit = options.node(&format!("transit{route}"), &Host::create(), LISTEN);
            links.extend([link(&entry, &transit, shape), link(&transit, &exit, shape)]);
            transits.push(transit);
        }
        let (founder, others) = transits.split_first_mut().unwrap();
        // A node needs a link to the founder to join. These links go once all have joined, and are
        // slow enough that no path prefers them until then.
        let slowest = *hops.iter().max_by_key(|hop| hop.delay).unwrap();
        let _for_joining: Vec<_> =
            others.iter().map(|other| link(founder, other, slowest)).collect();
        founder.cli("mesh init").success();
        founder.start();
        others.iter_mut().chain([&mut entry, &mut exit]).for_each(|node| node.join(founder));
        for transit in &transits {
            entry.await_path(&["entry", &transit.name]);
            exit.await_path(&["exit", &transit.name]);
        }
        Self { entry, exit, transits, links, routers: Vec::new() }.connected()
    }

    /// The entry dials the exit's one address, and has a link to it for each of `shapes`, which are
    /// its `uplinks`. Its kernel prefers the first, unless a socket has another's interface or
    /// address.
    pub fn with_uplinks(shapes: &[LinkParams], kind: UplinkKind, options: PairOptions<'_>) -> Self {
        const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
        let near = Host::current();
        let far = Host::create();
        far.ip(&format!("address add {ADDRESS}/32 dev lo"));
        // Strict filtering would drop what arrives by any link but the preferred one.
        near.sysctl("ipv4/conf/all/rp_filter", "2");
        let links: Vec<_> =
            shapes.iter().map(|&shape| EmulatedLink::new([&near, &far], shape)).collect();
        let mut uplinks = Vec::new();
        for (rank, link) in (1..).zip(&links) {
            let [source, gateway] = link.addresses;
            near.ip(&format!("route add default via {gateway} metric {rank}"));
            near.ip(&format!("route add default via {gateway} table {rank}"));
            near.ip(&format!("rule add from {source} table {rank}"));
            uplinks.push(match kind {
                UplinkKind::Interface => link.interface(0).to_owned(),
                UplinkKind::SourceAddress => source.to_string(),
            });
        }
        let mut entry = options.node("entry", &near, &format!("uplinks = {uplinks:?}"));
        let mut exit = options.node("exit", &far, &format!("listen = '{ADDRESS}:7443'\n{EXPOSE}"));
        form_mesh(&mut exit, &mut entry);
        Self { entry, exit, transits: Vec::new(), links, routers: Vec::new() }
    }

    /// The entry and the exit are each behind a router with its own of `ports`. Both routers and the
    /// public node `hub` have a link of `shape` to one more router. Link 0 is the hub's.
    pub fn behind_nat(
        shape: LinkParams,
        ports: [PortMapping; 2],
        options: PairOptions<'_>,
    ) -> Self {
        let internet = Host::create_router();
        let mut hub = options.node("hub", &Host::create(), LISTEN);
        let mut entry = options.node("entry", &Host::current(), "");
        let mut exit = options.node("exit", &Host::create(), EXPOSE);
        let links = vec![EmulatedLink::with_default_route(hub.host(), &internet, shape)];
        let routers = vec![
            NatRouter::new(entry.host(), 1, &internet, shape, ports[0]),
            NatRouter::new(exit.host(), 2, &internet, shape, ports[1]),
        ];
        form_mesh(&mut hub, &mut entry);
        exit.join(&hub);
        Self { entry, exit, transits: vec![hub], links, routers }.connected()
    }

    /// Has the entry forward TCP and UDP to `port` on the exit's loopback, and returns where it
    /// listens.
    pub fn forward(&self, port: u16) -> SocketAddr {
        static FORWARDS: AtomicUsize = AtomicUsize::new(0);
        let number = FORWARDS.fetch_add(1, Relaxed);
        let listen = SocketAddr::from((Ipv4Addr::LOCALHOST, 10_000 + number as u16));
        self.entry.append(&format!(
            "[[forward]]\nname = 'forward{number}'\nlisten = '{listen}'\nprotocol = 'both'\n\
             to = '127.0.0.1:{port}@exit'"
        ));
        self.entry.reload();
        listen
    }

    fn connected(self) -> Self {
        self.entry.await_trunk("exit");
        self.exit.await_trunk("entry");
        self
    }
}

impl PairOptions<'_> {
    fn node(&self, name: &str, host: &Host, mesh_keys: &str) -> Node {
        let config = format!("{}\n[mesh]\n{mesh_keys}\n{}", self.node, self.mesh);
        let mut node = host.within(|| Node::new(name, &config));
        if self.small_buffers {
            node.cap_socket_buffers();
        }
        node
    }
}

fn link(near: &Node, far: &Node, shape: LinkParams) -> EmulatedLink {
    EmulatedLink::new([near.host(), far.host()], shape)
}
