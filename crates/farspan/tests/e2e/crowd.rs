//! Origins that say who they are, and clients that keep calling while a test does its worst.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use farspan_lab::eventually;
use farspan_lab::load::Load;
use tokio::io::AsyncWriteExt;

use crate::traffic::{address, datagram, patient};

/// An origin that starts each connection with its `name` and then echoes, and answers each datagram
/// with its name. Dropping it closes all of its sockets.
pub fn named(at: &str, name: char) -> Load {
    let (load, at) = (Load::start(), address(at));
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

/// Which origin is at the other end. The greeting is sent first, so a retry must carry it along.
pub fn greet(mut stream: &TcpStream) -> io::Result<char> {
    let mut reply = [0; 6];
    stream.write_all(b"hello")?;
    stream.read_exact(&mut reply)?;
    assert_eq!(&reply[1..], b"hello");
    Ok(reply[0].into())
}

/// Which origin a new flow reaches.
pub fn call(to: SocketAddr) -> io::Result<char> {
    greet(&patient(TcpStream::connect(to)?))
}

/// The origins that `count` flows reach, one after another.
#[track_caller]
pub fn calls(to: SocketAddr, count: usize) -> String {
    (0..count).map(|_| call(to).unwrap()).collect()
}

/// Which origin answers one datagram.
pub fn ask(client: &UdpSocket, to: SocketAddr) -> char {
    client.send_to(b"hello", to).unwrap();
    datagram(client).0[0].into()
}

/// Threads that each do one thing again and again.
pub struct Crowd {
    threads: Vec<JoinHandle<Vec<(Instant, io::Error)>>>,
    rounds: Arc<AtomicUsize>,
    is_over: Arc<AtomicBool>,
}

impl Crowd {
    pub fn start<T>(
        threads: usize,
        act: impl Fn() -> io::Result<T> + Send + Sync + 'static,
    ) -> Self {
        let (act, rounds, is_over) =
            (Arc::new(act), Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let member = |_| {
            let (act, rounds, is_over) = (act.clone(), rounds.clone(), is_over.clone());
            thread::spawn(move || {
                let mut failures = Vec::new();
                while !is_over.load(Relaxed) {
                    let start = Instant::now();
                    failures.extend(act().err().map(|error| (start, error)));
                    rounds.fetch_add(1, Relaxed);
                    // The other tests share the machine.
                    thread::sleep(std::time::Duration::from_millis(1));
                }
                failures
            })
        };
        Self { threads: (0..threads).map(member).collect(), rounds, is_over }
    }

    /// Waits until it has done its thing `count` more times.
    pub fn go_on(&self, count: usize) {
        let goal = self.rounds.load(Relaxed) + count;
        eventually("the clients to go on", || (self.rounds.load(Relaxed) >= goal).then_some(()));
    }

    /// Each failure, and when that try had begun.
    pub fn stop(self) -> Vec<(Instant, io::Error)> {
        self.is_over.store(true, Relaxed);
        self.threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    }

    #[track_caller]
    pub fn never_failed(self) {
        let failures = self.stop();
        assert!(failures.is_empty(), "{failures:?}");
    }
}
