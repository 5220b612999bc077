//! One HTTP request of the node's own, on a connection of its own. The caller limits the time.

use std::error::Error;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use farspan_model::{Authority, CaFile};
use farspan_net::{DialOptions, Dialer};
use http::header::HOST;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Body;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// It speaks either https or plain http, and never the other.
#[derive(Clone)]
pub struct FetchClient(Option<TlsConnector>);

impl FetchClient {
    pub const PLAIN: Self = Self(None);

    /// Trusts the certificates in the file `ca`, or else the system's.
    pub fn https(ca: Option<&CaFile>) -> Result<Self> {
        Ok(Self(Some(Arc::new(farspan_net::tls::client_config(ca)?).into())))
    }

    /// The reply may have `most` bytes.
    pub async fn fetch(&self, request: Request<Bytes>, most: usize) -> Result<Response<Bytes>> {
        self.send(request.map(Full::new), most).await
    }

    pub async fn send<B>(&self, mut request: Request<B>, most: usize) -> Result<Response<Bytes>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        let url = request.uri().clone();
        let authority = url.authority().context("a URL has no host")?;
        *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
        request.headers_mut().insert(HOST, authority.as_str().parse()?);
        let target =
            |port| format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(port)).parse();
        match (&self.0, url.scheme_str()) {
            (Some(tls), Some("https")) => {
                exchange(connect_tls(tls, &target(443)?).await?, request, most).await
            }
            (None, Some("http")) => exchange(connect(&target(80)?).await?, request, most).await,
            _ => bail!("{url} is not an {} URL", if self.0.is_some() { "https" } else { "http" }),
        }
    }
}

/// The resolver is a new one, so it reads the system's files as they are now.
pub async fn connect(target: &Authority) -> Result<TcpStream> {
    let (socket, _) = Dialer::default()
        .tcp(target, DialOptions::default())
        .await
        .map_err(|close_reason| anyhow!("{close_reason}"))?;
    farspan_sys::tcp::disable_reset_on_close(socket.raw())?;
    Ok(TcpStream::from_std(socket.raw().try_clone()?.into())?)
}

pub async fn connect_tls(tls: &TlsConnector, target: &Authority) -> Result<TlsStream<TcpStream>> {
    let handshake =
        tls.connect(farspan_net::tls::server_name(&target.host)?, connect(target).await?);
    handshake
        .await
        .map_err(|error| anyhow!("TLS failed: {}", farspan_net::tls::describe_io(&error)))
}

async fn exchange<B>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<B>,
    most: usize,
) -> Result<Response<Bytes>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let (parts, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, most).collect().await.map_err(|error| anyhow!(error))?;
        Ok(Response::from_parts(parts, body.to_bytes()))
    };
    tokio::join!(exchange, connection).0
}
