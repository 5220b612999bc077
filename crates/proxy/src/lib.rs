//! `[[proxy]]`: a forward proxy for HTTP/1.1, 2 and 3 and SOCKS5, with UDP and IP tunnels. Each
//! request names its own target, and is one flow.
//!
//! ```text
//! connection → requests or socks → connect (rules, users, policy, dial) → pump → record
//! ```
//!
//! | Module | Owns |
//! |---|---|
//! | `config` | the `[[proxy]]` table |
//! | `requests` | HTTP requests: CONNECT, CONNECT-UDP, CONNECT-IP and plain forwarding |
//! | `socks` | SOCKS5 CONNECT and UDP ASSOCIATE |
//! | `connect` | the path from any request to its connected target |
//! | `connect_ip` | authorizing IP tunnels, which `farspan-vpn` then carries |
//! | `rules`, `users` | the snapshot of rules and users that a reload swaps |
//! | `proto` | which targets a client may reach |

mod config;
mod connect;
mod connect_ip;
mod proto;
mod requests;
mod rules;
mod socks;
mod users;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use config::ProxyConfig;
pub use config::ProxyKind;
use farspan_flow::{Permit, ServiceState};
use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_service::login::{UserStore, close_user_flows};
use farspan_service::{
    AcceptedQuic, AcceptedTcp, Advice, ClientLimiter, ConnectionGuard, KindConfig, ListenerState,
    RunningService, Service, ServiceBuilder, ServiceConfig, ServiceContext,
};
use farspan_shield::ShieldHandle;
use farspan_vpn::{VpnConfig, VpnGateway};
use http::HeaderValue;
use requests::ProxyFrontend;
use rules::ProxyRules;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use users::ProxyUsers;

/// The connections of one client. An HTTP/1.1 or SOCKS5 connection stops counting once it is a tunnel.
const MAX_CONNECTIONS: usize = 4096;

pub struct Proxy {
    state: Arc<ProxyState>,
    rules: Arc<ProxyRules>,
}

/// The state that lasts through reloads. A connection does too, so each request gets the rules anew.
struct ProxyState {
    service_state: Arc<ServiceState>,
    shield: Arc<ShieldHandle>,
    rules: watch::Sender<Arc<ProxyRules>>,
    is_stopping: watch::Sender<bool>,
    connections: ClientLimiter,
    /// The proxy's entry in `Via`, by which it detects a loop. It reveals nothing about the node.
    pseudonym: HeaderValue,
}

/// The addresses and the server name of one connection.
#[derive(Clone)]
pub(crate) struct ProxyClient {
    pub client: SocketAddr,
    /// The proxy's address that the client has connected to.
    pub server: SocketAddr,
    pub sni: Option<Arc<String>>,
}

impl ProxyConfig {
    fn load_users(&self) -> anyhow::Result<UserStore> {
        UserStore::new(self.users.iter().map(|user| (&*user.name, &user.secret)))
    }
}

impl KindConfig for ProxyConfig {
    fn load(self: Arc<Self>) -> anyhow::Result<ServiceBuilder> {
        let users = self.load_users()?;
        Ok(Box::new(move |context| Ok(Arc::new(Proxy::new(context, &self, users)?))))
    }

    fn describe(&self, service: &ServiceConfig, addresses: &str) -> String {
        match service.tls {
            Some(_) => format!("is a proxy on {addresses}, for HTTP/1.1, 2 and 3 with TLS"),
            None => format!("is a proxy on {addresses}, for HTTP/1.1 and SOCKS5"),
        }
    }

    fn advice(&self) -> Advice {
        let advice = |vpn: &VpnConfig| vpn.advice(&self.policy, self.is_watch_mode);
        self.vpn.as_deref().map(advice).unwrap_or_default()
    }

    fn needs_tun(&self) -> bool {
        self.vpn.is_some()
    }
}

