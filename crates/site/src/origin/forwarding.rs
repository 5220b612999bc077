//! The layer that turns a client's request into the one that an origin gets.

use farspan_http::proto::h1::{self, BodyFraming};
use farspan_http::{Body, Handler, HandlerResult, Layer};
use farspan_model::codec::Malformed;
use http::header::{AUTHORIZATION, HOST};
use http::{HeaderValue, Request};

use crate::proto::forwarded;
use crate::request::{Context, RequestMeta};
use crate::{Site, local_reply};

pub(crate) struct Forwarding<'a> {
    pub site: &'a Site,
    /// The path below the route's own, if the origin is to get only that.
    pub stripped_path: Option<String>,
}

impl Layer<RequestMeta> for Forwarding<'_> {
    async fn handle(
        &self,
        mut request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        let auth = &self.site.modules.auth;
        let meta = &context.meta;
        if meta.user.is_none()
            && let Err(close_reason) =
                auth.strip_credentials(request.headers_mut(), meta.client.ip()).await
        {
            return Ok(local_reply::failure(close_reason));
        }
        if let Err(Malformed(why)) =
            rewrite(&mut request, meta, self.stripped_path.as_deref(), auth.is_enabled())
        {
            return Ok(local_reply::bad_request(why));
        }
        next.handle(request, context).await
    }
}

/// Gives `request` a target in origin form, a `Host`, and the fields that name its client.
fn rewrite(
    request: &mut Request<Body>,
    meta: &RequestMeta,
    stripped_path: Option<&str>,
    has_auth: bool,
) -> Result<(), Malformed> {
    let uri = request.uri();
    let path = stripped_path.or(meta.effective_path().map(|path| path.as_str()));
    let path = path.filter(|path| !path.is_empty()).unwrap_or("/");
    let authority = uri.authority().and_then(|authority| authority.as_str().parse().ok());
    if authority.is_some() || path != uri.path() {
        let target = uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
        *request.uri_mut() = target.try_into().map_err(|_| Malformed("its target is too long"))?;
    }
    let headers = request.headers_mut();
    BodyFraming::content_length(headers)?;
    h1::strip_hop_by_hop(headers);
    // A request of HTTP/1.0 may name no host at all.
    let own_address = || meta.connection.http.server.to_string().parse().ok();
    if let Some(host) = authority.or_else(|| (!headers.contains_key(HOST)).then(own_address)?) {
        headers.insert(HOST, host);
    }
    h1::join_cookies(headers);
    forwarded::strip(headers, meta.is_forwarded);
    if meta.is_forwarded && has_auth {
        headers.remove(forwarded::USER);
    }
    meta.connection.forwarded.add_to(headers);
    if let Some(user) = &meta.user {
        headers.remove(AUTHORIZATION);
        if let Ok(user) = HeaderValue::from_bytes(user.as_bytes()) {
            headers.insert(forwarded::USER, user);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{context, request};

    #[test]
    fn an_origin_gets_the_stripped_path_and_the_user_but_not_the_secret() {
        let mut request = request("GET https://app.test/api?q");
        request.headers_mut().insert(AUTHORIZATION, "Bearer secret".parse().unwrap());
        request.headers_mut().insert("x-forwarded-for", "203.0.113.9".parse().unwrap());
        let mut meta = context(&request).meta;
        meta.user = Some("ana".to_string().into());
        rewrite(&mut request, &meta, Some(""), true).unwrap();
        assert_eq!(request.uri(), "/?q");
        assert_eq!(request.headers()[HOST], "app.test");
        assert_eq!(request.headers()["x-forwarded-for"], "192.0.2.1");
        assert_eq!(request.headers()[forwarded::USER], "ana");
        assert!(!request.headers().contains_key(AUTHORIZATION));
    }
}
