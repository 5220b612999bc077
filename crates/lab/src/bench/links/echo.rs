//! UDP echoes at a steady rate, whether or not earlier ones have come back.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_lab::load::LoadGenerator;
use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio::time::{MissedTickBehavior, interval};

const INTERVAL: Duration = Duration::from_millis(10);

/// The datagrams in the order that they were sent. Each carries its index.
#[derive(Clone, Default)]
pub struct Echoes(Arc<Mutex<Vec<Echo>>>);

struct Echo {
    sent: Instant,
    round_trip: Option<Duration>,
}

impl Echoes {
    pub fn start(clients: &LoadGenerator, address: SocketAddr) -> Self {
        let echoes = Self::default();
        clients.spawn(echoes.clone().run(address));
        echoes
    }

    /// The milliseconds that each datagram sent in `period` took, if it has come back.
    pub fn sent_in(&self, period: Range<Instant>) -> Vec<Option<f64>> {
        let echoes = self.0.lock();
        let sent = echoes.iter().filter(|echo| period.contains(&echo.sent));
        sent.map(|echo| Some(echo.round_trip?.as_secs_f64() * 1e3)).collect()
    }

    async fn run(self, address: SocketAddr) {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut ticks = interval(INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut reply = [0; size_of::<usize>()];
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    let index = self.0.lock().len();
                    self.0.lock().push(Echo { sent: Instant::now(), round_trip: None });
                    socket.send_to(&index.to_ne_bytes(), address).await.unwrap();
                }
                Ok(_) = socket.recv(&mut reply) => {
                    let echo = &mut self.0.lock()[usize::from_ne_bytes(reply)];
                    echo.round_trip.get_or_insert(echo.sent.elapsed());
                }
            }
        }
    }
}
