//! A client of HTTP/2 that sends frames by hand, so that it can leave anything unread.

use std::io::{Read, Write};
use std::net::TcpStream;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_HEADERS: u8 = 4;
const END_STREAM_AND_HEADERS: u8 = 5;

/// Starts a connection in the clear, and lets the server send `window` bytes on each stream.
pub fn start(mut stream: &TcpStream, window: u32) {
    let initial_window_size = [&[0, 4][..], &window.to_be_bytes()].concat();
    let opening = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
        frame(SETTINGS, 0, 0, &initial_window_size),
        frame(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes()),
    ];
    stream.write_all(&opening.concat()).unwrap();
}

/// Asks for `path` on each of the first `count` streams.
pub fn get(mut stream: &TcpStream, path: &str, count: u32) -> std::io::Result<()> {
    // RFC 7541, appendix A: GET and http by their indices, then the authority and the path.
    let head = [b"\x82\x86\x01\x01a\x04", &[path.len() as u8][..], path.as_bytes()].concat();
    let request = |index| frame(HEADERS, END_STREAM_AND_HEADERS, 2 * index + 1, &head);
    stream.write_all(&(0..count).flat_map(request).collect::<Vec<_>>())
}

/// Opens a WebSocket to `host` on the first stream (RFC 8441).
pub fn open_websocket(mut stream: &TcpStream, host: &str) {
    let fields = [
        [":method", "CONNECT"],
        [":protocol", "websocket"],
        [":scheme", "http"],
        [":authority", host],
        [":path", "/socket"],
        ["sec-websocket-version", "13"],
    ];
    // RFC 7541, section 6.2.2: a literal field with a new name.
    let string = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let head = fields.map(|[name, value]| [vec![0], string(name), string(value)].concat());
    stream.write_all(&frame(HEADERS, END_HEADERS, 1, &head.concat())).unwrap();
}

/// Sends `data` on the first stream.
pub fn send(mut stream: &TcpStream, data: &[u8]) {
    stream.write_all(&frame(DATA, 0, 1, data)).unwrap();
}

/// Reads up to the next frame of `kind`, and returns its payload.
pub fn next(mut stream: &TcpStream, kind: u8) -> Vec<u8> {
    loop {
        let mut header = [0; 9];
        stream.read_exact(&mut header).unwrap();
        let mut payload =
            vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
        stream.read_exact(&mut payload).unwrap();
        if header[3] == kind {
            return payload;
        }
    }
}

fn frame(kind: u8, flags: u8, id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &id.to_be_bytes(), payload].concat()
}
