//! The demo's origin and client: an endless download that is checked as it arrives, an echo,
//! and short visits.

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

/// The bytes downloaded so far, and the time that the latest echo took.
#[derive(Default)]
pub(super) struct DemoStats(Mutex<(u64, Option<Duration>)>);

impl DemoStats {
    pub fn read(&self) -> (u64, Option<Duration>) {
        *self.0.lock()
    }
}

/// Returns the addresses of the download and of the echo.
pub(super) fn start_origin(core: &Handle) -> io::Result<(SocketAddr, SocketAddr)> {
    let source = serve(core, async |mut client: TcpStream| {
        let block = block();
        while client.write_all(&block).await.is_ok() {}
    })?;
    let echo = serve(core, async |mut client: TcpStream| {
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
    meter: Arc<DemoStats>,
) -> Result<()> {
    tokio::select! {
            failure = download(source, &meter) => failure.context("the download failed"),
            () = short_flows(web) => Ok(()),
    failure = ping(echo, &meter) => failure.context("the echo failed"),
        }
}

async fn download(address: SocketAddr, meter: &DemoStats) -> Result<()> {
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
        meter.0.lock().0 += count as u64;
    }
}

async fn ping(address: SocketAddr, meter: &DemoStats) -> Result<()> {
    let mut stream = TcpStream::connect(address).await?;
    loop {
        let start = Instant::now();
        stream.write_all(&[0; 64]).await?;
        stream.read_exact(&mut [0; 64]).await?;
        meter.0.lock().1 = Some(start.elapsed());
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
    // A few regulars, and many who seldom come.
    let host = fastrand::u8(2..if fastrand::bool() { 9 } else { 80 });
    let socket = TcpSocket::new_v4()?;
    let mut request = vec![0; 100 << fastrand::u8(..9)];
    socket.bind(([127, 0, 0, host], 0).into())?;
    let mut stream = socket.connect(address).await?;
    stream.write_all(&request).await?;
    stream.read_exact(&mut request).await.map(drop)
}

fn serve<F: Future<Output = ()> + Send + 'static>(
    core: &Handle,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> io::Result<SocketAddr> {
    let _on_core = core.enter();
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let listener = TcpListener::from_std(listener)?;
    core.spawn(async move {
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
