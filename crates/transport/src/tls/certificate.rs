//! A service's certificate, which can be replaced while it is in use. One that does not load never
//! replaces one that did.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tracing::{info, warn};

use super::pem::{read, read_chain, read_key};
use super::{provider, x509};

/// How often the files are read again. Their content is compared, which also sees a swapped link.
const WATCH: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Certificate(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// In order of preference. There are several only while no one certificate from ACME has all
    /// of the service's names.
    chains: Vec<Certified>,
    /// Why there is no newer one.
    trouble: Option<String>,
}

/// A chain and its key.
#[derive(Debug, Clone)]
pub struct Certified {
    pub(crate) key: Arc<CertifiedKey>,
    pub validity: RangeInclusive<SystemTime>,
    /// The host names, wildcards and addresses that it is for, in lower case.
    pub(super) names: Arc<[String]>,
}

impl Certified {
    pub fn load(cert: &Path, key: &Path) -> Result<Self> {
        Self::from_files([cert, key], &[read(cert)?, read(key)?])
    }

    pub(crate) fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = read_chain(chain)?;
        let key = provider().key_provider.load_private_key(read_key(key)?).ok().context(
            "cannot use the key; it must be RSA of 2,048 bits or more, ECDSA or Ed25519",
        )?;
        let leaf = x509::Parsed::new(&chain[0]).context("the certificate is damaged")?;
        ensure!(
            key.public_key().is_none_or(|public| *public == *leaf.public_key()),
            "the certificate does not match the key; the server's own must come first in its file"
        );
        let validity = leaf.validity();
        let names = leaf.names().into();
        Ok(Self { key: CertifiedKey::new(chain, key).into(), validity, names })
    }

    /// Whether a client that asks for `host`, a name or an address, finds it in the certificate.
    pub fn covers(&self, host: &str) -> bool {
        x509::covers(&self.names, host)
    }

    /// Whether both show the same chain.
    pub fn is_same(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
    }

    /// Why clients would refuse it now, if they would.
    pub fn lapse(&self) -> Option<String> {
        x509::lapse(&self.validity, SystemTime::now())
    }

    fn from_files([cert, key]: [&Path; 2], contents: &[Vec<u8>; 2]) -> Result<Self> {
        Self::from_pem(&contents[0], &contents[1])
            .with_context(|| format!("{} and {}", cert.display(), key.display()))
    }
}

impl Certificate {
    pub fn new(chains: impl IntoIterator<Item = Certified>) -> Arc<Self> {
        Arc::new(Self(State { chains: chains.into_iter().collect(), trouble: None }.into()))
    }

    /// Of the chains in use, the one that expires first.
    pub fn current(&self) -> Option<Certified> {
        self.0.lock().chains.iter().min_by_key(|it| *it.validity.end()).cloned()
    }

    /// The chain that a client is shown which sends `server_name`.
    pub fn shown_for(&self, server_name: Option<&str>) -> Option<Certified> {
        self.0.lock().shown_for(server_name).cloned()
    }

    /// All that are in use. Each client is shown one that has the name which it asks for.
    pub fn chains(&self) -> Vec<Certified> {
        self.0.lock().chains.clone()
    }

    /// What an operator should know, if anything.
    pub fn trouble(&self) -> Option<String> {
        let reported = self.0.lock().trouble.clone();
        reported.or_else(|| match self.current() {
            Some(current) => current.lapse().map(|lapse| format!("its certificate {lapse}")),
            None => Some("it has no certificate yet".into()),
        })
    }

    /// Puts `chains` in use, and leaves what has been reported as it is.
    pub(crate) fn replace(&self, chains: Vec<Certified>) {
        self.0.lock().chains = chains;
    }

    pub(crate) fn clear_trouble(&self) {
        self.0.lock().trouble = None;
    }

    /// Logs `trouble`, unless it is no news.
    pub(crate) fn report(&self, trouble: String) {
        if self.0.lock().trouble.replace(trouble.clone()).as_ref() != Some(&trouble) {
            warn!("{trouble}");
        }
    }

    /// Keeps up with the two files for ever.
    pub async fn follow(self: Arc<Self>, cert: PathBuf, key: PathBuf) {
        let mut seen = None;
        loop {
            tokio::time::sleep(WATCH).await;
            let loaded = read(&cert).and_then(|chain| {
                let contents = [chain, read(&key)?];
                let is_new = seen.as_ref() != Some(&contents);
                is_new
                    .then(|| Certified::from_files([&cert, &key], seen.insert(contents)))
                    .transpose()
            });
            match loaded {
                Ok(None) => {}
                Ok(Some(certified)) => {
                    if self.current().is_none_or(|old| !old.is_same(&certified)) {
                        info!("now using the new certificate in {}", cert.display());
                    }
                    self.replace(vec![certified]);
                    self.clear_trouble();
                }
                Err(error) => {
                    seen = None;
                    self.report(format!("keeping the last good certificate: {error:#}"));
                }
            }
        }
    }
}

impl State {
    fn shown_for(&self, server_name: Option<&str>) -> Option<&Certified> {
        let name = server_name.filter(|_| self.chains.len() > 1);
        name.and_then(|name| self.chains.iter().find(|it| it.covers(name))).or(self.chains.first())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().shown_for(hello.server_name()).map(|chain| chain.key.clone())
    }
}

/// The certificates of the services that share a QUIC port, and the one for a client that names none.
#[derive(Debug)]
pub struct ByName(pub farspan_model::NameRoutes<Arc<Certificate>>, pub Arc<Certificate>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        hello
            .server_name()
            .map_or(Some(&self.1), |name| self.0.get(Some(name)))?
            .clone()
            .resolve(hello)
    }
}
