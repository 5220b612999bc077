//! One request on the server, from its head to its record: call the handler, then write the
//! response in the way that suits its body.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use farspan_flow::{Channel, Permit, PumpOptions, Stream, close_reason_for, pump_stream};
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response};

use super::{InlineRequest, RequestStream, ServerStream, tunnel};
use crate::proto::h1::BodyFraming;
use crate::proto::proxy_status;
use crate::{Body, Handler, HandlerResult, LocalReply, RequestContext};

impl ServerStream {
    /// Has `handler` answer the request, as the flow of `permit`.
    ///
    /// A request on HTTP/2 or 3 gets a task on this thread. An HTTP/1.1 connection has nothing
    /// else to do until the response is complete, so it is given the request to run itself.
    pub fn serve<M: Send + Sync + 'static>(
        self,
        head: Request<()>,
        handler: Arc<impl Handler<M> + 'static>,
        permit: Permit,
        meta: M,
    ) -> Option<InlineRequest> {
        let is_inline = matches!(self.handle, RequestStream::Http1(_));
        let task = |permit| {
            let client = Some(self.handle.clone());
            let context = RequestContext { permit, meta, idle_timeout: None, client };
            serve_request(self, head, handler, context)
        };
        if is_inline {
            return Some(Box::pin(permit.run(task)));
        }
        permit.spawn(task);
        None
    }
}

/// Returns the response that refuses a request, with the reason in its body and in `Proxy-Status`.
pub fn rejection(close_reason: CloseReason) -> Response<Body> {
    let mut response = proxy_status::response(&close_reason).map(Body::from);
    let plain_text = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, plain_text);
    let reply = LocalReply { close_reason, closes_connection: true, ends_flow_first: true };
    response.extensions_mut().insert(reply);
    response
}

#[expect(clippy::manual_async_fn, reason = "an async fn stores its arguments twice")]
fn serve_request<M: Send + Sync + 'static>(
    mut stream: ServerStream,
    head: Request<()>,
    handler: Arc<impl Handler<M>>,
    mut context: RequestContext<M>,
) -> impl Future<Output = ()> + Send {
    async move {
        let method = head.method().clone();
        let request = head.map(|()| stream.request_body(&method));
        let has_upload = !request.body().is_empty();
        // The box frees the state of the handler before a long body is sent.
        let response = Box::pin(handler.handle(request, &mut context));
        let outcome = unless_cancelled(&stream.end, response).await;
        drop(handler);
        context.client = None;
        let mut response = match outcome {
            Ok(response) => response,
            Err(close_reason) => return context.permit.close(&[&stream.end], close_reason),
        };
        set_length(&mut response, &method);
        let local_reply = response.extensions_mut().remove::<LocalReply>();
        match &local_reply {
            // What follows a refused CONNECT may have been meant for its tunnel (RFC 9931).
            Some(reply) if reply.closes_connection || method == Method::CONNECT => {
                stream.disable_keep_alive()
            }
            Some(_) => {}
            None => stream.trust_client(),
        }
        let body = std::mem::take(response.body_mut());
        let head = response.map(drop);
        match (body, local_reply) {
            (Body::Tunnel(upgrade), _) => {
                Box::pin(tunnel::open(stream, head, *upgrade, context)).await
            }
            (Body::Bytes(body), Some(reply)) => {
                Box::pin(send_local_reply(stream, head, body, reply, context.permit)).await;
            }
            (body, local_reply) => {
                stream.send_head(head, body.is_empty());
                pump_body(&stream.end, body, has_upload, local_reply, &context).await;
            }
        }
    }
}

