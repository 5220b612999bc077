//! HTTP/2, by the `h2` crate. This file has the two kinds of connection.

mod batch;
mod channel;
mod windows;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use batch::BufferedIo;
use channel::DataBuf;
pub(super) use channel::Http2Stream;
use farspan_flow::{Budget, Channel, DrainGuard, End, FlowHandle, Stream};
use farspan_model::codec::Parsed;
use farspan_model::{CloseCode, CloseReason, Party, printable};
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use h2::ext::Protocol;
use http::Request;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use windows::{INITIAL_WINDOW, WindowTuner};

use super::{
    AbuseTracker, Exchange, IDLE_TIMEOUT, MAX_STREAMS, ServeContext, ServerStream, Tunnel,
    TunnelError, reply,
};
use crate::proto::MAX_HEAD;
use crate::proto::masque::ExtendedConnect;

/// For tunnels: with its header, four TLS records. A larger frame would only delay the other streams.
const LARGE_FRAME_SIZE: u32 = (64 << 10) - 9;
/// The protocol's own limit (RFC 9113 §4.2), which browsers keep to anyway.
const DEFAULT_FRAME_SIZE: u32 = 16 << 10;
/// What a stream may queue for its connection.
const SEND_BUFFER: usize = 256 << 10;

/// For requests that were under way when the client was told to go away.
const GOAWAY_GRACE: std::time::Duration = std::time::Duration::from_secs(2);

/// What a connection is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectionMode {
    /// They may be quiet for long, so pings tell whether the peer is still there.
    Tunnels,
    /// TCP's own probes tell that, since pings would do harm: a client that pauses a download
    /// cannot answer one, and a gRPC server hangs up on more than a few.
    Requests,
}

impl ConnectionMode {
    fn buffered_io(self, stream: Stream, budget: &Budget) -> BufferedIo {
        if self == Self::Requests {
            stream.socket().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
        }
        BufferedIo::new(stream, budget)
    }
}

/// A connection to a proxy or an origin. It closes once this has been dropped and its requests have ended.
pub struct Http2Client {
    requests: h2::client::SendRequest<DataBuf>,
    /// Each open request shares it.
    open: Arc<()>,
    budget: Budget,
}

/// Whether a client speaks HTTP/2: as it has `agreed` by TLS, or else by what it starts with.
pub async fn detect(
    stream: &Stream,
    read_ahead: &mut ReadAhead,
    agreed: Option<bool>,
) -> Result<bool, CloseReason> {
    const PREFACE: &[u8] = b"PRI * ";
    let sniff = |input: &[u8]| {
        Ok(match agreed {
            None if input.len() < PREFACE.len() && PREFACE.starts_with(input) => {
                Parsed::Incomplete(input.len() + 1)
            }
            _ => Parsed::Complete(agreed.unwrap_or(input.starts_with(PREFACE))),
        })
    };
    timeout(HANDSHAKE_TIMEOUT, read_ahead.read(stream, sniff))
        .await
        .unwrap_or(Err(CloseReason::new(CloseCode::HandshakeTimeout, Party::Client)))
}

/// Serves `stream` until it closes. An error says what the client did wrong.
pub async fn serve(
    stream: Stream,
    traffic: ConnectionMode,
    mut host: ServeContext<'_>,
) -> Result<(), CloseReason> {
    let budget = host.budget;
    let batch = traffic.buffered_io(stream, budget);
    let owner = FlowHandle::current();
    owner.set_multiplexed(true);
    let mut handshake = h2::server::Builder::new()
        .enable_connect_protocol()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize / 4)
        .max_header_list_size(MAX_HEAD as u32)
        .max_frame_size(if traffic == ConnectionMode::Tunnels {
            LARGE_FRAME_SIZE
        } else {
            DEFAULT_FRAME_SIZE
        })
        .max_send_buffer_size(SEND_BUFFER)
        .initial_window_size(WindowTuner::initial(budget))
        .initial_connection_window_size(INITIAL_WINDOW)
        .handshake::<_, DataBuf>(batch.clone());
    let handshake =
        timeout(HANDSHAKE_TIMEOUT, batch.drive(|cx| Pin::new(&mut handshake).poll(cx))).await;
    let handshake =
        handshake.map_err(|_| CloseReason::new(CloseCode::HandshakeTimeout, Party::Client))?;
    let mut connection = match handshake {
        Ok(connection) => connection,
        Err(error) => {
            batch.close().await;
            return Err(CloseReason::new(CloseCode::BadHandshake, Party::Client).with_detail(error));
        }
    };
    let mut windows = WindowTuner::new(connection.ping_pong(), budget);
    let conduct = Arc::<AbuseTracker>::default();
    let mut stop = std::pin::pin!(host.is_stopping.wait_for(|&is_stopping| is_stopping));
    // The library counts a stream until all of it has left, which a client can put off for ever.
    let open = Arc::new(());
    let mut last_busy = Instant::now();
    let mut stopped = None;
    let mut has_been_idle = false;
    let outcome = batch.drive(|cx| {
        if Arc::strong_count(&open) > 1 {
            last_busy = Instant::now();
        }
        let is_idle = last_busy.elapsed() > IDLE_TIMEOUT;
        if stopped.is_none() && (is_idle || stop.as_mut().poll(cx).is_ready()) {
            stopped = Some(Instant::now());
            connection.graceful_shutdown();
        }
        // Most visitors of a site never send enough for the windows to matter.
        if batch.received() > INITIAL_WINDOW as usize / 8 {
            windows.measure_rtt();
        }
        // A graceful shutdown waits for the answer to a ping.
        let is_watched = traffic == ConnectionMode::Tunnels
            || stopped.is_some() && (is_idle || !connection.has_streams());
        loop {
            let (stream_window, connection_window) =
                windows.poll(cx, conduct.is_trusted(), is_watched)?;
            let _ = stream_window.map(|size| connection.set_initial_window_size(size));
            connection_window.into_iter().for_each(|size| connection.set_target_window_size(size));
            let accepted = connection.poll_accept(cx);
            if owner.set_idle(!connection.has_streams() && batch.try_flush(cx))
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
            } else if stopped.is_some_and(|at| at.elapsed() > GOAWAY_GRACE) {
                respond.send_reset(h2::Reason::REFUSED_STREAM);
                continue;
            }
            if request.method() == http::Method::CONNECT {
                windows.measure_rtt();
            }
            let (mut head, body) = request.into_parts();
            if let Some(protocol) = head.extensions.remove::<Protocol>() {
                head.extensions.insert(ExtendedConnect(protocol.as_str().into()));
            }
            last_busy = Instant::now();
            let channel = Http2Stream::server(body, respond, &head.method, open.clone(), budget);
            (host.on_request)(
                Request::from_parts(head, ()),
                ServerStream::new(
                    Box::new(channel.clone()),
                    reply::VersionedStream::Http2(channel),
                    Some(conduct.clone()),
                ),
            );
        }
    });
    let outcome = outcome.await;
    drop(connection);
    batch.linger().await;
    match outcome {
        _ if conduct.is_abusive() => Err(CloseReason::new(CloseCode::BadRequest, Party::Client)
            .with_detail(AbuseTracker::MESSAGE)),
        Err(error) if error.is_library() => {
            Err(CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(error))
        }
        _ => Ok(()),
    }
}

