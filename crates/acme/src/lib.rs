//! Certificates by ACME (RFC 8555), with the TLS-ALPN-01 challenge (RFC 8737) or HTTP-01.
//!
//! [`AcmeManager`] runs one `renewal` task for each set of names, which outlives reloads. The task
//! places an `order` when `backoff` allows, proves the names by `validation`, and saves the result
//! in `storage`. Meanwhile, listeners answer the CA from `challenges`.

mod backoff;
mod challenges;
mod client;
mod config;
mod order;
pub mod proto;
mod renewal;
mod storage;
mod validation;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::SystemTime;

pub use challenges::ChallengeGuard;
use challenges::ChallengeStore;
pub use config::AcmeConfig;
use farspan_flow::Stream;
use farspan_model::{CaFile, CloseReason};
use farspan_net::ReadAhead;
use farspan_net::tls::{CertResolver, TlsTerminator};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use proto::ChallengeResponse;
use renewal::Renewal;
use storage::AcmeStore;
use tokio::sync::watch;
use tokio::task::JoinSet;

/// The names of one certificate, sorted.
pub type DomainSet = Arc<[Arc<str>]>;
/// The SHA-256 digest of a key authorization, which a TLS-ALPN-01 certificate carries.
pub type ChallengeDigest = [u8; 32];
/// Asks the other nodes that serve a name whether one of them has a pending challenge for it.
pub type PeerChallengeLookup =
    Box<dyn Fn(&str) -> BoxFuture<'static, Option<ChallengeDigest>> + Send + Sync>;
/// Makes challenge responses reachable by a CA, before the CA is asked to validate them.
pub type ChallengeHook =
    Box<dyn Fn(Vec<ChallengeResponse>) -> BoxFuture<'static, ChallengeSetup> + Send + Sync>;

