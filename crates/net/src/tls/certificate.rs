//! A service's certificate, which can be replaced while it is in use. A certificate that fails to
//! load never replaces one that has loaded.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use farspan_model::NameRoutes;
use parking_lot::Mutex;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tracing::{info, warn};

use super::pem::{read, read_chain, read_key};
use super::{provider, x509};

/// How often the files are read again. Comparing their contents also detects a swapped symbolic
/// link.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct CertResolver(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The chains, in order of preference. There are several only while no single certificate from
    /// ACME has all of the service's names.
    chains: Vec<CertChain>,
    /// Why there is no newer certificate.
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

/// The contents of a certificate's file and its key's.
#[derive(PartialEq)]
struct PemFiles {
    chain: Vec<u8>,
    key: Vec<u8>,
}

impl CertChain {
    pub fn load(cert: &Path, key: &Path) -> Result<Self> {
        PemFiles::read(cert, key)?.parse(cert, key)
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

    /// Whether both have the same certificates.
    pub fn is_same(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
    }

    /// Returns why clients would refuse the chain now, if they would.
    pub fn validity_error(&self) -> Option<String> {
        x509::validity_error(&self.validity, SystemTime::now())
    }
}

impl PemFiles {
    fn read(cert: &Path, key: &Path) -> Result<Self> {
        Ok(Self { chain: read(cert)?, key: read(key)? })
    }

    fn parse(&self, cert: &Path, key: &Path) -> Result<CertChain> {
        CertChain::from_pem(&self.chain, &self.key)
            .with_context(|| format!("{} and {}", cert.display(), key.display()))
    }
}

impl CertResolver {
    pub fn new(chains: impl IntoIterator<Item = CertChain>) -> Arc<Self> {
        Arc::new(Self(State { chains: chains.into_iter().collect(), error: None }.into()))
    }

    /// Returns the chain in use that expires first.
    pub fn current(&self) -> Option<CertChain> {
        self.0.lock().chains.iter().min_by_key(|chain| *chain.validity.end()).cloned()
    }

    /// Returns the chain that is presented to a client which sends `server_name`.
    pub fn select(&self, server_name: Option<&str>) -> Option<CertChain> {
        self.0.lock().select(server_name).cloned()
    }

    /// Returns all chains that are in use.
    pub fn chains(&self) -> Vec<CertChain> {
        self.0.lock().chains.clone()
    }

    /// Returns the problem that an operator should know of, if there is one.
    pub fn error(&self) -> Option<String> {
        let reported = self.0.lock().error.clone();
        reported.or_else(|| match self.current() {
            Some(current) => current.validity_error().map(|why| format!("its certificate {why}")),
            None => Some("it has no certificate yet".into()),
        })
    }

    /// Puts `chains` in use. A reported error stays until it is cleared.
    pub fn replace(&self, chains: Vec<CertChain>) {
        self.0.lock().chains = chains;
    }

    pub fn clear_error(&self) {
        self.0.lock().error = None;
    }

    /// Stores `error`, and logs it unless it is the same as the last.
    pub fn report_error(&self, error: String) {
        if self.0.lock().error.replace(error.clone()).as_ref() != Some(&error) {
            warn!("{error}");
        }
    }

    /// Reloads the two files whenever they change. This never returns.
    pub async fn watch_files(self: Arc<Self>, cert: PathBuf, key: PathBuf) {
        let mut last_contents = None;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let loaded = PemFiles::read(&cert, &key).and_then(|contents| {
                let is_new = last_contents.as_ref() != Some(&contents);
                is_new.then(|| last_contents.insert(contents).parse(&cert, &key)).transpose()
            });
            match loaded {
                Ok(None) => {}
                Ok(Some(chain)) => {
                    if self.current().is_none_or(|old| !old.is_same(&chain)) {
                        info!("now using the new certificate in {}", cert.display());
                    }
                    self.replace(vec![chain]);
                    self.clear_error();
                }
                Err(error) => {
                    last_contents = None;
                    self.report_error(format!("keeping the last good certificate: {error:#}"));
                }
            }
        }
    }
}

impl State {
    fn select(&self, server_name: Option<&str>) -> Option<&CertChain> {
        let name = server_name.filter(|_| self.chains.len() > 1);
        name.and_then(|name| self.chains.iter().find(|chain| chain.covers(name)))
            .or(self.chains.first())
    }
}

impl ResolvesServerCert for CertResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().select(hello.server_name()).map(|chain| chain.key.clone())
    }
}

/// Chooses among the certificates of the services that share a QUIC port. A client that sends no
/// server name gets the default.
#[derive(Debug)]
pub struct SniResolver {
    pub by_name: NameRoutes<Arc<CertResolver>>,
    pub default: Arc<CertResolver>,
}

impl ResolvesServerCert for SniResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let resolver = match hello.server_name() {
            Some(name) => self.by_name.get(Some(name))?,
            None => &self.default,
        };
        resolver.resolve(hello)
    }
}
