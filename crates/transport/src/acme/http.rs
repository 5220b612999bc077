//! HTTPS for the ACME library: a connection for each request, with limits on time and size.
//! It keeps the latest reply, since the library does not say which other chains a CA offers.

use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::Request;
use hyper::header::{HOST, LINK};
use hyper_util::rt::TokioIo;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Client {
    tls: TlsConnector,
    last: Arc<Mutex<Reply>>,
}

#[derive(Clone, Default)]
pub(super) struct Reply {
    pub body: Bytes,
    /// RFC 8555 §7.4.2.
    pub alternates: Vec<String>,
}

impl Client {
    pub fn new(ca: Option<&Path>) -> Result<Self> {
        Ok(Self { tls: Arc::new(crate::tls::client_config(ca)?).into(), last: Arc::default() })
    }

    pub fn last_reply(&self) -> Reply {
        self.last.lock().clone()
    }

    async fn send(self, mut request: Request<BodyWrapper<Bytes>>) -> Result<BytesResponse> {
        let url = request.uri().clone();
        let authority = url.authority().context("a URL has no host")?;
        ensure!(url.scheme_str() == Some("https"), "{url} is not an https URL");
        *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
        request.headers_mut().insert(HOST, authority.as_str().parse()?);

        let host = authority.host().trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, authority.port_u16().unwrap_or(443))).await?;
        let stream = self.tls.connect(host.to_owned().try_into()?, stream).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let exchange = async move {
            let (parts, body) = sender.send_request(request).await?.into_parts();
            let body =
                Limited::new(body, MAX_REPLY).collect().await.map_err(|error| anyhow!(error))?;
            anyhow::Ok((parts, body.to_bytes()))
        };
        let (parts, body) = tokio::join!(exchange, connection).0?;

        let links = parts.headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
        let alternates = links.flat_map(|links| links.split('<')).filter_map(|link| {
            link.split_once('>')
                .filter(|(_, relation)| relation.contains("alternate"))
                .map(|(url, _)| url.into())
        });
        *self.last.lock() = Reply { body: body.clone(), alternates: alternates.collect() };
        Ok(BytesResponse { parts, body: Box::new(body) })
    }
}

impl HttpClient for Client {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let reply = timeout(REQUEST_TIMEOUT, self.clone().send(request));
        Box::pin(async {
            let reply = reply.await.map_err(|_| Error::Str("the CA does not answer"))?;
            reply.map_err(|error| Error::Other(error.into()))
        })
    }
}
