//! One request, from its head to its record: admission, the modules' phases, the route, and what
//! every response gets on its way out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use farspan_flow::{Permit, Stream};
use farspan_http::proto::h1;
use farspan_http::proto::h1::BodyFraming;
use farspan_http::proto::location::{PathPrefix, RequestPath};
use farspan_http::proto::masque::ExtendedConnect;
use farspan_http::{CloseConnection, NoBody, Responder, ServerStream};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, RequestSummary, Sample, Stage};
use farspan_service::config::HostUse;
use http::header::{ALLOW, ALT_SVC, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, DATE, HOST};
use http::{HeaderValue, Method, Request, Response, StatusCode};

use super::answer::{LocalReply, date};
use super::files::StaticDir;
use super::modules::{AuthGuard, RequestInfo, Reroute};
use super::origin::{Origin, RequestKind};
use super::server::ClientConnection;
use super::tenants::ClaimedHost;
use super::{RouteHandler, Site, allowed_hosts, cookies, files};
use crate::proto::forwarded;

const ACME_CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";

/// What its host means to the port that a request has come to.
#[derive(Clone, Copy)]
pub(super) enum HostMatch {
    Site,
    /// To HTTPS, on that port.
    RedirectToHttps(u16),
    Malformed,
    Unknown,
    /// It must ask on a connection of its own.
    Misdirected,
    /// By the site's `allowed_hosts`.
    NotAllowed,
}

/// What is known of a request beside its head.
pub(super) struct RequestMeta {
    pub site: Arc<Site>,
    pub connection: Arc<ClientConnection>,
    /// The sender, or whom a trusted sender names.
    pub client: SocketAddr,
    pub summary: Arc<RequestSummary>,
    /// As it was asked for, and as a module has rewritten it.
    paths: [Option<RequestPath>; 2],
    host_match: HostMatch,
    /// What its URL names.
    port: Option<u16>,
    is_forwarded: bool,
}

/// A request that has yet to be answered.
pub(super) struct RequestContext {
    pub meta: RequestMeta,
    pub head: Request<()>,
    pub permit: Permit,
    auth_guard: AuthGuard,
    /// Whom it is passed to, if it is for a published name.
    claimed_host: Option<Arc<ClaimedHost>>,
}

/// Where a request that the modules have let through goes.
enum RouteTarget {
    Origin(Arc<Origin>, RequestKind),
    /// With the route's path, and the path inside the folder.
    Files(Arc<StaticDir>, PathPrefix, String),
    ClaimedHost(RequestKind),
}

/// Runs a request as a task on this thread.
pub(super) fn spawn(meta: RequestMeta, head: Request<()>, reply: ServerStream) {
    let permit = meta.site.state.open(Protocol::Tcp, meta.client);
    let mut record = permit.record();
    (record.sni, record.request) = (meta.connection.sample.sni.clone(), Some(meta.summary.clone()));
    drop(record);
    // Boxed, since the runtime copies a task several times.
    permit.spawn(|permit| {
        Box::pin(async move {
            let mut visit = RequestContext {
                meta,
                head,
                permit,
                auth_guard: AuthGuard::default(),
                claimed_host: None,
            };
            match visit.route().await {
                Ok(RouteTarget::Origin(origin, dialect)) => {
                    origin.serve(&mut visit, reply, dialect).await
                }
                Ok(RouteTarget::Files(files, prefix, path)) => {
                    Box::pin(files::serve(&visit, reply, &files, (&prefix, &path))).await
                }
                Ok(RouteTarget::ClaimedHost(dialect)) => {
                    Box::pin(visit.serve_claimed_host(reply, dialect)).await
                }
                Err(answer) => Box::pin(visit.send_local_reply(reply.split(), answer)).await,
            }
        })
    });
}

