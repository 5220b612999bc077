//! A gRPC client for the node's own calls. The caller limits their time.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use farspan_model::{Authority, printable};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Request};
use percent_encoding::percent_decode;
use tokio::sync::watch;

use super::fetch::describe;
use super::{Connection, MultiplexedConnection, NodeClient, SendOptions};
use crate::http2::ConnectionMode;
use crate::proto::grpc::{GrpcDecoder, frame};
use crate::{Body, BodyReader};

/// Dropping a connection ends its calls.
pub struct GrpcConnection {
    /// The fields that go with each call.
    pub metadata: HeaderMap,
    client: NodeClient,
    connection: MultiplexedConnection,
    /// Nothing is sent on this. The calls only watch for it to be dropped.
    is_open: watch::Sender<()>,
}

pub struct GrpcCall {
    messages: GrpcDecoder,
    body: BodyReader,
    is_connection_open: watch::Receiver<()>,
}

/// The error with which a server has refused a call.
#[derive(Debug)]
pub struct GrpcStatus {
    pub code: u8,
    message: String,
}

impl GrpcConnection {
    pub async fn connect(client: NodeClient, server: &Authority) -> Result<Self> {
        let stream = client.connect(server, true).await?;
        let mode = ConnectionMode::Requests;
        let connection = MultiplexedConnection::http2(stream, mode, &client.budget, ()).await;
        let connection = connection.map_err(describe)?;
        let mut metadata = HeaderMap::new();
        metadata.insert(HOST, server.to_string().parse()?);
        metadata.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        Ok(Self { metadata, client, connection, is_open: watch::Sender::new(()) })
    }

    /// Sends `message` to `method`. Unless it `is_last`, the server waits for more messages.
    pub async fn call(&self, method: &str, message: &[u8], is_last: bool) -> Result<GrpcCall> {
        let body = match is_last {
            true => Body::Bytes(frame(message)),
            false => Body::from_chunks(stream::iter([frame(message)]).chain(stream::pending())),
        };
        let mut request = Request::post(format!("/{method}")).body(body)?;
        *request.headers_mut() = self.metadata.clone();
        let budget = &self.client.budget;
        let options = SendOptions { is_https: self.client.is_https(), ..SendOptions::new(budget) };
        let response =
            Connection::Multiplexed(self.connection.clone()).send(&mut request, &options).await;
        let (head, body) = response.map_err(|error| describe(error.close_reason))?.into_parts();
        let status = head.status;
        ensure!(status.is_success(), "it answers {status}, and not as a gRPC server does");
        check_status(&head.headers)?;
        Ok(GrpcCall {
            messages: GrpcDecoder::default(),
            body: body.into_body(drop).into_reader(budget),
            is_connection_open: self.is_open.subscribe(),
        })
    }
}

impl GrpcCall {
    /// Returns the next message. The end of the call is an error.
    pub async fn next(&mut self) -> Result<Bytes> {
        loop {
            if let Some(message) = self.messages.pop().context("its reply is not gRPC")? {
                return Ok(message);
            }
            let chunk = tokio::select! {
                biased;
                chunk = self.body.chunk() => chunk.map_err(describe)?,
                _ = self.is_connection_open.changed() => bail!("the connection has ended"),
            };
            let Some(chunk) = chunk else {
                check_status(&self.body.take_trailers().unwrap_or_default())?;
                bail!("it has ended the call");
            };
            self.messages.push(&chunk);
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
    let Some(code) = fields.get("grpc-status") else { return Ok(()) };
    let code = code.to_str().ok().and_then(|digits| digits.parse().ok()).unwrap_or(u8::MAX);
    if code == 0 {
        return Ok(());
    }
    let message = fields.get("grpc-message").map_or(&b"it has refused"[..], HeaderValue::as_bytes);
    Err(GrpcStatus { code, message: printable(&percent_decode(message).decode_utf8_lossy()) })
}
