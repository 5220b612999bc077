//! The ends of a flow. An end is a plain socket, which lets the pump splice and batch, or a boxed
//! [`Channel`] such as a TLS session or a flow on a trunk.

use std::sync::Arc;
use std::task::{Context, Poll};

use farspan_model::{CloseCode, CloseReason, DropCause, NodeName};
use farspan_sys::tcp;

use crate::{
    Channel, CloseNotify, DatagramChannel, DropReport, EarlyData, Socket, StreamChannel, Trailers,
    Transit,
};

pub enum End<C: ?Sized> {
    Socket(Socket),
    Boxed(Box<C>),
}

pub type Stream = End<dyn StreamChannel>;
pub type Datagrams = End<dyn DatagramChannel>;

impl<C: Channel + ?Sized> End<C> {
    pub fn channel(&self) -> Option<&C> {
        match self {
            Self::Socket(_) => None,
            Self::Boxed(channel) => Some(channel),
        }
    }

    /// Whether the target has accepted. Only an end with [`EarlyData`] exists before that.
    pub fn is_connected(&self) -> bool {
        self.as_early_data().is_none_or(EarlyData::is_connected)
    }

    /// Tells the node that opened the flow, if one did, that the target has accepted.
    pub fn confirm_connected(&self) {
        if let Some(channel) = self.as_early_data() {
            channel.confirm_connected();
        }
    }

    /// Returns the transit nodes on the path to this end, nearest first.
    pub fn via(&self) -> Option<Arc<[NodeName]>> {
        self.as_transit()?.via()
    }
}

impl Stream {
    pub fn as_trailers(&self) -> Option<&dyn Trailers> {
        self.channel()?.as_trailers()
    }

    /// Whether the incoming stream has ended without the `close_notify` that it should have had.
    pub fn is_incomplete_close(&self) -> bool {
        self.as_close_notify().is_some_and(CloseNotify::is_incomplete_close)
    }

    /// Makes the outgoing stream end without `close_notify`, if it would have had one.
    pub fn omit_close_notify(&self) {
        if let Some(channel) = self.as_close_notify() {
            channel.omit_close_notify();
        }
    }

    fn as_close_notify(&self) -> Option<&dyn CloseNotify> {
        self.channel()?.as_close_notify()
    }
}

impl<C: Channel + ?Sized> Channel for End<C> {
    /// A socket's failure is not reported here, but by reads, writes and [`Socket::failed`].
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.channel().map_or(Poll::Pending, |channel| channel.poll_reset(cx))
    }

    /// A socket's peer gets the FIN or the reset when the socket is dropped.
    fn close(&self, reason: &CloseReason) {
        match self {
            // The call fails only for a descriptor that is not a socket.
            Self::Socket(socket) if reason.code == CloseCode::Finished => {
                _ = tcp::disable_reset_on_close(socket.raw())
            }
            Self::Socket(_) => {}
            Self::Boxed(channel) => channel.close(reason),
        }
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        match self {
            Self::Socket(socket) => report(DropCause::QueueFull, socket.take_drops()),
            Self::Boxed(channel) => channel.report_drops(is_last, report),
        }
    }

    fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) => Some(socket),
            Self::Boxed(channel) => channel.socket(),
        }
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        self.channel()?.as_early_data()
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.channel()?.as_transit()
    }
}
