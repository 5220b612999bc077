//! A TLS client for the tests that must choose each step themselves.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::*;

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A connection whose server has proved to be `name`, by the CA in the file `ca`.
pub fn tls_connect(to: SocketAddr, name: &str, ca: &Path) -> io::Result<TlsStream> {
    let mut stream = StreamOwned::new(client(name, roots(ca), long_offer()), connect(to));
    stream.conn.complete_io(&mut stream.sock).map(|_| stream)
}

/// The certificate that the server showed.
pub fn peer_certificate(stream: &TlsStream) -> CertificateDer<'static> {
    stream.conn.peer_certificates().unwrap()[0].clone()
}

/// A ClientHello of some 2 KB for `name`, cut into records of `size` bytes.
pub fn client_hello(name: &str, size: usize) -> Vec<u8> {
    let mut whole = Vec::new();
    client(name, RootCertStore::empty(), long_offer()).write_tls(&mut whole).unwrap();
    let record =
        |piece: &[u8]| [&[22, 3, 1], &(piece.len() as u16).to_be_bytes()[..], piece].concat();
    whole[5..].chunks(size).flat_map(record).collect()
}

/// A connection that offers only `protocol` by ALPN. Its handshake happens on first use.
pub fn tls_with_alpn(to: SocketAddr, name: &str, ca: &Path, protocol: &str) -> TlsStream {
    StreamOwned::new(client(name, roots(ca), vec![protocol.into()]), connect(to))
}

fn roots(ca: &Path) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(ca).unwrap().flatten());
    roots
}

fn long_offer() -> Vec<Vec<u8>> {
    vec![vec![b'x'; 250]; 3]
}

/// Connects again and again as one client, which offers the session tickets that it has been given.
pub fn resuming_client(name: &'static str, ca: &Path) -> impl Fn(SocketAddr) -> TlsStream + use<> {
    let config = client_config(roots(ca), Vec::new());
    move |to| {
        let connection = ClientConnection::new(config.clone(), name.try_into().unwrap()).unwrap();
        StreamOwned::new(connection, connect(to))
    }
}

fn client(name: &str, roots: RootCertStore, alpn: Vec<Vec<u8>>) -> ClientConnection {
    ClientConnection::new(client_config(roots, alpn), name.to_owned().try_into().unwrap()).unwrap()
}

fn client_config(roots: RootCertStore, alpn: Vec<Vec<u8>>) -> Arc<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = alpn;
    config.into()
}
