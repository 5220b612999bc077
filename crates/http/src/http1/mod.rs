//! HTTP/1.1. A connection carries one request at a time, and a tunnel takes it over.

mod channel;
mod client;
mod io;
mod server;
mod state;

pub(crate) use channel::Http1Stream;
pub(crate) use client::open_tunnel;
use farspan_flow::{Budget, End, Stream};
use farspan_net::ReadAhead;
pub use server::lingering_close;
pub(crate) use server::serve;

/// Returns a stream that yields what was read ahead, and then the rest of `stream`.
pub fn with_read_ahead(stream: Stream, read_ahead: ReadAhead, budget: &Budget) -> Stream {
    match read_ahead.into_remaining() {
        Some(input) => End::Boxed(Box::new(Http1Stream::tunnel(stream, input, budget))),
        None => stream,
    }
}
