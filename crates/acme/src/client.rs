//! HTTPS for the ACME library: a connection for each request, with limits on time and size.
//!
//! The client keeps the latest response, because the library reports neither the alternate chains
//! that a CA offers nor the `Retry-After` of a refusal.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytes::Bytes;
use farspan_http::client::NodeClient;
use farspan_model::CaFile;
use http::Request;
use http::header::LINK;
use http_body_util::BodyExt;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use parking_lot::Mutex;
use tokio::time::timeout;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct AcmeHttpClient {
    http: NodeClient,
    last: Arc<Mutex<AcmeResponse>>,
}

#[derive(Clone, Default)]
pub(super) struct AcmeResponse {
    pub body: Bytes,
    /// The URLs of the other certificate chains (RFC 8555 §7.4.2).
    pub alternates: Vec<String>,
    pub is_success: bool,
    pub retry_after: Option<Duration>,
}

impl AcmeHttpClient {
    pub fn new(ca: Option<&CaFile>) -> Result<Self> {
        Ok(Self { http: NodeClient::https(ca, None)?, last: Arc::default() })
    }

    pub fn last_response(&self) -> AcmeResponse {
        self.last.lock().clone()
    }

    async fn send(self, request: Request<BodyWrapper<Bytes>>) -> Result<BytesResponse> {
        *self.last.lock() = AcmeResponse::default();
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let (parts, body) = self.http.fetch(request, MAX_RESPONSE).await?.into_parts();
        let links = parts.headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
        let alternates = links.flat_map(|links| links.split('<')).filter_map(|link| {
            link.split_once('>')
                .filter(|(_, relation)| relation.contains("alternate"))
                .map(|(url, _)| url.into())
        });
        *self.last.lock() = AcmeResponse {
            body: body.clone(),
            alternates: alternates.collect(),
            is_success: parts.status.is_success(),
            retry_after: crate::proto::retry_after(&parts.headers, SystemTime::now()),
        };
        Ok(BytesResponse { parts, body: Box::new(body) })
    }
}

impl HttpClient for AcmeHttpClient {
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
