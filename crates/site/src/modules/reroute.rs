//! `redirect` and `rewrite`. Each replaces the filter's path with its own, and keeps the rest.

use farspan_http::proto::path::RequestPath;
use farspan_http::{Body, Handler, HandlerResult, Layer};
use http::{Request, StatusCode};

use super::{Module, RequestInfo};
use crate::local_reply;
use crate::request::{Context, RequestMeta};

/// Only the first module that applies to a request runs.
#[derive(Default)]
pub(crate) struct Reroutes(pub(super) Vec<Module<Reroute>>);

pub(super) enum Reroute {
    Redirect { to: String, status: StatusCode },
    Rewrite { to: String },
}

impl Layer<RequestMeta> for Reroutes {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        let info = context.meta.info();
        if let Some(module) = self.find(info) {
            let new_path = module.new_path(info);
            match &module.action {
                Reroute::Redirect { to, status } => {
                    // A destination with its own query or fragment is meant as it stands.
                    let location = match request.uri().query() {
                        _ if to.contains(['?', '#']) => to.clone(),
                        Some(query) => format!("{new_path}?{query}"),
                        None => new_path,
                    };
                    return Ok(local_reply::redirect(*status, &location));
                }
                Reroute::Rewrite { .. } => match RequestPath::new(&new_path) {
                    Ok(path) => context.meta.rewritten_path = Some(path),
                    Err(error) => return Ok(local_reply::bad_request(error.0)),
                },
            }
        }
        next.handle(request, context).await
    }
}

impl Reroutes {
    /// Returns the path that `request` would be rewritten to.
    pub(super) fn rewrite(&self, request: RequestInfo<'_>) -> Option<RequestPath> {
        let module =
            self.find(request).filter(|module| matches!(module.action, Reroute::Rewrite { .. }))?;
        RequestPath::new(&module.new_path(request)).ok()
    }

    fn find(&self, request: RequestInfo<'_>) -> Option<&Module<Reroute>> {
        self.0.iter().find(|module| module.applies_to(request))
    }
}

impl Module<Reroute> {
    fn new_path(&self, request: RequestInfo<'_>) -> String {
        let (Reroute::Redirect { to, .. } | Reroute::Rewrite { to }) = &self.action;
        let rest =
            request.path.map(|path| path.strip_prefix(&self.filter.path)).unwrap_or_default();
        if rest.is_empty() { to.clone() } else { format!("{}{rest}", to.trim_end_matches('/')) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{call, filter, request};

    fn reroutes() -> Reroutes {
        let redirect = |to: &str| Reroute::Redirect { to: to.into(), status: StatusCode::FOUND };
        Reroutes(vec![
            Module::new(&filter("/blog"), redirect("https://blog.test/")),
            Module::new(&filter("/help"), redirect("/docs#top")),
            Module::new(&filter("/api/v1"), Reroute::Rewrite { to: "/blog".into() }),
        ])
    }

    #[tokio::test]
    async fn a_redirect_keeps_the_rest_and_the_query_unless_it_has_its_own() {
        let response = call(&reroutes(), request("GET /blog/a?b")).await;
        assert_eq!(response.headers()["location"], "https://blog.test/a?b");
        let response = call(&reroutes(), request("GET /help/a?b")).await;
        assert_eq!(response.headers()["location"], "/docs#top");
    }

    #[tokio::test]
    async fn a_rewritten_path_is_not_rerouted_again() {
        assert_eq!(call(&reroutes(), request("GET /api/v1/a")).await.headers()["path"], "/blog/a");
        assert_eq!(call(&reroutes(), request("GET /api/v10")).await.headers()["path"], "/api/v10");
    }
}
