//! The node's own requests, such as those to a CA, to ClickHouse and to etcd. They are not flows,
//! so the caller limits their time.

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use farspan_flow::{Budget, Channel, End, Stream};
use farspan_model::{Authority, CaFile, CloseCode, CloseReason, Party};
use farspan_net::tls::{CertChain, TlsOriginator};
use farspan_net::{DialOptions, Dialer};
use http::header::HOST;
use http::{Request, Response};

use super::{Connection, SendOptions};
use crate::Body;

/// These requests do not count against `memory_limit`. This only sizes their buffers and windows.
const BUDGET: usize = 1 << 30;

/// A client that speaks either https or plain http, and never the other.
#[derive(Clone)]
pub struct NodeClient {
    tls: Option<TlsOriginator>,
    pub(super) budget: Budget,
}

impl NodeClient {
    pub fn http() -> Self {
        Self { tls: None, budget: Budget::new(BUDGET) }
    }

    /// Trusts the certificates in the file `ca`, or else the system's, and presents `identity`.
    pub fn https(ca: Option<&CaFile>, identity: Option<CertChain>) -> Result<Self> {
        let tls = TlsOriginator::new(ca, &[])?.with_identity(identity);
        Ok(Self { tls: Some(tls), ..Self::http() })
    }

    /// Sends `request`, which has a full URL, on a connection of its own. This fails if the
    /// response's body has more than `limit` bytes.
    pub async fn fetch(&self, request: Request<Bytes>, limit: usize) -> Result<Response<Bytes>> {
        let url = request.uri().clone();
        let (scheme, default_port) = if self.is_https() { ("https", 443) } else { ("http", 80) };
        let host = url.authority().context("a URL has no host")?;
        if url.scheme_str() != Some(scheme) {
            bail!("{url} is not an {scheme} URL");
        }
        let mut request = request.map(Body::Bytes);
        *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
        request.headers_mut().insert(HOST, host.as_str().parse()?);
        let server = format!("{}:{}", host.host(), host.port_u16().unwrap_or(default_port));
        let connection = Connection::Http1(self.connect(&server.parse()?, false).await?);
        let response = connection.send(&mut request, &SendOptions::new(&self.budget)).await;
        let (head, body) = response.map_err(|error| describe(error.close_reason))?.into_parts();
        let finished = CloseCode::Finished.by(Party::Node);
        let body = body.into_body(move |connection| connection.close(&finished));
        Ok(Response::from_parts(head, body.collect(limit, &self.budget).await.map_err(describe)?))
    }

    pub(super) fn is_https(&self) -> bool {
        self.tls.is_some()
    }

    /// Dials with a new resolver, so that each connection sees the system's current DNS settings.
    pub(super) async fn connect(&self, server: &Authority, is_http2: bool) -> Result<Stream> {
        let (socket, _) = Dialer::default()
            .tcp(server, DialOptions::default())
            .await
            .map_err(|error| anyhow!("{error}"))?;
        farspan_sys::tcp::disable_reset_on_close(socket.raw())?;
        let stream = End::Socket(socket);
        let Some(tls) = &self.tls else { return Ok(stream) };
        let tls = if is_http2 { &tls.for_http2() } else { tls };
        Ok(tls.connect(stream, &server.host, &self.budget).await.map_err(describe)?.stream)
    }
}

/// Keeps only the detail of a close reason, because its code and party are terms of flows.
pub(super) fn describe(close_reason: CloseReason) -> anyhow::Error {
    match &close_reason.detail {
        Some(detail) => anyhow!("{detail}"),
        None => anyhow!("{close_reason}"),
    }
}
