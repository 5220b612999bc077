//! A site as a handler: the order of its layers, and the router inside them.

use farspan_http::{Body, Handler, HandlerResult, Layered};
use farspan_service::config::HostUse;
use http::{Request, StatusCode};

use crate::admission::Admission;
use crate::files::FileHandler;
use crate::origin::{Forwarding, OriginHandler, RequestKind};
use crate::request::{Context, RequestMeta};
use crate::response::FinishResponse;
use crate::{RouteHandler, Site, local_reply};

/// Passes a request to the files or the origin of its route.
struct Router<'a>(&'a Site);

impl Handler<RequestMeta> for Site {
    async fn handle(&self, request: Request<Body>, context: &mut Context) -> HandlerResult {
        let modules = &self.modules;
        let admission = Admission(self);
        let finish = FinishResponse(self);
        // From the inside out, so a request passes these from the last line to the first.
        let handler = Router(self);
        let handler = Layered(&modules.auth, handler);
        // Rate limits come before logins, so that they also bound guesses at a secret.
        let handler = Layered(&modules.rate_limits, handler);
        let handler = Layered(&modules.reroutes, handler);
        let handler = Layered(&admission, handler);
        let handler = Layered(&modules.error_pages, handler);
        let handler = Layered(&finish, handler);
        let handler = Layered(&modules.response_headers, handler);
        handler.handle(request, context).await
    }
}

impl Handler<RequestMeta> for Router<'_> {
    async fn handle(&self, request: Request<Body>, context: &mut Context) -> HandlerResult {
        let site = self.0;
        let Some(path) = context.meta.effective_path() else {
            return Ok(local_reply::status(StatusCode::BAD_REQUEST));
        };
        let route = match site.hosts.get(Some(context.meta.summary.host())) {
            Some(HostUse::Offered) => None,
            host_use => match site.routes.longest_match(path).filter(|_| host_use.is_some()) {
                None => return Ok(local_reply::status(StatusCode::NOT_FOUND)),
                route => route,
            },
        };
        let mut forwarding = Forwarding { site, stripped_path: None };
        let origin = match route {
            Some((prefix, RouteHandler::Files(dir))) => {
                let files = FileHandler { site, dir, prefix, path: path.strip_prefix(prefix) };
                return files.handle(request, context).await;
            }
            Some((prefix, RouteHandler::Origin { origin, strips_path })) => {
                forwarding.stripped_path = strips_path.then(|| path.strip_prefix(prefix));
                Some(origin)
            }
            None => None,
        };
        let handler = OriginHandler { site, origin, kind: RequestKind::of(&request) };
        let handler = Layered(&site.modules.request_headers, handler);
        Layered(&forwarding, handler).handle(request, context).await
    }
}
