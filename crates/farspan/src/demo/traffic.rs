//! The demo's origin and client: an endless download that is checked as it arrives, an echo,
//! and short flows.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;

/// The download repeats a block of this prime length, so that a misplaced piece shows.
const BLOCK: usize = 262_139;

#[derive(Clone, Copy, Default)]
pub(super) struct DemoStats {
    /// How much has been downloaded.
    pub bytes: u64,
    /// How long the latest echo took.
    pub echo: Option<Duration>,
}

/// Returns the addresses of the download and of the echo.
pub(super) fn start_origin(runtime: &Handle) -> io::Result<(SocketAddr, SocketAddr)> {
    let source = serve(runtime, async |mut client: TcpStream| {
        let block = block();
        while client.write_all(&block).await.is_ok() {}
    })?;
    let echo = serve(runtime, async |mut client: TcpStream| {
        let (mut from, mut to) = client.split();
        let _ = tokio::io::copy(&mut from, &mut to).await;
    })?;
    Ok((source, echo))
}

/// Runs until something goes wrong.
pub(super) async fn client(
    source: SocketAddr,
    echo: SocketAddr,
    web: SocketAddr,
    stats: Arc<Mutex<DemoStats>>,
) -> Result<()> {
    tokio::select! {
        failure = download(source, &stats) => failure.context("the download failed"),
        failure = ping(echo, &stats) => failure.context("the echo failed"),
        () = short_flows(web) => Ok(()),
    }
}

async fn download(address: SocketAddr, stats: &Mutex<DemoStats>) -> Result<()> {
    let mut stream = TcpStream::connect(address).await?;
    let expected = block();
    let mut buffer = vec![0; BLOCK];
    let mut position = 0;
    loop {
        let count = stream.read(&mut buffer[position..]).await?;
        let piece = position..position + count;
        ensure!(
            count > 0 && buffer[piece.clone()] == expected[piece],
            "it is not what the origin sent"
        );
        position = (position + count) % BLOCK;
        stats.lock().bytes += count as u64;
    }
}

async fn ping(address: SocketAddr, stats: &Mutex<DemoStats>) -> Result<()> {
    let mut stream = TcpStream::connect(address).await?;
    loop {
        let start = Instant::now();
        stream.write_all(&[0; 64]).await?;
        stream.read_exact(&mut [0; 64]).await?;
        stats.lock().echo = Some(start.elapsed());
    }
}

/// Short flows from many addresses, for the dashboard to have something to show.
async fn short_flows(address: SocketAddr) {
    loop {
        tokio::spawn(short_flow(address));
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..250))).await;
    }
}

async fn short_flow(address: SocketAddr) -> io::Result<()> {
    // Half of the flows come from a few addresses, and the rest from many.
    let host = fastrand::u8(2..if fastrand::bool() { 9 } else { 80 });
    let socket = TcpSocket::new_v4()?;
    let mut request = vec![0; 100 << fastrand::u8(..9)];
    socket.bind(([127, 0, 0, host], 0).into())?;
    let mut stream = socket.connect(address).await?;
    stream.write_all(&request).await?;
    stream.read_exact(&mut request).await.map(drop)
}

fn serve<F: Future<Output = ()> + Send + 'static>(
    runtime: &Handle,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> io::Result<SocketAddr> {
    let _entered = runtime.enter();
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let listener = TcpListener::from_std(listener)?;
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    Ok(address)
}

fn block() -> Vec<u8> {
    let mut block = vec![0; BLOCK];
    fastrand::Rng::with_seed(1).fill(&mut block);
    block
}
