//! The layer that counts every final response of a site, and gives it the standard fields.

use farspan_http::proto::h1::{self, BodyFraming};
use farspan_http::server::current_date;
use farspan_http::{Body, Handler, HandlerResult, Layer};
use farspan_model::Protocol;
use http::header::{ALT_SVC, CONTENT_LENGTH, DATE};
use http::{HeaderValue, Request, StatusCode};

use crate::Site;
use crate::request::{Context, RequestMeta};

pub(crate) struct FinishResponse<'a>(pub &'a Site);

impl Layer<RequestMeta> for FinishResponse<'_> {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        let mut response = next.handle(request, context).await?;
        let site = self.0;
        let meta = &context.meta;
        let status = response.status();
        meta.summary.set_status(status.as_u16());
        site.counters.count_response(status);
        let headers = response.headers_mut();
        h1::strip_hop_by_hop(headers);
        // Clients of HTTP/2 refuse what HTTP/1.1 allows, such as a length that is given twice.
        match BodyFraming::content_length(headers) {
            Ok(Some(length)) if status != StatusCode::NO_CONTENT => {
                headers.insert(CONTENT_LENGTH, length.into())
            }
            _ => headers.remove(CONTENT_LENGTH),
        };
        // An origin's own alternatives are on its network, where the client cannot reach them.
        let has_http3 =
            meta.connection.http.is_secure && site.service.protocols.contains(&Protocol::Udp);
        match has_http3.then(|| alt_svc(meta.port.unwrap_or(443))).flatten() {
            Some(value) => headers.insert(ALT_SVC, value),
            None => headers.remove(ALT_SVC),
        };
        headers.entry(DATE).or_insert_with(current_date);
        Ok(response)
    }
}

/// Announces HTTP/3 on `port` for a day (RFC 9114 §3.1.1).
fn alt_svc(port: u16) -> Option<HeaderValue> {
    match port {
        443 => Some(HeaderValue::from_static("h3=\":443\"; ma=86400")),
        _ => format!("h3=\":{port}\"; ma=86400").parse().ok(),
    }
}
