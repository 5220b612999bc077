//! The seam between the server and a service: a request goes in, and a response comes out.
//!
//! A handler never writes to its client. It returns the response as a value, which any [`Layer`]
//! around it may inspect, change or replace before the server sends it.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farspan_flow::Permit;
use farspan_model::CloseReason;
use http::{Request, Response};

use crate::Body;
use crate::server::RequestStream;

/// An error resets the request without a response, and becomes the close reason of its record.
pub type HandlerResult = Result<Response<Body>, CloseReason>;

/// Answers requests. `M` is what the service knows about each of them, beyond the message itself.
pub trait Handler<M>: Send + Sync {
    /// Returns once the head of the response is known. The body may follow much later.
    ///
    /// The server drops this future if the client cancels the request.
    fn handle(
        &self,
        request: Request<Body>,
        context: &mut RequestContext<M>,
    ) -> impl Future<Output = HandlerResult> + Send;
}

/// Logic around a handler. A layer may change the request, answer it without calling `next`, or
/// change the response that `next` returns.
pub trait Layer<M>: Send + Sync {
    fn handle(
        &self,
        request: Request<Body>,
        context: &mut RequestContext<M>,
        next: &impl Handler<M>,
    ) -> impl Future<Output = HandlerResult> + Send;
}

/// A handler made of a layer and the handler inside it. Building one allocates nothing.
pub struct Layered<'a, L, H>(pub &'a L, pub H);

/// The state of one request, which lasts until its response has been sent or its tunnel has ended.
pub struct RequestContext<M> {
    /// The request is one flow. Its record is emitted when this is dropped.
    pub permit: Permit,
    pub meta: M,
    /// How long the response's body or tunnel may make no progress. The handler sets this.
    pub idle_timeout: Option<Duration>,
    /// Absent if the request did not come from a client.
    pub(crate) client: Option<RequestStream>,
}

/// A response extension that marks a short response from this node itself, such as an error or a
/// redirect. The server sends it without the flow's bandwidth limit, within a fixed time.
#[derive(Clone)]
pub struct LocalReply {
    /// The close reason of the request's record.
    pub close_reason: CloseReason,
    /// Whether an HTTP/1.1 connection must close after this response.
    pub closes_connection: bool,
    /// Whether the flow ends before the response is sent, so that its bytes are not counted.
    pub ends_flow_first: bool,
}

impl<M, L: Layer<M>, H: Handler<M>> Handler<M> for Layered<'_, L, H> {
    fn handle(
        &self,
        request: Request<Body>,
        context: &mut RequestContext<M>,
    ) -> impl Future<Output = HandlerResult> + Send {
        self.0.handle(request, context, &self.1)
    }
}

impl<M> RequestContext<M> {
    /// Returns a context with no client, in which interim responses go nowhere.
    pub fn new(permit: Permit, meta: M) -> Self {
        Self { permit, meta, idle_timeout: None, client: None }
    }

    /// Sends a 1xx response ahead of the final one.
    pub fn send_interim(&self, response: Response<()>) {
        if let Some(client) = &self.client {
            client.send_head(response, false);
        }
    }

    /// Fails if the client has already cancelled the request. A handler calls this to avoid
    /// starting work that is costly to abandon.
    pub fn check_cancelled(&self) -> Result<(), CloseReason> {
        // The server polls again with the task's own waker before the task waits.
        let cx = &mut Context::from_waker(Waker::noop());
        match self.client.as_ref().map(|client| client.poll_reset(cx)) {
            Some(Poll::Ready(close_reason)) => Err(close_reason),
            _ => Ok(()),
        }
    }
}
