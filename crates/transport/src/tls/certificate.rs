//! A service's certificate, which can be replaced while it is in use. One that does not load never
//! replaces one that did.

use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tracing::{info, warn};

use super::provider;

/// How often the files are read again. Their content is compared, which also sees a swapped link.
const WATCH: Duration = Duration::from_secs(1);
/// Several times a bundle of every public CA.
const MAX_FILE: u64 = 4 << 20;

#[derive(Debug, Default)]
pub struct Certificate(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    current: Option<Certified>,
    /// Why there is no newer one.
    trouble: Option<String>,
}

/// A chain and its key.
#[derive(Debug, Clone)]
pub struct Certified {
    pub(crate) key: Arc<CertifiedKey>,
    pub validity: RangeInclusive<SystemTime>,
}

impl Certified {
    pub fn load(cert: &Path, key: &Path) -> Result<Self> {
        Self::from_files([cert, key], &[read(cert)?, read(key)?])
    }

    pub(crate) fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = read_chain(chain)?;
        // The parser's own error is left out, since it may quote the key.
        let key = PrivateKeyDer::from_pem_slice(&tidy(key)).ok();
        let key = key.context("found no private key in PEM form; it must not have a passphrase")?;
        let validity = validity(&chain[0])?;
        match CertifiedKey::from_der(chain, key, &provider()) {
            Ok(key) => Ok(Self { key: key.into(), validity }),
            Err(rustls::Error::InconsistentKeys(_)) => {
                bail!(
                    "the certificate does not match the key; the server's own must come first in its file"
                )
            }
            Err(error) => bail!(
                "cannot use them ({error}); a key is RSA of 2,048 bits or more, ECDSA or Ed25519"
            ),
        }
    }

    /// Why clients would refuse it now, if they would.
    pub fn lapse(&self) -> Option<String> {
        let (now, shown) =
            (SystemTime::now(), |time: &SystemTime| humantime::format_rfc3339_seconds(*time));
        if now > *self.validity.end() {
            Some(format!("expired on {}", shown(self.validity.end())))
        } else {
            (now < *self.validity.start())
                .then(|| format!("is not valid before {}", shown(self.validity.start())))
        }
    }

    fn from_files([cert, key]: [&Path; 2], contents: &[Vec<u8>; 2]) -> Result<Self> {
        Self::from_pem(&contents[0], &contents[1])
            .with_context(|| format!("{} and {}", cert.display(), key.display()))
    }
}

impl Certificate {
    pub fn new(current: Option<Certified>) -> Arc<Self> {
        Arc::new(Self(State { current, trouble: None }.into()))
    }

    pub fn current(&self) -> Option<Certified> {
        self.0.lock().current.clone()
    }

    /// What an operator should know, if anything.
    pub fn trouble(&self) -> Option<String> {
        let State { current, trouble } = &*self.0.lock();
        trouble.clone().or_else(|| match current {
            Some(current) => current.lapse().map(|lapse| format!("its certificate {lapse}")),
            None => Some("it has no certificate yet".into()),
        })
    }

    pub(crate) fn replace(&self, certified: Certified) {
        *self.0.lock() = State { current: Some(certified), trouble: None };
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
                    if self.current().is_none_or(|old| old.key.cert != certified.key.cert) {
                        info!("now using the new certificate in {}", cert.display());
                    }
                    self.replace(certified);
                }
                Err(error) => {
                    seen = None;
                    self.report(format!("keeping the last good certificate: {error:#}"));
                }
            }
        }
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().current.as_ref().map(|current| current.key.clone())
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

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    let length = farspan_sandbox::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut contents));
    let length = length.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length as u64 <= MAX_FILE, "{} is larger than 4 MiB", path.display());
    Ok(contents)
}

/// Never empty.
pub(crate) fn read_chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(&tidy(pem)).collect::<Result<_, _>>().ok();
    chain.filter(|chain| !chain.is_empty()).context("found no whole certificate in PEM form")
}

pub(super) fn validity(certificate: &[u8]) -> Result<RangeInclusive<SystemTime>> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)
        .ok()
        .context("the certificate is damaged")?;
    let [start, end] = [parsed.validity.not_before, parsed.validity.not_after].map(|time| {
        SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().max(0).unsigned_abs())
    });
    Ok(start..=end)
}

/// Undoes what editors and `cat` do to PEM: a byte-order mark, indentation, and files joined with
/// no newline between them.
fn tidy(pem: &[u8]) -> Vec<u8> {
    let text =
        String::from_utf8_lossy(pem).replace('\u{feff}', "").replace("-----BEGIN", "\n-----BEGIN");
    text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect::<String>().into()
}
