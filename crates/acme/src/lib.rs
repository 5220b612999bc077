//! Certificates by ACME (RFC 8555), with the TLS-ALPN-01 challenge (RFC 8737) or HTTP-01.
//! Each set of names has one task, which outlives reloads.

mod answers;
mod backoff;
mod client;
mod order;
pub mod proto;
mod renewal;
mod storage;
mod validation;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::SystemTime;

pub use answers::ChallengeGuard;
use answers::ChallengeStore;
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

/// Sorted.
pub type DomainSet = Arc<[Arc<str>]>;
/// What a challenge's answer must show.
pub type ChallengeDigest = [u8; 32];
/// Finds the answer to a challenge about a name, if another node that it points at has one under way.
pub type PeerChallengeLookup =
    Box<dyn Fn(&str) -> BoxFuture<'static, Option<ChallengeDigest>> + Send + Sync>;
/// Makes sure that a CA can get at these proofs, before it is asked to look.
pub type ChallengeHook =
    Box<dyn Fn(Vec<ChallengeResponse>) -> BoxFuture<'static, ChallengeSetup> + Send + Sync>;

/// What [`ChallengeHook`] has set up for one validation.
pub struct ChallengeSetup {
    /// It is dropped when the validation is over.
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
    /// Nodes that may be asked as [`PeerChallengeLookup`].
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
    /// Each name in `tended`.
    names: Mutex<HashSet<Arc<str>>>,
}

struct Shared {
    store: AcmeStore,
    challenges: Arc<ChallengeStore>,
    peer_lookup: PeerChallengeLookup,
    challenge_hook: OnceLock<ChallengeHook>,
    /// One order runs at a time, so two neither answer for one name nor each make an account.
    order_lock: tokio::sync::Mutex<()>,
}

/// What the operator has asked for. Each task looks at its certificate again when this changes.
#[derive(Clone)]
struct RenewalPolicy {
    settings: Arc<AcmeSettings>,
    /// The names whose service has `redirect_from`.
    prefer_http: Arc<HashSet<DomainSet>>,
    /// The time of the latest reload, or of the start.
    reloaded_at: SystemTime,
}

impl AcmeManager {
    /// It keeps accounts and certificates under `state_dir`.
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

    /// Has `prepare` run before each validation. Only the first call counts.
    pub fn set_challenge_hook(&self, prepare: ChallengeHook) {
        let _ = self.shared.challenge_hook.set(prepare);
    }

    /// The certificate for `names`, which has only some of them, or none, until one has been issued.
    pub fn certificate(&self, names: &DomainSet) -> Arc<CertResolver> {
        let mut known = self.certificates.lock();
        if let Some(certificate) = known.get(names).and_then(Weak::upgrade) {
            return certificate;
        }
        let settings = self.policy.borrow().settings.clone();
        let certificate = CertResolver::new(self.shared.store.select(names, &settings));
        known.insert(names.clone(), Arc::downgrade(&certificate));
        certificate
    }

    /// Obtains and renews exactly the certificates in `wanted`, from now on. Those in `by_http`
    /// try HTTP-01 first.
    pub fn reconcile(
        &self,
        settings: AcmeSettings,
        wanted: HashMap<DomainSet, Arc<CertResolver>>,
        by_http: HashSet<DomainSet>,
    ) {
        self.certificates.lock().retain(|_, certificate| certificate.strong_count() > 0);
        *self.names.lock() = wanted.keys().flat_map(|names| names.iter().cloned()).collect();
        let mut tended = self.renewals.lock();
        tended.retain(|names, _| wanted.contains_key(names));
        self.policy.send_if_modified(|policy| {
            let is_new = *policy.settings != settings || *policy.prefer_http != by_http;
            policy.settings = settings.into();
            policy.prefer_http = by_http.into();
            is_new
        });
        for (names, certificate) in wanted {
            tended.entry(names.clone()).or_insert_with(|| {
                let renewal = Renewal { shared: self.shared.clone(), names, certificate };
                let mut task = JoinSet::new();
                task.spawn(renewal.run(self.policy.subscribe()));
                task
            });
        }
    }

    /// Has each order that has failed tried again soon, unless its CA has asked for a pause.
    pub fn retry(&self) {
        self.policy.send_modify(|policy| policy.reloaded_at = SystemTime::now());
    }

    /// Whether a CA may be about to call. This takes no lock.
    pub fn is_validating(&self) -> bool {
        !self.shared.challenges.is_empty()
    }

    /// What answers a CA that asks about `name` by TLS-ALPN-01.
    pub async fn tls_alpn_acceptor(&self, name: &str) -> Option<TlsTerminator> {
        let is_ours = self.names.lock().contains(name);
        let digest = match self.local_challenge(name) {
            None if is_ours => (self.shared.peer_lookup)(name).await,
            own => own,
        };
        answers::tls_alpn_acceptor(name, &digest?).ok()
    }

    /// Answers `client` if it begins with a request for an HTTP-01 token that is under way, and
    /// returns whether it did. Otherwise all that was read stays in `ahead`.
    pub async fn serve_http01(
        &self,
        client: &Stream,
        read_ahead: &mut ReadAhead,
    ) -> Result<bool, CloseReason> {
        self.shared.challenges.serve_http01(client, read_ahead).await
    }

    /// What answers a CA that asks for an HTTP-01 `token` of this node's own.
    pub fn key_authorization(&self, token: &str) -> Option<String> {
        let proof =
            self.shared.challenges.find_local(|proof| proof.is_http && proof.token() == token);
        proof.map(|proof| proof.key_authorization)
    }

    pub fn local_challenge(&self, name: &str) -> Option<ChallengeDigest> {
        self.shared.challenges.find_local(|proof| proof.name == name).as_ref().map(answers::digest)
    }

    /// Shows those of another node's `proofs` that are for this node's own names, if any are.
    pub fn publish_for_peer(&self, mut proofs: Vec<ChallengeResponse>) -> Option<ChallengeGuard> {
        let names = self.names.lock();
        proofs.retain(|proof| names.contains(&*proof.name));
        (!proofs.is_empty())
            .then(|| self.shared.challenges.publish(proofs, answers::OrderOwner::Peer))
    }
}

impl AcmeSettings {
    fn has_directory(&self, directory: &str) -> bool {
        self.directories.iter().any(|it| it.url == directory)
    }
}
