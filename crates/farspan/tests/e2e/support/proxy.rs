//! A proxy called `test`, and clients and origins that say exactly what a test tells them to.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;

use super::*;

pub const LOOPBACK: &str = "allow_targets = ['127.0.0.0/8', '::1']";
pub const USER: &str = "users = [{ name = 'ci', secret = 's3cret' }]";
/// The credentials `ci:s3cret`.
pub const BASIC: &str = "Proxy-Authorization: Basic Y2k6czNjcmV0\r\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RelayProtocol {
    Http1,
    Http1WithTls,
    Http2,
    Http3,
    Socks5,
}

pub struct Proxy {
    pub node: Node,
    pub address: SocketAddr,
    pub ca: PathBuf,
}

impl RelayProtocol {
    pub const ALL: [Self; 5] =
        [Self::Http1, Self::Http1WithTls, Self::Http2, Self::Http3, Self::Socks5];

    pub fn is_secure(self) -> bool {
        !matches!(self, Self::Http1 | Self::Socks5)
    }
}

impl Proxy {
    /// `keys` are for `[[proxy]]`, and `node` for `[node]`.
    pub fn new(is_secure: bool, keys: &str, node: &str) -> Self {
        Self::on("127.0.0.1:0", is_secure, keys, node)
    }

    pub fn plain(keys: &str) -> Self {
        Self::new(false, keys, "")
    }

    pub fn secure(keys: &str) -> Self {
        Self::new(true, keys, "")
    }

    pub fn on(listen: &str, is_secure: bool, keys: &str, node: &str) -> Self {
        let ca = Ca::new(&format!("ca-{}", fastrand::u64(..)));
        let ip = listen.split(':').next().unwrap();
        let mut node = Node::new(
            "exit",
            &format!("{node}\n[[proxy]]\nname = 'test'\nlisten = '{listen}'\n#tls\n{keys}"),
        );
        if is_secure {
            let issued = ca.issue(ip);
            [(&issued.cert, "c.pem"), (&issued.key, "k.pem")]
                .iter()
                .for_each(|(from, to)| _ = std::fs::copy(from, node.path(to)).unwrap());
            node.edit("#tls", "tls = { cert = 'c.pem', key = 'k.pem' }");
        }
        node.start();
        Self { address: node.address("test"), node, ca: ca.file }
    }

    /// The table by which another node goes through it.
    pub fn relay(&self, name: &str, protocol: RelayProtocol) -> String {
        let (scheme, version) = match protocol {
            RelayProtocol::Socks5 => ("socks5", "auto"),
            RelayProtocol::Http1 => ("http", "auto"),
            RelayProtocol::Http1WithTls => ("https", "1.1"),
            RelayProtocol::Http2 => ("https", "2"),
            RelayProtocol::Http3 => ("https", "3"),
        };
        let ca = if protocol.is_secure() { format!("ca = {:?}", self.ca) } else { String::new() };
        format!("[relay.{name}]\nurl = '{scheme}://{}'\nhttp = '{version}'\n{ca}\n", self.address)
    }

    /// Runs a client of the HTTP/3 peer against it.
    pub fn masque(&self, command: &str, arguments: &str) -> Output {
        run(&mut masque(
            format!("{command} -ca {} -proxy {} {arguments}", self.ca.display(), self.address)
                .trim_end(),
        ))
    }

    /// Sends `request` on a new connection, and returns that with the head of the response.
    pub fn ask(&self, request: &str) -> (TcpStream, String) {
        let mut stream = connect(self.address);
        stream.write_all(request.as_bytes()).unwrap();
        let head = read_head(&stream);
        (stream, head)
    }

    /// `fields` are whole lines.
    pub fn connect(&self, target: impl std::fmt::Display, fields: &str) -> (TcpStream, String) {
        self.ask(&format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{fields}\r\n"))
    }

    #[track_caller]
    pub fn tunnel(&self, target: impl std::fmt::Display, fields: &str) -> TcpStream {
        let (stream, head) = self.connect(target, fields);
        assert_eq!(head, "HTTP/1.1 200 OK\r\n\r\n");
        stream
    }

    /// The status and the error type of a CONNECT's response, as in "502 dns_error".
    pub fn proxy_status(&self, target: impl std::fmt::Display, fields: &str) -> String {
        proxy_status(&self.connect(target, fields).1)
    }
}

pub fn proxy_status(head: &str) -> String {
    let error = head
        .split_once("\r\nProxy-Status: farspan; error=")
        .map(|(_, rest)| rest.split(';').next().unwrap());
    format!("{} {}", &head[9..12], error.unwrap_or_default()).trim().into()
}

/// Reads the head of a message, and nothing past it.
pub fn read_head(mut stream: impl Read) -> String {
    let mut head = Vec::new();
    let mut byte = [0];
    while !head.ends_with(b"\r\n\r\n") {
        stream
            .read_exact(&mut byte)
            .unwrap_or_else(|error| panic!("{error} after {}", head.escape_ascii()));
        head.push(byte[0]);
    }
    String::from_utf8(head).unwrap()
}

/// Reads to a clean end.
pub fn read_to_end(mut stream: impl Read) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// A node with one forward called `test`, for TCP and UDP, through each of `relays` in turn.
pub fn through(relays: &[String], target: impl std::fmt::Display) -> Node {
    let names: Vec<_> = relays.iter().map(|table| &table[7..table.find(']').unwrap()]).collect();
    let forward = format!(
        "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:0'\nprotocol = 'both'\nto = '{target}'\nthrough = {names:?}"
    );
    Node::running("entry", &format!("{forward}\n{}", relays.concat()))
}

/// Checks that the forward of `entry` leads to an echo, by TCP and by UDP.
pub fn echoes(entry: &Node) {
    let stream = connect(entry.address("test"));
    let socket = udp("127.0.0.1:0");
    assert_delivers(&stream, &stream, &random_bytes(1, 20_000));
    socket.send_to(&random_bytes(2, 1200), entry.address("test")).unwrap();
    assert!(datagram(&socket).0 == random_bytes(2, 1200));
}
