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

fn system_roots() -> Result<Arc<RootCertStore>> {
    static LAST: Mutex<Option<(Instant, Arc<RootCertStore>)>> = Mutex::new(None);
    match &mut *LAST.lock() {
        Some((read_at, roots)) if read_at.elapsed() < SYSTEM_ROOTS_TTL => Ok(roots.clone()),
        stale => {
            let roots = root_store(&rustls_native_certs::load_native_certs().certs)?;
            Ok(stale.insert((Instant::now(), roots)).1.clone())
        }
    }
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
