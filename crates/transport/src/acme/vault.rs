//! The folder with accounts, certificates and failures. Each certificate and failure is kept under
//! its exact set of names. Both are also kept in memory, so a full disk causes no further order.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::backoff::Backoff;
use super::{Digest, Names, Settings};
use crate::tls::Certified;

/// A certificate that is due as it arrives, because a clock is wrong, is kept for this long.
const SHORTEST_USE: Duration = Duration::from_secs(3600);

pub(super) struct Vault {
    folder: PathBuf,
    /// By the path of each one's file. The folder is read when this is first needed.
    certificates: Mutex<Option<HashMap<PathBuf, Issued>>>,
    backoffs: Mutex<HashMap<Names, Backoffs>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub directory: String,
    pub chain: String,
    pub key: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Backoffs {
    /// By the URL of each.
    pub directories: BTreeMap<String, Backoff>,
}

struct Issued {
    directory: String,
    certified: Certified,
    renew_at: SystemTime,
}

impl Vault {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, certificates: Mutex::default(), backoffs: Mutex::default() }
    }

    /// When the certificate for exactly `names` is due, unless it is due already. One from a CA
    /// that is not listed, such as a staging one, always is.
    pub fn fresh_until(&self, names: &Names, settings: &Settings) -> Option<SystemTime> {
        let certificates = self.certificates();
        let issued = certificates.get(&self.path_for("certificate", names))?;
        Some(issued.renew_at)
            .filter(|&due| due > SystemTime::now() && settings.lists(&issued.directory))
    }

    /// The chains to serve `names` with. Where no fresh certificate has them all, each name gets the
    /// best that has it, so a name that the CA refuses takes TLS from no other.
    pub fn select(&self, names: &Names, settings: &Settings) -> Vec<Certified> {
        let is_fresh = self.fresh_until(names, settings).is_some();
        let certificates = self.certificates();
        let exact = certificates.get(&self.path_for("certificate", names));
        let exact = exact.map(|issued| &issued.certified);
        if let Some(exact) = exact.filter(|exact| is_fresh && exact.lapse().is_none()) {
            return vec![exact.clone()];
        }
        let rank = |it: &&Issued| (settings.lists(&it.directory), *it.certified.validity.end());
        let best = |name: &str| {
            let covering = certificates.values().filter(|it| it.certified.covers(name));
            covering.filter(|it| it.certified.lapse().is_none()).max_by_key(rank)
        };
        let mut chosen: Vec<_> = names.iter().filter_map(|name| best(name)).collect();
        chosen.sort_by_key(|it| (std::cmp::Reverse(rank(it)), std::ptr::from_ref(*it)));
        chosen.dedup_by_key(|it| std::ptr::from_ref(*it));
        match chosen.is_empty() {
            true => Vec::from_iter(exact.cloned()),
            false => chosen.into_iter().map(|it| it.certified.clone()).collect(),
        }
    }

    /// Keeps a new certificate, forgets the failures before it, and returns when it is due.
    pub fn save(&self, names: &Names, stored: &Stored) -> Result<SystemTime> {
        let mut issued = Issued::new(stored)?;
        if issued.renew_at <= SystemTime::now() {
            issued.renew_at = SystemTime::now() + SHORTEST_USE;
        }
        let renew_at = issued.renew_at;
        let path = self.path_for("certificate", names);
        if let Err(error) = farspan_store::write_json(&path, stored) {
            warn!("{error:#}; the certificate is in use, but a restart will order another");
        }
        self.certificates().insert(path, issued);
        self.backoffs.lock().insert(names.clone(), Backoffs::default());
        // Usually there is none.
        let _ = std::fs::remove_file(self.path_for("backoff", names));
        Ok(renew_at)
    }

    pub fn backoffs(&self, names: &Names) -> Backoffs {
        let read = || {
            let stored = farspan_store::read_json(&self.path_for("backoff", names));
            stored.inspect_err(|error| warn!("{error:#}")).ok().flatten().unwrap_or_default()
        };
        self.backoffs.lock().entry(names.clone()).or_insert_with(read).clone()
    }

    pub fn save_backoffs(&self, names: &Names, backoffs: &Backoffs) {
        if let Err(error) = farspan_store::write_json(&self.path_for("backoff", names), backoffs) {
            warn!("{error:#}; a restart will ask the CA again at once");
        }
        self.backoffs.lock().insert(names.clone(), backoffs.clone());
    }

    /// The name of the file is part of the stored format.
    pub fn path(&self, kind: &str, subject: &str) -> PathBuf {
        self.folder.join(format!("{kind}-{}.json", short_digest(subject)))
    }

    fn path_for(&self, kind: &str, names: &Names) -> PathBuf {
        self.path(kind, &names.join(" "))
    }

    fn certificates(&self) -> MappedMutexGuard<'_, HashMap<PathBuf, Issued>> {
        MutexGuard::map(self.certificates.lock(), |all| all.get_or_insert_with(|| self.read_all()))
    }

    fn read_all(&self) -> HashMap<PathBuf, Issued> {
        let files = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let files =
            files.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"certificate-"));
        let entries = files.filter_map(|file| {
            let issued = read(&file.path()).inspect_err(|error| warn!("{error:#}; it is not used"));
            Some((file.path(), issued.ok()??))
        });
        entries.collect()
    }
}

impl Issued {
    /// It is renewed when a third of its life is left.
    fn new(Stored { directory, chain, key }: &Stored) -> Result<Self> {
        let certified = Certified::from_pem(chain.as_bytes(), key.as_bytes())?;
        let end = *certified.validity.end();
        let life = end.duration_since(*certified.validity.start()).unwrap_or_default();
        Ok(Self { directory: directory.clone(), certified, renew_at: end - life / 3 })
    }
}

fn read(path: &Path) -> Result<Option<Issued>> {
    let issued = farspan_store::read_json(path)?.as_ref().map(Issued::new);
    issued.transpose().with_context(|| path.display().to_string())
}

pub(super) fn sha256(text: &str) -> Digest {
    let mut digest = Digest::default();
    digest.copy_from_slice(
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes()).as_ref(),
    );
    digest
}

pub(super) fn short_digest(text: &str) -> String {
    sha256(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
