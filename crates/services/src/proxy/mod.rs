//! `[[proxy]]`: each request names its own target. A connection outlives reloads, so each of its
//! requests is judged by the [`ProxyRules`] that is in force then.

mod association;
mod charter;
mod requests;
mod socks;
mod users;
pub(crate) mod vpn;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use charter::ProxyRules;
use farspan_flow::{Permit, ServiceState};
use farspan_http::{ServeContext, http1, http2, http3};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Sample, Stage};
use farspan_net::tls::SecuredStream;
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use farspan_shield::ShieldHandle;
use http::HeaderValue;
use tokio::sync::watch;
use tokio::time::timeout;
use vpn::{GatewayContext, VpnGateway};

use crate::crowd::{ClientLimiter, ConnectionGuard};
pub(crate) use crate::login::UserStore;
use crate::route::Connector;

/// Of one client, apart from the tunnels that have an HTTP/1.1 or SOCKS5 connection to themselves.
const MAX_CONNECTIONS: usize = 4096;

pub(crate) struct Proxy {
    state: Arc<ProxyState>,
    rules: Arc<ProxyRules>,
}

/// What lasts through reloads.
struct ProxyState {
    service_state: Arc<ServiceState>,
    shield: Arc<ShieldHandle>,
    rules: watch::Sender<Arc<ProxyRules>>,
    is_stopping: watch::Sender<bool>,
    connections: ClientLimiter,
    /// What it adds to `Via`, and knows a loop by. It tells nothing about the node.
    pseudonym: HeaderValue,
}

/// Whom a connection is from.
#[derive(Clone)]
pub(crate) struct ProxyClient {
    pub client: SocketAddr,
    /// The address that it has called.
    pub server: SocketAddr,
    pub sni: Option<Arc<String>>,
}

impl Proxy {
    pub fn new(
        service: &Arc<farspan_config::ServiceConfig>,
        config: &Arc<farspan_config::ProxyConfig>,
        (account, shield): (&Arc<ServiceState>, &Arc<ShieldHandle>),
        connector: &Connector,
        keyring: UserStore,
        grounds: &GatewayContext<'_>,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let gateway = config
            .vpn
            .as_ref()
            .map(|vpn| {
                VpnGateway::for_config(vpn, account, grounds, previous.and_then(Self::gateway))
            })
            .transpose()?;
        let rules = Arc::new(ProxyRules::new(
            service,
            config,
            connector,
            keyring,
            gateway,
            previous.map(|it| &*it.rules),
        ));
        let state = previous.map(|it| it.state.clone()).unwrap_or_else(|| {
            let pseudonym = format!("1.1 farspan-{:08x}", fastrand::u32(..))
                .parse()
                .unwrap_or(HeaderValue::from_static("1.1 farspan"));
            Arc::new(ProxyState {
                service_state: account.clone(),
                shield: shield.clone(),
                rules: watch::Sender::new(rules.clone()),
                is_stopping: watch::Sender::new(false),
                connections: ClientLimiter::default(),
                pseudonym,
            })
        });
        Ok(Self { state, rules })
    }

    pub fn gateway(&self) -> Option<&Arc<VpnGateway>> {
        self.rules.gateway.as_ref()
    }

    /// Puts its charter in force, and returns how many open flows that forbids.
    pub fn start(&self) -> usize {
        if let Some((gateway, config)) = self.gateway().zip(self.rules.config.vpn.as_ref()) {
            gateway.start(config);
        }
        self.state.swap_rules(self.rules.clone())
    }

    /// The same with the rules and users of another plan.
    pub fn enforce_rules(
        &self,
        config: &Arc<farspan_config::ProxyConfig>,
        keyring: UserStore,
    ) -> usize {
        let own = &self.rules;
        self.state.swap_rules(
            ProxyRules::new(&own.service, config, &own.connector, keyring, None, Some(own)).into(),
        )
    }

    /// Tells clients to take their next requests elsewhere.
    pub fn stop(&self) {
        self.state.is_stopping.send_replace(true);
    }

    /// Ends what `successor` does not go on with.
    pub fn retire(&self, successor: Option<&Self>, reason: CloseCode) {
        let is_kept = |own: &&Arc<VpnGateway>| {
            successor.and_then(Self::gateway).is_some_and(|it| Arc::ptr_eq(it, own))
        };
        if let Some(gateway) = self.gateway().filter(|own| !is_kept(own)) {
            gateway.close(&CloseReason::new(reason, Party::Node));
        }
        if successor.is_none() {
            self.stop();
        }
    }