impl RequestMeta {
    pub fn new(
        site: Arc<Site>,
        visitor: &Arc<ClientConnection>,
        host_match: HostMatch,
        head: &Request<()>,
        (host, port): (&str, Option<u16>),
    ) -> Self {
        let sender = visitor.sample.client;
        let path = RequestPath::new(head.uri().path()).ok();
        let trusted =
            site.config.trust_forwarded.as_ref().filter(|trusted| trusted.allows(sender.ip()));
        let named: Option<IpAddr> = trusted
            .and_then(|trusted| forwarded::client_ip(head.headers(), |ip| trusted.allows(ip)));
        Self {
            connection: visitor.clone(),
            client: named.map_or(sender, |ip| (ip, 0).into()),
            summary: RequestSummary::new(
                head.method().as_str(),
                host,
                path.as_ref().map_or(head.uri().path(), RequestPath::as_str),
            )
            .into(),
            paths: [path, None],
            host_match,
            port,
            is_forwarded: trusted.is_some(),
            site,
        }
    }
}

impl RequestContext {
    /// Completes a head that is about to go to the client.
    pub fn finish_response(&self, response: &mut Response<()>) {
        let RequestMeta { site, connection, summary, port, .. } = &self.meta;
        let status = response.status();
        h1::strip_hop_by_hop(response.headers_mut());
        if let Some(tenant) = &self.claimed_host {
            cookies::restrict_domains(response.headers_mut(), &tenant.cookie_domains);
        }
        if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS {
            return;
        }
        summary.set_status(status.as_u16());
        site.counters.count_response(status);
        let headers = response.headers_mut();
        // Clients of HTTP/2 refuse what HTTP/1.1 lets pass, such as a length that is given twice.
        match BodyFraming::content_length(headers)
            .ok()
            .flatten()
            .filter(|_| status != StatusCode::NO_CONTENT)
        {
            None => _ = headers.remove(CONTENT_LENGTH),
            Some(length) => _ = headers.insert(CONTENT_LENGTH, length.into()),
        }
        // An origin's alternatives are on its own network.
        match (
            connection.is_secure && site.service.protocols.contains(&Protocol::Udp),
            port.unwrap_or(443),
        ) {
            (false, _) => _ = headers.remove(ALT_SVC),
            (true, 443) => {
                _ = headers.insert(ALT_SVC, HeaderValue::from_static("h3=\":443\"; ma=86400"))
            }
            (true, port) => headers.extend(
                format!("h3=\":{port}\"; ma=86400").parse().map(|value| (Some(ALT_SVC), value)),
            ),
        }
        headers.entry(DATE).or_insert_with(date);
        site.modules.edit_response(&self.info(Some(status)), headers);
    }

    pub async fn send_local_reply(
        &self,
        (client, mut responder): (Stream, Responder),
        answer: Box<LocalReply>,
    ) {
        let LocalReply { mut head, mut body, close_reason } = *answer;
        let status = head.status();
        if let Some(page) = self.meta.site.modules.error_page(&self.info(Some(status))) {
            head.headers_mut().insert(CONTENT_TYPE, page.media_type);
            body = page.body;
        }
        if !BodyFraming::has_no_body(status, &Method::GET) {
            head.headers_mut().insert(CONTENT_LENGTH, body.len().into());
        }
        if BodyFraming::has_no_body(status, self.head.method()) {
            head.extensions_mut().insert(NoBody);
            body.clear();
        }
        // What follows may have been meant for the tunnel (RFC 9931).
        if self.head.method() == Method::CONNECT {
            head.extensions_mut().insert(CloseConnection);
        }
        self.finish_response(&mut head);
        self.permit.record().close_reason.get_or_insert(close_reason);
        if responder.send_full(&client, head, &body).await {
            self.permit.record().bytes_down = body.len() as u64;
        }
    }

    /// Asks for the credentials that `path` needs, which is another name for what the request gets.
    pub async fn authenticate_as(
        &self,
        path: impl FnOnce() -> RequestPath,
    ) -> Result<(), Box<LocalReply>> {
        let modules = &self.meta.site.modules;
        if modules.has_auth() {
            let facts = RequestInfo { paths: &[Some(path())], ..self.info(None) };
            modules.authenticate(&facts, &self.permit, &self.auth_guard).await?;
        }
        Ok(())
    }

    pub fn has_trailing_slash(&self) -> bool {
        self.meta.paths[0].as_ref().is_some_and(|path| path.as_str().ends_with('/'))
    }

    /// The path as it was asked for, with `tail` and the query.
    pub fn location(&self, tail: &str) -> String {
        let path = self.meta.paths[0].as_ref().map_or("/", RequestPath::as_str);
        [path, tail]
            .into_iter()
            .chain(self.head.uri().query().into_iter().flat_map(|query| ["?", query]))
            .collect()
    }

