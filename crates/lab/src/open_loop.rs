//! Open-loop clients: they arrive at a steady rate from many addresses, whether or not they are
//! served.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::sync::oneshot;
use tokio::time::{interval, timeout};

use crate::eventually;
use crate::load::LoadGenerator;

/// The longest that clients keep arriving.
const MAX_DURATION: Duration = Duration::from_secs(60);
/// How long a client waits for the echo of its datagram.
const ECHO_TIMEOUT: Duration = Duration::from_secs(3);

/// A stream of clients, which ends when this is dropped.
pub struct OpenLoop {
    attempts: Arc<Mutex<Vec<Attempt>>>,
    _running: oneshot::Sender<()>,
}

/// When a client came, and once that is known, whether it was served.
struct Attempt {
    start: SystemTime,
    is_served: Option<bool>,
}

/// Where a client comes from, and what it expects to have echoed.
pub struct ClientRequest {
    pub source: IpAddr,
    pub payload: Vec<u8>,
}

impl ClientRequest {
    pub fn new(source: impl Into<IpAddr>, payload: Vec<u8>) -> Self {
        Self { source: source.into(), payload }
    }
}

impl OpenLoop {
    pub fn tcp(
        load: &LoadGenerator,
        to: SocketAddr,
        rate: u32,
        next_request: impl Fn(&mut Rng) -> ClientRequest + Send + 'static,
    ) -> Self {
        Self::start(
            load,
            rate,
            next_request,
            move |ClientRequest { source, mut payload }| async move {
                let socket = TcpSocket::new_v4()?;
                socket.bind((source, 0).into())?;
                let mut stream = socket.connect(to).await?;
                stream.write_all(&payload).await?;
                stream.read_exact(&mut payload).await.map(drop)
            },
        )
    }

    pub fn udp(
        load: &LoadGenerator,
        to: SocketAddr,
        rate: u32,
        next_request: impl Fn(&mut Rng) -> ClientRequest + Send + 'static,
    ) -> Self {
        Self::start(
            load,
            rate,
            next_request,
            move |ClientRequest { source, mut payload }| async move {
                let socket = UdpSocket::bind((source, 0)).await?;
                socket.send_to(&payload, to).await?;
                timeout(ECHO_TIMEOUT, socket.recv(&mut payload)).await?.map(drop)
            },
        )
    }

    /// Waits for the next `count` to come, and returns the share of them that were served.
    pub fn served(&self, count: usize) -> f64 {
        self.served_since(SystemTime::now(), count)
    }

    /// As [`Self::served`], for the first `count` clients from the time `since`.
    pub fn served_since(&self, since: SystemTime, count: usize) -> f64 {
        eventually("the clients to arrive", || {
            let attempts = self.attempts.lock();
            let outcomes = attempts
                .iter()
                .filter(|attempt| attempt.start >= since)
                .take(count)
                .map(|attempt| attempt.is_served);
            let outcomes = outcomes.collect::<Option<Vec<_>>>().filter(|all| all.len() == count)?;
            Some(outcomes.iter().filter(|&&is_served| is_served).count() as f64 / count as f64)
        })
    }

    fn start<F>(
        load: &LoadGenerator,
        rate: u32,
        next_request: impl Fn(&mut Rng) -> ClientRequest + Send + 'static,
        call: impl Fn(ClientRequest) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        let (running, stop) = oneshot::channel();
        let clients = Self { attempts: Arc::default(), _running: running };
        let attempts = clients.attempts.clone();
        let arrivals = async move {
            let mut random = Rng::with_seed(rate.into());
            let mut ticks = interval(Duration::from_secs(1) / rate);
            for index in 0.. {
                ticks.tick().await;
                attempts.lock().push(Attempt { start: SystemTime::now(), is_served: None });
                let attempts = attempts.clone();
                let call = call(next_request(&mut random));
                tokio::spawn(async move {
                    let is_served = call.await.is_ok();
                    attempts.lock()[index].is_served = Some(is_served);
                });
            }
        };
        load.spawn(async move {
            tokio::select! { _ = timeout(MAX_DURATION, arrivals) => {}, _ = stop => {} }
        });
        clients
    }
}

/// A ClientHello for `a.test` that offers these ciphers.
pub fn minimal_hello(ciphers: &[u16]) -> Vec<u8> {
    let sized = |width: usize, data: &[u8]| [&data.len().to_be_bytes()[8 - width..], data].concat();
    let name =
        [&[0, 0][..], &sized(2, &sized(2, &[&[0][..], &sized(2, b"a.test")].concat()))].concat();
    let ciphers: Vec<_> = ciphers.iter().flat_map(|code| code.to_be_bytes()).collect();
    let body = [&[3; 34][..], &[0], &sized(2, &ciphers), &[1, 0], &sized(2, &name)].concat();
    [&[22, 3, 1][..], &sized(2, &[&[1][..], &sized(3, &body)].concat())].concat()
}
