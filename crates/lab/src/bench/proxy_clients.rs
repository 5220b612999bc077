//! Clients of a proxy on [`ADDRESS`] that do as little as they can, so that it sets the pace.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use farspan_lab::load::Meter;
use farspan_wire::http3::{self, Side};
use farspan_wire::masque::{self, CONNECT_UDP, Extended, TEMPLATE};
use h2::{RecvStream, SendStream};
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
    let (mut stream, mut head) = (TcpStream::connect(ADDRESS).await.unwrap(), [0; 512]);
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
        let mut builder = h2::client::Builder::new();
        builder
            .initial_window_size(16 << 20)
            .initial_connection_window_size(64 << 20)
            .max_frame_size(64 << 10);
        let (requests, connection) = builder.handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Self(requests)
    }

    pub async fn echo(&self, origin: SocketAddr) {
        let (mut sender, mut receiver) = self.tunnel(origin).await;
        sender.send_data(Bytes::from_static(&[0; 64]), false).unwrap();
        let echo = receiver.data().await.unwrap().unwrap();
        receiver.flow_control().release_capacity(echo.len()).unwrap();
        sender.send_data(Bytes::new(), true).unwrap();
        while let Some(Ok(_)) = receiver.data().await {}
    }

    pub async fn drain(&self, origin: SocketAddr, meter: Meter) {
        let (_sender, mut receiver) = self.tunnel(origin).await;
        while let Some(Ok(data)) = receiver.data().await {
            meter.add(data.len());
            receiver.flow_control().release_capacity(data.len()).unwrap();
        }
    }

    async fn tunnel(&self, origin: SocketAddr) -> (SendStream<Bytes>, RecvStream) {
        let request = Request::connect(origin.to_string()).body(()).unwrap();
        let (response, sender) =
            self.0.clone().ready().await.unwrap().send_request(request, false).unwrap();
        let response = response.await.unwrap();
        assert!(response.status().is_success());
        (sender, response.into_body())
    }
}

/// Counts echoes of 1,200 bytes, with `window` under way on each of `tunnels`.
pub async fn echo_by_http3(origin: SocketAddr, tunnels: u64, window: usize, meter: Meter) {
    let (mut transport, tls) = (
        noq::TransportConfig::default(),
        QuicClientConfig::try_from(tls::client_config(&["h3"])).unwrap(),
    );
    transport.initial_mtu(1350);
    let mut config = noq::ClientConfig::new(Arc::new(tls));
    config.transport_config(transport.into());
    let endpoint = noq::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let connection = endpoint.connect_with(config, ADDRESS, "bench.test").unwrap().await.unwrap();
    let (mut control, mut streams) = (connection.open_uni().await.unwrap(), Vec::new());
    control.write_all(&http3::preface(Side::Client)).await.unwrap();
    for _ in 0..tunnels {
        let request = Request::connect(format!(
            "https://bench.test{}",
            masque::path(TEMPLATE, &origin.into())
        ))
        .header("capsule-protocol", "?1");
        let (mut sender, mut receiver) = connection.open_bi().await.unwrap();
        sender
            .write_all(&http3::encode_request(
                &request.extension(Extended(CONNECT_UDP.into())).body(()).unwrap(),
            ))
            .await
            .unwrap();
        receiver.read_exact(&mut [0]).await.unwrap();
        streams.push((sender, receiver));
    }
    loop {
        for stream in (0..tunnels).flat_map(|index| std::iter::repeat_n(4 * index, window)) {
            connection.send_datagram(http3::encode_datagram(stream, &[0; 1200]).into()).unwrap();
        }
        // Losses would narrow the windows for good, so they are refilled if nothing moves.
        let bounce = async {
            loop {
                connection.send_datagram(connection.read_datagram().await.unwrap()).unwrap();
                meter.add(1);
            }
        };
        let (mut bounce, mut seen) = (std::pin::pin!(bounce), u64::MAX);
        while std::mem::replace(&mut seen, meter.total()) != seen {
            let _ = timeout(Duration::from_millis(100), &mut bounce).await;
        }
    }
}