impl Http2Client {
    /// Returns once the server's settings have come. The connection keeps `hold`.
    pub async fn handshake(
        stream: Stream,
        traffic: ConnectionMode,
        budget: &Budget,
        hold: DrainGuard,
    ) -> Result<Self, CloseReason> {
        let batch = traffic.buffered_io(stream, budget);
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .max_header_list_size(MAX_HEAD as u32)
            .max_frame_size(LARGE_FRAME_SIZE)
            .max_send_buffer_size(SEND_BUFFER)
            .initial_window_size(WindowTuner::initial(budget))
            .initial_connection_window_size(INITIAL_WINDOW)
            .handshake(batch.clone());
        let (requests, mut connection) = handshake.await.map_err(relay_error)?;
        let mut windows = WindowTuner::new(connection.ping_pong(), budget);
        let (report, is_ready) = oneshot::channel();
        windows.measure_rtt();
        tokio::spawn(async move {
            let _hold = hold;
            let mut report = Some(report);
            let outcome = batch.drive(|cx| {
                let is_watched = traffic == ConnectionMode::Tunnels || report.is_some();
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
                let _ = report.send(Err(relay_error(error)));
            }
            drop(connection);
            batch.linger().await;
        });
        is_ready.await.unwrap_or_else(|_| Err(relay_error("it has hung up")))?;
        Ok(Self { requests, open: Arc::default(), budget: budget.clone() })
    }

    pub fn is_usable(&self) -> bool {
        matches!(
            self.requests.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Ok(()))
        )
    }

    pub fn has_capacity(&self) -> bool {
        Arc::strong_count(&self.open) <= self.requests.current_max_send_streams()
    }

    pub async fn open_tunnel(&self, mut head: Request<()>) -> Result<Tunnel, TunnelError> {
        if let Some(ExtendedConnect(protocol)) = head.extensions_mut().remove() {
            if !self.requests.is_extended_connect_protocol_enabled() {
                return Err(TunnelError::no_datagrams());
            }
            head.extensions_mut().insert(Protocol::from(&*protocol));
        }
        let channel = self.open(head, true).await?;
        let verdict = poll_fn(|cx| {
            loop {
                match channel.poll_head(cx) {
                    Poll::Ready(head) if head.status().is_informational() => {}
                    Poll::Ready(head) => return Poll::Ready(Ok(head)),
                    Poll::Pending => {
                        return channel.poll_reset(cx).map(|why| Err(relay_error(why)));
                    }
                }
            }
        });
        match verdict.await? {
            head if head.status().is_success() => {
                Ok(Tunnel { stream: End::Boxed(Box::new(channel)), datagrams: None })
            }
            head => Err(TunnelError::Refused(head.into())),
        }
    }

    /// Sends a plain request, whose `head` has a whole URL.
    pub async fn send_request(
        &self,
        head: Request<()>,
        has_body: bool,
    ) -> Result<Exchange, CloseReason> {
        self.open(head, has_body).await.map(Exchange::http2)
    }

    async fn open(&self, head: Request<()>, has_body: bool) -> Result<Http2Stream, CloseReason> {
        let place = self.open.clone();
        let mut requests = self.requests.clone();
        poll_fn(|cx| requests.poll_ready(cx)).await.map_err(relay_error)?;
        Ok(Http2Stream::client(
            requests.send_request(head, !has_body).map_err(relay_error)?,
            has_body,
            place,
            &self.budget,
        ))
    }
}

fn relay_error(why: impl std::fmt::Display) -> CloseReason {
    CloseReason::new(CloseCode::RelayError, Party::Peer).with_detail(printable(&why.to_string()))
}
