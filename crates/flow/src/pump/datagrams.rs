//! The datagram pump. It never waits for room: what the next hop cannot take is dropped and counted.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use farspan_model::{Ending, Party};
use farspan_sys::udp::{self, MAX_SEGMENTS};

use super::{give_way, supervise};
use crate::{Datagrams, End, Permit, ending_for, poll_batch};

/// Batches in one direction before the thread's other flows get a turn.
const TURN: usize = 2;

/// Carries datagrams both ways until an end fails or the flow is idle for `idle_timeout`.
pub async fn carry_datagrams(
    permit: &mut Permit,
    client: &Datagrams,
    target: &Datagrams,
    idle_timeout: Option<Duration>,
) {
    let ends = [(client, Party::Client), (target, Party::Target)];
    supervise(permit, [client, target], idle_timeout, |cx, permit, active| {
        let record = &mut permit.record;
        for ((from, source), (to, sink), bytes) in
            [(ends[0], ends[1], &mut record.bytes_up), (ends[1], ends[0], &mut record.bytes_down)]
        {
            let mut outlet = Outlet { to, sink, bytes, dropped: &mut record.dropped, active };
            if let Poll::Ready(ending) = outlet.poll_fill_from(cx, from, source) {
                return Poll::Ready(ending);
            }
        }
        Poll::Pending
    })
    .await;
}

/// Where one direction's datagrams go, and where they are counted.
struct Outlet<'a> {
    to: &'a Datagrams,
    sink: Party,
    bytes: &'a mut u64,
    dropped: &'a mut u64,
    active: &'a mut bool,
}

impl Outlet<'_> {
    fn poll_fill_from(
        &mut self,
        cx: &mut Context<'_>,
        from: &Datagrams,
        source: Party,
    ) -> Poll<Ending> {
        for _ in 0..TURN {
            let outcome = match from {
                End::Socket(socket) => ready!(poll_batch(socket, cx, |batch| {
                    self.send(batch.messages().flat_map(|message| message.datagrams()))
                }))
                .unwrap_or_else(|error| Err(ending_for(&error, source))),
                End::Boxed(channel) => {
                    let mut received = Vec::new();
                    ready!(channel.poll_receive(cx, &mut received));
                    self.send(received.iter().map(|datagram| &**datagram))
                }
            };
            if let Err(ending) = outcome {
                return Poll::Ready(ending);
            }
        }
        give_way(cx)
    }

    fn send<'d>(&mut self, mut datagrams: impl Iterator<Item = &'d [u8]>) -> Result<(), Ending> {
        *self.active = true;
        let mut batch = [&[][..]; MAX_SEGMENTS];
        loop {
            let count = batch
                .iter_mut()
                .zip(&mut datagrams)
                .map(|(slot, datagram)| *slot = datagram)
                .count();
            let sent = match self.to {
                _ if count == 0 => return Ok(()),
                End::Socket(socket) => udp::send(socket.raw(), None, &batch[..count]),
                End::Boxed(channel) => channel.send(&batch[..count]),
            };
            *self.bytes += sent.bytes as u64;
            *self.dropped += (count - sent.datagrams) as u64;
            if let Some(error) = sent.error {
                *self.dropped += datagrams.count() as u64;
                return Err(ending_for(&error, self.sink));
            }
        }
    }
}
