//! HTTP/2, by the `h2` crate. This file has the two kinds of connection.

mod batch;
mod channel;
mod windows;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use batch::Batch;
pub(super) use channel::Channel;
use channel::Payload;
use farspan_flow::{Budget, End, FarEnd, Hold, Owner, Stream};
use farspan_model::{Ending, Party, Reason, printable};
use farspan_wire::masque::Extended;
use farspan_wire::{MAX_HEAD, Parsed};
use h2::ext::Protocol;
use http::Request;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use windows::{FIRST_WINDOW, Windows};

use super::{Conduct, Exchange, Failure, Host, IDLE, MAX_STREAMS, Reply, Tunnel, reply};
use crate::{Ahead, HANDSHAKE_TIMEOUT};

/// For tunnels: with its header, four TLS records. A larger frame would only delay the other streams.
const LARGE_FRAMES: u32 = (64 << 10) - 9;
/// The protocol's own limit (RFC 9113 §4.2), which browsers keep to anyway.
const USUAL_FRAMES: u32 = 16 << 10;
/// What a stream may queue for its connection.
const SEND_BUFFER: usize = 256 << 10;

/// For requests that were under way when the client was told to go away.
const GRACE: std::time::Duration = std::time::Duration::from_secs(2);

/// What a connection is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// They may be quiet for long, so pings tell whether the peer is still there.
    Tunnels,
    /// TCP's own probes tell that, since pings would do harm: a client that pauses a download
    /// cannot answer one, and a gRPC server hangs up on more than a few.
    Requests,
}

impl Traffic {
    fn batch(self, stream: Stream, budget: &Budget) -> Batch {
        if self == Self::Requests {
            stream.carrier().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
        }
        Batch::new(stream, budget)
    }
}

/// A connection to a proxy or an origin. It closes once this has been dropped and its requests have ended.
pub struct Client {
    requests: h2::client::SendRequest<Payload>,
    /// Each open request shares it.
    open: Arc<()>,
    budget: Budget,
}

/// Whether a client speaks HTTP/2: as it has `agreed` by TLS, or else by what it starts with.
pub async fn is_announced(
    stream: &Stream,
    ahead: &mut Ahead,
    agreed: Option<bool>,
) -> Result<bool, Ending> {
    const PREFACE: &[u8] = b"PRI * ";
    let sniff = |input: &[u8]| {
        Ok(match agreed {
            None if input.len() < PREFACE.len() && PREFACE.starts_with(input) => {
                Parsed::Needs(input.len() + 1)
            }
            _ => Parsed::Complete(agreed.unwrap_or(input.starts_with(PREFACE))),
        })
    };
    timeout(HANDSHAKE_TIMEOUT, ahead.read(stream, sniff))
        .await
        .unwrap_or(Err(Ending::new(Reason::HandshakeTimeout, Party::Client)))
}

/// Serves `stream` until it closes. An error says what the client did wrong.
pub async fn serve(stream: Stream, traffic: Traffic, mut host: Host<'_>) -> Result<(), Ending> {
    let budget = host.budget;
    let batch = traffic.batch(stream, budget);
    let owner = Owner::current();
    owner.set_multiplexed(true);
    let mut handshake = h2::server::Builder::new()
        .enable_connect_protocol()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize / 4)
        .max_header_list_size(MAX_HEAD as u32)
        .max_frame_size(if traffic == Traffic::Tunnels { LARGE_FRAMES } else { USUAL_FRAMES })
        .max_send_buffer_size(SEND_BUFFER)
        .initial_window_size(Windows::first(budget))
        .initial_connection_window_size(FIRST_WINDOW)
        .handshake::<_, Payload>(batch.clone());
    let handshake =
        timeout(HANDSHAKE_TIMEOUT, batch.drive(|cx| Pin::new(&mut handshake).poll(cx))).await;
    let handshake = handshake.map_err(|_| Ending::new(Reason::HandshakeTimeout, Party::Client))?;
    let mut connection = match handshake {
        Ok(connection) => connection,
        Err(error) => {
            batch.close().await;
            return Err(Ending::new(Reason::BadHandshake, Party::Client).because(error));
        }
    };
    let (mut windows, conduct) =
        (Windows::new(connection.ping_pong(), budget), Arc::<Conduct>::default());
    let mut stop = std::pin::pin!(host.is_stopping.wait_for(|&is_stopping| is_stopping));
    // The library counts a stream until all of it has left, which a client can put off for ever.
    let (open, mut last_busy, mut stopped) = (Arc::new(()), Instant::now(), None);
    let mut has_been_idle = false;
    let outcome = batch.drive(|cx| {
        if Arc::strong_count(&open) > 1 {
            last_busy = Instant::now();
        }
        let is_idle = last_busy.elapsed() > IDLE;
        if stopped.is_none() && (is_idle || stop.as_mut().poll(cx).is_ready()) {
            stopped = Some(Instant::now());
            connection.graceful_shutdown();
        }
        // Most visitors of a site never send enough for the windows to matter.
        if batch.received() > FIRST_WINDOW as usize / 8 {
            windows.start();
        }
        // A graceful shutdown waits for the answer to a ping.
        let is_watched = traffic == Traffic::Tunnels
            || stopped.is_some() && (is_idle || !connection.has_streams());
        loop {
            let (stream_window, connection_window) =
                windows.poll(cx, conduct.is_trusted(), is_watched)?;
            let _ = stream_window.map(|size| connection.set_initial_window_size(size));
            connection_window.into_iter().for_each(|size| connection.set_target_window_size(size));
            let accepted = connection.poll_accept(cx);
            if owner.set_idle(!connection.has_streams() && batch.is_sent(cx))
                && !std::mem::replace(&mut has_been_idle, true)
            {
                batch.allow_clean_close();
            }
            let Some((request, mut respond)) = ready!(accepted).transpose()? else {
                return Poll::Ready(Ok::<_, h2::Error>(()));
            };
            if conduct.is_abusive() {
                connection.abrupt_shutdown(h2::Reason::ENHANCE_YOUR_CALM);
                continue;
            } else if stopped.is_some_and(|at| at.elapsed() > GRACE) {
                respond.send_reset(h2::Reason::REFUSED_STREAM);
                continue;
            }
            if request.method() == http::Method::CONNECT {
                windows.start();
            }
            let (mut head, body) = request.into_parts();
            if let Some(protocol) = head.extensions.remove::<Protocol>() {
                head.extensions.insert(Extended(protocol.as_str().into()));
            }
            last_busy = Instant::now();
            let channel = Channel::server(body, respond, &head.method, open.clone(), budget);
            (host.take)(
                Request::from_parts(head, ()),
                Reply::new(
                    Box::new(channel.clone()),
                    reply::Channel::Two(channel),
                    Some(conduct.clone()),
                ),
            );
        }
    });
    let outcome = outcome.await;
    drop(connection);
    batch.linger().await;
    match outcome {
        _ if conduct.is_abusive() => {
            Err(Ending::new(Reason::BadRequest, Party::Client).because(Conduct::WHY))
        }
        Err(error) if error.is_library() => {
            Err(Ending::new(Reason::BadRequest, Party::Client).because(error))
        }
        _ => Ok(()),
    }
}

