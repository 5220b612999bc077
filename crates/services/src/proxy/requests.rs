//! HTTP requests, of any version. Each is one flow.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Permit, Terms, carry_datagrams, carry_stream};
use farspan_model::{Authority, Ending, Party, Protocol, Reason};
use farspan_transport::http::{Exchange, Reply};
use farspan_wire::http1::{self, Framing};
use farspan_wire::masque::{self, Extended};
use farspan_wire::refusal;
use http::header::{AUTHORIZATION, CONNECTION, HOST, PROXY_AUTHORIZATION, VIA};
use http::{HeaderValue, Method, Request, Response, Uri};

use super::charter::Wish;
use super::{Desk, Visitor, vpn};
use crate::kind::{EndOf, Kind, Tcp, Udp};
use crate::login::LoginAttempt;

/// A request that has yet to be answered. It is boxed, so that an open flow does not carry it.
struct Pending {
    desk: Arc<Desk>,
    server: SocketAddr,
    head: Request<()>,
    reply: Reply,
}

/// Runs a request as a task on this thread.
pub(super) fn take(desk: &Arc<Desk>, visitor: &Visitor, head: Request<()>, reply: Reply) {
    let protocol = match head.extensions().get::<Extended>() {
        None => Protocol::Tcp,
        Some(_) if masque::Kind::of(&head) == Some(masque::Kind::Ip) => Protocol::Ip,
        Some(_) => Protocol::Udp,
    };
    let (is_connect, permit) = (head.method() == Method::CONNECT, desk.open(protocol, visitor));
    let pending = Box::new(Pending { desk: desk.clone(), server: visitor.server, head, reply });
    match protocol {
        _ if !is_connect => permit.spawn(|permit| forward(permit, pending)),
        Protocol::Tcp => permit.spawn(|permit| tunnel_stream(permit, pending)),
        Protocol::Udp => permit.spawn(|permit| tunnel_datagrams(permit, pending)),
        Protocol::Ip => permit.spawn(|permit| tunnel_packets(permit, pending)),
    }
}

async fn tunnel_stream(permit: Permit, pending: Box<Pending>) {
    let open = async {
        let (permit, pending, (target, mut terms)) = pending.open::<Tcp>(permit).await?;
        match pending.reply.accept_stream().await {
            Ok((client, early)) => {
                terms.early = early;
                Some((permit, client, target, terms))
            }
            Err(ending) => {
                permit.close(&[&target], ending);
                None
            }
        }
    };
    let Some((permit, client, target, terms)) = &mut Box::pin(open).await else { return };
    if let Err(ending) = carry_stream(permit, [client, target], terms, &|| {}).await {
        permit.close(&[client], ending);
    }
}

async fn tunnel_datagrams(permit: Permit, pending: Box<Pending>) {
    // A tunnel has an end to wait for, which other UDP flows lack.
    let _hold = pending.desk.account.hold();
    let Some((permit, pending, (target, mut terms))) = Box::pin(pending.open::<Udp>(permit)).await
    else {
        return;
    };
    match Box::pin(pending.reply.accept_capsules(masque::Kind::Udp, permit.budget())).await {
        Ok(client) => {
            let client = client.into_end();
            if let Err(ending) =
                carry_datagrams(&permit, [&client, &target], &mut terms, &|| {}).await
            {
                permit.close(&[&client], ending);
            }
        }
        Err(ending) => permit.close(&[&target], ending),
    }
}

async fn tunnel_packets(mut permit: Permit, pending: Box<Pending>) {
    let (desk, head) = (pending.desk.clone(), &pending.head);
    // RFC 9484 §11 has the credentials in `Authorization`.
    let login =
        [PROXY_AUTHORIZATION, AUTHORIZATION].iter().find_map(|name| head.headers().get(name));
    let login = login.and_then(LoginAttempt::from_header);
    let bad = || {
        Ending::new(Reason::BadRequest, Party::Client).because(
            "the path must be /.well-known/masque/ip/TARGET/PROTOCOL/, where either may be *",
        )
    };
    let wish = vpn::Wish {
        login: login.as_ref(),
        scope: masque::scope(head.uri().path()).ok_or_else(bad),
        device: head.headers().get(masque::DEVICE),
    };
    let (_hold, outcome) =
        (desk.account.hold(), pending.unless_cancelled(desk.grant_tunnel(&mut permit, wish)).await);
    let Some((permit, pending, tunnel)) = pending.or_refuse(permit, outcome).await else { return };
    match pending.reply.accept_capsules(masque::Kind::Ip, permit.budget()).await {
        Ok(capsules) => tunnel.carry(&desk, &permit, capsules).await,
        Err(ending) => permit.end(ending),
    }
}

