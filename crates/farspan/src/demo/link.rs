//! The demo's long link: a UDP relay on loopback that delays, limits and loses packets.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use farspan_flow::{Socket, poll_batch};
use farspan_quic::proto::link_model::{LinkModel, LinkParams};
use farspan_sys::listen::ListenOptions;
use farspan_sys::udp;
use farspan_sys::udp::UdpAddresses;
use tokio::runtime::Handle;

/// The IPv4 and UDP headers, which take up the link too.
const HEADERS: usize = 28;

/// Returns the address at which `server` can be reached through the link.
pub(super) fn start(
    runtime: &Handle,
    server: SocketAddr,
    shape: LinkParams,
) -> io::Result<SocketAddr> {
    let _entered = runtime.enter();
    let socket =
        farspan_sys::listen::udp((Ipv4Addr::LOCALHOST, 0).into(), ListenOptions::ONE)?.remove(0);
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    runtime.spawn(relay(Socket::reader(socket)?, server, shape));
    Ok(address)
}

async fn relay(socket: Socket, server: SocketAddr, shape: LinkParams) {
    let mut to_server = LinkModel::new(shape, 1);
    let mut to_client = LinkModel::new(shape, 2);
    // There is one client at a time, which is the last that has sent a packet.
    let mut client = server;
    let mut tick = tokio::time::interval(Duration::from_millis(1));
    loop {
        let receive = poll_fn(|cx| {
            poll_batch(&socket, cx, |batch| {
                let now = Instant::now();
                for message in batch.messages() {
                    let from = message.addresses.remote;
                    let link = if from == server { &mut to_client } else { &mut to_server };
                    client = if from == server { client } else { from };
                    message
                        .datagrams()
                        .for_each(|packet| link.send(now, packet.to_vec(), packet.len() + HEADERS));
                }
            })
        });
        tokio::select! {
            biased;
            _ = tick.tick() => {}
            _ = receive => continue,
        }
        for (link, remote) in [(&mut to_server, server), (&mut to_client, client)] {
            let now = Instant::now();
            let packets: Vec<_> = std::iter::from_fn(|| link.receive(now)).collect();
            let packets: Vec<_> = packets.iter().map(Vec::as_slice).collect();
            udp::send(socket.raw(), Some(UdpAddresses { remote, local: None }), &packets);
        }
    }
}
