//! One request, from its head to its record: admission, the modules' phases, the route, and what
//! every response gets on its way out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use farspan_config::HostUse;
use farspan_flow::{Permit, Stream};
use farspan_model::{Ending, HttpRequest, Party, Protocol, Reason, Sighting, Stage};
use farspan_transport::http::{Bodiless, Last, Reply, Responder};
use farspan_wire::http1::Framing;
use farspan_wire::location::{Path, Prefix};
use farspan_wire::masque::Extended;
use farspan_wire::{forwarded, http1};
use http::header::{ALLOW, ALT_SVC, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, DATE, HOST};
use http::{HeaderValue, Method, Request, Response, StatusCode};

use super::answer::{Answer, date};
use super::files::Folder;
use super::lobby::Visitor;
use super::modules::{Detour, Facts, Session};
use super::origin::{Dialect, Origin};
use super::tenants::Tenant;
use super::{Site, Source, allowed_hosts, cookies, files};

const CHALLENGES: &str = "/.well-known/acme-challenge/";

/// What its host means to the port that a request has come to.
#[derive(Clone, Copy)]
pub(super) enum Welcome {
    Served,
    /// To HTTPS, on that port.
    Redirected(u16),
    Malformed,
    Unknown,
    /// It must ask on a connection of its own.
    Misdirected,
    /// By the site's `allowed_hosts`.
    NotAllowed,
}

/// What is known of a request beside its head.
pub(super) struct Arrival {
    pub site: Arc<Site>,
    pub visitor: Arc<Visitor>,
    /// The sender, or whom a trusted sender names.
    pub client: SocketAddr,
    pub summary: Arc<HttpRequest>,
    /// As it was asked for, and as a module has rewritten it.
    paths: [Option<Path>; 2],
    welcome: Welcome,
    /// What its URL names.
    port: Option<u16>,
    is_forwarded: bool,
}

/// A request that has yet to be answered.
pub(super) struct Visit {
    pub arrival: Arrival,
    pub head: Request<()>,
    pub permit: Permit,
    session: Session,
    /// Whom it is passed to, if it is for a published name.
    tenant: Option<Arc<Tenant>>,
}

/// Where a request that the modules have let through goes.
enum Destination {
    Origin(Arc<Origin>, Dialect),
    /// With the route's path, and the path inside the folder.
    Files(Arc<Folder>, Prefix, String),
    Tenant(Dialect),
}

/// Runs a request as a task on this thread.
pub(super) fn take(arrival: Arrival, head: Request<()>, reply: Reply) {
    let permit = arrival.site.account.open(Protocol::Tcp, arrival.client);
    let mut record = permit.record();
    (record.sni, record.request) =
        (arrival.visitor.seen.sni.clone(), Some(arrival.summary.clone()));
    drop(record);
    // Boxed, since the runtime copies a task several times.
    permit.spawn(|permit| {
        Box::pin(async move {
            let mut visit =
                Visit { arrival, head, permit, session: Session::default(), tenant: None };
            match visit.decide().await {
                Ok(Destination::Origin(origin, dialect)) => {
                    origin.serve(&mut visit, reply, dialect).await
                }
                Ok(Destination::Files(files, prefix, path)) => {
                    Box::pin(files::serve(&visit, reply, &files, (&prefix, &path))).await
                }
                Ok(Destination::Tenant(dialect)) => {
                    Box::pin(visit.serve_tenant(reply, dialect)).await
                }
                Err(answer) => Box::pin(visit.answer(reply.split(), answer)).await,
            }
        })
    });
}

