//! A site called `shop`, and HTTP clients for it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::*;

pub const TO_APP: &str = "routes = [{ to = '127.0.0.1:8001' }]";

pub struct Site {
    pub node: Node,
    pub address: SocketAddr,
}

#[derive(Debug)]
pub struct Response {
    pub head: String,
    pub body: Vec<u8>,
}

impl Site {
    pub fn plain(keys: &str) -> Self {
        Self::start(Node::new("ams", &site_table(keys)))
    }

    /// Starts a site with TLS, whose CA is in the file `site.ca`.
    pub fn secure(keys: &str) -> Self {
        Self::plain(&format!("{}\n{keys}", Ca::new("site").issue("127.0.0.1").setting()))
    }

    pub fn start(mut node: Node) -> Self {
        node.start();
        Self { address: node.address("shop"), node }
    }

    /// `fields` are whole lines.
    pub fn ask(&self, method_and_target: &str, fields: &str) -> Response {
        let host = if fields.contains("Host: ") { "" } else { "Host: shop.test\r\n" };
        self.send(&format!("{method_and_target} HTTP/1.1\r\n{host}{fields}\r\n"))
    }

    pub fn get(&self, target: &str) -> Response {
        self.ask(&format!("GET {target}"), "")
    }

    pub fn send(&self, request: &str) -> Response {
        round_trip(&connect(self.address), request)
    }

    /// What curl prints for `path` on a secure site.
    pub fn curl(&self, flags: &str, path: &str) -> String {
        run(tool("curl8")
            .args(["-qsS", "--cacert", "site.ca"])
            .args(flags.split_whitespace())
            .arg(format!("https://{}{path}", self.address)))
        .success()
    }

    /// The status, a line break and the body.
    pub fn by_http3(&self, flags: &str, path: &str) -> String {
        run(&mut masque(
            format!("get -ca site.ca -proxy {0} -url https://{0}{path} {flags}", self.address)
                .trim_end(),
        ))
        .success()
    }
}

impl Response {
    /// Reads a response that has a Content-Length or no body.
    pub fn read(mut stream: impl Read, has_body: bool) -> Self {
        let mut response = Self { head: read_head(&mut stream), body: Vec::new() };
        response.body.resize(
            response
                .field("Content-Length")
                .filter(|_| has_body)
                .map_or(0, |length| length.parse().unwrap()),
            0,
        );
        stream.read_exact(&mut response.body).unwrap();
        response
    }

    pub fn status(&self) -> u16 {
        self.head[9..12].parse().unwrap()
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// The request as the application received it, which it echoes as JSON.
    #[track_caller]
    pub fn echoed(&self) -> Value {
        assert_eq!(self.status(), 200, "{}", self.head);
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub fn site_table(keys: &str) -> String {
    format!("threads = 1\n[[site]]\nname = 'shop'\nlisten = '127.0.0.1:0'\n{keys}")
}

pub fn round_trip(mut stream: &TcpStream, request: &str) -> Response {
    stream.write_all(request.as_bytes()).unwrap();
    Response::read(stream, !request.starts_with("HEAD"))
}

/// Serves the current folder on ports 80 and 443, and takes uploads.
pub fn website(ca: &Ca) -> Process {
    let issued = ca.issue("localhost");
    let folder = std::env::current_dir().unwrap();
    let tls = format!(
        "listen 443 ssl; ssl_certificate {:?}; ssl_certificate_key {:?};",
        issued.cert, issued.key
    );
    peers::nginx_http(
        80,
        &format!(
            "listen 80; {tls} root {folder:?}; dav_methods PUT; client_max_body_size 0; types {{ text/html html; }}"
        ),
    )
}

/// Checks that `size` bytes go up and come down through a site whose memory stays constant.
pub fn assert_streams(size: u64) {
    let _app = app(8001, None);
    let site = Site::plain(TO_APP);
    std::fs::File::create("large").unwrap().set_len(size).unwrap();
    let curl = |flags: &[&str], path: &str| {
        run(tool("curl8").arg("-qfsS").args(flags).arg(format!("http://{}{path}", site.address)))
            .success()
    };
    let before = site.node.worker().peak_memory();
    assert_eq!(curl(&["-T", "large"], "/count"), size.to_string());
    assert_eq!(
        curl(
            &["--http2-prior-knowledge", "-o/dev/null", "-w%{size_download}"],
            &format!("/zeros?{size}")
        ),
        size.to_string()
    );
    assert!(site.node.worker().peak_memory() - before < 32 << 20);
}