impl Client {
    /// Returns once the server's settings have come. The connection keeps `hold`.
    pub async fn start(
        stream: Stream,
        traffic: Traffic,
        budget: &Budget,
        hold: Hold,
    ) -> Result<Self, Ending> {
        let batch = traffic.batch(stream, budget);
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .max_header_list_size(MAX_HEAD as u32)
            .max_frame_size(LARGE_FRAMES)
            .max_send_buffer_size(SEND_BUFFER)
            .initial_window_size(Windows::first(budget))
            .initial_connection_window_size(FIRST_WINDOW)
            .handshake(batch.clone());
        let (requests, mut connection) = handshake.await.map_err(failure)?;
        let (mut windows, (report, is_ready)) =
            (Windows::new(connection.ping_pong(), budget), oneshot::channel());
        windows.start();
        tokio::spawn(async move {
            let (_hold, mut report) = (hold, Some(report));
            let outcome = batch.drive(|cx| {
                let is_watched = traffic == Traffic::Tunnels || report.is_some();
                let (stream_window, connection_window) = windows.poll(cx, true, is_watched)?;
                if let Some(size) = stream_window {
                    let _ = connection.set_initial_window_size(size);
                    let _ = report.take().map(|report| report.send(Ok(())));
                }
                connection_window
                    .into_iter()
                    .for_each(|size| connection.set_target_window_size(size));
                Pin::new(&mut connection).poll(cx)
            });
            if let (Err(error), Some(report)) = (outcome.await, report) {
                let _ = report.send(Err(failure(error)));
            }
            drop(connection);
            batch.linger().await;
        });
        is_ready.await.unwrap_or_else(|_| Err(failure("it has hung up")))?;
        Ok(Self { requests, open: Arc::default(), budget: budget.clone() })
    }

    pub fn is_usable(&self) -> bool {
        matches!(
            self.requests.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Ok(()))
        )
    }

    pub fn has_room(&self) -> bool {
        Arc::strong_count(&self.open) <= self.requests.current_max_send_streams()
    }

    pub(crate) async fn ask(&self, mut head: Request<()>) -> Result<Tunnel, Failure> {
        if let Some(Extended(protocol)) = head.extensions_mut().remove() {
            if !self.requests.is_extended_connect_protocol_enabled() {
                return Err(Failure::no_datagrams());
            }
            head.extensions_mut().insert(Protocol::from(&*protocol));
        }
        let channel = self.open(head, true).await?;
        let verdict = poll_fn(|cx| {
            loop {
                match channel.poll_head(cx) {
                    Poll::Ready(head) if head.status().is_informational() => {}
                    Poll::Ready(head) => return Poll::Ready(Ok(head)),
                    Poll::Pending => return channel.poll_reset(cx).map(|why| Err(failure(why))),
                }
            }
        });
        match verdict.await? {
            head if head.status().is_success() => {
                Ok(Tunnel { stream: End::Boxed(Box::new(channel)), datagrams: None })
            }
            head => Err(Failure::Refused(head.into())),
        }
    }

    /// Sends a plain request, whose `head` has a whole URL.
    pub async fn exchange(&self, head: Request<()>, has_body: bool) -> Result<Exchange, Ending> {
        self.open(head, has_body).await.map(Exchange::by_http2)
    }

    async fn open(&self, head: Request<()>, has_body: bool) -> Result<Channel, Ending> {
        let (place, mut requests) = (self.open.clone(), self.requests.clone());
        poll_fn(|cx| requests.poll_ready(cx)).await.map_err(failure)?;
        Ok(Channel::client(
            requests.send_request(head, !has_body).map_err(failure)?,
            has_body,
            place,
            &self.budget,
        ))
    }
}

fn failure(why: impl std::fmt::Display) -> Ending {
    Ending::new(Reason::RelayError, Party::Peer).because(printable(&why.to_string()))
}
