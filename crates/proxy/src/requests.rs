//! HTTP requests, of any version. Each is one flow.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Permit, PumpOptions, pump_datagrams, pump_stream};
use farspan_http::proto::h1::BodyFraming;
use farspan_http::proto::masque::ExtendedConnect;
use farspan_http::proto::{h1, masque, proxy_status};
use farspan_http::{Exchange, ServerStream};
use farspan_model::{Authority, CloseCode, CloseReason, Party, Protocol};
use farspan_service::login::LoginAttempt;
use farspan_service::{EndOf, FlowKind, Tcp, Udp};
use http::header::{AUTHORIZATION, CONNECTION, HOST, PROXY_AUTHORIZATION, VIA};
use http::{HeaderValue, Method, Request, Response, Uri};

use super::connect::ProxyRequest;
use super::{ProxyClient, ProxyState, connect_ip};

/// A request that has yet to be answered. It is boxed, so that an open flow does not carry it.
struct PendingRequest {
    proxy: Arc<ProxyState>,
    server: SocketAddr,
    head: Request<()>,
    reply: ServerStream,
}

/// Runs a request as a task on this thread.
pub(super) fn spawn(
    desk: &Arc<ProxyState>,
    visitor: &ProxyClient,
    head: Request<()>,
    reply: ServerStream,
) {
    let protocol = match head.extensions().get::<ExtendedConnect>() {
        None => Protocol::Tcp,
        Some(_) if masque::MasqueKind::of(&head) == Some(masque::MasqueKind::Ip) => Protocol::Ip,
        Some(_) => Protocol::Udp,
    };
    let is_connect = head.method() == Method::CONNECT;
    let permit = desk.open_flow(protocol, visitor);
    let pending =
        Box::new(PendingRequest { proxy: desk.clone(), server: visitor.server, head, reply });
    match protocol {
        _ if !is_connect => permit.spawn(|permit| forward(permit, pending)),
        Protocol::Tcp => permit.spawn(|permit| connect_tcp(permit, pending)),
        Protocol::Udp => permit.spawn(|permit| connect_udp(permit, pending)),
        Protocol::Ip => permit.spawn(|permit| connect_ip(permit, pending)),
    }
}

async fn connect_tcp(permit: Permit, pending: Box<PendingRequest>) {
    let open = async {
        let (permit, pending, (target, mut terms)) = pending.open::<Tcp>(permit).await?;
        match pending.reply.accept_stream().await {
            Ok((client, early)) => {
                terms.early_data = early;
                Some((permit, client, target, terms))
            }
            Err(close_reason) => {
                permit.close(&[&target], close_reason);
                None
            }
        }
    };
    let Some((permit, client, target, terms)) = &mut Box::pin(open).await else { return };
    if let Err(close_reason) = pump_stream(permit, [client, target], terms, &|| {}).await {
        permit.close(&[client], close_reason);
    }
}

async fn connect_udp(permit: Permit, pending: Box<PendingRequest>) {
    // A tunnel has an end to wait for, which other UDP flows lack.
    let _hold = pending.proxy.service_state.drain_guard();
    let Some((permit, pending, (target, mut terms))) = Box::pin(pending.open::<Udp>(permit)).await
    else {
        return;
    };
    match Box::pin(pending.reply.accept_capsules(masque::MasqueKind::Udp, permit.budget())).await {
        Ok(client) => {
            let client = client.into_end();
            if let Err(close_reason) =
                pump_datagrams(&permit, [&client, &target], &mut terms, &|| {}).await
            {
                permit.close(&[&client], close_reason);
            }
        }
        Err(close_reason) => permit.close(&[&target], close_reason),
    }
}

async fn connect_ip(mut permit: Permit, pending: Box<PendingRequest>) {
    let desk = pending.proxy.clone();
    let head = &pending.head;
    // RFC 9484 §11 has the credentials in `Authorization`.
    let login =
        [PROXY_AUTHORIZATION, AUTHORIZATION].iter().find_map(|name| head.headers().get(name));
    let login = login.and_then(LoginAttempt::from_header);
    let bad = || {
        CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(
            "the path must be /.well-known/masque/ip/TARGET/PROTOCOL/, where either may be *",
        )
    };
    let wish = connect_ip::IpTunnelRequest {
        login: login.as_ref(),
        scope: masque::parse_ip_path(head.uri().path()).ok_or_else(bad),
        device: head.headers().get(masque::DEVICE_HEADER),
    };
    let _hold = desk.service_state.drain_guard();
    let outcome = pending.unless_cancelled(desk.open_ip_tunnel(&mut permit, wish)).await;
    let Some((permit, pending, tunnel)) = pending.or_reject(permit, outcome).await else { return };
    match pending.reply.accept_capsules(masque::MasqueKind::Ip, permit.budget()).await {
        Ok(capsules) => tunnel.run(&desk, &permit, capsules).await,
        Err(close_reason) => permit.end(close_reason),
    }
}

