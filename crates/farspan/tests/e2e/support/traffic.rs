//! Plain sockets that never wait for ever, and data in which any misplaced byte shows.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use super::*;

pub struct Origin {
    pub address: SocketAddr,
    pub listener: TcpListener,
}

impl Origin {
    pub fn on(address: &str) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        SockRef::from(&listener).set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { address: listener.local_addr().unwrap(), listener }
    }

    pub fn accept(&self) -> TcpStream {
        with_timeouts(self.listener.accept().unwrap().0)
    }
}

pub fn connect(address: SocketAddr) -> TcpStream {
    with_timeouts(TcpStream::connect(address).unwrap())
}

/// Connects from the address `source`. This fails if the node has already reset the flow.
pub fn connect_from(source: &str, to: SocketAddr) -> std::io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None).unwrap();
    socket.bind(&address(source).into()).unwrap();
    socket.connect(&to.into()).map(|()| with_timeouts(socket.into()))
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

pub fn with_timeouts(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn udp(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

pub fn datagram(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = vec![0; 1 << 17];
    let (length, sender) = socket.recv_from(&mut buffer).unwrap();
    buffer.truncate(length);
    (buffer, sender)
}

/// Random bytes that depend only on `seed`, so a shorter result is a prefix of a longer one.
pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut data = vec![0; length.next_multiple_of(8)];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data.truncate(length);
    data
}

/// Sends `data` one way, and checks that exactly that arrives.
#[track_caller]
pub fn assert_delivers(mut from: &TcpStream, to: &TcpStream, data: &[u8]) {
    thread::scope(|scope| {
        scope.spawn(move || from.write_all(data).unwrap());
        expect(to, data);
    });
}

/// Checks that exactly `data` comes next.
#[track_caller]
pub fn expect(mut from: impl Read, data: impl AsRef<[u8]>) {
    let mut received = vec![0; data.as_ref().len()];
    from.read_exact(&mut received).unwrap();
    assert!(
        received == data.as_ref(),
        "got {}",
        received[..received.len().min(200)].escape_ascii()
    );
}

/// Checks that a flow works in both directions.
#[track_caller]
pub fn ping_pong([client, target]: &[TcpStream; 2]) {
    assert_delivers(client, target, b"question");
    assert_delivers(target, client, b"answer");
}

/// Sends `length` bytes each way at once, then finishes both directions.
pub fn exchange([client, target]: &[TcpStream; 2], length: usize) {
    thread::scope(|scope| {
        for (seed, from, to) in [(1, client, target), (2, target, client)] {
            scope.spawn(move || {
                assert_delivers(from, to, &random_bytes(seed, length));
                half_close(from, to);
            });
        }
    });
}

#[track_caller]
pub fn half_close(from: &TcpStream, mut to: &TcpStream) {
    from.shutdown(Shutdown::Write).unwrap();
    assert_eq!(to.read(&mut [0]).unwrap(), 0);
}

/// Writes the start of `data` until nothing has been taken for `quiet`, and returns how much was.
pub fn fill(mut stream: &TcpStream, data: &[u8], quiet: Duration) -> usize {
    stream.set_write_timeout(Some(quiet)).unwrap();
    let mut written = 0;
    while let Ok(count @ 1..) = stream.write(&data[written..]) {
        written += count;
    }
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    written
}

pub fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

/// Reads whatever is left, and checks that it ends in a reset.
#[track_caller]
pub fn expect_reset(mut stream: &TcpStream) {
    let outcome = stream.read_to_end(&mut Vec::new());
    assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

/// Checks that a new flow to `address` is reset, which can happen before `connect` has returned.
#[track_caller]
pub fn expect_refusal(address: SocketAddr) {
    expect_refused(TcpStream::connect(address));
}

#[track_caller]
pub fn expect_refused(outcome: std::io::Result<TcpStream>) {
    match outcome {
        Ok(stream) => expect_reset(&with_timeouts(stream)),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

/// Checks that `value` is a string that contains `words`.
#[track_caller]
pub fn assert_contains(value: &serde_json::Value, words: &str) {
    assert!(value.as_str().is_some_and(|text| text.contains(words)), "no {words:?} in {value}");
}
