//! Certificates by ACME (RFC 8555), with the TLS-ALPN-01 challenge (RFC 8737) or HTTP-01.
//! Each set of names has one task, which outlives reloads.

mod answers;
mod backoff;
mod http;
mod order;
mod renewal;
mod validation;
mod vault;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::SystemTime;

use answers::Answers;
pub use answers::Published;
use farspan_flow::Stream;
use farspan_model::{CaFile, Ending};
use farspan_wire::acme::Proof;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use renewal::Renewal;
use tokio::sync::watch;
use tokio::task::JoinSet;
use vault::Vault;

use crate::Ahead;
use crate::tls::{Certificate, Terminator};

/// Sorted.
pub type Names = Arc<[Arc<str>]>;
/// What a challenge's answer must show.
pub type Digest = [u8; 32];
/// Finds the answer to a challenge about a name, if another node that it points at has one under way.
pub type Siblings = Box<dyn Fn(&str) -> BoxFuture<'static, Option<Digest>> + Send + Sync>;
/// Makes sure that a CA can get at these proofs, before it is asked to look.
pub type Prepare = Box<dyn Fn(Vec<Proof>) -> BoxFuture<'static, Preparation> + Send + Sync>;

/// What [`Prepare`] has set up for one validation.
pub struct Preparation {
    /// It is dropped when the validation is over.
    pub guard: Box<dyn Send>,
    /// What could not be set up, which may explain a failure.
    pub trouble: Option<String>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings {
    pub email: Option<String>,
    /// In order of preference.
    pub directories: Vec<Directory>,
    /// What to trust for the directories' own TLS, in place of the system's CAs.
    pub ca: Option<CaFile>,
    /// The common name of the root that the chain should lead to, where the CA offers a choice.
    pub preferred_chain: Option<String>,
    /// Nodes that may be asked as [`Siblings`].
    pub nodes: Vec<farspan_model::NodeName>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Directory {
    pub url: String,
    /// The ID and the key of an external account (RFC 8555 §7.3.4).
    pub binding: Option<(String, Vec<u8>)>,
}

pub struct Acme {
    shared: Arc<Shared>,
    policy: watch::Sender<Policy>,
    known: Mutex<HashMap<Names, Weak<Certificate>>>,
    tended: Mutex<HashMap<Names, JoinSet<()>>>,
    /// Each name in `tended`.
    names: Mutex<HashSet<Arc<str>>>,
}

struct Shared {
    vault: Vault,
    answers: Arc<Answers>,
    siblings: Siblings,
    prepare: OnceLock<Prepare>,
    /// One order runs at a time, so two neither answer for one name nor each make an account.
    turn: tokio::sync::Mutex<()>,
}

/// What the operator has asked for. Each task looks at its certificate again when this changes.
#[derive(Clone)]
struct Policy {
    settings: Arc<Settings>,
    /// The names whose service has `redirect_from`.
    by_http: Arc<HashSet<Names>>,
    /// The time of the latest reload, or of the start.
    reloaded_at: SystemTime,
}

impl Acme {
    /// It keeps accounts and certificates under `state_dir`.
    pub fn new(state_dir: &Path, siblings: Siblings) -> Self {
        let shared = Shared {
            vault: Vault::new(state_dir.join("acme")),
            answers: Arc::default(),
            siblings,
            prepare: OnceLock::new(),
            turn: Default::default(),
        };
        let policy = Policy {
            settings: Arc::default(),
            by_http: Arc::default(),
            reloaded_at: SystemTime::now(),
        };
        Self {
            shared: shared.into(),
            policy: watch::Sender::new(policy),
            known: Mutex::default(),
            tended: Mutex::default(),
            names: Mutex::default(),
        }
    }

    /// Has `prepare` run before each validation. Only the first call counts.
    pub fn prepare_by(&self, prepare: Prepare) {
        let _ = self.shared.prepare.set(prepare);
    }

    /// The certificate for `names`, which has only some of them, or none, until one has been issued.
    pub fn certificate(&self, names: &Names) -> Arc<Certificate> {
        let mut known = self.known.lock();
        if let Some(certificate) = known.get(names).and_then(Weak::upgrade) {
            return certificate;
        }
        let settings = self.policy.borrow().settings.clone();
        let certificate = Certificate::new(self.shared.vault.select(names, &settings));
        known.insert(names.clone(), Arc::downgrade(&certificate));
        certificate
    }

    /// Obtains and renews exactly the certificates in `wanted`, from now on. Those in `by_http`
    /// try HTTP-01 first.
    pub fn tend(
        &self,
        settings: Settings,
        wanted: HashMap<Names, Arc<Certificate>>,
        by_http: HashSet<Names>,
    ) {
        self.known.lock().retain(|_, certificate| certificate.strong_count() > 0);
        *self.names.lock() = wanted.keys().flat_map(|names| names.iter().cloned()).collect();
        let mut tended = self.tended.lock();
        tended.retain(|names, _| wanted.contains_key(names));
        self.policy.send_if_modified(|policy| {
            let is_new = *policy.settings != settings || *policy.by_http != by_http;
            policy.settings = settings.into();
            policy.by_http = by_http.into();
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
        !self.shared.answers.is_empty()
    }

    /// What answers a CA that asks about `name` by TLS-ALPN-01.
    pub async fn challenge(&self, name: &str) -> Option<Terminator> {
        let is_ours = self.names.lock().contains(name);
        let digest = match self.own_challenge(name) {
            None if is_ours => (self.shared.siblings)(name).await,
            own => own,
        };
        answers::terminator(name, &digest?).ok()
    }

    /// Answers `client` if it begins with a request for an HTTP-01 token that is under way, and
    /// returns whether it did. Otherwise all that was read stays in `ahead`.
    pub async fn answer_http(&self, client: &Stream, ahead: &mut Ahead) -> Result<bool, Ending> {
        self.shared.answers.answer_http(client, ahead).await
    }

    /// What answers a CA that asks for an HTTP-01 `token` of this node's own.
    pub fn key_authorization(&self, token: &str) -> Option<String> {
        let proof = self.shared.answers.find_own(|proof| proof.is_http && proof.token() == token);
        proof.map(|proof| proof.key_authorization)
    }

    pub fn own_challenge(&self, name: &str) -> Option<Digest> {
        self.shared.answers.find_own(|proof| proof.name == name).as_ref().map(answers::digest)
    }

    /// Shows those of another node's `proofs` that are for this node's own names, if any are.
    pub fn publish_for_sibling(&self, mut proofs: Vec<Proof>) -> Option<Published> {
        let names = self.names.lock();
        proofs.retain(|proof| names.contains(&*proof.name));
        (!proofs.is_empty()).then(|| self.shared.answers.publish(proofs, answers::Owner::Sibling))
    }
}

impl Settings {
    fn lists(&self, directory: &str) -> bool {
        self.directories.iter().any(|it| it.url == directory)
    }
}
