//! One flow's rate to another node or from it, measured where the bytes arrive.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farspan_flow::{FarEnd, StreamIo};
use farspan_model::{Ending, NodeName, Party, Protocol, Reason};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_wire::requests::Speedtest;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::{Incoming, Mesh};

/// The longest that a node serves one test, and how many it serves at once.
pub const MAX_TIME: Duration = Duration::from_secs(60);
const MAX_TESTS: usize = 4;
/// How often the far end of an upload says how much it has got.
const REPORT: Duration = Duration::from_millis(10);
const BLOCK: usize = 64 << 10;

/// Keeps `arrived` up to date, until it is dropped or fails.
pub async fn run(
    mesh: &Mesh,
    node: &NodeName,
    is_download: bool,
    arrived: &AtomicU64,
) -> io::Result<()> {
    let opened = mesh.open(node, Protocol::Tcp, &Speedtest { is_download }, CONNECT_TIMEOUT).await;
    let (mut reader, writer) = tokio::io::split(opened.map_err(io::Error::other)?.into_io());
    let count = async {
        let mut block = vec![0; BLOCK];
        loop {
            match is_download {
                true => _ = arrived.fetch_add(read(&mut reader, &mut block).await?, Relaxed),
                false => arrived.store(reader.read_u64().await?, Relaxed),
            }
        }
    };
    tokio::select! {
        failure = count => failure,
        failure = pour(writer), if !is_download => failure,
    }
}

pub(crate) fn serve(mesh: &Mesh) {
    let places = Arc::new(Semaphore::new(MAX_TESTS));
    mesh.serve(move |Incoming { request: Speedtest { is_download }, channel, .. }| {
        let Ok(place) = places.clone().try_acquire_owned() else {
            return channel.close(
                &Ending::new(Reason::FlowLimit, Party::Node)
                    .because("it is busy with other speed tests"),
            );
        };
        channel.confirm();
        tokio::spawn(timeout(MAX_TIME + CONNECT_TIMEOUT, async move {
            let (_place, stream) = (place, channel.into_io());
            if is_download { pour(stream).await } else { count(stream).await }
        }));
    });
}

async fn pour(mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let block = vec![0; BLOCK];
    loop {
        to.write_all(&block).await?;
        tokio::task::coop::consume_budget().await;
    }
}

async fn count(mut stream: StreamIo) -> io::Result<()> {
    let (mut block, mut total, mut reported) = (vec![0; BLOCK], 0, Instant::now());
    loop {
        total += read(&mut stream, &mut block).await?;
        if reported.elapsed() >= REPORT {
            stream.write_u64(total).await?;
            reported = Instant::now();
        }
    }
}

async fn read(from: &mut (impl AsyncRead + Unpin), block: &mut [u8]) -> io::Result<u64> {
    tokio::task::coop::consume_budget().await;
    match from.read(block).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => Ok(count as u64),
    }
}
