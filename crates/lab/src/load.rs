//! The load generator: origins and clients on one thread, on the host and core that made it.
//! Clients add what they have done to a [`Meter`], and run until the generator is dropped.

use std::future::poll_fn;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farspan_flow::{Socket, poll_batch};
use farspan_sys::listen::ListenOptions;
use farspan_sys::udp::{RecvBatch, RecvMessage};
use farspan_sys::{egress, udp};
use parking_lot::Mutex;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

const SMALL: usize = 64;
const DATAGRAM: usize = 1200;
static BLOCK: [u8; 256 << 10] = [0; 256 << 10];

pub struct LoadGenerator {
    runtime: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone, Default)]
pub struct Meter(Arc<AtomicU64>);

/// How long each exchange took.
pub type Timings = Arc<Mutex<Vec<Duration>>>;

/// The pause that a download makes after each read. [`Duration::MAX`] stops it.
pub type Pause = Arc<Mutex<Duration>>;

impl Meter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    pub fn total(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Watches for `time`, and returns the count for each second.
    pub fn rate(&self, time: Duration) -> f64 {
        let before = self.total();
        let start = Instant::now();
        thread::sleep(time);
        (self.total() - before) as f64 / start.elapsed().as_secs_f64()
    }
}

impl LoadGenerator {
    pub fn start() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        let (keep_running, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("load".into());
        let thread = thread.spawn(move || _ = runtime.block_on(stopped)).unwrap();
        Self { runtime: handle, running: Some((keep_running, thread)) }
    }

    pub fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Runs `task` to its end.
    pub fn run<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> T {
        self.runtime.block_on(self.runtime.spawn(task)).unwrap()
    }

    /// An origin that sends back what it gets, by TCP and UDP.
    pub fn echo_origin(&self) -> SocketAddr {
        let address = self.origin(async |mut client: TcpStream| {
            let mut buffer = [0; SMALL];
            while let count @ 1.. = client.read(&mut buffer).await? {
                client.write_all(&buffer[..count]).await?;
            }
            Ok(())
        });
        let socket = farspan_sys::listen::udp(address, ListenOptions::ONE).unwrap().remove(0);
        self.spawn(
            async move { bounce(&Socket::reader(socket).unwrap(), &Meter::default()).await },
        );
        address
    }

    /// An origin that sends back one read, and closes.
    pub fn one_shot_origin(&self) -> SocketAddr {
        self.origin(async |mut client: TcpStream| {
            let mut buffer = [0; SMALL];
            let count = client.read(&mut buffer).await?;
            client.write_all(&buffer[..count]).await
        })
    }

    /// An origin that sends without end.
    pub fn source_origin(&self) -> SocketAddr {
        self.origin(async |mut client: TcpStream| {
            loop {
                client.write_all(&BLOCK).await?;
            }
        })
    }

    /// An origin that counts the bytes that it reads.
    pub fn sink_origin(&self, meter: &Meter) -> SocketAddr {
        let meter = meter.clone();
        self.origin(move |client| drain(client, meter.clone()))
    }

    /// Counts the bytes that `flows` read from a source.
    pub fn downloads(&self, address: SocketAddr, flows: usize, pause: &Pause) -> Meter {
        let pause = pause.clone();
        let buffer = Arc::new(Mutex::new(vec![0; 64 << 10]));
        self.clients(flows, async move |meter: Meter| {
            let stream = connect(address).await;
            loop {
                stream.readable().await.unwrap();
                match stream.try_read(&mut buffer.lock()) {
                    Ok(count @ 1..) => meter.add(count),
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => continue,
                    end => panic!("a download has ended: {end:?}"),
                }
                let pause = *pause.lock();
                match pause {
                    Duration::ZERO => tokio::task::coop::consume_budget().await,
                    pause => sleep(pause).await,
                }
            }
        })
    }

    /// Sends without end on one flow.
    pub fn upload(&self, address: SocketAddr) {
        self.spawn(async move {
            let mut stream = connect(address).await;
            loop {
                stream.write_all(&BLOCK).await.expect("an upload has ended");
            }
        });
    }

    /// Counts 64-byte echoes, one at a time on each of `flows`.
    pub fn round_trips(&self, address: SocketAddr, flows: usize) -> Meter {
        self.clients(flows, async move |meter: Meter| {
            let mut stream = connect(address).await;
            loop {
                exchange(&mut stream).await;
                meter.add(1);
            }
        })
    }

