//! HTTP/2, by the `h2` crate.

mod buffered_io;
mod channel;
mod client;
mod ping;
mod server;

use buffered_io::BufferedIo;
pub(crate) use channel::Http2Stream;
pub use client::Http2Client;
use farspan_flow::{Budget, Channel, Stream};
pub(crate) use server::{has_preface, serve};

/// The frame size for tunnels. With its header, a frame fills four TLS records. A larger one would
/// only delay the other streams.
const LARGE_FRAME_SIZE: u32 = (64 << 10) - 9;
/// How many bytes a stream may queue for its connection.
const SEND_BUFFER: usize = 256 << 10;

/// What a connection carries, which decides how a dead peer is detected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectionMode {
    /// Tunnels may be quiet for a long time, so the connection sends pings.
    Tunnels,
    /// The connection uses TCP keepalive, because pings would do harm. A client that pauses a
    /// download cannot answer one, and a gRPC server hangs up after a few.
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