/// What [`ChallengeHook`] has set up for one validation.
pub struct ChallengeSetup {
    /// The guard is dropped when the validation ends.
    pub guard: Box<dyn Send>,
    /// What could not be set up, which may explain a failure.
    pub error: Option<String>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct AcmeSettings {
    pub email: Option<String>,
    /// In order of preference.
    pub directories: Vec<AcmeDirectory>,
    /// What to trust for the directories' own TLS, in place of the system's CAs.
    pub ca: Option<CaFile>,
    /// The common name of the root that the chain should lead to, where the CA offers a choice.
    pub preferred_chain: Option<String>,
    /// The nodes that a [`PeerChallengeLookup`] may ask.
    pub nodes: Vec<farspan_model::NodeName>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct AcmeDirectory {
    pub url: String,
    /// The ID and the key of an external account (RFC 8555 §7.3.4).
    pub external_account: Option<(String, Vec<u8>)>,
}

pub struct AcmeManager {
    shared: Arc<Shared>,
    policy: watch::Sender<RenewalPolicy>,
    certificates: Mutex<HashMap<DomainSet, Weak<CertResolver>>>,
    renewals: Mutex<HashMap<DomainSet, JoinSet<()>>>,
    /// Every name in `renewals`.
    names: Mutex<HashSet<Arc<str>>>,
}

/// The state that the manager shares with its renewal tasks.
struct Shared {
    store: AcmeStore,
    challenges: Arc<ChallengeStore>,
    peer_lookup: PeerChallengeLookup,
    challenge_hook: OnceLock<ChallengeHook>,
    /// Only one order runs at a time, so two cannot answer for the same name or each create an
    /// account.
    order_lock: tokio::sync::Mutex<()>,
}

/// The configuration of renewals. Each task checks its certificate again when this changes.
#[derive(Clone)]
struct RenewalPolicy {
    settings: Arc<AcmeSettings>,
    /// The names whose service has `redirect_from`.
    prefer_http: Arc<HashSet<DomainSet>>,
    /// The time of the latest reload, or of the start.
    reloaded_at: SystemTime,
}

impl AcmeManager {
    /// Creates a manager that stores accounts and certificates under `state_dir`.
    pub fn new(state_dir: &Path, peer_lookup: PeerChallengeLookup) -> Self {
        let shared = Shared {
            store: AcmeStore::new(state_dir.join("acme")),
            challenges: Arc::default(),
            peer_lookup,
            challenge_hook: OnceLock::new(),
            order_lock: Default::default(),
        };
        let policy = RenewalPolicy {
            settings: Arc::default(),
            prefer_http: Arc::default(),
            reloaded_at: SystemTime::now(),
        };
        Self {
            shared: shared.into(),
            policy: watch::Sender::new(policy),
            certificates: Mutex::default(),
            renewals: Mutex::default(),
            names: Mutex::default(),
        }
    }

    /// Sets the hook that runs before each validation. Only the first call counts.
    pub fn set_challenge_hook(&self, hook: ChallengeHook) {
        let _ = self.shared.challenge_hook.set(hook);
    }

    /// Returns the certificate for `names`. Until one is issued, it covers some of them or none.
    pub fn certificate(&self, names: &DomainSet) -> Arc<CertResolver> {
        let mut certificates = self.certificates.lock();
        if let Some(certificate) = certificates.get(names).and_then(Weak::upgrade) {
            return certificate;
        }
        let settings = self.policy.borrow().settings.clone();
        let certificate = CertResolver::new(self.shared.store.select(names, &settings));
        certificates.insert(names.clone(), Arc::downgrade(&certificate));
        certificate
    }

    /// Obtains and renews exactly the certificates in `wanted`. Those in `prefer_http` try HTTP-01
    /// first.
    pub fn reconcile(
        &self,
        settings: AcmeSettings,
        wanted: HashMap<DomainSet, Arc<CertResolver>>,
        prefer_http: HashSet<DomainSet>,
    ) {
        self.certificates.lock().retain(|_, certificate| certificate.strong_count() > 0);
        *self.names.lock() = wanted.keys().flat_map(|names| names.iter().cloned()).collect();
        let mut renewals = self.renewals.lock();
        renewals.retain(|names, _| wanted.contains_key(names));
        self.policy.send_if_modified(|policy| {
            let is_new = *policy.settings != settings || *policy.prefer_http != prefer_http;
            policy.settings = settings.into();
            policy.prefer_http = prefer_http.into();
            is_new
        });
        for (names, certificate) in wanted {
            renewals.entry(names.clone()).or_insert_with(|| {
                let renewal = Renewal { shared: self.shared.clone(), names, certificate };
                let mut task = JoinSet::new();
                task.spawn(renewal.run(self.policy.subscribe()));
                task
            });
        }
    }

    /// Retries each failed order soon, unless its CA has sent `Retry-After`.
    pub fn retry(&self) {
        self.policy.send_modify(|policy| policy.reloaded_at = SystemTime::now());
    }

    /// Whether any challenge is pending. Every new connection asks, so this takes no lock.
    pub fn is_validating(&self) -> bool {
        !self.shared.challenges.is_empty()
    }

    /// Returns the acceptor for a TLS-ALPN-01 challenge about `name`, if one is pending.
    pub async fn tls_alpn_acceptor(&self, name: &str) -> Option<TlsTerminator> {
        let is_ours = self.names.lock().contains(name);
        let digest = match self.local_challenge(name) {
            None if is_ours => (self.shared.peer_lookup)(name).await,
            local => local,
        };
        challenges::tls_alpn_acceptor(name, &digest?).ok()
    }

    /// Answers `client` if it requests a pending HTTP-01 token, and returns whether it did.
    /// Otherwise all that was read stays in `read_ahead`.
    pub async fn serve_http01(
        &self,
        client: &Stream,
        read_ahead: &mut ReadAhead,
    ) -> Result<bool, CloseReason> {
        self.shared.challenges.serve_http01(client, read_ahead).await
    }

    /// Returns the response to an HTTP-01 `token` of this node's own order.
    pub fn key_authorization(&self, token: &str) -> Option<String> {
        let response = self
            .shared
            .challenges
            .find_local(|response| response.is_http && response.token() == token);
        response.map(|response| response.key_authorization)
    }

    pub fn local_challenge(&self, name: &str) -> Option<ChallengeDigest> {
        self.shared
            .challenges
            .find_local(|response| response.name == name)
            .as_ref()
            .map(challenges::digest)
    }

    /// Publishes those of a peer's `responses` that are for this node's names, if there are any.
    pub fn publish_for_peer(
        &self,
        mut responses: Vec<ChallengeResponse>,
    ) -> Option<ChallengeGuard> {
        let names = self.names.lock();
        responses.retain(|response| names.contains(&*response.name));
        (!responses.is_empty())
            .then(|| self.shared.challenges.publish(responses, challenges::OrderOwner::Peer))
    }
}

impl AcmeSettings {
    fn has_directory(&self, directory: &str) -> bool {
        self.directories.iter().any(|listed| listed.url == directory)
    }
}
