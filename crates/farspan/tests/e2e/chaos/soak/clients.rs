//! A client for each path through the deployment. A client returns an error if its flow fails, and
//! panics at a wrong byte.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::frontend::{Frontend, query};
use fastrand::Rng;

use super::deployment::{Deployment, FILE_LENGTH, RELAYS};
use crate::support::*;

type Client = Box<dyn Fn(&mut Rng) -> io::Result<()> + Send + Sync>;

pub fn start(deployment: &Deployment, seed: u64) -> Vec<(String, ClosedLoop)> {
    let mut seeds = Rng::with_seed(seed);
    let mut loops = Vec::new();
    let mut add = |path: &str, act: Client| {
        let rng = Mutex::new(seeds.fork());
        let act = move || {
            let rng = &mut rng.lock().unwrap();
            sleep(Duration::from_millis(rng.u64(..200)));
            act(rng)
        };
        loops.push((path.into(), ClosedLoop::start(1, act)));
    };
    let streams = [("direct", 7001), ("trunk", 7002), ("TLS", 7003), ("published", 20007)];
    for (path, port) in streams.into_iter().chain(RELAYS.into_iter().zip(7010..)) {
        add(path, Box::new(move |rng| echo(TcpStream::connect(local(port))?, rng, true)));
    }
    // This path's origin is killed at times, so its flows may end early or be refused.
    add("fragile", Box::new(|rng| echo(TcpStream::connect(local(7005))?, rng, false).or(Ok(()))));
    for port in [7002, 7012] {
        add(&format!("UDP to {port}"), Box::new(move |rng| datagrams(local(port), rng)));
    }
    for host in ["shop.test", "a.apps.test"] {
        add(host, Box::new(move |rng| post(host, rng)));
    }
    add("files", Box::new(range));
    add("PostgreSQL", Box::new(select));
    let laptop = deployment.testbed.laptop.clone();
    add(
        "VPN",
        Box::new(move |rng| echo(laptop.within(|| TcpStream::connect("10.1.0.2:7"))?, rng, true)),
    );
    loops
}

fn local(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// Echoes random data. One flow in ten is large and has a reader that stalls, and another is reset.
fn echo(stream: TcpStream, rng: &mut Rng, must_be_whole: bool) -> io::Result<()> {
    let stream = with_timeouts(stream);
    let kind = rng.u8(..10);
    let mut back = Vec::new();
    let data = random_bytes(rng.u64(..), rng.usize(..if kind == 0 { 3 << 20 } else { 100_000 }));
    if kind == 1 {
        return (&stream).write_all(&data).map(|()| reset(stream));
    }
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)));
        sleep(Duration::from_millis(if kind == 0 { rng.u64(..4000) } else { 0 }));
        (&stream).read_to_end(&mut back)
    });
    let whole = [b"e", &data[..]].concat();
    assert!(whole.starts_with(&back), "a wrong byte");
    assert!(
        outcome.is_err() || !must_be_whole || back.len() == whole.len(),
        "a short stream has ended as if it were whole"
    );
    outcome.map(drop)
}

/// Echoes one datagram. It is sent again until a reply comes, since any datagram may be lost.
fn datagrams(to: SocketAddr, rng: &mut Rng) -> io::Result<()> {
    let socket = udp("127.0.0.1:0");
    let data = random_bytes(rng.u64(..), rng.usize(..if to.port() == 7002 { 5000 } else { 1100 }));
    let mut back = vec![0; 1 << 16];
    socket.set_read_timeout(Some(Duration::from_millis(250)))?;
    let length =
        (0..160).find_map(|_| socket.send_to(&data, to).and_then(|_| socket.recv(&mut back)).ok());
    assert!(back[..length.ok_or(io::ErrorKind::TimedOut)?] == data, "a wrong datagram");
    Ok(())
}

fn post(host: &str, rng: &mut Rng) -> io::Result<()> {
    let body: String = (0..rng.usize(..20_000)).map(|_| rng.alphanumeric()).collect();
    let mut stream = connect(local(8080));
    let mut response = String::new();
    // HTTP/1.0 keeps the response from being chunked.
    write!(
        stream,
        "POST / HTTP/1.0\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    stream.read_to_string(&mut response)?;
    if !response.starts_with("HTTP/1.1 200") {
        return Err(io::Error::other(response));
    }
    assert!(
        response.contains(&format!("\"body\":\"{body}\"")) && response.ends_with("}\n"),
        "a wrong body"
    );
    Ok(())
}

fn range(rng: &mut Rng) -> io::Result<()> {
    let from = rng.usize(..FILE_LENGTH);
    let response = round_trip(
        &connect(local(8080)),
        &format!("GET /files/noise HTTP/1.1\r\nHost: shop.test\r\nRange: bytes={from}-\r\n\r\n"),
    );
    assert!(
        response.body == random_bytes(0, FILE_LENGTH)[from..],
        "a wrong range: {}",
        response.head
    );
    Ok(())
}

/// There are few enough questions for the cache to have some.
fn select(rng: &mut Rng) -> io::Result<()> {
    let mut client = Frontend::connect(local(6432), &[]);
    let count = rng.usize(1..8) * 1000;
    let lines = client.ask(&[query(&format!("SELECT repeat('ab', {count})"))]);
    let row = lines
        .iter()
        .find_map(|line| line.strip_prefix("D "))
        .ok_or_else(|| io::Error::other(format!("{:?} {lines:?}", client.greeting)))?;
    assert!(row == "ab".repeat(count), "a wrong row");
    Ok(())
}
