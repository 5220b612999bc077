//! The client's side of an HTTP/2 connection, to an origin or a proxy.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use farspan_flow::{Budget, Channel, End, Stream};
use farspan_model::{CloseCode, CloseReason, Party, printable};
use h2::ext::Protocol;
use http::Request;
use tokio::sync::oneshot;

use super::channel::{DataBuf, Http2Stream};
use super::ping::{INITIAL_WINDOW, WindowTuner};
use super::{ConnectionMode, LARGE_FRAME_SIZE, SEND_BUFFER};
use crate::Tunnel;
use crate::client::TunnelError;
use crate::proto::MAX_HEAD;
use crate::proto::masque::ExtendedConnect;

/// The connection closes once this has been dropped and its requests have ended.
pub struct Http2Client {
    requests: h2::client::SendRequest<DataBuf>,
    /// Each open request holds a reference to this.
    slots: Arc<()>,
    budget: Budget,
}

impl Http2Client {
    /// Returns once the server has answered a ping, which it does after sending its settings.
    pub(crate) async fn handshake(
        stream: Stream,
        mode: ConnectionMode,
        budget: &Budget,
        guard: Box<dyn Send>,
    ) -> Result<Self, CloseReason> {
        let io = mode.buffered_io(stream, budget);
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .max_header_list_size(MAX_HEAD as u32)
            .max_frame_size(LARGE_FRAME_SIZE)
            .max_send_buffer_size(SEND_BUFFER)
            .initial_window_size(WindowTuner::initial(budget))
            .initial_connection_window_size(INITIAL_WINDOW)
            .handshake(io.clone());
        let (requests, mut connection) = handshake.await.map_err(relay_error)?;
        let mut windows = WindowTuner::new(connection.ping_pong(), budget);
        windows.measure_rtt();
        let (on_ready, ready) = oneshot::channel();
        tokio::spawn(async move {
            let _guard = guard;
            let mut on_ready = Some(on_ready);
            let outcome = io.drive(|cx| {
                let is_watched = mode == ConnectionMode::Tunnels || on_ready.is_some();
                let update = windows.poll(cx, true, is_watched)?;
                if let Some(size) = update.stream {
                    let _ = connection.set_initial_window_size(size);
                    let _ = on_ready.take().map(|on_ready| on_ready.send(Ok(())));
                }
                if let Some(size) = update.connection {
                    connection.set_target_window_size(size);
                }
                Pin::new(&mut connection).poll(cx)
            });
            if let Err(error) = outcome.await
                && let Some(on_ready) = on_ready.take()
            {
                let _ = on_ready.send(Err(relay_error(error)));
            }
            drop(on_ready);
            drop(connection);
            io.linger().await;
        });
        ready.await.unwrap_or_else(|_| Err(relay_error("it has hung up")))?;
        Ok(Self { requests, slots: Arc::default(), budget: budget.clone() })
    }

    pub(crate) fn is_usable(&self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        matches!(self.requests.clone().poll_ready(cx), Poll::Ready(Ok(())))
    }

    pub(crate) fn has_capacity(&self) -> bool {
        Arc::strong_count(&self.slots) <= self.requests.current_max_send_streams()
    }

    /// Sends `head`, which has a full URL.
    pub(crate) async fn open_stream(
        &self,
        head: Request<()>,
        has_body: bool,
    ) -> Result<Http2Stream, CloseReason> {
        let slot = self.slots.clone();
        let mut requests = self.requests.clone();
        poll_fn(|cx| requests.poll_ready(cx)).await.map_err(relay_error)?;
        let (response, body) = requests.send_request(head, !has_body).map_err(relay_error)?;
        Ok(Http2Stream::client(response, body, has_body, slot, &self.budget))
    }

    pub(crate) async fn open_tunnel(&self, mut head: Request<()>) -> Result<Tunnel, TunnelError> {
        if let Some(ExtendedConnect(protocol)) = head.extensions_mut().remove() {
            if !self.requests.is_extended_connect_protocol_enabled() {
                return Err(TunnelError::no_datagrams());
            }
            head.extensions_mut().insert(Protocol::from(&*protocol));
        }
        let channel = self.open_stream(head, true).await?;
        let response = poll_fn(|cx| {
            while let Poll::Ready(head) = channel.poll_head(cx) {
                if !head.status().is_informational() {
                    return Poll::Ready(Ok(head));
                }
            }
            channel.poll_reset(cx).map(|close_reason| Err(relay_error(close_reason)))
        });
        let response = response.await?;
        if !response.status().is_success() {
            return Err(TunnelError::Refused(response.into()));
        }
        Ok(Tunnel { stream: End::Boxed(Box::new(channel)), datagrams: None })
    }
}

fn relay_error(why: impl std::fmt::Display) -> CloseReason {
    CloseCode::RelayError.by(Party::Peer).with_detail(printable(&why.to_string()))
}
