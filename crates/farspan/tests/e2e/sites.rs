//! A site called `shop`, and ways to ask it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use farspan_lab::peers::masque;
use farspan_lab::{Ca, Node, run, tool};
use serde_json::Value;

use crate::proxies::head;
use crate::traffic::connect;

pub const TO_APP: &str = "routes = [{ to = '127.0.0.1:8001' }]";

pub struct Site {
    pub node: Node,
    pub address: SocketAddr,
}

#[derive(Debug)]
pub struct Answer {
    pub head: String,
    pub body: Vec<u8>,
}

impl Site {
    pub fn plain(keys: &str) -> Self {
        Self::start(Node::new("ams", &table(keys)))
    }

    /// Its CA is in `site.ca`.
    pub fn secure(keys: &str) -> Self {
        Self::plain(&format!("{}\n{keys}", Ca::found("site").issue("127.0.0.1").setting()))
    }

    pub fn start(mut node: Node) -> Self {
        node.start();
        Self { address: node.address("shop"), node }
    }

    /// `fields` are whole lines.
    pub fn ask(&self, method_and_target: &str, fields: &str) -> Answer {
        let host = if fields.contains("Host: ") { "" } else { "Host: shop.test\r\n" };
        self.send(&format!("{method_and_target} HTTP/1.1\r\n{host}{fields}\r\n"))
    }

    pub fn get(&self, target: &str) -> Answer {
        self.ask(&format!("GET {target}"), "")
    }

    pub fn send(&self, request: &str) -> Answer {
        converse(&connect(self.address), request)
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

impl Answer {
    /// It has a length, or no body.
    pub fn read(mut stream: impl Read, has_body: bool) -> Self {
        let mut answer = Self { head: head(&mut stream), body: Vec::new() };
        answer.body.resize(
            answer.field("Content-Length").filter(|_| has_body).map_or(0, |it| it.parse().unwrap()),
            0,
        );
        stream.read_exact(&mut answer.body).unwrap();
        answer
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

    /// What the application has seen.
    #[track_caller]
    pub fn seen(&self) -> Value {
        assert_eq!(self.status(), 200, "{}", self.head);
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub fn table(keys: &str) -> String {
    format!("threads = 1\n[[site]]\nname = 'shop'\nlisten = '127.0.0.1:0'\n{keys}")
}

pub fn converse(mut stream: &TcpStream, request: &str) -> Answer {
    stream.write_all(request.as_bytes()).unwrap();
    Answer::read(stream, !request.starts_with("HEAD"))
}