    pub fn is_stopping(&self) -> bool {
        *self.state.is_stopping.borrow()
    }

    pub fn admit(&self, client: IpAddr) -> Result<ConnectionGuard, CloseReason> {
        self.state.admit(client)
    }

    /// Serves a TCP connection, as a task on this thread.
    pub fn serve_tcp(
        &self,
        SecuredStream { stream, is_http2 }: SecuredStream,
        mut read_ahead: ReadAhead,
        visitor: ProxyClient,
        seat: ConnectionGuard,
    ) {
        let desk = self.state.clone();
        let is_plain = self.rules.service.tls.is_none();
        self.state.service_state.spawn_connection(visitor.client, async move {
            seat.attach();
            let mut take = |head, reply| requests::spawn(&desk, &visitor, head, reply);
            let first = if is_plain {
                timeout(HANDSHAKE_TIMEOUT, read_ahead.peek_byte(&stream))
                    .await
                    .unwrap_or(Err(socks::TIMED_OUT))
            } else {
                Ok(0)
            };
            let outcome = match first {
                Err(close_reason) => Err(close_reason),
                Ok(farspan_net::proto::socks::VERSION) => {
                    return socks::spawn(desk, visitor, stream, read_ahead, seat);
                }
                Ok(_) if is_http2 => {
                    drop(read_ahead);
                    Box::pin(http2::serve(
                        stream,
                        http2::ConnectionMode::Tunnels,
                        desk.serve_context(&mut take),
                    ))
                    .await
                }
                Ok(_) => http1::serve(stream, read_ahead, desk.serve_context(&mut take)).await,
            };
            desk.record_failure(&visitor, outcome);
        });
    }

    pub fn serve_quic(&self, incoming: http3::Http3Incoming) {
        let desk = self.state.clone();
        let server = incoming.server;
        tokio::spawn(async move {
            let Some(connection) = incoming.handshake().await else { return };
            let visitor = ProxyClient {
                client: connection.client,
                server,
                sni: connection.sni.clone().map(Arc::new),
            };
            // Only now is its address proven.
            let verdict =
                desk.shield.check(Stage::Connection, Sample::new(visitor.client, server.port()));
            let seat = match verdict
                .map_err(CloseReason::from)
                .and_then(|()| desk.admit(visitor.client.ip()))
            {
                Ok(seat) => seat,
                Err(close_reason) => return desk.record_failure(&visitor, Err(close_reason)),
            };
            desk.service_state.clone().spawn_connection(visitor.client, async move {
                seat.attach();
                let mut take = |head, reply| requests::spawn(&desk, &visitor, head, reply);
                desk.record_failure(
                    &visitor,
                    connection.serve(desk.serve_context(&mut take)).await,
                );
            });
        });
    }
}

impl ProxyState {
    fn rules(&self) -> Arc<ProxyRules> {
        self.rules.borrow().clone()
    }

    fn swap_rules(&self, charter: Arc<ProxyRules>) -> usize {
        charter.users.set_quotas();
        // An IP tunnel hears of the charter last, or it would end itself before it is counted.
        let mut previous = charter.clone();
        self.rules.send_if_modified(|in_force| {
            std::mem::swap(in_force, &mut previous);
            false
        });
        let closed = self.service_state.close_flows(|record| charter.recheck(&previous, record));
        self.rules.send_modify(|_| {});
        closed
    }

    fn admit(&self, client: IpAddr) -> Result<ConnectionGuard, CloseReason> {
        self.connections.admit(client, MAX_CONNECTIONS, &self.service_state)
    }

    fn serve_context<'a>(
        &'a self,
        on_request: &'a mut farspan_http::OnRequest<'a>,
    ) -> ServeContext<'a> {
        ServeContext {
            on_request,
            budget: self.service_state.budget(),
            is_stopping: self.is_stopping.subscribe(),
        }
    }

    fn open_flow(&self, protocol: Protocol, visitor: &ProxyClient) -> Permit {
        let permit = self.service_state.open(protocol, visitor.client);
        permit.record().sni.clone_from(&visitor.sni);
        permit
    }

    /// A connection leaves a record of its own only if it fails.
    fn record_failure(&self, visitor: &ProxyClient, outcome: Result<(), CloseReason>) {
        if let Err(close_reason) = outcome {
            self.open_flow(Protocol::Tcp, visitor).end(close_reason);
        }
    }
}
