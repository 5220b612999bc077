//! A client of PostgreSQL that sends exactly the messages that it is told to, and shows each reply
//! as a line.

use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

use crate::TIMEOUT;
use crate::postgres::PASSWORD;

pub struct Frontend {
    pub stream: BufReader<TcpStream>,
    /// The replies to its startup packet.
    pub greeting: Vec<String>,
    /// The body of its BackendKeyData.
    pub key: Vec<u8>,
    /// The process IDs of the notifications that it has had.
    pub notifiers: Vec<u32>,
}

impl Frontend {
    /// Logs in as `app` to the database `app`. `parameters` add to the startup parameters or
    /// replace them. `password` and `minor` set the password and the protocol's minor version.
    pub fn connect(address: SocketAddr, parameters: &[(&str, &str)]) -> Self {
        Self::connect_slowly(address, parameters, || ())
    }

    /// As [`Self::connect`], but runs `meanwhile` when the server has asked for the password.
    pub fn connect_slowly(
        address: SocketAddr,
        parameters: &[(&str, &str)],
        meanwhile: impl Fn(),
    ) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(Some(TIMEOUT))).unwrap();
        let mut own = Self {
            stream: BufReader::with_capacity(1024, stream),
            greeting: Vec::new(),
            key: Vec::new(),
            notifiers: Vec::new(),
        };
        let given = |name| parameters.iter().find(|pair| pair.0 == name).map(|pair| pair.1);
        let pairs = [("user", "app"), ("database", "app")]
            .iter()
            .chain(parameters)
            .filter(|pair| !["password", "minor"].contains(&pair.0));
        let pairs: String = pairs.map(|(name, value)| format!("{name}\0{value}\0")).collect();
        own.send(&[&message(
            0,
            &[
                &[0, 3, 0, given("minor").map_or(0, |minor| minor.parse().unwrap())],
                pairs.as_bytes(),
                &[0],
            ],
        )[1..]]);
        let mut scram = ScramSha256::new(
            given("password").unwrap_or(PASSWORD).as_bytes(),
            ChannelBinding::unsupported(),
        );
        while let Some((tag, body)) = own.receive() {
            if tag == b'R' && own.greeting.is_empty() {
                meanwhile();
            }
            match (tag, &body[..]) {
                (b'R', [0, 0, 0, 10, ..]) => own.send(&[message(
                    b'p',
                    &[
                        b"SCRAM-SHA-256\0",
                        &(scram.message().len() as u32).to_be_bytes(),
                        scram.message(),
                    ],
                )]),
                (b'R', [0, 0, 0, 11, data @ ..]) => scram
                    .update(data)
                    .map(|()| own.send(&[message(b'p', &[scram.message()])]))
                    .unwrap(),
                (b'R', [0, 0, 0, 12, data @ ..]) => scram.finish(data).unwrap(),
                (b'K', _) => own.key = body.clone(),
                _ => {}
            }
            own.greeting.push(show(tag, &body));
            if tag == b'Z' {
                break;
            }
        }
        own
    }

    pub fn send(&mut self, messages: &[impl AsRef<[u8]>]) {
        self.stream
            .get_mut()
            .write_all(&messages.iter().map(AsRef::as_ref).collect::<Vec<_>>().concat())
            .unwrap();
    }

    /// The replies up to the first whose type is among `last`, or up to the end of the connection.
    pub fn read_until(&mut self, last: &str) -> Vec<String> {
        let mut all = Vec::new();
        while let Some((tag, body)) = self.receive() {
            all.push(show(tag, &body));
            if tag == b'A' {
                self.notifiers.push(u32::from_be_bytes(body[..4].try_into().unwrap()));
            }
            if last.as_bytes().contains(&tag) {
                break;
            }
        }
        all
    }

    pub fn ask(&mut self, messages: &[Vec<u8>]) -> Vec<String> {
        self.send(messages);
        self.read_until("Z")
    }

    /// The rows of a simple query, or its error, joined by semicolons.
    pub fn value(&mut self, sql: &str) -> String {
        Self::values(&self.ask(&[query(sql)]))
    }

    /// The rows or the error in `lines`, as [`Self::value`] returns them.
    pub fn values(lines: &[String]) -> String {
        let values = lines
            .iter()
            .filter_map(|line| line.strip_prefix("D ").or(line.starts_with("E ").then_some(line)));
        values.collect::<Vec<_>>().join(";")
    }

    /// Returns once the server has taken the request.
    pub fn cancel(address: SocketAddr, key: &[u8]) {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&message(0, &[&80_877_102u32.to_be_bytes(), key])[1..]).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }

    fn receive(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        match self.stream.read_exact(&mut header) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                panic!("no reply has come")
            }
            outcome => outcome.ok()?,
        }
        let mut body = vec![0; u32::from_be_bytes(header[1..].try_into().unwrap()) as usize - 4];
        self.stream.read_exact(&mut body).ok().map(|()| (header[0], body))
    }
}

