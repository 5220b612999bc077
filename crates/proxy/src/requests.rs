//! The proxy as an HTTP handler, for any version. Each request is one flow.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{DrainGuard, Stream};
use farspan_http::client::{Connection, SendOptions};
use farspan_http::http2::ConnectionMode;
use farspan_http::proto::h1::{self, BodyFraming};
use farspan_http::proto::masque::{self, ExtendedConnect, MasqueKind};
use farspan_http::server::{InlineRequest, ServerStream, Upgrade, rejection};
use farspan_http::{Body, Handler, HandlerResult, RequestContext};
use farspan_model::{Authority, CloseCode, CloseReason, Party, Protocol};
use farspan_net::ReadAhead;
use farspan_service::login::LoginAttempt;
use farspan_service::{EndOf, FlowKind, Frontend, HttpConnection, Tcp, Udp};
use http::header::{AUTHORIZATION, CONNECTION, HOST, PROXY_AUTHORIZATION, VIA};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use tokio::sync::watch;

use crate::connect::ProxyRequest;
use crate::connect_ip::IpTunnelRequest;
use crate::{ProxyClient, ProxyState, socks};

type Context = RequestContext<RequestMeta>;

/// One client's connection to the proxy.
pub(crate) struct ProxyFrontend {
    pub proxy: Arc<ProxyState>,
    pub connection: HttpConnection,
}

struct RequestMeta {
    proxy: Arc<ProxyState>,
    /// The proxy's address that the client has connected to.
    server: SocketAddr,
    /// A draining node waits for a UDP or IP tunnel, because it has an end, unlike other UDP flows.
    _drain_guard: Option<DrainGuard>,
}

impl Frontend for ProxyFrontend {
    const MODE: ConnectionMode = ConnectionMode::Tunnels;

    fn connection(&self) -> &HttpConnection {
        &self.connection
    }

    fn is_stopping(&self) -> watch::Receiver<bool> {
        self.proxy.is_stopping.subscribe()
    }

    fn on_request(&self, head: Request<()>, stream: ServerStream) -> Option<InlineRequest> {
        let protocol = protocol_of(&head);
        let meta = RequestMeta {
            proxy: self.proxy.clone(),
            server: self.connection.server,
            _drain_guard: (protocol != Protocol::Tcp).then(|| self.connection.state.drain_guard()),
        };
        stream.serve(head, self.proxy.clone(), self.connection.open_flow(protocol), meta)
    }

    fn on_socks(self, stream: Stream, read_ahead: ReadAhead) {
        let HttpConnection { sample, server, guard, .. } = self.connection;
        let client = SocketAddr::new(sample.client.ip().to_canonical(), sample.client.port());
        let peer = ProxyClient { client, server, sni: sample.sni };
        socks::spawn(self.proxy, peer, stream, read_ahead, guard);
    }
}

impl Handler<RequestMeta> for ProxyState {
    async fn handle(&self, request: Request<Body>, context: &mut Context) -> HandlerResult {
        context.check_cancelled()?;
        let upgrade = match protocol_of(&request) {
            _ if request.method() != Method::CONNECT => return forward(request, context).await,
            Protocol::Tcp => connect::<Tcp>(&request, context).await.map(Upgrade::Tcp),
            Protocol::Udp => connect::<Udp>(&request, context).await.map(Upgrade::Udp),
            Protocol::Ip => connect_ip(&request, context).await,
        };
        Ok(upgrade.map_or_else(rejection, |upgrade| Response::new(upgrade.into())))
    }
}

/// Authorizes the request, and dials its target.
async fn connect<K: FlowKind>(
    request: &Request<Body>,
    context: &mut Context,
) -> Result<EndOf<K>, CloseReason> {
    let RequestMeta { proxy, server, .. } = &context.meta;
    let headers = request.headers();
    let target = match h1::tokens(headers, VIA).any(|hop| hop == proxy.pseudonym.as_bytes()) {
        true => Err(CloseCode::LoopDetected
            .by(Party::Node)
            .with_detail("the request has been here before")),
        false => parse_target(request),
    };
    let login = headers.get(PROXY_AUTHORIZATION).and_then(LoginAttempt::from_header);
    let via: Vec<_> = headers.get_all(VIA).iter().chain([&proxy.pseudonym]).cloned().collect();
    let request = ProxyRequest {
        login: login.as_ref(),
        target,
        via: &via,
        server: *server,
        dont_fragment: true,
    };
    let (target, options) = proxy.connect::<K>(&mut context.permit, request).await?;
    context.idle_timeout = options.idle_timeout;
    Ok(target)
}

async fn connect_ip(
    request: &Request<Body>,
    context: &mut Context,
) -> Result<Upgrade, CloseReason> {
    let headers = request.headers();
    // RFC 9484 §11 has the credentials in `Authorization`.
    let login = headers.get(PROXY_AUTHORIZATION).or(headers.get(AUTHORIZATION));
    let login = login.and_then(LoginAttempt::from_header);
    let scope = masque::parse_ip_path(request.uri().path()).ok_or_else(|| {
        bad_request(
            "the path must be /.well-known/masque/ip/TARGET/PROTOCOL/, where either may be *",
        )
    });
    let request = IpTunnelRequest {
        login: login.as_ref(),
        scope,
        device: headers.get(masque::DEVICE_HEADER),
    };
    let proxy = context.meta.proxy.clone();
    let tunnel = proxy.open_ip_tunnel(&mut context.permit, request).await?;
    Ok(Upgrade::Ip(Box::new(|permit, capsules| {
        Box::pin(async move { tunnel.run(&proxy, &permit, capsules).await })
    })))
}

