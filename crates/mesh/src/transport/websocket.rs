//! A WebSocket as a byte stream. The boundaries of its binary messages mean nothing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_model::printable;
use farspan_quic::Disconnect;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::framed::Io;

const MAX_MESSAGE: usize = 64 << 10;

pub(super) struct WebSocket<S> {
    inner: WebSocketStream<S>,
    unread: Bytes,
}

pub(super) async fn connect<S: Io>(stream: S, url: String) -> Result<WebSocket<S>, Disconnect> {
    let (inner, _) = tokio_tungstenite::client_async_with_config(url, stream, Some(config()))
        .await
        .map_err(handshake_error)?;
    Ok(WebSocket { inner, unread: Bytes::new() })
}

pub(super) async fn accept<S: Io>(stream: S) -> Result<WebSocket<S>, Disconnect> {
    let inner = tokio_tungstenite::accept_async_with_config(stream, Some(config()))
        .await
        .map_err(handshake_error)?;
    Ok(WebSocket { inner, unread: Bytes::new() })
}

fn config() -> WebSocketConfig {
    let config = WebSocketConfig::default()
        .read_buffer_size(MAX_MESSAGE)
        .max_write_buffer_size(16 * MAX_MESSAGE);
    config.max_message_size(Some(MAX_MESSAGE)).max_frame_size(Some(MAX_MESSAGE))
}

fn handshake_error(error: Error) -> Disconnect {
    Disconnect::Other(printable(&format!("no WebSocket: {error}")))
}

impl<S: Io> AsyncRead for WebSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.inner.poll_next_unpin(cx)).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(data)) if !data.is_empty() => self.unread = data,
                Some(Message::Close(_)) | None => break,
                Some(_) => return farspan_flow::poll_yield(cx),
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl<S: Io> AsyncWrite for WebSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.inner.poll_ready_unpin(cx)).map_err(io::Error::other)?;
        let data = &data[..data.len().min(MAX_MESSAGE)];
        self.inner.start_send_unpin(Message::binary(data.to_vec())).map_err(io::Error::other)?;
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.poll_flush_unpin(cx).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.poll_close_unpin(cx).map_err(io::Error::other)
    }
}
