//! Reads certificates and keys from the PEM files that operators save.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// This is several times the size of a bundle of every public CA.
const MAX_FILE: u64 = 4 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    let length = farspan_sandbox::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut contents));
    let length = length.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(length as u64 <= MAX_FILE, "{} is larger than 4 MiB", path.display());
    Ok(contents)
}

/// Parses the certificates in `pem`, and fails unless there is at least one.
pub fn read_chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(&normalize(pem)).collect::<Result<_, _>>().ok();
    chain.filter(|chain| !chain.is_empty()).context("found no whole certificate in PEM form")
}

pub(super) fn read_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    // The parser's own error is left out, since it may quote the key.
    let key = PrivateKeyDer::from_pem_slice(&normalize(pem)).ok();
    key.context("found no private key in PEM form; it must not have a passphrase")
}

/// Undoes what editors and `cat` do to PEM: indentation, and files joined with no newline between
/// them. PEM is ASCII, so dropping all else also removes a byte-order mark and decodes UTF-16.
fn normalize(pem: &[u8]) -> Vec<u8> {
    let ascii = pem.iter().filter(|byte| matches!(byte, 1..0x80));
    let text: String = ascii.map(|&byte| char::from(byte)).collect();
    let text = text.replace("-----BEGIN", "\n-----BEGIN");
    text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect::<String>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indented_joined_and_utf_16_files_are_read() {
        let pem = "-----BEGIN CERTIFICATE-----\r\n  AQID\r\n  -----END CERTIFICATE-----";
        let utf_16: Vec<_> =
            format!("\u{feff}{pem}{pem}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read_chain(&utf_16).unwrap(), vec![CertificateDer::from(vec![1, 2, 3]); 2]);
        assert!(read_chain(&pem.as_bytes()[..40]).is_err());
    }
}