/// Forwards a plain request, on a connection of its own to its origin.
async fn forward(mut request: Request<Body>, context: &mut Context) -> HandlerResult {
    let origin = match connect::<Tcp>(&request, context).await {
        Ok(origin) => Connection::Http1(origin),
        Err(close_reason) => return Ok(rejection(close_reason)),
    };
    let pseudonym = &context.meta.proxy.pseudonym;
    to_origin_form(&mut request, pseudonym);
    let on_interim = |mut head: Response<()>| {
        pass_hop(head.headers_mut(), pseudonym);
        context.send_interim(head);
    };
    let options = SendOptions {
        permit: Some(&context.permit),
        idle_timeout: context.idle_timeout,
        on_interim: &on_interim,
        ..SendOptions::new(context.permit.budget())
    };
    match origin.send(&mut request, &options).await.map_err(|error| error.close_reason) {
        Ok(mut response) => {
            pass_hop(response.headers_mut(), pseudonym);
            Ok(response.map(|body| body.into_body(drop)))
        }
        Err(close_reason) if close_reason.by == Party::Client => Err(close_reason),
        Err(close_reason) => Ok(rejection(close_reason)),
    }
}

/// An extended CONNECT of an unknown kind counts as UDP until it is refused.
fn protocol_of<B>(request: &Request<B>) -> Protocol {
    match request.extensions().get::<ExtendedConnect>() {
        None => Protocol::Tcp,
        Some(_) if MasqueKind::of(request) == Some(MasqueKind::Ip) => Protocol::Ip,
        Some(_) => Protocol::Udp,
    }
}

fn parse_target(request: &Request<Body>) -> Result<Authority, CloseReason> {
    let uri = request.uri();
    if request.extensions().get::<ExtendedConnect>().is_some() {
        if MasqueKind::of(request) != Some(MasqueKind::Udp) {
            return Err(CloseCode::Unsupported
                .by(Party::Client)
                .with_detail("this proxy has no such kind of tunnel"));
        }
        return masque::parse_udp_path(uri.path())
            .ok_or_else(|| bad_request("the path must be /.well-known/masque/udp/HOST/PORT/"));
    }
    if request.method() == Method::CONNECT {
        let authority = uri.authority().filter(|_| uri.scheme().is_none());
        let target = authority.and_then(|authority| authority.as_str().parse().ok());
        return target.ok_or_else(|| bad_request("CONNECT needs HOST:PORT"));
    }
    if uri.scheme_str() != Some("http") {
        return Err(bad_request("this is a proxy; ask it for an http:// URL in full, or CONNECT"));
    }
    BodyFraming::content_length(request.headers()).map_err(|error| bad_request(error.0))?;
    let host = host(uri).trim_end_matches(':');
    let target = host.parse().or_else(|_| format!("{host}:80").parse());
    target.map_err(|_| bad_request("the URL has no valid host and port"))
}

/// Returns the URL's authority without its user.
fn host(uri: &Uri) -> &str {
    uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

/// Moves the URL's host into `Host` (RFC 9112 §3.2.2).
fn to_origin_form(request: &mut Request<Body>, pseudonym: &HeaderValue) {
    let uri = std::mem::take(request.uri_mut());
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", uri.path()).parse().unwrap_or_default();
    let headers = request.headers_mut();
    pass_hop(headers, pseudonym);
    if let Ok(host) = host(&uri).parse() {
        headers.insert(HOST, host);
    }
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    h1::join_cookies(headers);
}

/// Removes the fields that were for the last hop, and adds this proxy to `Via`.
fn pass_hop(headers: &mut HeaderMap, pseudonym: &HeaderValue) {
    h1::strip_hop_by_hop(headers);
    headers.append(VIA, pseudonym.clone());
}

fn bad_request(why: &str) -> CloseReason {
    CloseCode::BadRequest.by(Party::Client).with_detail(why)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(method: Method, uri: &str) -> Request<Body> {
        Request::builder().method(method).uri(uri).body(Body::default()).unwrap()
    }

    #[test]
    fn a_target_comes_from_an_authority_or_a_full_http_url() {
        let target =
            |method, uri| parse_target(&request(method, uri)).ok().map(|target| target.to_string());
        assert_eq!(target(Method::CONNECT, "app.test:443").unwrap(), "app.test:443");
        assert_eq!(target(Method::GET, "http://ana@app.test/a").unwrap(), "app.test:80");
        assert_eq!(target(Method::CONNECT, "app.test"), None);
        assert_eq!(target(Method::GET, "https://app.test/"), None);
        assert_eq!(target(Method::GET, "/a"), None);
    }

    #[test]
    fn an_origin_gets_neither_the_full_url_nor_the_proxys_credentials() {
        let mut request = request(Method::GET, "http://ana@app.test:81/a?b");
        request.headers_mut().insert(PROXY_AUTHORIZATION, "Bearer secret".parse().unwrap());
        to_origin_form(&mut request, &"1.1 proxy".parse().unwrap());
        assert_eq!(request.uri(), "/a?b");
        assert_eq!(request.headers()[HOST], "app.test:81");
        assert_eq!(request.headers()[VIA], "1.1 proxy");
        assert!(!request.headers().contains_key(PROXY_AUTHORIZATION));
    }
}
