//! Sending and receiving on either kind of datagram end.

use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_model::{CloseReason, Party};
use farspan_sys::udp;
use farspan_sys::udp::SendOutcome;

use crate::{Channel, Datagrams, End, close_reason_for, poll_batch};

impl Datagrams {
    /// Sends the datagrams that there is room for, and drops the rest. This never waits.
    pub fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        match self {
            End::Socket(socket) => udp::send(socket.raw(), None, datagrams),
            End::Boxed(channel) => channel.send(datagrams),
        }
    }

    /// Sends each datagram with `header` before it. The result does not count the header's bytes.
    pub fn send_after(&self, header: &[u8], datagrams: &[&[u8]]) -> SendOutcome {
        with_header(header, datagrams, |batch| self.send(batch))
    }

    /// Appends at least one received datagram to `datagrams`.
    pub fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        datagrams: &mut Vec<Bytes>,
    ) -> Poll<io::Result<()>> {
        match self {
            End::Socket(socket) => poll_batch(socket, cx, |batch| {
                let received = batch.messages().flat_map(|message| message.datagrams());
                datagrams.extend(received.map(Bytes::copy_from_slice));
            }),
            End::Boxed(channel) => channel.poll_receive(cx, datagrams).map(Ok),
        }
    }

    /// Waits for datagrams, or for this end, which faces `side`, to fail.
    pub async fn receive(&self, side: Party) -> Result<Vec<Bytes>, CloseReason> {
        let mut received = Vec::new();
        let receive = std::future::poll_fn(|cx| match self.poll_receive(cx, &mut received) {
            Poll::Ready(result) => {
                Poll::Ready(result.map_err(|error| close_reason_for(&error, side)))
            }
            Poll::Pending => self.poll_reset(cx).map(Err),
        });
        tokio::select! {
            biased;
            result = receive => result?,
            Some(error) = async { Some(self.socket()?.failed().await) } => return Err(close_reason_for(&error, side)),
        }
        Ok(received)
    }
}

/// Passes `send` each datagram with `header` before it. The result does not count the header's
/// bytes.
pub fn with_header(
    header: &[u8],
    datagrams: &[&[u8]],
    send: impl FnOnce(&[&[u8]]) -> SendOutcome,
) -> SendOutcome {
    if header.is_empty() {
        return send(datagrams);
    }
    let framed: Vec<_> = datagrams.iter().map(|datagram| [header, datagram].concat()).collect();
    let sent = send(&framed.iter().map(Vec::as_slice).collect::<Vec<_>>());
    SendOutcome { bytes: sent.bytes - sent.datagrams * header.len(), ..sent }
}
