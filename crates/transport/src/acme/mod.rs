//! Certificates by ACME (RFC 8555), with the TLS-ALPN-01 challenge (RFC 8737) or HTTP-01.
//! Each set of names has one task, which outlives reloads. It renews when a third of the
//! certificate's life is left.

mod http;
mod order;
mod vault;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use instant_acme::ChallengeType;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};
use vault::Vault;

use crate::tls::{Certificate, Certified, Terminator};

/// The pause after every CA has failed grows between these, fast enough to keep within the five
/// failed validations an hour that Let's Encrypt allows.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// Reloads cut one pause short in this time, for the same reason.
const HASTE_INTERVAL: Duration = Duration::from_secs(900);
/// For one CA, from its directory to the certificate.
const ORDER_TIMEOUT: Duration = Duration::from_secs(180);

/// Sorted.
pub type Names = Arc<[Arc<str>]>;
/// What a challenge's answer must show.
pub type Digest = [u8; 32];
/// Finds the answer to a challenge about a name, if another node that it points at has one under way.
pub type Siblings = Box<dyn Fn(&str) -> BoxFuture<'static, Option<Digest>> + Send + Sync>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings {
    pub email: Option<String>,
    /// In order of preference.
    pub directories: Vec<Directory>,
    /// What to trust for the directories' own TLS, in place of the system's CAs.
    pub ca: Option<PathBuf>,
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
    settings: watch::Sender<Settings>,
    known: Mutex<HashMap<Names, Weak<Certificate>>>,
    tended: Mutex<HashMap<Names, JoinSet<()>>>,
    /// Each name in `tended`.
    names: Mutex<HashSet<Arc<str>>>,
}

struct Shared {
    vault: Vault,
    /// The answer to each challenge that is under way, by name.
    challenges: Mutex<HashMap<Box<str>, Digest>>,
    /// The same for HTTP-01, by token.
    tokens: Mutex<HashMap<String, String>>,
    /// The names that a CA can also ask about on port 80.
    by_http: Mutex<HashSet<Names>>,
    siblings: Siblings,
    /// One order runs at a time, so two neither answer for one name nor each make an account.
    turn: tokio::sync::Mutex<()>,
    haste: Notify,
}

/// A round in which every CA has failed.
#[derive(Default)]
struct Setback {
    reasons: Vec<String>,
    /// One of them has counted a failed validation for each kind of challenge.
    counts_twice: bool,
}

impl Acme {
    /// It keeps accounts and certificates under `state_dir`.
    pub fn new(state_dir: &Path, siblings: Siblings) -> Self {
        let shared = Shared {
            vault: Vault::new(state_dir.join("acme")),
            challenges: Mutex::default(),
            tokens: Mutex::default(),
            by_http: Mutex::default(),
            siblings,
            turn: Default::default(),
            haste: Notify::new(),
        };
        Self {
            shared: shared.into(),
            settings: watch::Sender::default(),
            known: Mutex::default(),
            tended: Mutex::default(),
            names: Mutex::default(),
        }
    }

    /// The certificate for `names`, which has only some of them, or none, until one has been issued.
    pub fn certificate(&self, names: &Names) -> Arc<Certificate> {
        let mut known = self.known.lock();
        if let Some(certificate) = known.get(names).and_then(Weak::upgrade) {
            return certificate;
        }
        let stored =
            self.shared.vault.load(names).inspect_err(|error| warn!("{error:#}; ordering another"));
        let stored = stored.ok().flatten().map(|(_, certified)| certified);
        let valid = stored.clone().filter(|it| it.lapse().is_none());
        let certificate =
            Certificate::new(valid.or_else(|| self.shared.vault.nearest(names)).or(stored));
        known.insert(names.clone(), Arc::downgrade(&certificate));
        certificate
    }

    /// Obtains and renews exactly the certificates in `wanted`, from now on. Those in `by_http` can answer HTTP-01.
    pub fn tend(
        &self,
        settings: Settings,
        wanted: HashMap<Names, Arc<Certificate>>,
        by_http: HashSet<Names>,
    ) {
        *self.shared.by_http.lock() = by_http;
        self.settings
            .send_if_modified(|current| std::mem::replace(current, settings.clone()) != settings);
        self.known.lock().retain(|_, certificate| certificate.strong_count() > 0);
        *self.names.lock() = wanted.keys().flat_map(|names| names.iter().cloned()).collect();
        let mut tended = self.tended.lock();
        tended.retain(|names, _| wanted.contains_key(names));
        for (names, certificate) in wanted {
            tended.entry(names.clone()).or_insert_with(|| {
                let mut task = JoinSet::new();
                task.spawn(self.shared.clone().keep(names, certificate, self.settings.subscribe()));
                task
            });
        }
    }

    /// Ends the pause of each order that has failed.
    pub fn retry(&self) {
        self.shared.haste.notify_waiters();
    }

