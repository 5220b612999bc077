//! HTTP/3. Only a connection's own task, its `driver`, touches QUIC. The flows share a `session` with
//! that task, where they queue what they send and find what they have received.

mod channel;
mod client;
mod control;
mod driver;
mod recv;
mod send;
mod server;
mod session;
mod window;

use std::time::Duration;

pub(super) use channel::Http3Handle;
pub use client::Http3Client;
use farspan_flow::Budget;
use noq_proto::{TransportConfig, VarInt};
pub use server::{Http3Acceptor, Http3Connection, Http3Endpoint, Http3Incoming};

use crate::stream_window;

/// This is what an MTU of 1,280 leaves over IPv4. Such a packet can carry 1,200 bytes of payload.
pub(super) const INITIAL_MTU: u16 = 1252;
const MAX_MTU: u16 = 1452;
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

fn transport_config(first_packet: u16, budget: &Budget) -> TransportConfig {
    let mut config = TransportConfig::default();
    config
        .initial_mtu(first_packet.clamp(INITIAL_MTU, MAX_MTU))
        .max_concurrent_uni_streams(VarInt::from_u32(16))
        .receive_window(VarInt::from_u32(window::UNTRUSTED_WINDOW as u32))
        .stream_receive_window(VarInt::from_u32(stream_window(budget) as u32))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(Some(VarInt::from_u32(MAX_IDLE_TIMEOUT.as_millis() as u32).into()))
        .initial_rtt(Duration::from_millis(150));
    config
}
