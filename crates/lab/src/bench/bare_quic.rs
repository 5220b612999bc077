//! The baseline of the loopback row: one `noq` stream that is discarded, with a core for each end.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use farspan_lab::load::{LoadGenerator, Meter};
use farspan_lab::on_core;
use farspan_sys::listen::ListenOptions;
use noq::rustls::RootCertStore;
use noq::rustls::pki_types::PrivatePkcs8KeyDer;
use noq::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TokioRuntime,
    TransportConfig,
};

/// `noq` hands the kernel ten packets at once, and they must fit in 64 KiB.
const LARGEST_PACKET: u16 = 6500;

/// Measures the stream's rate, in Mbit/s.
pub fn rate(mtu: u16, time: Duration) -> f64 {
    let issued = rcgen::generate_simple_self_signed(["bench".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(issued.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(issued.cert.der().clone()).unwrap();
    let mut server = ServerConfig::with_single_cert(vec![issued.cert.into()], key.into()).unwrap();
    let mut client = ClientConfig::with_root_certificates(roots.into()).unwrap();
    let mut transport = TransportConfig::default();
    transport.stream_receive_window((4u32 << 20).into());
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound((mtu - 48).min(LARGEST_PACKET));
    transport.mtu_discovery_config(Some(discovery));
    let transport = Arc::new(transport);
    server.transport_config(transport.clone());
    client.transport_config(transport);

    let [sender, receiver] = [0, 1].map(|core| on_core(core, LoadGenerator::start));
    let listener = receiver.run(async { endpoint(Some(server)) });
    let address = listener.local_addr().unwrap();
    let meter = Meter::default();
    let counted = meter.clone();
    receiver.spawn(async move {
        let connection = listener.accept().await.unwrap().await.unwrap();
        let mut stream = connection.accept_uni().await.unwrap().into_unordered();
        while let Ok(Some(chunk)) = stream.read_chunk(usize::MAX).await {
            counted.add(chunk.bytes.len());
        }
    });
    sender.spawn(async move {
        let connecting = endpoint(None).connect_with(client, address, "bench").unwrap();
        let mut stream = connecting.await.unwrap().open_uni().await.unwrap();
        let block = Bytes::from(vec![0; 256 << 10]);
        while stream.write_chunk(block.clone()).await.is_ok() {}
    });
    meter.rate(time) * 8e-6
}

/// An endpoint with socket buffers as large as a trunk's.
fn endpoint(server: Option<ServerConfig>) -> Endpoint {
    let socket = farspan_sys::listen::udp((Ipv4Addr::LOCALHOST, 0).into(), ListenOptions::ONE)
        .unwrap()
        .remove(0);
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(9000).unwrap();
    Endpoint::new(config, server, socket.into(), Arc::new(TokioRuntime)).unwrap()
}
