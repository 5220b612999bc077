//! `error_page`: a body for the errors that the site itself answers with. An origin's errors pass
//! unchanged.

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use farspan_http::{Body, Handler, HandlerResult, Layer, LocalReply};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, StatusCode};

use super::Module;
use crate::files::media_type;
use crate::request::{Context, RequestMeta};

const MAX_PAGE: u64 = 1 << 20;

/// The first module that has a page for the status supplies it.
#[derive(Default)]
pub(crate) struct ErrorPages(pub(super) Vec<Module<ErrorPage>>);

pub(super) struct ErrorPage {
    /// An empty list stands for every error.
    statuses: Vec<StatusCode>,
    media_type: &'static str,
    body: Bytes,
}

impl Layer<RequestMeta> for ErrorPages {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        let mut response = next.handle(request, context).await?;
        let status = response.status();
        if status.as_u16() < 400 || response.extensions().get::<LocalReply>().is_none() {
            return Ok(response);
        }
        let modules = self.0.iter().filter(|module| module.applies_to(context.meta.info()));
        let mut pages = modules.map(|module| &module.action);
        if let Some(page) =
            pages.find(|page| page.statuses.is_empty() || page.statuses.contains(&status))
        {
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(page.media_type));
            *response.body_mut() = Body::Bytes(page.body.clone());
        }
        Ok(response)
    }
}

impl ErrorPage {
    pub fn load(statuses: &[StatusCode], path: &Path) -> Result<Self> {
        let name = path.display();
        let mut body = Vec::new();
        farspan_sandbox::open(path)
            .and_then(|file| file.take(MAX_PAGE + 1).read_to_end(&mut body))
            .with_context(|| format!("cannot read the error page {name}"))?;
        ensure!(body.len() as u64 <= MAX_PAGE, "the error page {name} is larger than 1 MiB");
        Ok(Self { statuses: statuses.into(), media_type: media_type(path), body: body.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::local_reply;
    use crate::testing::{context, filter, request};

    struct NotFound {
        is_local: bool,
    }

    impl Handler<RequestMeta> for NotFound {
        async fn handle(&self, _: Request<Body>, _: &mut Context) -> HandlerResult {
            let mut response = local_reply::status(StatusCode::NOT_FOUND);
            if !self.is_local {
                response.extensions_mut().clear();
            }
            Ok(response)
        }
    }

    #[tokio::test]
    async fn only_the_sites_own_errors_get_the_page() {
        let page =
            ErrorPage { statuses: Vec::new(), media_type: "text/html", body: "sorry".into() };
        let pages = ErrorPages(vec![Module::new(&filter("/"), page)]);
        for is_local in [true, false] {
            let request = request("GET /");
            let mut context = context(&request);
            let response =
                pages.handle(request, &mut context, &NotFound { is_local }).await.unwrap();
            assert_eq!(matches!(response.body(), Body::Bytes(body) if body == "sorry"), is_local);
        }
    }
}
