//! `request_headers` and `response_headers`.

use std::sync::Arc;

use farspan_http::{Body, Handler, HandlerResult, Layer};
use http::{HeaderMap, Request};

use super::{Module, RequestInfo};
use crate::config::HeaderEdits;
use crate::proto::forwarded;
use crate::request::{Context, RequestMeta};

#[derive(Default)]
pub(crate) struct RequestHeaders(pub(super) Vec<Module<Arc<HeaderEdits>>>);

#[derive(Default)]
pub(crate) struct ResponseHeaders(pub(super) Vec<Module<Arc<HeaderEdits>>>);

impl Layer<RequestMeta> for RequestHeaders {
    async fn handle(
        &self,
        mut request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        edit(&self.0, context.meta.info(), request.headers_mut());
        next.handle(request, context).await
    }
}

impl Layer<RequestMeta> for ResponseHeaders {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        let mut response = next.handle(request, context).await?;
        edit(&self.0, context.meta.info(), response.headers_mut());
        Ok(response)
    }
}

fn edit(modules: &[Module<Arc<HeaderEdits>>], request: RequestInfo<'_>, headers: &mut HeaderMap) {
    for module in modules.iter().filter(|module| module.applies_to(request)) {
        let HeaderEdits { remove, set, add } = &*module.action;
        for name in remove.iter().chain(set.iter().map(|(name, _)| name)) {
            forwarded::remove(headers, name);
        }
        // These fail only on a map that has reached its limit of 32,768 fields.
        for (name, value) in set {
            let _ = headers.try_insert(name, value.clone());
        }
        for (name, value) in add {
            let _ = headers.try_append(name, value.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{call, filter, request};

    #[tokio::test]
    async fn fields_are_removed_then_set_then_added() {
        let field = |name: &str, value: &str| (name.parse().unwrap(), value.parse().unwrap());
        let edits = HeaderEdits {
            remove: vec!["x-a".parse().unwrap()],
            set: vec![field("x-b", "set")],
            add: vec![field("x-b", "added")],
        };
        let layer = RequestHeaders(vec![Module::new(&filter("/"), edits.into())]);
        let mut request = request("GET /");
        request.headers_mut().extend([field("x-a", "sent"), field("x-b", "sent")]);
        let response = call(&layer, request).await;
        assert!(!response.headers().contains_key("x-a"));
        assert_eq!(Vec::from_iter(response.headers().get_all("x-b")), ["set", "added"]);
    }
}
