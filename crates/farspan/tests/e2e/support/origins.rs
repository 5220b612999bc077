//! Origins that identify themselves, and clients that keep sending while a test injects faults.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tokio::io::AsyncWriteExt;

use super::*;

/// An origin that starts each connection with its `name` and then echoes, and answers each datagram
/// with its name. Dropping it closes all of its sockets.
pub fn named_origin(at: &str, name: char) -> LoadGenerator {
    let load = LoadGenerator::start();
    let at = address(at);
    load.run(async move {
        let listener = tokio::net::TcpListener::bind(at).await.unwrap();
        let socket = tokio::net::UdpSocket::bind(at).await.unwrap();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(async move {
                    client.set_nodelay(true)?;
                    client.write_u8(name as u8).await?;
                    let (mut from, mut to) = client.split();
                    tokio::io::copy(&mut from, &mut to).await
                });
            }
        });
        tokio::spawn(async move {
            while let Ok((_, client)) = socket.recv_from(&mut [0; 64]).await {
                let _ = socket.send_to(&[name as u8], client).await;
            }
        });
    });
    load
}

/// The name of the origin at the other end. The client sends first, so a retry must replay its
/// data.
pub fn origin_of(mut stream: &TcpStream) -> io::Result<char> {
    let mut reply = [0; 6];
    stream.write_all(b"hello")?;
    stream.read_exact(&mut reply)?;
    assert_eq!(&reply[1..], b"hello");
    Ok(reply[0].into())
}

/// Which origin a new flow reaches.
pub fn origin_of_new_flow(to: SocketAddr) -> io::Result<char> {
    origin_of(&with_timeouts(TcpStream::connect(to)?))
}

/// The origins that `count` flows reach, one after another.
#[track_caller]
pub fn origins_of_new_flows(to: SocketAddr, count: usize) -> String {
    (0..count).map(|_| origin_of_new_flow(to).unwrap()).collect()
}

/// Which origin answers one datagram.
pub fn origin_of_datagram(client: &UdpSocket, to: SocketAddr) -> char {
    client.send_to(b"hello", to).unwrap();
    datagram(client).0[0].into()
}

/// Closed-loop clients: each thread repeats one action, and waits for it to end before the next.
pub struct ClosedLoop {
    threads: Vec<JoinHandle<Vec<(Instant, io::Error)>>>,
    rounds: Arc<AtomicUsize>,
    is_over: Arc<AtomicBool>,
}

impl ClosedLoop {
    pub fn start<T>(
        threads: usize,
        action: impl Fn() -> io::Result<T> + Send + Sync + 'static,
    ) -> Self {
        let action = Arc::new(action);
        let rounds = Arc::<AtomicUsize>::default();
        let is_over = Arc::<AtomicBool>::default();
        let spawn_client = |_| {
            let action = action.clone();
            let rounds = rounds.clone();
            let is_over = is_over.clone();
            thread::spawn(move || {
                let mut failures = Vec::new();
                while !is_over.load(Relaxed) {
                    let start = Instant::now();
                    failures.extend(action().err().map(|error| (start, error)));
                    rounds.fetch_add(1, Relaxed);
                    // The other tests share the machine.
                    thread::sleep(std::time::Duration::from_millis(3));
                }
                failures
            })
        };
        Self { threads: (0..threads).map(spawn_client).collect(), rounds, is_over }
    }

    /// Waits until the action has run `count` more times.
    pub fn await_rounds(&self, count: usize) {
        let goal = self.rounds.load(Relaxed) + count;
        wait_until("the clients to go on", || self.rounds.load(Relaxed) >= goal);
    }

    /// Each failure, and when that try had begun.
    pub fn stop(self) -> Vec<(Instant, io::Error)> {
        self.is_over.store(true, Relaxed);
        self.threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_no_failures(self) {
        let failures = self.stop();
        assert!(failures.is_empty(), "{failures:?}");
    }
}
