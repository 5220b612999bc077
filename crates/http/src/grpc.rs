//! The client's side of gRPC, for the node's own calls. The caller limits the time.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use farspan_model::{Authority, CaFile, printable};
use farspan_net::tls::{CertChain, client_config};
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Request};
use percent_encoding::percent_decode;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

use crate::fetch::{connect, connect_tls};
use crate::proto::grpc::{GrpcDecoder, frame};

/// A large reply then takes a round trip or two.
const WINDOW: u32 = 4 << 20;

#[derive(Clone)]
pub struct GrpcTls(TlsConnector);

/// Dropping it ends its calls.
pub struct GrpcConnection {
    /// What goes with each call.
    pub metadata: HeaderMap,
    origin: String,
    sender: SendRequest<Bytes>,
    _driver: JoinSet<()>,
}

pub struct GrpcCall {
    messages: GrpcDecoder,
    body: RecvStream,
    _sender: SendStream<Bytes>,
}

/// The server's own refusal of a call.
#[derive(Debug)]
pub struct GrpcStatus {
    pub code: u8,
    message: String,
}

impl GrpcTls {
    /// Trusts the certificates in the file `ca`, or else the system's, and shows `identity`.
    pub fn new(ca: Option<&CaFile>, identity: Option<CertChain>) -> Result<Self> {
        let mut config = client_config(ca)?;
        config.alpn_protocols = vec![b"h2".into()];
        if let Some(identity) = identity {
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity.key));
        }
        Ok(Self(Arc::new(config).into()))
    }
}

impl GrpcConnection {
    pub async fn connect(server: &Authority, tls: Option<&GrpcTls>) -> Result<Self> {
        match tls {
            Some(GrpcTls(tls)) => {
                Self::handshake(connect_tls(tls, server).await?, format!("https://{server}")).await
            }
            None => Self::handshake(connect(server).await?, format!("http://{server}")).await,
        }
    }

    /// Sends `request` to `method`. Unless it `is_last`, the server waits for more.
    pub async fn call(&self, method: &str, request: &[u8], is_last: bool) -> Result<GrpcCall> {
        let mut head = Request::post(format!("{}/{method}", self.origin))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(())?;
        head.headers_mut().extend(self.metadata.clone());
        let (response, mut sender) =
            self.sender.clone().ready().await?.send_request(head, false)?;
        // A server may refuse before it has read this, and its reason is the better one.
        let _ = sender.send_data(frame(request), is_last);
        let (head, body) = response.await?.into_parts();
        ensure!(
            head.status.is_success(),
            "it answers {}, and not as a gRPC server does",
            head.status
        );
        check_status(&head.headers)?;
        Ok(GrpcCall { messages: GrpcDecoder::default(), body, _sender: sender })
    }

    async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        origin: String,
    ) -> Result<Self> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .handshake(stream)
            .await?;
        let mut driver = JoinSet::new();
        driver.spawn(async move { _ = connection.await });
        Ok(Self { metadata: HeaderMap::new(), origin, sender, _driver: driver })
    }
}

impl GrpcCall {
    /// The next message. The end of the call is an error.
    pub async fn next(&mut self) -> Result<Bytes> {
        loop {
            if let Some(message) = self.messages.pop().context("its reply is not gRPC")? {
                return Ok(message);
            }
            let Some(bytes) = self.body.data().await.transpose()? else {
                check_status(&self.body.trailers().await?.unwrap_or_default())?;
                bail!("it has ended the call");
            };
            self.body.flow_control().release_capacity(bytes.len())?;
            self.messages.push(&bytes);
        }
    }
}

impl std::fmt::Display for GrpcStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for GrpcStatus {}

fn check_status(fields: &HeaderMap) -> Result<(), GrpcStatus> {
    let code = fields
        .get("grpc-status")
        .map_or(0, |code| code.to_str().ok().and_then(|it| it.parse().ok()).unwrap_or(u8::MAX));
    let message = fields.get("grpc-message").map_or(&b"it has refused"[..], HeaderValue::as_bytes);
    if code == 0 {
        Ok(())
    } else {
        Err(GrpcStatus { code, message: printable(&percent_decode(message).decode_utf8_lossy()) })
    }
}
