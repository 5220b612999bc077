//! The server's side of an HTTP/2 connection.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use farspan_flow::{FlowHandle, Stream};
use farspan_model::codec::Parsed;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use h2::ext::Protocol;
use http::{Method, Request};
use tokio::time::{Instant, timeout};

use super::channel::{DataBuf, Http2Stream};
use super::ping::{INITIAL_WINDOW, WindowTuner};
use super::{ConnectionMode, LARGE_FRAME_SIZE, SEND_BUFFER};
use crate::proto::MAX_HEAD;
use crate::proto::masque::ExtendedConnect;
use crate::server::{AbuseTracker, RequestStream, ServeContext, ServerStream};
use crate::{IDLE_TIMEOUT, MAX_STREAMS};

/// The protocol's default (RFC 9113 §4.2), which browsers keep to anyway.
const DEFAULT_FRAME_SIZE: u32 = 16 << 10;
/// How long after a GOAWAY the requests that crossed it are still accepted.
const GOAWAY_GRACE: Duration = Duration::from_secs(2);
const TIMED_OUT: CloseReason = CloseCode::HandshakeTimeout.by(Party::Client);

/// Reads until it is clear whether the client starts with the preface of HTTP/2.
pub(crate) async fn has_preface(
    stream: &Stream,
    read_ahead: &mut ReadAhead,
) -> Result<bool, CloseReason> {
    const PREFACE: &[u8] = b"PRI * ";
    let sniff = |input: &[u8]| match input.len() < PREFACE.len() && PREFACE.starts_with(input) {
        true => Ok(Parsed::Incomplete(input.len() + 1)),
        false => Ok(Parsed::Complete(input.starts_with(PREFACE))),
    };
    timeout(HANDSHAKE_TIMEOUT, read_ahead.read(stream, sniff)).await.unwrap_or(Err(TIMED_OUT))
}

/// Serves `stream` until it closes. An error says what the client did wrong.
pub(crate) async fn serve(
    stream: Stream,
    mode: ConnectionMode,
    context: ServeContext<'_>,
) -> Result<(), CloseReason> {
    let ServeContext { on_request, budget, mut is_stopping } = context;
    let io = mode.buffered_io(stream, budget);
    let flow = FlowHandle::current();
    flow.set_multiplexed(true);
    let carries_tunnels = mode == ConnectionMode::Tunnels;
    let mut handshake = h2::server::Builder::new()
        .enable_connect_protocol()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize / 4)
        .max_header_list_size(MAX_HEAD as u32)
        .max_frame_size(if carries_tunnels { LARGE_FRAME_SIZE } else { DEFAULT_FRAME_SIZE })
        .max_send_buffer_size(SEND_BUFFER)
        .initial_window_size(WindowTuner::initial(budget))
        .initial_connection_window_size(INITIAL_WINDOW)
        .handshake::<_, DataBuf>(io.clone());
    let handshake = io.drive(|cx| Pin::new(&mut handshake).poll(cx));
    let mut connection = match timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| TIMED_OUT)? {
        Ok(connection) => connection,
        Err(error) => {
            io.close().await;
            return Err(CloseCode::BadHandshake.by(Party::Client).with_detail(error));
        }
    };
    let mut windows = WindowTuner::new(connection.ping_pong(), budget);
    let abuse = Arc::<AbuseTracker>::default();
    let mut stop = pin!(is_stopping.wait_for(|&is_stopping| is_stopping));
    // `h2` counts a stream until all of it has been sent, which a client can put off for ever. So
    // open requests are counted by the references to this.
    let slots = Arc::new(());
    let mut last_busy = Instant::now();
    let mut goaway_at = None;
    let mut has_been_idle = false;
    let outcome = io.drive(|cx| {
        if Arc::strong_count(&slots) > 1 {
            last_busy = Instant::now();
        }
        let has_expired = last_busy.elapsed() > IDLE_TIMEOUT;
        if goaway_at.is_none() && (has_expired || stop.as_mut().poll(cx).is_ready()) {
            goaway_at = Some(Instant::now());
            connection.graceful_shutdown();
        }
        // Most clients of a site never send enough for the windows to matter.
        if io.received() > INITIAL_WINDOW as usize / 8 {
            windows.measure_rtt();
        }
        // A graceful shutdown waits for the answer to a ping, so that wait needs a limit too.
        let is_watched =
            carries_tunnels || goaway_at.is_some() && (has_expired || !connection.has_streams());
        loop {
            let update = windows.poll(cx, abuse.is_trusted(), is_watched)?;
            if let Some(size) = update.stream {
                let _ = connection.set_initial_window_size(size);
            }
            if let Some(size) = update.connection {
                connection.set_target_window_size(size);
            }
            let accepted = connection.poll_accept(cx);
            if flow.set_idle(!connection.has_streams() && io.try_flush(cx))
                && !std::mem::replace(&mut has_been_idle, true)
            {
                io.allow_clean_close();
            }
            let Some((request, mut respond)) = ready!(accepted).transpose()? else {
                return Poll::Ready(Ok::<_, h2::Error>(()));
            };
            if abuse.is_abusive() {
                connection.abrupt_shutdown(h2::Reason::ENHANCE_YOUR_CALM);
                continue;
            }
            if goaway_at.is_some_and(|sent| sent.elapsed() > GOAWAY_GRACE) {
                respond.send_reset(h2::Reason::REFUSED_STREAM);
                continue;
            }
            let (mut head, body) = request.into_parts();
            let is_connect = head.method == Method::CONNECT;
            if is_connect {
                windows.measure_rtt();
            }
            if let Some(protocol) = head.extensions.remove::<Protocol>() {
                head.extensions.insert(ExtendedConnect(protocol.as_str().into()));
            }
            last_busy = Instant::now();
            let channel = Http2Stream::server(body, respond, is_connect, slots.clone(), budget);
            let handle = RequestStream::Http2(channel.clone());
            let stream = ServerStream::new(Box::new(channel), handle, Some(abuse.clone()));
            on_request(Request::from_parts(head, ()), stream);
        }
    });
    let outcome = outcome.await;
    drop(connection);
    io.linger().await;
    let bad_request = CloseCode::BadRequest.by(Party::Client);
    match outcome {
        _ if abuse.is_abusive() => Err(bad_request.with_detail(AbuseTracker::MESSAGE)),
        Err(error) if error.is_library() => Err(bad_request.with_detail(error)),
        _ => Ok(()),
    }
}
