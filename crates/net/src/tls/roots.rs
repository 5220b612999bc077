//! The certificates that this node trusts when it is the TLS client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farspan_model::CaFile;
use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;

use super::pem::{read, read_chain};
use super::verifier::ServerVerifier;

/// The system's CAs take milliseconds to load, so the services of one reload share them.
const SYSTEM_ROOTS_TTL: Duration = Duration::from_secs(1);

static SYSTEM_ROOTS: Mutex<Option<SystemRoots>> = Mutex::new(None);

/// The latest reading of the system's CAs.
struct SystemRoots {
    store: Arc<RootCertStore>,
    read_at: Instant,
    version: u64,
}

/// Trusts the certificates in the file `ca`, or else the system's.
pub(super) fn from_file(ca: Option<&CaFile>) -> Result<ServerVerifier> {
    let Some(CaFile { path, verify_name }) = ca else { return from_pem(None) };
    let verifier = from_pem(Some(&read(path)?)).with_context(|| path.display().to_string())?;
    Ok(verifier.with_name_check(*verify_name))
}

/// Like [`from_file`], for the contents of such a file.
pub(super) fn from_pem(ca: Option<&[u8]>) -> Result<ServerVerifier> {
    let Some(pem) = ca else { return Ok(ServerVerifier::new(system_roots()?, Vec::new())) };
    let trusted = read_chain(pem)?;
    Ok(ServerVerifier::new(root_store(&trusted)?, trusted))
}

/// Returns a number that changes whenever a reading finds that the system's CAs have changed.
pub fn system_roots_version() -> u64 {
    SYSTEM_ROOTS.lock().as_ref().map_or(0, |last| last.version)
}

fn system_roots() -> Result<Arc<RootCertStore>> {
    let mut last = SYSTEM_ROOTS.lock();
    if let Some(last) = last.as_ref().filter(|last| last.read_at.elapsed() < SYSTEM_ROOTS_TTL) {
        return Ok(last.store.clone());
    }
    let store = root_store(&rustls_native_certs::load_native_certs().certs)?;
    let version =
        last.as_ref().map_or(0, |last| last.version + u64::from(last.store.roots != store.roots));
    *last = Some(SystemRoots { store: store.clone(), read_at: Instant::now(), version });
    Ok(store)
}

fn root_store(cas: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(cas.iter().cloned());
    ensure!(
        !roots.is_empty(),
        "found no CA certificate to trust; install the system's, or name a file as `ca`"
    );
    Ok(roots.into())
}