/// A plain request, which gets a connection of its own to its origin.
async fn forward(permit: Permit, pending: Box<PendingRequest>) {
    let Some((permit, pending, (origin, mut terms))) = Box::pin(pending.open::<Tcp>(permit)).await
    else {
        return;
    };
    let PendingRequest { proxy, head, reply, .. } = *pending;
    let has_body = reply.has_body();
    let method = head.method().clone();
    let (client, mut responder) = reply.into_trusted();
    let exchange = Exchange::http1(
        origin,
        &mut origin_request(head, &proxy.pseudonym),
        has_body,
        permit.budget(),
    );
    let respond = |mut response: Response<()>| {
        h1::strip_hop_by_hop(response.headers_mut());
        response.headers_mut().append(VIA, proxy.pseudonym.clone());
        responder.send(response);
    };
    match exchange.forward(&permit, &client, &mut terms, None, respond).await {
        Ok(()) => {}
        Err(close_reason) if close_reason.by == Party::Client => {
            permit.close(&[&client], close_reason)
        }
        Err(close_reason) => {
            permit.end(close_reason.clone());
            responder.reject(&client, &method, proxy_status::response(&close_reason)).await;
        }
    }
}

impl PendingRequest {
    /// Nothing if the request has been refused or given up.
    async fn open<K: FlowKind>(
        self: Box<Self>,
        mut permit: Permit,
    ) -> Option<(Permit, Box<Self>, (EndOf<K>, PumpOptions))> {
        let headers = self.head.headers();
        let own = &self.proxy.pseudonym;
        let target = match h1::tokens(headers, VIA).any(|hop| hop == own.as_bytes()) {
            true => Err(CloseReason::new(CloseCode::LoopDetected, Party::Node)
                .with_detail("the request has been here before")),
            false => parse_target(&self.head),
        };
        let login = headers.get(PROXY_AUTHORIZATION).and_then(LoginAttempt::from_header);
        let via = headers.get_all(VIA).iter().chain([own]).cloned().collect::<Vec<_>>();
        let wish = ProxyRequest {
            login: login.as_ref(),
            target,
            via: &via,
            server: self.server,
            dont_fragment: true,
        };
        let outcome = self.unless_cancelled(self.proxy.connect::<K>(&mut permit, wish)).await;
        self.or_reject(permit, outcome).await
    }

    /// An error comes with whether the client still waits for it.
    async fn unless_cancelled<T>(
        &self,
        grant: impl Future<Output = Result<T, CloseReason>>,
    ) -> Result<T, (CloseReason, bool)> {
        tokio::select! {
            biased;
            close_reason = self.reply.cancelled() => Err((close_reason, false)),
            outcome = grant => outcome.map_err(|close_reason| (close_reason, true)),
        }
    }

    async fn or_reject<T>(
        self: Box<Self>,
        permit: Permit,
        outcome: Result<T, (CloseReason, bool)>,
    ) -> Option<(Permit, Box<Self>, T)> {
        match outcome {
            Ok(granted) => return Some((permit, self, granted)),
            Err((close_reason, is_awaited)) => {
                permit.end(close_reason.clone());
                if is_awaited {
                    self.reply
                        .reject(self.head.method(), proxy_status::response(&close_reason))
                        .await;
                }
            }
        }
        None
    }
}

fn parse_target(head: &Request<()>) -> Result<Authority, CloseReason> {
    let uri = head.uri();
    let bad = |why: &str| CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(why);
    match (head.method(), head.extensions().get()) {
        (_, Some(ExtendedConnect(_)))
            if masque::MasqueKind::of(head) != Some(masque::MasqueKind::Udp) =>
        {
            Err(CloseReason::new(CloseCode::Unsupported, Party::Client)
                .with_detail("this proxy has no such kind of tunnel"))
        }
        (_, Some(_)) => masque::parse_udp_path(uri.path())
            .ok_or_else(|| bad("the path must be /.well-known/masque/udp/HOST/PORT/")),
        (&Method::CONNECT, None) => {
            let authority = uri
                .authority()
                .filter(|_| uri.scheme().is_none())
                .and_then(|authority| authority.as_str().parse().ok());
            authority.ok_or_else(|| bad("CONNECT needs HOST:PORT"))
        }
        _ if uri.scheme_str() != Some("http") => {
            Err(bad("this is a proxy; ask it for an http:// URL in full, or CONNECT"))
        }
        _ => {
            BodyFraming::content_length(head.headers()).map_err(|error| bad(error.0))?;
            let authority = host(uri).trim_end_matches(':');
            let target = authority.parse().or_else(|_| format!("{authority}:80").parse());
            target.map_err(|_| bad("the URL has no valid host and port"))
        }
    }
}

/// The authority without its user.
fn host(uri: &Uri) -> &str {
    uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

fn origin_request(mut head: Request<()>, pseudonym: &HeaderValue) -> Request<()> {
    let host = host(head.uri()).parse().ok();
    let query = head.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *head.uri_mut() = format!("{}{query}", head.uri().path()).parse().unwrap_or_default();
    let headers = head.headers_mut();
    h1::strip_hop_by_hop(headers);
    headers.extend(host.map(|host| (Some(HOST), host)));
    headers.append(VIA, pseudonym.clone());
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    h1::join_cookies(headers);
    head
}