    async fn route(&mut self) -> Result<RouteTarget, Box<LocalReply>> {
        if let Some(allowed) = &self.meta.site.config.allowed_hosts
            && matches!(self.meta.host_match, HostMatch::Site | HostMatch::RedirectToHttps(_))
            && !Box::pin(self.meta.has_allowed_host(allowed)).await
        {
            self.meta.host_match = HostMatch::NotAllowed;
        }
        self.admit()?;
        let site = self.meta.site.clone();
        match site.modules.reroute(&self.info(None)) {
            Some(Reroute::Redirect(status, to)) => return Err(LocalReply::redirect(status, &to)),
            Some(Reroute::Rewrite(to)) => {
                self.meta.paths[1] =
                    Some(RequestPath::new(&to).map_err(|error| LocalReply::bad_request(error.0))?)
            }
            None => {}
        }
        site.modules.limit(&self.info(None))?;
        let user =
            site.modules.authenticate(&self.info(None), &self.permit, &self.auth_guard).await?;
        let (Some(path), host) =
            (self.meta.paths.iter().flatten().last(), self.meta.summary.host())
        else {
            return Err(LocalReply::new(StatusCode::BAD_REQUEST));
        };
        let host_use = site.hosts.get(Some(host));
        let route = site.routes.longest_match(path).filter(|_| host_use.is_some());
        match route {
            _ if host_use == Some(&HostUse::Offered) => {
                Ok(RouteTarget::ClaimedHost(self.prepare_upstream(user, None).await?))
            }
            Some((prefix, RouteHandler::Files(files))) => {
                Ok(RouteTarget::Files(files.clone(), prefix.clone(), path.strip_prefix(prefix)))
            }
            Some((prefix, RouteHandler::Origin { origin, strips_path })) => {
                let stripped = strips_path.then(|| path.strip_prefix(prefix));
                Ok(RouteTarget::Origin(
                    origin.clone(),
                    self.prepare_upstream(user, stripped).await?,
                ))
            }
            None => Err(LocalReply::new(StatusCode::NOT_FOUND)),
        }
    }

    /// All that comes before the modules.
    fn admit(&self) -> Result<(), Box<LocalReply>> {
        let RequestMeta { site, connection, summary, client, paths, host_match, .. } = &self.meta;
        let method = self.head.method();
        // No rule may stop a CA, whose addresses nobody can list.
        if let Some(proof) = summary
            .path()
            .strip_prefix(ACME_CHALLENGE_PATH)
            .and_then(|token| site.acme.key_authorization(token))
        {
            return Err(Box::new(LocalReply {
                body: proof.into(),
                ..*LocalReply::new(StatusCode::OK)
            }));
        }
        let seen =
            Sample { client: *client, request: Some(summary.clone()), ..connection.sample.clone() };
        let barred = self
            .meta
            .is_forwarded
            .then(|| {
                site.shield.recheck_flow(Protocol::Tcp, client.ip(), std::time::SystemTime::now())
            })
            .flatten();
        barred
            .map_or_else(|| site.shield.check(Stage::Request, seen), Err)
            .map_err(CloseReason::from)?;
        match host_match {
            HostMatch::Malformed => {
                return Err(LocalReply::bad_request("it does not name exactly one valid host"));
            }
            HostMatch::Unknown => return Err(LocalReply::new(StatusCode::NOT_FOUND)),
            HostMatch::Misdirected => return Err(LocalReply::new(StatusCode::MISDIRECTED_REQUEST)),
            HostMatch::NotAllowed => return Err(allowed_hosts::host_not_allowed()),
            HostMatch::Site | HostMatch::RedirectToHttps(_) => self.permit.admit()?,
        }
        match (host_match, self.head.extensions().get()) {
            (_, Some(ExtendedConnect(protocol))) if !protocol.eq_ignore_ascii_case("websocket") => {
                Err(CloseReason::new(CloseCode::Unsupported, Party::Client).into())
            }
            (_, None) if method == Method::CONNECT || method == Method::TRACE => {
                Err(LocalReply::new(StatusCode::METHOD_NOT_ALLOWED).with_header(
                    ALLOW,
                    HeaderValue::from_static("GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"),
                ))
            }
            _ if method == Method::OPTIONS && self.head.uri().path() == "*" => {
                Err(LocalReply::new(StatusCode::NO_CONTENT))
            }
            _ if paths[0].is_none() => Err(LocalReply::bad_request(
                RequestPath::new(self.head.uri().path()).err().map_or("", |error| error.0),
            )),
            (HostMatch::RedirectToHttps(443), _) => Err(self.redirect_to_https(format_args!(""))),
            (HostMatch::RedirectToHttps(port), _) => {
                Err(self.redirect_to_https(format_args!(":{port}")))
            }
            _ => Ok(()),
        }
    }

