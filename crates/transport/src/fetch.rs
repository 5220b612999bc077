//! One HTTP request of the node's own, on a connection of its own. The caller limits the time.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::header::HOST;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Body;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// It speaks either https or plain http, and never the other.
#[derive(Clone)]
pub struct Fetcher(Option<TlsConnector>);

impl Fetcher {
    pub const PLAIN: Self = Self(None);

    /// Trusts the certificates in the file `ca`, or else the system's.
    pub fn secure(ca: Option<&Path>) -> Result<Self> {
        Ok(Self(Some(Arc::new(crate::tls::client_config(ca)?).into())))
    }

    /// The reply may have `most` bytes.
    pub async fn fetch(&self, request: Request<Bytes>, most: usize) -> Result<Response<Bytes>> {
        self.send(request.map(Full::new), most).await
    }

    pub(crate) async fn send<B>(
        &self,
        mut request: Request<B>,
        most: usize,
    ) -> Result<Response<Bytes>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        let url = request.uri().clone();
        let authority = url.authority().context("a URL has no host")?;
        *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
        request.headers_mut().insert(HOST, authority.as_str().parse()?);
        let host = authority.host().trim_matches(['[', ']']);
        let connect = |port| TcpStream::connect((host, authority.port_u16().unwrap_or(port)));
        match (&self.0, url.scheme_str()) {
            (Some(tls), Some("https")) => {
                exchange(
                    tls.connect(host.to_owned().try_into()?, connect(443).await?).await?,
                    request,
                    most,
                )
                .await
            }
            (None, Some("http")) => exchange(connect(80).await?, request, most).await,
            _ => bail!("{url} is not an {} URL", if self.0.is_some() { "https" } else { "http" }),
        }
    }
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
