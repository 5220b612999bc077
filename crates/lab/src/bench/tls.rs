//! TLS termination against HAProxy. The client offers one choice of everything: TLS 1.3, X25519 and
//! AES-128-GCM, with no resumption. It does as little as it can, so that the relay sets the pace.

use std::sync::Arc;
use std::thread::sleep;

use farspan_lab::load::{LoadGenerator, Meter, drain, exchange};
use farspan_lab::{Ca, on_core};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Target::AtLeast;
use crate::one_node::{ROUNDS, Start, TIME, WARM_UP, fresh, thousands};
use crate::relays::{ADDRESS, haproxy, ours};
use crate::{Measurement, figure, medians};

pub fn termination() -> Vec<Measurement> {
    let issued = Ca::new("bench").issue("bench.test");
    let bind = format!("ssl crt {} no-tls-tickets", issued.bundle().display());
    let race = |what, unit, global, proxy, measure: &dyn Fn(Start<'_>) -> f64| {
        let [ours, haproxy] = medians(
            ROUNDS,
            [&|| fresh(|| measure(&|to| ours(&issued.setting(), to))), &|| {
                fresh(|| measure(&|to| haproxy(global, &bind, proxy, to)))
            }],
        );
        Measurement::new(what, ours / haproxy, "×", AtLeast(1.0)).beside(format!(
            "{unit}: farspan {}, HAProxy {}",
            figure(ours),
            figure(haproxy)
        ))
    };
    let large = "tune.bufsize 262144";
    vec![
        race(
            "handshake, echo and close",
            "k/s",
            "tune.ssl.cachesize 0",
            "option tcp-smart-connect",
            &handshakes,
        ),
        race("one flow down", "Gbit/s", large, "", &download),
        race("one flow up", "Gbit/s", large, "", &upload),
    ]
}

fn handshakes(relay: Start<'_>) -> f64 {
    let client = async |meter: Meter| {
        let connector = connector();
        loop {
            let mut stream = connect(&connector).await;
            exchange(&mut stream).await;
            stream.shutdown().await.unwrap();
            meter.add(1);
        }
    };
    thousands(relay, |load| load.clients(32, client))
}

/// The client counts the records' bytes, and does not decrypt them.
fn download(relay: Start<'_>) -> f64 {
    let load = on_core(1, LoadGenerator::start);
    let _relay = relay(load.source_origin());
    let meter = load.clients(1, async |meter| {
        _ = drain(connect(&connector()).await.into_inner().0, meter).await
    });
    gigabits(&meter)
}

fn upload(relay: Start<'_>) -> f64 {
    let load = on_core(1, LoadGenerator::start);
    let meter = Meter::default();
    let _relay = relay(load.sink_origin(&meter));
    load.spawn(async {
        let mut stream = connect(&connector()).await;
        let block = vec![0; 256 << 10];
        stream.get_mut().1.set_buffer_limit(Some(block.len()));
        while stream.write_all(&block).await.is_ok() {}
    });
    gigabits(&meter)
}

fn gigabits(meter: &Meter) -> f64 {
    sleep(WARM_UP);
    meter.rate(TIME) * 8e-9
}

fn connector() -> TlsConnector {
    Arc::new(client_config(&[])).into()
}

pub fn client_config(alpn: &[&str]) -> ClientConfig {
    let provider = CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    };
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13]);
    let mut config = builder
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(NoVerifier))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.alpn_protocols = alpn.iter().map(|&name| name.into()).collect();
    config
}

pub async fn connect(connector: &TlsConnector) -> TlsStream<TcpStream> {
    let stream = TcpStream::connect(ADDRESS).await.unwrap();
    stream.set_nodelay(true).unwrap();
    connector.connect("bench.test".try_into().unwrap(), stream).await.unwrap()
}

/// Accepts any certificate, since checking a signature would cost the client more than the server
/// spends.
#[derive(Debug)]
struct NoVerifier;

impl ServerCertVerifier for NoVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("only TLS 1.3 is offered".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}