    /// What answers a CA that asks about `name`.
    pub async fn challenge(&self, name: &str) -> Option<Terminator> {
        let is_ours = self.names.lock().contains(name);
        let digest = match self.own_challenge(name) {
            None if is_ours => (self.shared.siblings)(name).await,
            own => own,
        };
        order::answer(name, &digest?).ok()
    }

    /// What answers a CA that asks for this HTTP-01 `token`.
    pub fn key_authorization(&self, token: &str) -> Option<String> {
        self.shared.tokens.lock().get(token).cloned()
    }

    pub fn own_challenge(&self, name: &str) -> Option<Digest> {
        self.shared.challenges.lock().get(name).copied()
    }
}

impl Shared {
    async fn keep(
        self: Arc<Self>,
        names: Names,
        certificate: Arc<Certificate>,
        mut settings: watch::Receiver<Settings>,
    ) {
        let stored = self.vault.load(&names).ok().flatten().filter(|(_, it)| it.lapse().is_none());
        let mut issuer = stored.map(|(directory, _)| directory);
        let (mut pause, mut next_haste) = (FIRST_PAUSE, Instant::now());
        loop {
            let current = settings.borrow_and_update().clone();
            // One from a CA that is not listed, such as a staging one, is replaced at once.
            let is_listed = current.directories.iter().any(|it| Some(&it.url) == issuer.as_ref());
            let due = certificate.current().filter(|_| is_listed).map(|it| renewal_time(&it));
            let wait = match due.and_then(|due| due.duration_since(SystemTime::now()).ok()) {
                // The wall clock may be set, or the machine suspended, in the meantime.
                Some(wait) => wait.min(LONGEST_PAUSE),
                None => match self.renew(&names, &current).await {
                    Ok((directory, certified)) => {
                        info!("got a certificate for {} from {directory}", names.join(", "));
                        let is_due = renewal_time(&certified) <= SystemTime::now();
                        certificate.replace(certified);
                        (issuer, pause) = (Some(directory), FIRST_PAUSE);
                        if is_due { LONGEST_PAUSE } else { Duration::ZERO }
                    }
                    Err(Setback { reasons, counts_twice }) => {
                        let why = reasons.join("; ");
                        certificate
                            .report(format!("got no certificate for {}: {why}", names.join(", ")));
                        let growth = if counts_twice { 64 } else { 4 };
                        let next = (growth * pause).min(LONGEST_PAUSE);
                        // Nodes that share a name and have spoilt each other's order must not meet again.
                        std::mem::replace(&mut pause, next).mul_f64(1.0 + fastrand::f64() / 2.0)
                    }
                },
            };
            let hurried = async {
                self.haste.notified().await;
                sleep_until(next_haste).await;
            };
            tokio::select! {
                () = sleep(wait) => {}
                () = hurried, if pause > FIRST_PAUSE => next_haste = Instant::now() + HASTE_INTERVAL,
                changed = settings.changed() => if changed.is_err() {
                    return;
                },
            }
        }
    }

    /// Tries each CA in turn.
    async fn renew(
        &self,
        names: &Names,
        settings: &Settings,
    ) -> Result<(String, Certified), Setback> {
        let (_turn, mut setback) = (self.turn.lock().await, Setback::default());
        for directory in &settings.directories {
            let order = async {
                let run = async |kind| {
                    timeout(ORDER_TIMEOUT, order::run(self, names, directory, settings, kind))
                        .await
                        .context("the CA took too long")?
                };
                // Other nodes can pass on only the answer to TLS-ALPN-01.
                let is_by_http = self.by_http.lock().contains(names) && settings.nodes.is_empty();
                let stored = match is_by_http {
                    true => match run(ChallengeType::Http01).await {
                        Err(why) if why.is::<order::Unproven>() => {
                            run(ChallengeType::TlsAlpn01).await.map_err(|next| {
                                setback.counts_twice |= next.is::<order::Unproven>();
                                anyhow::anyhow!("{why:#}; {next:#}")
                            })?
                        }
                        outcome => outcome?,
                    },
                    false => run(ChallengeType::TlsAlpn01).await?,
                };
                let certified =
                    Certified::from_pem(stored.chain.as_bytes(), stored.key.as_bytes())?;
                if let Err(error) = self.vault.save(names, &stored) {
                    warn!("{error:#}; the certificate is in use, but a restart will order another");
                }
                anyhow::Ok((stored.directory, certified))
            };
            match order.await {
                Ok(issued) => {
                    setback
                        .reasons
                        .iter()
                        .for_each(|failure| warn!("fell back to the next CA after {failure}"));
                    return Ok(issued);
                }
                Err(error) => setback
                    .reasons
                    .push(farspan_model::printable(&format!("{}: {error:#}", directory.url))),
            }
        }
        Err(setback)
    }
}

fn renewal_time(certified: &Certified) -> SystemTime {
    let (start, end) = certified.validity.clone().into_inner();
    end - end.duration_since(start).unwrap_or_default() / 3
}