impl Proxy {
    fn new(
        context: &ServiceContext<'_>,
        config: &Arc<ProxyConfig>,
        secrets: UserStore,
    ) -> anyhow::Result<Self> {
        let previous = context.previous::<Self>();
        let open_gateway = |vpn| {
            let previous = previous.and_then(Self::gateway);
            VpnGateway::for_config(vpn, context.state, context.node, previous)
        };
        let previous_users = previous.map(|proxy| &proxy.rules.users);
        let rules = Arc::new(ProxyRules {
            gateway: config.vpn.as_ref().map(open_gateway).transpose()?,
            service: context.config.clone(),
            config: config.clone(),
            users: ProxyUsers::new(&config.users, secrets, previous_users),
            connector: context.connector.clone(),
        });
        let state = previous.map(|proxy| proxy.state.clone()).unwrap_or_else(|| {
            let pseudonym = format!("1.1 farspan-{:08x}", fastrand::u32(..))
                .parse()
                .unwrap_or(HeaderValue::from_static("1.1 farspan"));
            Arc::new(ProxyState {
                service_state: context.state.clone(),
                shield: context.shield.clone(),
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
}

impl Service for Proxy {
    fn error(&self) -> Option<CloseReason> {
        self.gateway()?.last_error()
    }

    fn start(self: Arc<Self>, _tasks: &mut JoinSet<()>, _runtime: &Handle) -> usize {
        if let Some((gateway, config)) = self.gateway().zip(self.rules.config.vpn.as_ref()) {
            gateway.start(config);
        }
        self.state.swap_rules(self.rules.clone())
    }

    /// A reload repairs a VPN's device. The new proxy takes over the gateway and all of its tunnels.
    fn is_reusable(&self) -> bool {
        self.gateway().is_none()
    }

    /// The node may listen on more ports than before, and those need a rule of their own.
    fn recheck_flows(&self) -> usize {
        self.state.swap_rules(self.rules.clone())
    }

    fn enforce(&self, config: Option<&ServiceConfig>) -> anyhow::Result<usize> {
        let Some(config) = config.and_then(ServiceConfig::downcast::<ProxyConfig>) else {
            return Ok(close_user_flows(&self.state.service_state));
        };
        let rules = ProxyRules {
            service: self.rules.service.clone(),
            users: ProxyUsers::new(&config.users, config.load_users()?, Some(&self.rules.users)),
            config,
            connector: self.rules.connector.clone(),
            gateway: None,
        };
        Ok(self.state.swap_rules(rules.into()))
    }

    fn drain(&self) {
        self.state.is_stopping.send_replace(true);
    }

    fn retire(&self, successor: Option<&RunningService>, reason: CloseCode) {
        let successor = successor.and_then(RunningService::downcast_ref::<Self>);
        let is_kept = |own: &&Arc<VpnGateway>| {
            successor.and_then(Self::gateway).is_some_and(|gateway| Arc::ptr_eq(gateway, own))
        };
        if let Some(gateway) = self.gateway().filter(|own| !is_kept(own)) {
            gateway.close(&reason.by(Party::Node));
        }
        if successor.is_none() {
            self.drain();
        }
    }

    fn reserve_connection(
        &self,
        client: IpAddr,
        _listener: &ListenerState,
    ) -> Result<ConnectionGuard, CloseReason> {
        self.state.connections.admit(client, MAX_CONNECTIONS, &self.state.service_state)
    }

    fn accept_tcp(self: Arc<Self>, permit: Permit, accepted: AcceptedTcp<'_>) {
        accepted.serve_http(permit, |connection, _| ProxyFrontend {
            proxy: self.state.clone(),
            connection,
        });
    }

    fn accept_quic(self: Arc<Self>, accepted: AcceptedQuic<'_>) {
        accepted.serve_http(move |connection, _, _| ProxyFrontend {
            proxy: self.state.clone(),
            connection,
        });
    }
}

impl ProxyState {
    fn open_flow(&self, protocol: Protocol, peer: &ProxyClient) -> Permit {
        let permit = self.service_state.open(protocol, peer.client);
        permit.record().sni.clone_from(&peer.sni);
        permit
    }
}
