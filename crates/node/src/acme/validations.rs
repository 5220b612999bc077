//! Lets a CA reach this node while it validates a name, for this node or for a peer. Nobody can
//! list a CA's addresses, so no rule may drop its connection before it has sent its request. The
//! listeners suspend the rules in user space, and this module does the rest:
//!
//! - XDP stops filtering the TCP ports, and user space filters every other client as usual.
//! - For HTTP-01, port 80 is opened if no service accepts plain HTTP there.
//! - The nodes in `[acme]` are told, and do the same.

use std::net::Ipv6Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_acme::proto::ChallengeResponse;
use farspan_acme::{AcmeManager, ChallengeSetup};
use farspan_flow::{Budget, End};
use farspan_model::{Party, Protocol};
use farspan_net::{Binder, BoundSockets, HANDSHAKE_TIMEOUT, ListenKey, ReadAhead, TcpListener};
use farspan_shield::{ProtectedPort, Shield};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::AcmePeers;

/// RFC 8555 §8.3.
pub(crate) const HTTP_PORT: u16 = 80;
/// The most connections on the temporary port. One more closes the oldest.
const MAX_CONNECTIONS: usize = 256;
/// The time limit on a peer's validation, which is as long as an order may take.
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(180);

pub(crate) struct AcmeValidations {
    acme: Weak<AcmeManager>,
    shield: Arc<Shield>,
    binder: Arc<dyn Binder>,
    budget: Budget,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of validations under way.
    active: usize,
    protected_ports: Vec<ProtectedPort>,
    has_http_port: bool,
    /// The task of the temporary port, which lasts until no validation is left.
    listener: JoinSet<()>,
}

/// Counts one validation as under way until it is dropped.
struct ValidationGuard(Arc<AcmeValidations>);

impl AcmeValidations {
    pub fn start(
        acme: &Arc<AcmeManager>,
        peers: &Arc<AcmePeers>,
        shield: &Arc<Shield>,
        binder: &Arc<dyn Binder>,
        budget: &Budget,
    ) -> Arc<Self> {
        let validations = Arc::new(Self {
            acme: Arc::downgrade(acme),
            shield: shield.clone(),
            binder: binder.clone(),
            budget: budget.clone(),
            state: Mutex::default(),
        });
        let hook_validations = validations.clone();
        let hook_peers = peers.clone();
        acme.set_challenge_hook(Box::new(move |responses| {
            let (guard, error) = hook_validations.begin(&responses);
            let peers = hook_peers.clone();
            Box::pin(async move {
                let flows = peers.announce(responses).await;
                ChallengeSetup { guard: Box::new((guard, flows)), error }
            })
        }));
        let weak = Arc::downgrade(&validations);
        peers.on_announcement(VALIDATION_TIMEOUT, move |responses| {
            let validations = weak.upgrade()?;
            let published = validations.acme.upgrade()?.publish_for_peer(responses)?;
            let (guard, error) = validations.begin(published.responses());
            if let Some(error) = error {
                tracing::warn!("a CA's challenge may fail: {error}");
            }
            Some((published, guard))
        });
        validations
    }

    /// Records the node's ports, and tells the shield where XDP may drop packets.
    pub fn set_ports(&self, ports: Vec<ProtectedPort>, has_http_port: bool) {
        let mut state = self.state.lock();
        state.protected_ports = ports;
        state.has_http_port = has_http_port;
        self.update_shield(&state);
    }

    /// Starts a validation. Also returns why port 80 could not be opened, if it was needed.
    fn begin(
        self: &Arc<Self>,
        responses: &[ChallengeResponse],
    ) -> (ValidationGuard, Option<String>) {
        let mut state = self.state.lock();
        state.active += 1;
        self.update_shield(&state);
        let needs_port = responses.iter().any(|response| response.is_http)
            && !state.has_http_port
            && state.listener.is_empty();
        let error = needs_port.then(|| self.listen(&mut state.listener).err()).flatten();
        (ValidationGuard(self.clone()), error.map(|error| error.to_string()))
    }

    fn update_shield(&self, state: &State) {
        let filtered = state.protected_ports.iter().filter_map(|port| {
            let is_filtered = state.active == 0 || port.protocol != Protocol::Tcp;
            is_filtered.then(|| ProtectedPort { service: port.service.clone(), ..*port })
        });
        self.shield.set_ports(filtered.collect());
    }

    fn listen(&self, tasks: &mut JoinSet<()>) -> std::io::Result<()> {
        let address = (Ipv6Addr::UNSPECIFIED, HTTP_PORT).into();
        let listen_key =
            ListenKey { owner: Some("acme".into()), ..ListenKey::new(Protocol::Tcp, address, "") };
        let mut bound = BoundSockets::new(&self.binder, listen_key, 1)?;
        let socket = bound.sockets.pop().ok_or(std::io::ErrorKind::NotFound)?;
        let server =
            serve_http01(TcpListener::new(socket)?, self.acme.clone(), self.budget.clone());
        tasks.spawn(async move {
            let _bound = bound;
            server.await
        });
        Ok(())
    }
}

impl Drop for ValidationGuard {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.active -= 1;
        if state.active == 0 {
            state.listener = JoinSet::new();
            self.0.update_shield(&state);
        }
    }
}

/// Answers challenges, and resets every other connection.
async fn serve_http01(listener: TcpListener, acme: Weak<AcmeManager>, budget: Budget) {
    let mut connections = std::collections::VecDeque::new();
    loop {
        let (_, Ok(socket)) = listener.accept().await else { continue };
        let Some(acme) = acme.upgrade() else { return };
        let mut read_ahead = ReadAhead::new(Party::Client, &budget);
        let mut task = JoinSet::new();
        task.spawn(timeout(HANDSHAKE_TIMEOUT, async move {
            acme.serve_http01(&End::Socket(socket), &mut read_ahead).await
        }));
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front();
        }
        connections.push_back(task);
    }
}
