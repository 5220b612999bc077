//! A client for each way through the scene. It fails if its flow does, and panics at a wrong byte.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::frontend::{Frontend, query};
use fastrand::Rng;

use super::scene::{FILE_LENGTH, RELAYS, Scene};
use crate::crowd::Crowd;
use crate::sites::converse;
use crate::traffic::*;

type Client = Box<dyn Fn(&mut Rng) -> io::Result<()> + Send + Sync>;

pub fn start(scene: &Scene, seed: u64) -> Vec<(String, Crowd)> {
    let (mut seeds, mut crowds) = (Rng::with_seed(seed), Vec::new());
    let mut add = |way: &str, act: Client| {
        let rng = Mutex::new(seeds.fork());
        let act = move || {
            let rng = &mut rng.lock().unwrap();
            sleep(Duration::from_millis(rng.u64(..200)));
            act(rng)
        };
        crowds.push((way.into(), Crowd::start(1, act)));
    };
    let streams = [("direct", 7001), ("trunk", 7002), ("TLS", 7003), ("published", 20007)];
    for (way, port) in streams.into_iter().chain(RELAYS.into_iter().zip(7010..)) {
        add(way, Box::new(move |rng| echo(TcpStream::connect(local(port))?, rng, true)));
    }
    // Its origin may end early, or not be there.
    add("fragile", Box::new(|rng| echo(TcpStream::connect(local(7005))?, rng, false).or(Ok(()))));
    for port in [7002, 7012] {
        add(&format!("UDP to {port}"), Box::new(move |rng| datagrams(local(port), rng)));
    }
    for host in ["shop.test", "a.apps.test"] {
        add(host, Box::new(move |rng| post(host, rng)));
    }
    add("files", Box::new(range));
    add("PostgreSQL", Box::new(select));
    let laptop = scene.campus.laptop.clone();
    add(
        "VPN",
        Box::new(move |rng| echo(laptop.within(|| TcpStream::connect("10.1.0.2:7"))?, rng, true)),
    );
    crowds
}

fn local(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// One in ten is a large one whose reader stalls, and another is broken off.
fn echo(stream: TcpStream, rng: &mut Rng, must_be_whole: bool) -> io::Result<()> {
    let (stream, kind, mut back) = (patient(stream), rng.u8(..10), Vec::new());
    let data = noise(rng.u64(..), rng.usize(..if kind == 0 { 3 << 20 } else { 100_000 }));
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

/// Any may be lost, but not all.
fn datagrams(to: SocketAddr, rng: &mut Rng) -> io::Result<()> {
    let (socket, data, mut back) = (
        udp("127.0.0.1:0"),
        noise(rng.u64(..), rng.usize(..if to.port() == 7002 { 5000 } else { 1100 })),
        vec![0; 1 << 16],
    );
    socket.set_read_timeout(Some(Duration::from_millis(250)))?;
    let length =
        (0..160).find_map(|_| socket.send_to(&data, to).and_then(|_| socket.recv(&mut back)).ok());
    assert!(back[..length.ok_or(io::ErrorKind::TimedOut)?] == data, "a wrong datagram");
    Ok(())
}

fn post(host: &str, rng: &mut Rng) -> io::Result<()> {
    let body: String = (0..rng.usize(..20_000)).map(|_| rng.alphanumeric()).collect();
    let (mut stream, mut answer) = (connect(local(8080)), String::new());
    // In this version the answer is not in chunks.
    write!(
        stream,
        "POST / HTTP/1.0\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    stream.read_to_string(&mut answer)?;
    if !answer.starts_with("HTTP/1.1 200") {
        return Err(io::Error::other(answer));
    }
    assert!(
        answer.contains(&format!("\"body\":\"{body}\"")) && answer.ends_with("}\n"),
        "a wrong body"
    );
    Ok(())
}

fn range(rng: &mut Rng) -> io::Result<()> {
    let from = rng.usize(..FILE_LENGTH);
    let answer = converse(
        &connect(local(8080)),
        &format!("GET /files/noise HTTP/1.1\r\nHost: shop.test\r\nRange: bytes={from}-\r\n\r\n"),
    );
    assert!(answer.body == noise(0, FILE_LENGTH)[from..], "a wrong range: {}", answer.head);
    Ok(())
}

/// There are few enough questions for the cache to have some.
fn select(rng: &mut Rng) -> io::Result<()> {
    let (mut client, count) = (Frontend::connect(local(6432), &[]), rng.usize(1..8) * 1000);
    let lines = client.ask(&[query(&format!("SELECT repeat('ab', {count})"))]);
    let row = lines
        .iter()
        .find_map(|line| line.strip_prefix("D "))
        .ok_or_else(|| io::Error::other(format!("{:?} {lines:?}", client.greeting)))?;
    assert!(row == "ab".repeat(count), "a wrong row");
    Ok(())
}
