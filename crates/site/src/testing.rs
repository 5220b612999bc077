//! Requests and a handler for testing layers without a socket.

use std::sync::Arc;

use farspan_flow::{Budget, FlowRegistry};
use farspan_http::proto::path::PathPrefix;
use farspan_http::{Body, Handler, HandlerResult, Layer};
use farspan_model::{Protocol, Sample};
use farspan_service::{ConnectionGuard, HttpConnection};
use http::{Request, Response};

use crate::config::RequestFilter;
use crate::request::{ClientConnection, Context, HostMatch, RequestMeta};

/// Answers with the request's own fields, and with its effective path in the field `path`.
pub struct Echo;

impl Handler<RequestMeta> for Echo {
    async fn handle(&self, request: Request<Body>, context: &mut Context) -> HandlerResult {
        let mut response = Response::new(Body::default());
        *response.headers_mut() = request.headers().clone();
        let path = context.meta.effective_path().unwrap().as_str();
        response.headers_mut().insert("path", path.parse().unwrap());
        Ok(response)
    }
}

/// `line` is a method and a target, such as `GET /a`.
pub fn request(line: &str) -> Request<Body> {
    let (method, target) = line.split_once(' ').unwrap();
    Request::builder().method(method).uri(target).body(Body::default()).unwrap()
}

/// Returns the context of a request to `app.test`.
pub fn context(request: &Request<Body>) -> Context {
    let registry = FlowRegistry::new("test".parse().unwrap(), Budget::new(1 << 30), drop);
    let state = registry.service_state(&"site".into());
    let client = "192.0.2.1:50000".parse().unwrap();
    let permit = state.open(Protocol::Tcp, client);
    let connection = Arc::new(ClientConnection::new(HttpConnection {
        sample: Sample::new(client, 80),
        server: "192.0.2.2:80".parse().unwrap(),
        is_secure: false,
        state,
        guard: ConnectionGuard::default(),
    }));
    Context::new(permit, RequestMeta::new(connection, request, "app.test", HostMatch::Site))
}

pub fn filter(path: &str) -> RequestFilter {
    RequestFilter { path: PathPrefix::new(path).unwrap(), hosts: Vec::new(), methods: Vec::new() }
}

/// Passes `request` through `layer` to [`Echo`].
pub async fn call(layer: &impl Layer<RequestMeta>, request: Request<Body>) -> Response<Body> {
    let mut context = context(&request);
    layer.handle(request, &mut context, &Echo).await.unwrap()
}