    fn redirect_to_https(&self, port: std::fmt::Arguments<'_>) -> Box<LocalReply> {
        match self.meta.summary.host() {
            "" => LocalReply::bad_request("it names no host"),
            host => LocalReply::redirect(
                StatusCode::PERMANENT_REDIRECT,
                &format!("https://{host}{port}{}", self.location("")),
            ),
        }
    }

    /// Turns the head into the one that an origin is to get, but for what its version of HTTP adds.
    /// `stripped` is the path below the route's, if the origin is to get only that.
    async fn prepare_upstream(
        &mut self,
        user: Option<Arc<String>>,
        stripped: Option<String>,
    ) -> Result<RequestKind, Box<LocalReply>> {
        if user.is_none() {
            let RequestMeta { site, client, .. } = &self.meta;
            site.modules.strip_credentials(self.head.headers_mut(), client.ip()).await?;
        }
        let RequestMeta { site, connection, paths, is_forwarded, .. } = &self.meta;
        let uri = self.head.uri();
        let dialect = RequestKind::of(&self.head);
        let path = match stripped.as_deref() {
            Some("") => "/",
            Some(rest) => rest,
            None => paths.iter().flatten().last().map_or("/", RequestPath::as_str),
        };
        let authority = uri.authority().and_then(|it| it.as_str().parse().ok());
        if authority.is_some() || path != uri.path() {
            let target = uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
            *self.head.uri_mut() =
                target.try_into().map_err(|_| LocalReply::bad_request("its target is too long"))?;
        }
        let mut headers = std::mem::take(self.head.headers_mut());
        BodyFraming::content_length(&headers).map_err(|error| LocalReply::bad_request(error.0))?;
        h1::strip_hop_by_hop(&mut headers);
        match authority {
            Some(authority) => _ = headers.insert(HOST, authority),
            None if !headers.contains_key(HOST) => {
                headers.extend(connection.server.to_string().parse().map(|own| (HOST, own)))
            }
            None => {}
        }
        h1::join_cookies(&mut headers);
        forwarded::strip(&mut headers, *is_forwarded);
        if *is_forwarded && site.modules.has_auth() {
            headers.remove(forwarded::USER);
        }
        connection.forwarded.add_to(&mut headers);
        if let Some(user) = user {
            headers.remove(AUTHORIZATION);
            headers.extend(
                HeaderValue::from_bytes(user.as_bytes()).map(|user| (Some(forwarded::USER), user)),
            );
        }
        site.modules.edit_request(&self.info(None), &mut headers);
        *self.head.headers_mut() = headers;
        Ok(dialect)
    }

    async fn serve_claimed_host(&mut self, reply: ServerStream, dialect: RequestKind) {
        match self.meta.site.claimed_host(self.meta.summary.host()).await {
            Some(tenant) => {
                self.claimed_host = Some(tenant.clone());
                tenant.origin.serve(self, reply, dialect).await
            }
            None => {
                self.send_local_reply(
                    reply.split(),
                    // Anyone can make up such a name, so it is no fault of the site.
                    CloseReason::new(CloseCode::NodeDown, Party::Client)
                        .with_detail("no node publishes this host name")
                        .into(),
                )
                .await
            }
        }
    }

    fn info(&self, status: Option<StatusCode>) -> RequestInfo<'_> {
        let RequestMeta { client, summary, paths, .. } = &self.meta;
        let head = &self.head;
        RequestInfo { client: client.ip(), host: summary.host(), paths, head, status }
    }
}
