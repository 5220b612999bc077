//! The body of a request or a response.
//!
//! A body says where its bytes are, so that the server can choose how to send them: a file goes by
//! `sendfile`, and a tunnel between two sockets by `splice`.

mod file;
mod stream;
mod writer;

use bytes::Bytes;
use farspan_flow::Budget;
use farspan_model::{CloseCode, CloseReason, Party};
use file::FileStream;
pub use file::{DiskReadCounter, FileBody};
use futures_util::stream::{Stream, iter};
use stream::ChunkStream;
pub use stream::{BodyReader, BodyStream};
pub(crate) use writer::BodyWriter;

use crate::server::Upgrade;

pub enum Body {
    Bytes(Bytes),
    File(FileBody),
    /// Bytes that arrive over time, which trailers may follow.
    Stream(BodyReader),
    /// The response accepts a CONNECT or an upgrade, and this is the far side of the tunnel.
    Tunnel(Box<Upgrade>),
}

impl Body {
    pub fn from_stream(stream: impl BodyStream) -> Self {
        Self::Stream(BodyReader::new(stream))
    }

    pub fn from_chunks(chunks: impl Stream<Item = Bytes> + Send + Unpin + 'static) -> Self {
        Self::from_stream(ChunkStream::new(chunks))
    }

    /// Returns the length, unless only reading the body would tell it.
    pub fn exact_length(&self) -> Option<u64> {
        match self {
            Self::Bytes(bytes) => Some(bytes.len() as u64),
            Self::File(file) => Some(file.range.end - file.range.start),
            Self::Stream(_) | Self::Tunnel(_) => None,
        }
    }

    /// Whether the body is known to have neither bytes nor trailers.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Stream(reader) => reader.is_empty(),
            _ => self.exact_length() == Some(0),
        }
    }

    /// Turns any body into a stream. A tunnel is dropped, and reads as empty.
    pub fn into_reader(self, budget: &Budget) -> BodyReader {
        match self {
            Self::Bytes(bytes) => BodyReader::new(ChunkStream::new(iter([bytes]))),
            Self::File(file) => BodyReader::new(FileStream::new(file, budget)),
            Self::Stream(reader) => reader,
            Self::Tunnel(_) => Self::default().into_reader(budget),
        }
    }

    /// Reads the whole body into memory. This fails if it has more than `limit` bytes.
    pub async fn collect(self, limit: usize, budget: &Budget) -> Result<Bytes, CloseReason> {
        let reader = self.into_reader(budget);
        let mut collected = Vec::new();
        while let Some(chunk) = reader.chunk().await? {
            if chunk.len() > limit - collected.len() {
                return Err(CloseCode::OutOfMemory
                    .by(Party::Node)
                    .with_detail(format_args!("the body is longer than {limit} bytes")));
            }
            collected.extend_from_slice(&chunk);
        }
        Ok(budget.track(collected))
    }
}

impl Default for Body {
    fn default() -> Self {
        Self::Bytes(Bytes::new())
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Self::Bytes(text.into())
    }
}

impl From<Upgrade> for Body {
    fn from(upgrade: Upgrade) -> Self {
        Self::Tunnel(Box::new(upgrade))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    async fn collect(body: Body, limit: usize) -> Result<Bytes, CloseCode> {
        body.collect(limit, &Budget::new(1 << 30)).await.map_err(|error| error.code)
    }

    fn chunks(texts: [&'static str; 3]) -> Body {
        Body::from_chunks(iter(texts.map(Bytes::from)))
    }

    /// Returns a range of this crate's manifest, which starts with `[package]`.
    fn manifest(range: std::ops::Range<u64>) -> Body {
        let file = std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap();
        Body::File(FileBody { file: Arc::new(file), range, disk_reads: None })
    }

    #[tokio::test]
    async fn every_kind_of_body_can_be_read() {
        assert_eq!(collect(Body::Bytes("package".into()), 7).await.unwrap(), "package");
        assert_eq!(collect(chunks(["pack", "", "age"]), 7).await.unwrap(), "package");
        assert_eq!(collect(manifest(1..8), 7).await.unwrap(), "package");
    }

    #[tokio::test]
    async fn a_body_past_the_limit_is_refused() {
        assert_eq!(collect(chunks(["a", "b", "c"]), 2).await, Err(CloseCode::OutOfMemory));
    }

    #[tokio::test]
    async fn a_file_that_is_shorter_than_its_range_fails() {
        assert_eq!(collect(manifest(0..1 << 20), usize::MAX).await, Err(CloseCode::IoError));
    }
}
