//! Clients of a proxy on [`ADDRESS`] that do as little as they can, so that it sets the pace.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use farspan_http::proto::h3::Side;
use farspan_http::proto::masque::{ExtendedConnect, MasqueKind, UDP_TEMPLATE};
use farspan_http::proto::{h3, masque};
use farspan_lab::load::Meter;
use http::Request;
use noq::crypto::rustls::QuicClientConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::relays::ADDRESS;
use crate::tls;

#[derive(Clone)]
pub struct Http2(h2::client::SendRequest<Bytes>);

pub async fn tunnel_by_http1(origin: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(ADDRESS).await.unwrap();
    let mut head = [0; 512];
    stream
        .write_all(format!("CONNECT {origin} HTTP/1.1\r\nHost: {origin}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let length = stream.read(&mut head).await.unwrap();
    assert!(head[..length].starts_with(b"HTTP/1.1 200"));
    stream
}

impl Http2 {
    pub async fn connect() -> Self {
        let stream = tls::connect(&Arc::new(tls::client_config(&["h2"])).into()).await;

        let (requests, connection) = h2::client::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Self(requests)
    }

    pub async fn echo(&self, origin: SocketAddr) {
        let request = Request::connect(origin.to_string()).body(()).unwrap();
        let (response, mut sender) =
            self.0.clone().ready().await.unwrap().send_request(request, false).unwrap();
        let response = response.await.unwrap();
        assert!(response.status().is_success());
        let mut receiver = response.into_body();
        sender.send_data(Bytes::from_static(&[0; 64]), false).unwrap();
        let echo = receiver.data().await.unwrap().unwrap();
        receiver.flow_control().release_capacity(echo.len()).unwrap();
        while let Some(Ok(_)) = receiver.data().await {}
        let _ = sender.send_data(Bytes::new(), true);
    }
}

/// Opens a tunnel with the largest windows, and counts the bytes of its TLS records without
/// decrypting them.
pub async fn download_by_http2(origin: SocketAddr, meter: Meter) {
    let frame = |kind: u8, flags: u8, stream: u8, body: &[u8]| {
        [&[0, 0, body.len() as u8, kind, flags, 0, 0, 0, stream], body].concat()
    };
    let mut stream = tls::connect(&Arc::new(tls::client_config(&["h2"])).into()).await;
    let origin = origin.to_string();
    let request = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
        // INITIAL_WINDOW_SIZE and MAX_FRAME_SIZE, then WINDOW_UPDATE and HEADERS.
        frame(4, 0, 0, &[0, 4, 0x7f, 0xff, 0xff, 0xff, 0, 5, 0, 0, 0xff, 0xf7]),
        frame(8, 0, 0, &[0x7f, 0xff, 0, 0]),
        frame(
            1,
            4,
            1,
            &[b"\x02\x07CONNECT\x01", &[origin.len() as u8][..], origin.as_bytes()].concat(),
        ),
    ];
    stream.write_all(&request.concat()).await.unwrap();
    let _ = farspan_lab::load::drain(stream.into_inner().0, meter).await;
}

/// Counts echoes of 1,200 bytes, with `window` under way on each of `tunnels`.
pub async fn echo_by_http3(origin: SocketAddr, tunnels: u64, window: usize, meter: Meter) {
    let mut transport = noq::TransportConfig::default();
    let tls = QuicClientConfig::try_from(tls::client_config(&["h3"])).unwrap();
    transport.initial_mtu(1350);
    let mut config = noq::ClientConfig::new(Arc::new(tls));
    config.transport_config(transport.into());
    let endpoint = noq::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let connection = endpoint.connect_with(config, ADDRESS, "bench.test").unwrap().await.unwrap();
    let mut control = connection.open_uni().await.unwrap();
    let mut streams = Vec::new();
    control.write_all(&h3::preface(Side::Client)).await.unwrap();
    for _ in 0..tunnels {
        let request = Request::connect(format!(
            "https://bench.test{}",
            masque::udp_path(UDP_TEMPLATE, &origin.into())
        ))
        .header("capsule-protocol", "?1");
        let (mut sender, mut receiver) = connection.open_bi().await.unwrap();
        sender
            .write_all(&h3::encode_request(
                &request.extension(ExtendedConnect::from(MasqueKind::Udp)).body(()).unwrap(),
            ))
            .await
            .unwrap();
        receiver.read_exact(&mut [0]).await.unwrap();
        streams.push((sender, receiver));
    }
    loop {
        for stream in (0..tunnels).flat_map(|index| std::iter::repeat_n(4 * index, window)) {
            let mut datagram = Vec::with_capacity(1209);
            h3::encode_datagram(stream, &[0; 1200], &mut datagram);
            connection.send_datagram(datagram.into()).unwrap();
        }
        // Losses would narrow the windows for good, so they are refilled if nothing moves.
        let bounce = async {
            loop {
                connection.send_datagram(connection.read_datagram().await.unwrap()).unwrap();
                meter.add(1);
            }
        };
        let mut bounce = std::pin::pin!(bounce);
        let mut seen = u64::MAX;
        while std::mem::replace(&mut seen, meter.total()) != seen {
            let _ = timeout(Duration::from_millis(100), &mut bounce).await;
        }
    }
}