    /// Times 64-byte echoes on `flows`, at moments that are drawn at random.
    pub fn timed_round_trips(&self, address: SocketAddr, flows: usize) -> Timings {
        let timings = Timings::default();
        let kept = timings.clone();
        self.clients(flows, async move |_| {
            let mut stream = connect(address).await;
            loop {
                sleep(Duration::from_millis(fastrand::u64(..100))).await;
                let start = Instant::now();
                exchange(&mut stream).await;
                kept.lock().push(start.elapsed());
            }
        });
        timings
    }

    /// Counts connections that are made, echo once and are closed, `parallel` at a time.
    pub fn connections(&self, address: SocketAddr, parallel: usize) -> Meter {
        self.clients(parallel, async move |meter: Meter| {
            loop {
                exchange(&mut connect(address).await).await;
                meter.add(1);
            }
        })
    }

    /// Counts echoes of 1,200-byte datagrams, with `window` under way on each of `flows`. Those
    /// that leave together go as one message for the kernel to segment, as a QUIC stack's do.
    pub fn datagram_echoes(&self, address: SocketAddr, flows: usize, window: usize) -> Meter {
        self.clients(flows, async move |meter: Meter| {
            let socket = Socket::reader(egress::udp(address, None).unwrap()).unwrap();
            loop {
                udp::send(socket.raw(), None, &vec![&BLOCK[..DATAGRAM]; window]);
                // Losses would narrow the window for good, so it is refilled if nothing moves.
                let stalled = async {
                    let mut seen = u64::MAX;
                    while std::mem::replace(&mut seen, meter.total()) != seen {
                        sleep(Duration::from_millis(100)).await;
                    }
                };
                tokio::select! { () = bounce(&socket, &meter) => {}, () = stalled => {} }
            }
        })
    }

    /// Opens `flows` connections one after another, each with one echo, and times each.
    pub fn open(&self, address: SocketAddr, flows: usize) -> Vec<(TcpStream, Duration)> {
        self.run(async move {
            let mut streams = Vec::new();
            for _ in 0..flows {
                let start = Instant::now();
                let mut stream = connect(address).await;
                timeout(crate::TIMEOUT, exchange(&mut stream)).await.unwrap();
                streams.push((stream, start.elapsed()));
            }
            streams
        })
    }

    fn origin<F>(&self, serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        self.run(async move {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.set_nodelay(true).unwrap();
            socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            let listener: TcpListener = socket.listen(4096).unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(serve(client));
                }
            });
            address
        })
    }

    /// Starts `count` clients, which share a meter.
    pub fn clients<F>(&self, count: usize, client: impl FnOnce(Meter) -> F + Clone) -> Meter
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let meter = Meter::default();
        (0..count).for_each(|_| self.spawn(client.clone()(meter.clone())));
        meter
    }
}

impl Drop for LoadGenerator {
    fn drop(&mut self) {
        if let Some((keep_running, thread)) = self.running.take() {
            drop(keep_running);
            let _ = thread.join();
        }
    }
}

/// Counts the bytes of `stream` to its end. The kernel discards them, since the load would
/// otherwise be slower than what it measures.
pub async fn drain(stream: TcpStream, meter: Meter) -> std::io::Result<()> {
    let mut buffer = vec![0; BLOCK.len()];
    let mut discard = || Ok(recv(&stream, &mut buffer[..], RecvFlags::TRUNC)?.1);
    while let count @ 1.. = stream.async_io(Interest::READABLE, &mut discard).await? {
        meter.add(count);
    }
    Ok(())
}

async fn connect(address: SocketAddr) -> TcpStream {
    TcpStream::connect(address).await.unwrap()
}

/// One echo of 64 bytes.
pub async fn exchange(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    stream.write_all(&BLOCK[..SMALL]).await.unwrap();
    stream.read_exact(&mut [0; SMALL]).await.unwrap();
}

/// Sends every datagram back where it came from, and counts it.
async fn bounce(socket: &Socket, meter: &Meter) {
    let is_connected = socket.raw().peer_addr().is_ok();
    let send_back = |batch: &RecvBatch| {
        let messages: Vec<_> = batch.messages().collect();
        for run in messages.chunk_by(|a, b| a.addresses == b.addresses) {
            let datagrams: Vec<_> = run.iter().flat_map(RecvMessage::datagrams).collect();
            let route = (!is_connected).then_some(run[0].addresses);
            meter.add(udp::send(socket.raw(), route, &datagrams).datagrams);
        }
    };
    while poll_fn(|cx| poll_batch(socket, cx, send_back)).await.is_ok() {}
}
