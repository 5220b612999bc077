//! A listening address: a [`Port`] for each of its sockets, and what they do with a stranger's first packet.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::Budget;
use farspan_model::Ending;
use farspan_sys::udp::Message;
use noq_proto::{Endpoint, Incoming, TransportConfig};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::controller::Control;
use super::lineage;
use super::port::{Medium, Port, Slot, State};
use super::settings::{self, ServerTls};
use super::{Connection, Lineage};
use crate::carrier::gate::{Gate, Verdict};
use crate::{Bound, Cores};

/// What takes a listener's connections.
pub(crate) trait Usher: Send + Sync {
    /// What to show `client`, unless it is to be ignored.
    fn tls(&self, client: IpAddr) -> Option<ServerTls>;

    /// For a client that has been let in, whose first datagram had `size` bytes.
    fn transport(&self, client: IpAddr, size: usize) -> TransportConfig;

    /// Takes a connection before its handshake, on the core that should run it.
    fn accept(&self, connection: Connection);
}

/// It takes nothing until it is [read](Self::read).
pub(crate) struct Listener {
    ports: Vec<(Handle, Arc<Port>)>,
    greeter: Arc<Greeter>,
}

pub(super) struct Greeter {
    address: SocketAddr,
    sockets: usize,
    lineage: Arc<Lineage>,
    pub usher: Box<dyn Usher>,
    config: noq_proto::ServerConfig,
    gate: Gate,
}

impl Listener {
    /// Takes the sockets of `bound`. `tls` serves for what precedes a handshake.
    pub fn new(
        bound: &mut Bound,
        lineage: &Arc<Lineage>,
        cores: &Cores,
        tls: &ServerTls,
        budget: &Budget,
        usher: impl Usher + 'static,
    ) -> io::Result<Self> {
        let count = bound.sockets.len();
        if count > 1 {
            farspan_sys::listen::steer_by_connection_id(&bound.sockets[0], count)?;
        }
        let greeter = Arc::new(Greeter {
            address: bound.address,
            sockets: count,
            lineage: lineage.clone(),
            usher: Box::new(usher),
            config: tls.config.clone(),
            gate: Gate::default(),
        });
        let ports = bound.sockets.drain(..).zip(cores.cycle()).enumerate().map(
            |(index, (socket, core))| {
                let _on_core = core.enter();
                let endpoint = Endpoint::new(
                    tls.endpoint(index, count, lineage.tag()).into(),
                    Some(tls.config.clone().into()),
                    true,
                );
                Ok((
                    core.clone(),
                    Port::new(
                        Medium::open(socket)?,
                        endpoint,
                        Some((greeter.clone(), index)),
                        budget,
                    ),
                ))
            },
        );
        Ok(Self { ports: ports.collect::<io::Result<_>>()?, greeter })
    }

    /// Reads in tasks of `readers`. Once those are dropped, connections live on what a later worker passes them.
    pub fn read(&self, readers: &mut JoinSet<()>) {
        self.greeter.lineage.enlist(
            self.greeter.address,
            self.ports.iter().map(|(core, port)| (core.clone(), Arc::downgrade(port))).collect(),
        );
        self.ports.iter().for_each(|(core, port)| _ = readers.spawn_on(port.clone().read(), core));
    }

    pub fn close_connections(&self, why: &Ending) {
        self.ports.iter().for_each(|(_, port)| port.fail(why));
    }
}

impl Greeter {
    /// Returns whether `message` is for the socket at `index`, and otherwise passes it on. The kernel
    /// steers by its own order of the sockets, which is another if they have joined a group that was there.
    pub fn keeps(&self, index: usize, message: Message<'_>) -> bool {
        if self.lineage.divert(self.address, message) {
            return false;
        }
        let is_here =
            lineage::socket_for(message.data, self.sockets).is_none_or(|socket| socket == index);
        if !is_here {
            self.lineage.deliver(self.address, message);
        }
        is_here
    }
    pub fn consider(
        &self,
        now: Instant,
        port: &Arc<Port>,
        state: &mut State,
        incoming: Incoming,
        size: usize,
    ) -> Option<Connection> {
        let State { endpoint, slots, buffer, .. } = state;
        let (client, proven) =
            (incoming.remote_address().ip(), incoming.remote_address_validated());
        let answer =
            match self.usher.tls(client).map(|tls| (self.gate.judge(now, client, proven), tls)) {
                None | Some((Verdict::Ignore, _)) => {
                    endpoint.ignore(incoming);
                    None
                }
                Some((Verdict::ProveAddress, _)) => endpoint
                    .retry(incoming, buffer)
                    .map_err(|error| endpoint.ignore(error.into_incoming()))
                    .ok(),
                Some((Verdict::Enter(pass), tls)) => {
                    let transport = self.usher.transport(client, size);
                    let (control, mut config) = (Control::new(now), self.config.clone());
                    config.crypto = tls.config.crypto;
                    config.transport_config(settings::transport(transport, &control));
                    match endpoint.accept(incoming, now, buffer, Some(Arc::new(config))) {
                        Ok((handle, quic)) => {
                            slots.insert(handle, Slot { quic, task: None, ration: None });
                            return Some(Connection::new(
                                port.clone(),
                                handle,
                                control,
                                Some(pass),
                                None,
                            ));
                        }
                        Err(error) => error.response,
                    }
                }
            };
        answer.inspect(|transmit| port.transmit(transmit, buffer));
        None
    }
}
