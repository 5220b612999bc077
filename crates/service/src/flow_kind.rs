//! TCP and UDP as type parameters, so that the code which dials and carries a flow is written once.

use std::net::SocketAddr;

use farspan_flow::{
    Channel, DatagramChannel, End, OnConnected, Permit, PumpOptions, Socket, StreamChannel,
    pump_datagrams, pump_stream,
};
use farspan_mesh::MeshChannel;
use farspan_model::{Authority, CloseReason, Protocol};
use farspan_net::{DialOptions, Dialer};
use farspan_relay::{RelayChain, Via};

/// What differs between a byte stream and datagrams.
pub trait FlowKind: 'static {
    type Channel: Channel + ?Sized;
    const PROTOCOL: Protocol;

    fn dial_via_relays(
        relays: &RelayChain,
        target: &Authority,
        via: Via<'_>,
        options: DialOptions<'_>,
    ) -> impl Future<Output = Result<EndOf<Self>, CloseReason>> + Send;

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        options: DialOptions<'_>,
    ) -> impl Future<Output = Result<(Socket, SocketAddr), CloseReason>> + Send;

    fn from_mesh(channel: MeshChannel) -> EndOf<Self>;

    fn carry(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        options: &mut PumpOptions,
        on_connected: OnConnected<'_>,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send;
}

pub type EndOf<K> = End<<K as FlowKind>::Channel>;

pub enum Tcp {}
pub enum Udp {}

impl FlowKind for Tcp {
    type Channel = dyn StreamChannel;
    const PROTOCOL: Protocol = Protocol::Tcp;

    fn dial_via_relays(
        relays: &RelayChain,
        target: &Authority,
        via: Via<'_>,
        options: DialOptions<'_>,
    ) -> impl Future<Output = Result<EndOf<Self>, CloseReason>> + Send {
        relays.tcp(target, via, options)
    }

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        options: DialOptions<'_>,
    ) -> impl Future<Output = Result<(Socket, SocketAddr), CloseReason>> + Send {
        dialer.tcp(target, options)
    }

    fn from_mesh(channel: MeshChannel) -> EndOf<Self> {
        End::Boxed(Box::new(channel))
    }

    fn carry(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        options: &mut PumpOptions,
        on_connected: OnConnected<'_>,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send {
        pump_stream(permit, ends, options, on_connected)
    }
}

impl FlowKind for Udp {
    type Channel = dyn DatagramChannel;
    const PROTOCOL: Protocol = Protocol::Udp;

    fn dial_via_relays(
        relays: &RelayChain,
        target: &Authority,
        via: Via<'_>,
        options: DialOptions<'_>,
    ) -> impl Future<Output = Result<EndOf<Self>, CloseReason>> + Send {
        relays.udp(target, via, options)
    }

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        options: DialOptions<'_>,
    ) -> impl Future<Output = Result<(Socket, SocketAddr), CloseReason>> + Send {
        dialer.udp(target, options)
    }

    fn from_mesh(channel: MeshChannel) -> EndOf<Self> {
        End::Boxed(Box::new(channel))
    }

    fn carry(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        options: &mut PumpOptions,
        on_connected: OnConnected<'_>,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send {
        pump_datagrams(permit, ends, options, on_connected)
    }
}
