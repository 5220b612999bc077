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
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct CertResolver(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// In order of preference. There are several only while no one certificate from ACME has all
    /// of the service's names.
    chains: Vec<CertChain>,
    /// Why there is no newer one.
    error: Option<String>,
}

/// A chain and its key.
#[derive(Debug, Clone)]
pub struct CertChain {
    pub key: Arc<CertifiedKey>,
    pub validity: RangeInclusive<SystemTime>,
    /// The host names, wildcards and addresses that it is for, in lower case.
    pub(super) names: Arc<[String]>,
}

impl CertChain {
    pub fn load(cert: &Path, key: &Path) -> Result<Self> {
        Self::from_files([cert, key], &[read(cert)?, read(key)?])
    }

    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = read_chain(chain)?;
        let key = provider().key_provider.load_private_key(read_key(key)?).ok().context(
            "cannot use the key; it must be RSA of 2,048 bits or more, ECDSA or Ed25519",
        )?;
        let leaf = x509::ParsedCert::new(&chain[0]).context("the certificate is damaged")?;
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
    pub fn validity_error(&self) -> Option<String> {
        x509::validity_error(&self.validity, SystemTime::now())
    }

    fn from_files([cert, key]: [&Path; 2], contents: &[Vec<u8>; 2]) -> Result<Self> {
        Self::from_pem(&contents[0], &contents[1])
            .with_context(|| format!("{} and {}", cert.display(), key.display()))
    }
}

impl CertResolver {
    pub fn new(chains: impl IntoIterator<Item = CertChain>) -> Arc<Self> {
        Arc::new(Self(State { chains: chains.into_iter().collect(), error: None }.into()))
    }

    /// Of the chains in use, the one that expires first.
    pub fn current(&self) -> Option<CertChain> {
        self.0.lock().chains.iter().min_by_key(|it| *it.validity.end()).cloned()
    }

    /// The chain that a client is shown which sends `server_name`.
    pub fn select(&self, server_name: Option<&str>) -> Option<CertChain> {
        self.0.lock().select(server_name).cloned()
    }

    /// All that are in use. Each client is shown one that has the name which it asks for.
    pub fn chains(&self) -> Vec<CertChain> {
        self.0.lock().chains.clone()
    }

    /// What an operator should know, if anything.
    pub fn error(&self) -> Option<String> {
        let reported = self.0.lock().error.clone();
        reported.or_else(|| match self.current() {
            Some(current) => {
                current.validity_error().map(|lapse| format!("its certificate {lapse}"))
            }
            None => Some("it has no certificate yet".into()),
        })
    }

    /// Puts `chains` in use, and leaves what has been reported as it is.
    pub fn replace(&self, chains: Vec<CertChain>) {
        self.0.lock().chains = chains;
    }

    pub fn clear_error(&self) {
        self.0.lock().error = None;
    }

    /// Logs `trouble`, unless it is no news.
    pub fn report_error(&self, trouble: String) {
        if self.0.lock().error.replace(trouble.clone()).as_ref() != Some(&trouble) {
            warn!("{trouble}");
        }
    }

    /// Keeps up with the two files for ever.
    pub async fn watch_files(self: Arc<Self>, cert: PathBuf, key: PathBuf) {
        let mut seen = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let loaded = read(&cert).and_then(|chain| {
                let contents = [chain, read(&key)?];
                let is_new = seen.as_ref() != Some(&contents);
                is_new
                    .then(|| CertChain::from_files([&cert, &key], seen.insert(contents)))
                    .transpose()
            });
            match loaded {
                Ok(None) => {}
                Ok(Some(certified)) => {
                    if self.current().is_none_or(|old| !old.is_same(&certified)) {
                        info!("now using the new certificate in {}", cert.display());
                    }
                    self.replace(vec![certified]);
                    self.clear_error();
                }
                Err(error) => {
                    seen = None;
                    self.report_error(format!("keeping the last good certificate: {error:#}"));
                }
            }
        }
    }
}

impl State {
    fn select(&self, server_name: Option<&str>) -> Option<&CertChain> {
        let name = server_name.filter(|_| self.chains.len() > 1);
        name.and_then(|name| self.chains.iter().find(|it| it.covers(name))).or(self.chains.first())
    }
}

impl ResolvesServerCert for CertResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().select(hello.server_name()).map(|chain| chain.key.clone())
    }
}

/// The certificates of the services that share a QUIC port, and the one for a client that names none.
#[derive(Debug)]
pub struct SniResolver {
    pub by_name: farspan_model::NameRoutes<Arc<CertResolver>>,
    pub default: Arc<CertResolver>,
}

impl ResolvesServerCert for SniResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        hello
            .server_name()
            .map_or(Some(&self.default), |name| self.by_name.get(Some(name)))?
            .clone()
            .resolve(hello)
    }
}
