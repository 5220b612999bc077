//! The folder of accounts, certificates and backoffs. Each certificate and backoff is stored under
//! its exact set of names. Both are also kept in memory, so a full disk causes no further order.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_net::tls::CertChain;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tracing::warn;

use super::backoff::OrderBackoff;
use super::{AcmeSettings, ChallengeDigest, DomainSet};

/// A certificate that is due as it arrives, because a clock is wrong, is kept for this long.
const MIN_RENEW_INTERVAL: Duration = Duration::from_secs(3600);

pub(super) struct AcmeStore {
    dir: PathBuf,
    /// The certificates by the paths of their files. The folder is read on first use.
    certificates: Mutex<Option<HashMap<PathBuf, IssuedCert>>>,
    backoffs: Mutex<HashMap<DomainSet, Backoffs>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredCert {
    pub directory: String,
    pub chain: String,
    pub key: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Backoffs {
    /// The backoff of each CA, by the URL of its directory.
    pub directories: BTreeMap<String, OrderBackoff>,
}

struct IssuedCert {
    directory: String,
    chain: CertChain,
    renew_at: SystemTime,
}

impl AcmeStore {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, certificates: Mutex::default(), backoffs: Mutex::default() }
    }

    /// Returns when the certificate for exactly `names` is due, unless it is due already. A
    /// certificate from a CA that is not configured, such as a staging CA, is always due.
    pub fn fresh_until(&self, names: &DomainSet, settings: &AcmeSettings) -> Option<SystemTime> {
        let certificates = self.certificates();
        let issued = certificates.get(&self.path_for("certificate", names))?;
        Some(issued.renew_at)
            .filter(|&due| due > SystemTime::now() && settings.has_directory(&issued.directory))
    }

    /// Selects the chains to serve `names` with. If no fresh certificate covers them all, each name
    /// gets the best that covers it, so one refused name does not cost the others their TLS.
    pub fn select(&self, names: &DomainSet, settings: &AcmeSettings) -> Vec<CertChain> {
        let is_fresh = self.fresh_until(names, settings).is_some();
        let certificates = self.certificates();
        let exact = certificates.get(&self.path_for("certificate", names));
        let exact = exact.map(|issued| &issued.chain);
        if let Some(exact) = exact.filter(|exact| is_fresh && exact.validity_error().is_none()) {
            return vec![exact.clone()];
        }
        let rank = |issued: &&IssuedCert| {
            (settings.has_directory(&issued.directory), *issued.chain.validity.end())
        };
        let best = |name: &str| {
            let covering = certificates.values().filter(|issued| issued.chain.covers(name));
            covering.filter(|issued| issued.chain.validity_error().is_none()).max_by_key(rank)
        };
        let mut chosen: Vec<_> = names.iter().filter_map(|name| best(name)).collect();
        chosen.sort_by_key(|issued| (std::cmp::Reverse(rank(issued)), std::ptr::from_ref(*issued)));
        chosen.dedup_by_key(|issued| std::ptr::from_ref(*issued));
        match chosen.is_empty() {
            true => Vec::from_iter(exact.cloned()),
            false => chosen.into_iter().map(|issued| issued.chain.clone()).collect(),
        }
    }

    /// Stores a new certificate, clears its backoffs, and returns when it is due.
    pub fn save(&self, names: &DomainSet, stored: &StoredCert) -> Result<SystemTime> {
        let mut issued = IssuedCert::new(stored)?;
        if issued.renew_at <= SystemTime::now() {
            issued.renew_at = SystemTime::now() + MIN_RENEW_INTERVAL;
        }
        let renew_at = issued.renew_at;
        let path = self.path_for("certificate", names);
        if let Err(error) = farspan_state::write_json(&path, stored) {
            warn!("{error:#}; the certificate is in use, but a restart will order another");
        }
        self.certificates().insert(path, issued);
        self.backoffs.lock().insert(names.clone(), Backoffs::default());
        // The file usually does not exist.
        let _ = std::fs::remove_file(self.path_for("backoff", names));
        Ok(renew_at)
    }

    pub fn backoffs(&self, names: &DomainSet) -> Backoffs {
        let read = || {
            let stored = farspan_state::read_json(&self.path_for("backoff", names));
            stored.inspect_err(|error| warn!("{error:#}")).ok().flatten().unwrap_or_default()
        };
        self.backoffs.lock().entry(names.clone()).or_insert_with(read).clone()
    }

    pub fn save_backoffs(&self, names: &DomainSet, backoffs: &Backoffs) {
        if let Err(error) = farspan_state::write_json(&self.path_for("backoff", names), backoffs) {
            warn!("{error:#}; a restart will ask the CA again at once");
        }
        self.backoffs.lock().insert(names.clone(), backoffs.clone());
    }

    /// The name of the file is part of the stored format.
    pub fn path(&self, kind: &str, subject: &str) -> PathBuf {
        self.dir.join(format!("{kind}-{}.json", short_digest(subject)))
    }

    fn path_for(&self, kind: &str, names: &DomainSet) -> PathBuf {
        self.path(kind, &names.join(" "))
    }

    fn certificates(&self) -> MappedMutexGuard<'_, HashMap<PathBuf, IssuedCert>> {
        MutexGuard::map(self.certificates.lock(), |all| all.get_or_insert_with(|| self.read_all()))
    }

    fn read_all(&self) -> HashMap<PathBuf, IssuedCert> {
        let files = std::fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let files =
            files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"certificate-"));
        let entries = files.filter_map(|file| {
            let issued = read(&file.path()).inspect_err(|error| warn!("{error:#}; it is not used"));
            Some((file.path(), issued.ok()??))
        });
        entries.collect()
    }
}

impl IssuedCert {
    /// A certificate is due for renewal when a third of its lifetime is left.
    fn new(StoredCert { directory, chain, key }: &StoredCert) -> Result<Self> {
        let certified = CertChain::from_pem(chain.as_bytes(), key.as_bytes())?;
        let end = *certified.validity.end();
        let life = end.duration_since(*certified.validity.start()).unwrap_or_default();
        Ok(Self { directory: directory.clone(), chain: certified, renew_at: end - life / 3 })
    }
}

fn read(path: &Path) -> Result<Option<IssuedCert>> {
    let issued = farspan_state::read_json(path)?.as_ref().map(IssuedCert::new);
    issued.transpose().with_context(|| path.display().to_string())
}

pub(super) fn sha256(text: &str) -> ChallengeDigest {
    Sha256::digest(text).into()
}

pub(super) fn short_digest(text: &str) -> String {
    sha256(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