impl Arrival {
    pub fn new(
        site: &Arc<Site>,
        visitor: &Arc<Visitor>,
        welcome: Welcome,
        head: &Request<()>,
        (host, port): (&str, Option<u16>),
    ) -> Self {
        let (sender, path) = (visitor.seen.client, Path::new(head.uri().path()).ok());
        let trusted =
            site.plan.trust_forwarded.as_ref().filter(|trusted| trusted.admits(sender.ip()));
        let named: Option<IpAddr> =
            trusted.and_then(|trusted| forwarded::client(head.headers(), |ip| trusted.admits(ip)));
        Self {
            site: site.clone(),
            visitor: visitor.clone(),
            client: named.map_or(sender, |ip| (ip, 0).into()),
            summary: HttpRequest::new(
                head.method().as_str(),
                host,
                path.as_ref().map_or(head.uri().path(), Path::as_str),
            )
            .into(),
            paths: [path, None],
            welcome,
            port,
            is_forwarded: trusted.is_some(),
        }
    }
}

impl Visit {
    /// Completes a head that is about to go to the client.
    pub fn finish(&self, response: &mut Response<()>) {
        let (Arrival { site, visitor, summary, port, .. }, status) =
            (&self.arrival, response.status());
        http1::strip_hop_by_hop(response.headers_mut());
        if let Some(tenant) = &self.tenant {
            cookies::restrict_domains(response.headers_mut(), &tenant.cookie_domains);
        }
        if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS {
            return;
        }
        summary.answer(status.as_u16());
        site.counters.count_response(status);
        let headers = response.headers_mut();
        // Clients of HTTP/2 refuse what HTTP/1.1 lets pass, such as a length that is given twice.
        match Framing::length(headers).ok().flatten().filter(|_| status != StatusCode::NO_CONTENT) {
            None => _ = headers.remove(CONTENT_LENGTH),
            Some(length) => _ = headers.insert(CONTENT_LENGTH, length.into()),
        }
        // An origin's alternatives are on its own network.
        match (
            visitor.is_secure && site.service.protocols.contains(&Protocol::Udp),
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
        site.modules.edit_response(&self.facts(Some(status)), headers);
    }

    pub async fn answer(&self, (client, mut responder): (Stream, Responder), answer: Box<Answer>) {
        let Answer { mut head, mut body, ending } = *answer;
        let status = head.status();
        if let Some(page) = self.arrival.site.modules.error_page(&self.facts(Some(status))) {
            head.headers_mut().insert(CONTENT_TYPE, page.media_type);
            body = page.body;
        }
        if !Framing::is_bodiless(status, &Method::GET) {
            head.headers_mut().insert(CONTENT_LENGTH, body.len().into());
        }
        if Framing::is_bodiless(status, self.head.method()) {
            head.extensions_mut().insert(Bodiless);
            body.clear();
        }
        // What follows may have been meant for the tunnel (RFC 9931).
        if self.head.method() == Method::CONNECT {
            head.extensions_mut().insert(Last);
        }
        self.finish(&mut head);
        self.permit.record().ending.get_or_insert(ending);
        if responder.answer(&client, head, &body).await {
            self.permit.record().bytes_down = body.len() as u64;
        }
    }

    /// Asks for the credentials that `path` needs, which is another name for what the request gets.
    pub async fn authenticate_as(&self, path: impl FnOnce() -> Path) -> Result<(), Box<Answer>> {
        let modules = &self.arrival.site.modules;
        if modules.has_auth() {
            let facts = Facts { paths: &[Some(path())], ..self.facts(None) };
            modules.log_in(&facts, &self.permit, &self.session).await?;
        }
        Ok(())
    }

    pub fn asks_for_folder(&self) -> bool {
        self.arrival.paths[0].as_ref().is_some_and(|path| path.as_str().ends_with('/'))
    }

    /// The path as it was asked for, with `tail` and the query.
    pub fn location(&self, tail: &str) -> String {
        let path = self.arrival.paths[0].as_ref().map_or("/", Path::as_str);
        [path, tail]
            .into_iter()
            .chain(self.head.uri().query().into_iter().flat_map(|query| ["?", query]))
            .collect()
    }

    async fn decide(&mut self) -> Result<Destination, Box<Answer>> {
        if let Some(allowed) = &self.arrival.site.plan.allowed_hosts
            && matches!(self.arrival.welcome, Welcome::Served | Welcome::Redirected(_))
            && !Box::pin(self.arrival.has_allowed_host(allowed)).await
        {
            self.arrival.welcome = Welcome::NotAllowed;
        }
        self.admit()?;
        let site = self.arrival.site.clone();
        match site.modules.detour(&self.facts(None)) {
            Some(Detour::Redirect(status, to)) => return Err(Answer::redirect(status, &to)),
            Some(Detour::Rewrite(to)) => {
                self.arrival.paths[1] =
                    Some(Path::new(&to).map_err(|error| Answer::bad_request(error.0))?)
            }
            None => {}
        }
        site.modules.limit(&self.facts(None))?;
        let user = site.modules.log_in(&self.facts(None), &self.permit, &self.session).await?;
        let (Some(path), host) =
            (self.arrival.paths.iter().flatten().last(), self.arrival.summary.host())
        else {
            return Err(Answer::new(StatusCode::BAD_REQUEST));
        };
        let host_use = site.hosts.get(Some(host));
        let route = site.routes.longest(path).filter(|_| host_use.is_some());
        match route {
            _ if host_use == Some(&HostUse::Offered) => {
                Ok(Destination::Tenant(self.prepare(user, None).await?))
            }
            Some((prefix, Source::Files(files))) => {
                Ok(Destination::Files(files.clone(), prefix.clone(), path.below(prefix)))
            }
            Some((prefix, Source::Origin { origin, strips_path })) => {
                let stripped = strips_path.then(|| path.below(prefix));
                Ok(Destination::Origin(origin.clone(), self.prepare(user, stripped).await?))
            }
            None => Err(Answer::new(StatusCode::NOT_FOUND)),
        }
    }

    /// All that comes before the modules.
    fn admit(&self) -> Result<(), Box<Answer>> {
        let (Arrival { site, visitor, summary, client, paths, welcome, .. }, method) =
            (&self.arrival, self.head.method());
        // No rule may stop a CA, whose addresses nobody can list.
        if let Some(proof) = summary
            .path()
            .strip_prefix(CHALLENGES)
            .and_then(|token| site.acme.key_authorization(token))
        {
            return Err(Box::new(Answer { body: proof.into(), ..*Answer::new(StatusCode::OK) }));
        }
        let seen =
            Sighting { client: *client, request: Some(summary.clone()), ..visitor.seen.clone() };
        let barred = self
            .arrival
            .is_forwarded
            .then(|| {
                site.sentry.objection(Protocol::Tcp, client.ip(), std::time::SystemTime::now())
            })
            .flatten();
        barred
            .map_or_else(|| site.sentry.judge(Stage::Request, seen), Err)
            .map_err(Ending::from)?;
        match welcome {
            Welcome::Malformed => {
                return Err(Answer::bad_request("it does not name exactly one valid host"));
            }
            Welcome::Unknown => return Err(Answer::new(StatusCode::NOT_FOUND)),
            Welcome::Misdirected => return Err(Answer::new(StatusCode::MISDIRECTED_REQUEST)),
            Welcome::NotAllowed => return Err(allowed_hosts::refusal()),
            Welcome::Served | Welcome::Redirected(_) => self.permit.admit()?,
        }
        match (welcome, self.head.extensions().get()) {
            (_, Some(Extended(protocol))) if !protocol.eq_ignore_ascii_case("websocket") => {
                Err(Ending::new(Reason::Unsupported, Party::Client).into())
            }
            (_, None) if method == Method::CONNECT || method == Method::TRACE => Err(Answer::new(
                StatusCode::METHOD_NOT_ALLOWED,
            )
            .with(ALLOW, HeaderValue::from_static("GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"))),
            _ if method == Method::OPTIONS && self.head.uri().path() == "*" => {
                Err(Answer::new(StatusCode::NO_CONTENT))
            }
            _ if paths[0].is_none() => Err(Answer::bad_request(
                Path::new(self.head.uri().path()).err().map_or("", |error| error.0),
            )),
            (Welcome::Redirected(443), _) => Err(self.redirect(format_args!(""))),
            (Welcome::Redirected(port), _) => Err(self.redirect(format_args!(":{port}"))),
            _ => Ok(()),
        }
    }

    fn redirect(&self, port: std::fmt::Arguments<'_>) -> Box<Answer> {
        match self.arrival.summary.host() {
            "" => Answer::bad_request("it names no host"),
            host => Answer::redirect(
                StatusCode::PERMANENT_REDIRECT,
                &format!("https://{host}{port}{}", self.location("")),
            ),
        }
    }

    /// Turns the head into the one that an origin is to get, but for what its version of HTTP adds.
    /// `stripped` is the path below the route's, if the origin is to get only that.
    async fn prepare(
        &mut self,
        user: Option<Arc<String>>,
        stripped: Option<String>,
    ) -> Result<Dialect, Box<Answer>> {
        if user.is_none() {
            let Arrival { site, client, .. } = &self.arrival;
            site.modules.remove_secrets(self.head.headers_mut(), client.ip()).await?;
        }
        let (Arrival { site, visitor, paths, is_forwarded, .. }, uri) =
            (&self.arrival, self.head.uri());
        let dialect = Dialect::of(&self.head);
        let path = match stripped.as_deref() {
            Some("") => "/",
            Some(rest) => rest,
            None => paths.iter().flatten().last().map_or("/", Path::as_str),
        };
        let authority = uri.authority().and_then(|it| it.as_str().parse().ok());
        if authority.is_some() || path != uri.path() {
            let target = uri.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
            *self.head.uri_mut() =
                target.try_into().map_err(|_| Answer::bad_request("its target is too long"))?;
        }
        let mut headers = std::mem::take(self.head.headers_mut());
        Framing::length(&headers).map_err(|error| Answer::bad_request(error.0))?;
        http1::strip_hop_by_hop(&mut headers);
        match authority {
            Some(authority) => _ = headers.insert(HOST, authority),
            None if !headers.contains_key(HOST) => {
                headers.extend(visitor.server.to_string().parse().map(|own| (HOST, own)))
            }
            None => {}
        }
        http1::join_cookies(&mut headers);
        forwarded::strip(&mut headers, *is_forwarded);
        if *is_forwarded && site.modules.has_auth() {
            headers.remove(forwarded::USER);
        }
        visitor.hop.add_to(&mut headers);
        if let Some(user) = user {
            headers.remove(AUTHORIZATION);
            headers.extend(
                HeaderValue::from_bytes(user.as_bytes()).map(|user| (Some(forwarded::USER), user)),
            );
        }
        site.modules.edit_request(&self.facts(None), &mut headers);
        *self.head.headers_mut() = headers;
        Ok(dialect)
    }

    async fn serve_tenant(&mut self, reply: Reply, dialect: Dialect) {
        match self.arrival.site.tenant(self.arrival.summary.host()).await {
            Some(tenant) => {
                self.tenant = Some(tenant.clone());
                tenant.origin.serve(self, reply, dialect).await
            }
            None => {
                self.answer(
                    reply.split(),
                    // Anyone can make up such a name, so it is no fault of the site.
                    Ending::new(Reason::NodeDown, Party::Client)
                        .because("no node publishes this host name")
                        .into(),
                )
                .await
            }
        }
    }

    fn facts(&self, status: Option<StatusCode>) -> Facts<'_> {
        let (Arrival { client, summary, paths, .. }, head) = (&self.arrival, &self.head);
        Facts { client: client.ip(), host: summary.host(), paths, head, status }
    }
}