pub fn message(tag: u8, pieces: &[&[u8]]) -> Vec<u8> {
    let body = pieces.concat();
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat()
}

pub fn query(sql: &str) -> Vec<u8> {
    message(b'Q', &[sql.as_bytes(), &[0]])
}

pub fn parse(name: &str, sql: &str) -> Vec<u8> {
    message(b'P', &[name.as_bytes(), &[0], sql.as_bytes(), &[0; 3]])
}

/// Binds the statement `name` to the unnamed portal, with `values` as text.
pub fn bind(name: &str, values: &[&str]) -> Vec<u8> {
    let sized = |value: &&str| [&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat();
    let all = values.iter().map(sized).collect::<Vec<_>>().concat();
    message(
        b'B',
        &[&[0], name.as_bytes(), &[0; 3], &(values.len() as u16).to_be_bytes(), &all, &[0; 2]],
    )
}

pub fn describe(name: &str) -> Vec<u8> {
    message(b'D', &[b"S", name.as_bytes(), &[0]])
}

pub fn close(name: &str) -> Vec<u8> {
    message(b'C', &[b"S", name.as_bytes(), &[0]])
}

pub fn execute() -> Vec<u8> {
    message(b'E', &[&[0; 5]])
}

pub fn sync() -> Vec<u8> {
    message(b'S', &[])
}

pub fn flush() -> Vec<u8> {
    message(b'H', &[])
}

/// Formats a message as one line, without the fields that differ between two databases.
fn show(tag: u8, body: &[u8]) -> String {
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes)
            .trim_end_matches('\0')
            .split('\0')
            .collect::<Vec<_>>()
            .join(" ")
    };
    let field = |kind| {
        body.split(|&byte| byte == 0)
            .find_map(|field| field.strip_prefix(&[kind]))
            .map_or(String::new(), text)
    };
    let mut rest = body.get(2..).unwrap_or_default();
    let mut items = Vec::new();
    while matches!(tag, b'D' | b'T') && !rest.is_empty() {
        items.push(match tag {
            b'D' => {
                let length = i32::from_be_bytes(rest.split_off(..4).unwrap().try_into().unwrap());
                usize::try_from(length)
                    .map_or("NULL".into(), |length| text(rest.split_off(..length).unwrap()))
            }
            _ => {
                let column = rest
                    .split_off(..rest.iter().position(|&byte| byte == 0).unwrap() + 19)
                    .unwrap();
                let (name, facts) = column.split_at(column.len() - 18);
                format!("{}:{}", text(name), u32::from_be_bytes(facts[6..10].try_into().unwrap()))
            }
        });
    }
    let detail = match tag {
        b'D' | b'T' => items.join(","),
        b'E' | b'N' => format!("{} {}", field(b'V'), field(b'C')),
        b'A' => text(&body[4..]),
        b'R' => body[3].to_string(),
        b'K' => body.len().to_string(),
        b't' | b'v' | b'G' | b'H' => format!("{body:?}"),
        _ => text(body),
    };
    format!("{} {detail}", tag as char).trim_end().into()
}