/// A plain request, which gets a connection of its own to its origin.
async fn forward(permit: Permit, pending: Box<Pending>) {
    let Some((permit, pending, (origin, mut terms))) = Box::pin(pending.open::<Tcp>(permit)).await
    else {
        return;
    };
    let Pending { desk, head, reply, .. } = *pending;
    let (has_body, method) = (reply.has_body(), head.method().clone());
    let (client, mut responder) = reply.into_message();
    let exchange = Exchange::by_http1(
        origin,
        &mut for_origin(head, &desk.pseudonym),
        has_body,
        permit.budget(),
    );
    let respond = |mut response: Response<()>| {
        http1::strip_hop_by_hop(response.headers_mut());
        response.headers_mut().append(VIA, desk.pseudonym.clone());
        responder.send(response);
    };
    match exchange.relay(&permit, &client, &mut terms, None, respond).await {
        Ok(()) => {}
        Err(ending) if ending.by == Party::Client => permit.close(&[&client], ending),
        Err(ending) => {
            permit.end(ending.clone());
            responder.refuse(&client, &method, refusal::response(&ending)).await;
        }
    }
}

impl Pending {
    /// Nothing if the request has been refused or given up.
    async fn open<K: Kind>(
        self: Box<Self>,
        mut permit: Permit,
    ) -> Option<(Permit, Box<Self>, (EndOf<K>, Terms))> {
        let (headers, own) = (self.head.headers(), &self.desk.pseudonym);
        let target = match http1::tokens(headers, VIA).any(|hop| hop == own.as_bytes()) {
            true => Err(Ending::new(Reason::LoopDetected, Party::Node)
                .because("the request has been here before")),
            false => target(&self.head),
        };
        let (login, via) = (
            headers.get(PROXY_AUTHORIZATION).and_then(LoginAttempt::from_header),
            headers.get_all(VIA).iter().chain([own]).cloned().collect::<Vec<_>>(),
        );
        let wish = Wish {
            login: login.as_ref(),
            target,
            via: &via,
            server: self.server,
            is_unfragmented: true,
        };
        let outcome = self.unless_cancelled(self.desk.grant::<K>(&mut permit, wish)).await;
        self.or_refuse(permit, outcome).await
    }

    /// An error comes with whether the client still waits for it.
    async fn unless_cancelled<T>(
        &self,
        grant: impl Future<Output = Result<T, Ending>>,
    ) -> Result<T, (Ending, bool)> {
        tokio::select! {
            biased;
            ending = self.reply.cancelled() => Err((ending, false)),
            outcome = grant => outcome.map_err(|ending| (ending, true)),
        }
    }

    async fn or_refuse<T>(
        self: Box<Self>,
        permit: Permit,
        outcome: Result<T, (Ending, bool)>,
    ) -> Option<(Permit, Box<Self>, T)> {
        match outcome {
            Ok(granted) => return Some((permit, self, granted)),
            Err((ending, is_awaited)) => {
                permit.end(ending.clone());
                if is_awaited {
                    self.reply.refuse(self.head.method(), refusal::response(&ending)).await;
                }
            }
        }
        None
    }
}

fn target(head: &Request<()>) -> Result<Authority, Ending> {
    let (uri, bad) =
        (head.uri(), |why: &str| Ending::new(Reason::BadRequest, Party::Client).because(why));
    match (head.method(), head.extensions().get()) {
        (_, Some(Extended(_))) if masque::Kind::of(head) != Some(masque::Kind::Udp) => {
            Err(Ending::new(Reason::Unsupported, Party::Client)
                .because("this proxy has no such kind of tunnel"))
        }
        (_, Some(_)) => masque::target(uri.path())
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
            Framing::length(head.headers()).map_err(|error| bad(error.0))?;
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

fn for_origin(mut head: Request<()>, pseudonym: &HeaderValue) -> Request<()> {
    let host = host(head.uri()).parse().ok();
    let query = head.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *head.uri_mut() = format!("{}{query}", head.uri().path()).parse().unwrap_or_default();
    let headers = head.headers_mut();
    http1::strip_hop_by_hop(headers);
    headers.extend(host.map(|host| (Some(HOST), host)));
    headers.append(VIA, pseudonym.clone());
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    http1::join_cookies(headers);
    head
}
