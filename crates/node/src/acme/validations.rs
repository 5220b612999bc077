//! Clears the way for a CA while it validates names, for this node or for one that shares them.
//! A CA calls from addresses that nobody can list, so no rule may stop it before it has asked.
//! The doors see to the rules in user space. This module does the rest:
//!
//! - XDP leaves the TCP ports to user space, which judges every other client as before.
//! - For HTTP-01, port 80 is opened if no service takes plain HTTP for the CA.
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
/// The connections that the temporary port holds. One more closes the oldest.
const MAX_CONNECTIONS: usize = 256;
/// As long as an order may take. A sibling's validation counts for no longer.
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
    active: usize,
    protected_ports: Vec<ProtectedPort>,
    has_http_port: bool,
    /// The task of the temporary port, which lasts until no validation is left.
    listener: JoinSet<()>,
}

/// One validation, until it is dropped.
struct ValidationGuard(Arc<AcmeValidations>);

impl AcmeValidations {
    pub fn start(
        acme: &Arc<AcmeManager>,
        siblings: &Arc<AcmePeers>,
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
        let own = validations.clone();
        let told = siblings.clone();
        acme.set_challenge_hook(Box::new(move |proofs| {
            let (under_way, error) = own.begin(&proofs);
            let told = told.clone();
            Box::pin(async move {
                let flows = told.announce(proofs).await;
                ChallengeSetup { guard: Box::new((under_way, flows)), error }
            })
        }));
        let for_siblings = Arc::downgrade(&validations);
        siblings.on_announcement(VALIDATION_TIMEOUT, move |proofs| {
            let validations = for_siblings.upgrade()?;
            let published = validations.acme.upgrade()?.publish_for_peer(proofs)?;
            let (under_way, trouble) = validations.begin(published.responses());
            trouble.inspect(|trouble| tracing::warn!("a CA's challenge may fail: {trouble}"));
            Some((published, under_way))
        });
        validations
    }

    /// Takes note of the node's ports, and tells the shield where XDP may drop packets.
    pub fn set_ports(&self, entrances: Vec<ProtectedPort>, has_http_port: bool) {
        let mut state = self.state.lock();
        state.protected_ports = entrances;
        state.has_http_port = has_http_port;
        self.update_shield(&state);
    }

    /// Also returns why port 80 could not be opened, if it was needed.
    fn begin(self: &Arc<Self>, proofs: &[ChallengeResponse]) -> (ValidationGuard, Option<String>) {
        let mut state = self.state.lock();
        state.active += 1;
        self.update_shield(&state);
        let needs_port = proofs.iter().any(|proof| proof.is_http)
            && !state.has_http_port
            && state.listener.is_empty();
        let trouble = needs_port.then(|| self.listen(&mut state.listener).err()).flatten();
        (ValidationGuard(self.clone()), trouble.map(|error| error.to_string()))
    }

    fn update_shield(&self, state: &State) {
        let filtered = state.protected_ports.iter().filter_map(|it| {
            let is_filtered = state.active == 0 || it.protocol != Protocol::Tcp;
            is_filtered.then(|| ProtectedPort { service: it.service.clone(), ..*it })
        });
        self.shield.set_ports(filtered.collect());
    }

    fn listen(&self, tasks: &mut JoinSet<()>) -> std::io::Result<()> {
        let address = (Ipv6Addr::UNSPECIFIED, HTTP_PORT).into();
        let listen_key =
            ListenKey { owner: Some("acme".into()), ..ListenKey::new(Protocol::Tcp, address, "") };
        let mut bound = BoundSockets::new(&self.binder, listen_key, 1)?;
        let socket = bound.sockets.pop().ok_or(std::io::ErrorKind::NotFound)?;
        let answering =
            serve_http01(TcpListener::new(socket)?, self.acme.clone(), self.budget.clone());
        tasks.spawn(async move {
            let _bound = bound;
            answering.await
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
