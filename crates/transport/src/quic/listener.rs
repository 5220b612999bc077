//! The mesh port: a [`Port`] for each of its sockets, and what they do with a stranger's first packet.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::Budget;
use noq_proto::{Endpoint, Incoming};
use tokio::net::UnixDatagram;
use tokio::task::JoinSet;

use super::Connection;
use super::controller::Control;
use super::gate::{Gate, Verdict};
use super::lineage::{self, Lineage};
use super::port::{Port, Slot, State};
use super::settings::{self, ServerTls};
use crate::Cores;

pub(super) struct Greeter {
    pub lineage: Lineage,
    pub accept: Box<dyn Fn(Connection) + Send + Sync>,
    tls: ServerTls,
    gate: Gate,
}

/// Reads `sockets` in tasks of `readers`. Once those are dropped, connections live on what a later
/// worker passes them. `accept` gets each before its handshake, on the core that should run it.
pub fn listen(
    sockets: Vec<socket2::Socket>,
    mut lineage: Lineage,
    (cores, readers): (&Cores, &mut JoinSet<()>),
    tls: ServerTls,
    gate: Gate,
    budget: &Budget,
    accept: impl Fn(Connection) + Send + Sync + 'static,
) -> io::Result<()> {
    let (count, tag, inlet) = (sockets.len(), lineage.tag(), lineage.inlet.take());
    if count > 1 {
        farspan_sys::listen::steer_by_connection_id(&sockets[0], count)?;
    }
    let (greeter, mut ports) =
        (Arc::new(Greeter { lineage, accept: Box::new(accept), tls, gate }), Vec::new());
    for (index, (socket, core)) in sockets.into_iter().zip(cores.cycle()).enumerate() {
        let _on_core = core.enter();
        let server = Some(Arc::new(greeter.tls.config.clone()));
        let endpoint =
            Endpoint::new(Arc::new(greeter.tls.endpoint(index, count, tag)), server, true);
        let port = Port::new(socket, endpoint, budget)?;
        readers.spawn(port.clone().read(Some(greeter.clone())));
        ports.push(port);
    }
    if let Some(inlet) = inlet {
        let _on_core = cores.next().enter();
        tokio::spawn(read_inlet(UnixDatagram::from_std(inlet)?, ports, greeter));
    }
    Ok(())
}

async fn read_inlet(inlet: UnixDatagram, ports: Vec<Arc<Port>>, greeter: Arc<Greeter>) {
    let mut buffer = vec![0; 66 << 10];
    while let Ok(length) = inlet.recv(&mut buffer).await {
        if let Some(message) = lineage::unwrap(&buffer[..length])
            && let Some(&[steering, ..]) = lineage::connection_id(message.data)
        {
            ports[usize::from(steering) % ports.len()]
                .receive([message].into_iter(), Some(&greeter));
        }
    }
}

impl Greeter {
    pub fn consider(
        &self,
        now: Instant,
        port: &Arc<Port>,
        state: &mut State,
        incoming: Incoming,
    ) -> Option<Connection> {
        let State { endpoint, slots, buffer } = state;
        let proven = incoming.remote_address_validated();
        let answer = match self.gate.judge(now, incoming.remote_address().ip(), proven) {
            Verdict::Ignore => {
                endpoint.ignore(incoming);
                None
            }
            Verdict::ProveAddress => endpoint
                .retry(incoming, buffer)
                .map_err(|error| endpoint.ignore(error.into_incoming()))
                .ok(),
            Verdict::Enter(pass) => {
                let (control, mut config) = (Control::new(now), self.tls.config.clone());
                config.transport_config(settings::transport(&control));
                match endpoint.accept(incoming, now, buffer, Some(Arc::new(config))) {
                    Ok((handle, quic)) => {
                        slots.insert(handle, Slot { quic, task: None });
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
