//! Clients that arrive at a steady rate from many addresses, whether or not they are served.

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
use crate::load::Load;

/// No crowd lasts longer.
const LIFE: Duration = Duration::from_secs(60);
/// For the echo of a datagram.
const PATIENCE: Duration = Duration::from_secs(3);

/// They stop coming when it is dropped.
pub struct Crowd {
    visits: Arc<Mutex<Vec<Fate>>>,
    _keep_coming: oneshot::Sender<()>,
}

/// When a client came, and once that is known, whether it was served.
type Fate = (SystemTime, Option<bool>);

/// Where a client comes from, and what it expects to have echoed.
pub type Visit = (IpAddr, Vec<u8>);

impl Crowd {
    pub fn tcp(
        load: &Load,
        to: SocketAddr,
        rate: u32,
        visit: impl Fn(&mut Rng) -> Visit + Send + 'static,
    ) -> Self {
        Self::start(load, rate, visit, move |(from, mut words)| async move {
            let socket = TcpSocket::new_v4()?;
            socket.bind((from, 0).into())?;
            let mut stream = socket.connect(to).await?;
            stream.write_all(&words).await?;
            stream.read_exact(&mut words).await.map(drop)
        })
    }

    pub fn udp(
        load: &Load,
        to: SocketAddr,
        rate: u32,
        visit: impl Fn(&mut Rng) -> Visit + Send + 'static,
    ) -> Self {
        Self::start(load, rate, visit, move |(from, mut words)| async move {
            let socket = UdpSocket::bind((from, 0)).await?;
            socket.send_to(&words, to).await?;
            timeout(PATIENCE, socket.recv(&mut words)).await?.map(drop)
        })
    }

    /// Waits for the next `count` to come, and returns the share of them that were served.
    pub fn served(&self, count: usize) -> f64 {
        self.served_since(SystemTime::now(), count)
    }

    /// The same for the first `count` from that time on.
    pub fn served_since(&self, since: SystemTime, count: usize) -> f64 {
        eventually("a crowd to come", || {
            let visits = self.visits.lock();
            let outcomes = visits.iter().filter(|it| it.0 >= since).take(count).map(|it| it.1);
            let outcomes = outcomes.collect::<Option<Vec<_>>>().filter(|all| all.len() == count)?;
            Some(outcomes.iter().filter(|&&is_served| is_served).count() as f64 / count as f64)
        })
    }

    fn start<F>(
        load: &Load,
        rate: u32,
        visit: impl Fn(&mut Rng) -> Visit + Send + 'static,
        call: impl Fn(Visit) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        let (keep_coming, stop) = oneshot::channel();
        let crowd = Self { visits: Arc::default(), _keep_coming: keep_coming };
        let visits = crowd.visits.clone();
        let come = async move {
            let (mut random, mut ticks) =
                (Rng::with_seed(rate.into()), interval(Duration::from_secs(1) / rate));
            for index in 0.. {
                ticks.tick().await;
                visits.lock().push((SystemTime::now(), None));
                let (visits, call) = (visits.clone(), call(visit(&mut random)));
                tokio::spawn(async move {
                    let is_served = call.await.is_ok();
                    visits.lock()[index].1 = Some(is_served);
                });
            }
        };
        load.spawn(async move {
            tokio::select! { _ = timeout(LIFE, come) => {}, _ = stop => {} }
        });
        crowd
    }
}

/// A ClientHello for `a.test` that offers these ciphers.
pub fn hello(ciphers: &[u16]) -> Vec<u8> {
    let sized = |width: usize, data: &[u8]| [&data.len().to_be_bytes()[8 - width..], data].concat();
    let name =
        [&[0, 0][..], &sized(2, &sized(2, &[&[0][..], &sized(2, b"a.test")].concat()))].concat();
    let ciphers: Vec<_> = ciphers.iter().flat_map(|code| code.to_be_bytes()).collect();
    let body = [&[3; 34][..], &[0], &sized(2, &ciphers), &[1, 0], &sized(2, &name)].concat();
    [&[22, 3, 1][..], &sized(2, &[&[1][..], &sized(3, &body)].concat())].concat()
}