/// Sends a body under the flow's limits. The pump uses `sendfile` where both ends allow it.
async fn pump_body<M>(
    client: &Stream,
    body: Body,
    has_upload: bool,
    local_reply: Option<LocalReply>,
    context: &RequestContext<M>,
) {
    let permit = &context.permit;
    let is_stream = body.exact_length().is_none();
    let mut options = PumpOptions {
        idle_timeout: context.idle_timeout,
        ends_with_target: true,
        // A streaming response may still be reading the request's body. With any other response,
        // the pump reads that body and discards it.
        is_download_only: has_upload && is_stream,
        ..PumpOptions::default()
    };
    let body = body.into_reader(permit.budget());
    // The pump fails only for a target that refuses the flow, which a body cannot do.
    let _ = pump_stream(permit, [client, body.as_end()], &mut options, &|| {}).await;
    if let Some(close_reason) = &mut permit.record().close_reason
        && close_reason.code == CloseCode::Finished
    {
        match local_reply {
            Some(reply) => *close_reason = reply.close_reason,
            None if is_stream => {}
            // A file or a buffer is not a target, so this node is the one that has finished.
            None => close_reason.by = Party::Node,
        }
    }
}

/// Waits for a handler, unless the client resets the request or its connection fails.
async fn unless_cancelled(
    client: &Stream,
    mut response: impl Future<Output = HandlerResult> + Unpin,
) -> HandlerResult {
    let mut guard = AbortGuard(Some(client));
    let socket = client.socket();
    let mut failure = pin!(socket.map(|socket| socket.failed()));
    let outcome = poll_fn(|cx| {
        if let Poll::Ready(outcome) = pin!(&mut response).poll(cx) {
            return Poll::Ready(outcome);
        }
        if let Poll::Ready(close_reason) = client.poll_reset(cx) {
            return Poll::Ready(Err(close_reason));
        }
        // A reset makes a socket readable, so only one with unread bytes needs a separate watch.
        let has_unread = socket.is_some_and(|socket| socket.poll_readable(cx).is_ready());
        match failure.as_mut().as_pin_mut().filter(|_| has_unread) {
            Some(failure) => {
                failure.poll(cx).map(|error| Err(close_reason_for(&error, Party::Client)))
            }
            None => Poll::Pending,
        }
    })
    .await;
    guard.0.take();
    outcome
}

/// Resets the client's stream with an error code if the node closes the flow during the wait.
/// A stream that is merely dropped would look as if it had been cancelled.
struct AbortGuard<'a>(Option<&'a Stream>);

impl Drop for AbortGuard<'_> {
    fn drop(&mut self) {
        if let Some(client) = self.0 {
            client.close(&CloseCode::Shutdown.by(Party::Node));
        }
    }
}

/// Declares the length of a body that is in memory or in a file, and drops the body of a response
/// that must not have one.
fn set_length(response: &mut Response<Body>, method: &Method) {
    let status = response.status();
    let Some(length) = response.body().exact_length() else { return };
    if !BodyFraming::has_no_body(status, &Method::GET) {
        response.headers_mut().entry(CONTENT_LENGTH).or_insert_with(|| length.into());
    }
    if BodyFraming::has_no_body(status, method) {
        match response.body_mut() {
            Body::File(file) => file.range = 0..0,
            body => *body = Body::default(),
        }
    }
}

async fn send_local_reply(
    stream: ServerStream,
    head: Response<()>,
    body: Bytes,
    reply: LocalReply,
    permit: Permit,
) {
    permit.record().close_reason.get_or_insert(reply.close_reason);
    let permit = Some(permit).filter(|_| !reply.ends_flow_first);
    if stream.send_whole(head, &body).await
        && let Some(permit) = permit
    {
        permit.record().bytes_down = body.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    /// Returns the declared length and the length that is sent, for a body of five bytes.
    fn lengths(status: StatusCode, method: Method) -> (Option<u64>, Option<u64>) {
        let mut response = Response::new(Body::Bytes("hello".into()));
        *response.status_mut() = status;
        set_length(&mut response, &method);
        (BodyFraming::content_length(response.headers()).unwrap(), response.body().exact_length())
    }

    #[test]
    fn a_body_is_declared_and_sent_only_where_http_allows() {
        assert_eq!(lengths(StatusCode::OK, Method::GET), (Some(5), Some(5)));
        assert_eq!(lengths(StatusCode::OK, Method::HEAD), (Some(5), Some(0)));
        assert_eq!(lengths(StatusCode::NOT_MODIFIED, Method::GET), (None, Some(0)));
    }
}
