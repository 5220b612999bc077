//! The two kinds of flow.

use std::net::SocketAddr;

use farspan_flow::{
    DatagramChannel, End, FarEnd, OnReached, Permit, Socket, StreamChannel, Terms, carry_datagrams,
    carry_stream,
};
use farspan_mesh::Channel;
use farspan_model::{Authority, Ending, Protocol};
use farspan_transport::relay::{Relays, Via};
use farspan_transport::{Dialer, Dialing};

/// What differs between a byte stream and datagrams, so that the rest is written once.
pub(crate) trait Kind: 'static {
    type Channel: FarEnd + ?Sized;
    const PROTOCOL: Protocol;

    fn through(
        relays: &Relays,
        target: &Authority,
        via: Via<'_>,
        dialing: Dialing<'_>,
    ) -> impl Future<Output = Result<EndOf<Self>, Ending>> + Send;

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        dialing: Dialing<'_>,
    ) -> impl Future<Output = Result<(Socket, SocketAddr), Ending>> + Send;

    fn on_trunk(channel: Channel) -> EndOf<Self>;

    fn carry(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        terms: &mut Terms,
        on_reached: OnReached<'_>,
    ) -> impl Future<Output = Result<(), Ending>> + Send;
}

pub(crate) type EndOf<K> = End<<K as Kind>::Channel>;

pub(crate) enum Tcp {}
pub(crate) enum Udp {}

impl Kind for Tcp {
    type Channel = dyn StreamChannel;
    const PROTOCOL: Protocol = Protocol::Tcp;

    fn through(
        relays: &Relays,
        target: &Authority,
        via: Via<'_>,
        dialing: Dialing<'_>,
    ) -> impl Future<Output = Result<EndOf<Self>, Ending>> + Send {
        relays.tcp(target, via, dialing)
    }

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        dialing: Dialing<'_>,
    ) -> impl Future<Output = Result<(Socket, SocketAddr), Ending>> + Send {
        dialer.tcp(target, dialing)
    }

    fn on_trunk(channel: Channel) -> EndOf<Self> {
        End::Boxed(Box::new(channel))
    }

    fn carry(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        terms: &mut Terms,
        on_reached: OnReached<'_>,
    ) -> impl Future<Output = Result<(), Ending>> + Send {
        carry_stream(permit, ends, terms, on_reached)
    }
}

impl Kind for Udp {
    type Channel = dyn DatagramChannel;
    const PROTOCOL: Protocol = Protocol::Udp;

    fn through(
        relays: &Relays,
        target: &Authority,
        via: Via<'_>,
        dialing: Dialing<'_>,
    ) -> impl Future<Output = Result<EndOf<Self>, Ending>> + Send {
        relays.udp(target, via, dialing)
    }

    fn dial(
        dialer: &Dialer,
        target: &Authority,
        dialing: Dialing<'_>,
    ) -> impl Future<Output = Result<(Socket, SocketAddr), Ending>> + Send {
        dialer.udp(target, dialing)
    }

    fn on_trunk(channel: Channel) -> EndOf<Self> {
        End::Boxed(Box::new(channel))
    }

    fn carry(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        terms: &mut Terms,
        on_reached: OnReached<'_>,
    ) -> impl Future<Output = Result<(), Ending>> + Send {
        carry_datagrams(permit, ends, terms, on_reached)
    }
}
