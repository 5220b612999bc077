//! The folder with accounts and certificates. A certificate is kept under its exact set of names.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Names;
use crate::tls::Certified;

pub(super) struct Vault {
    folder: PathBuf,
    /// The certificates that have each name. It is read when first needed, and after each write.
    by_name: Mutex<Option<HashMap<String, Vec<Certified>>>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub directory: String,
    pub chain: String,
    pub key: String,
}

impl Vault {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, by_name: Mutex::default() }
    }

    /// The certificate for `names`, and the directory that issued it.
    pub fn load(&self, names: &Names) -> Result<Option<(String, Certified)>> {
        read(self.path("certificate", &names.join(" ")))
    }

    pub fn save(&self, names: &Names, stored: &Stored) -> Result<()> {
        farspan_store::write_json(&self.path("certificate", &names.join(" ")), stored)?;
        *self.by_name.lock() = None;
        Ok(())
    }

    /// The valid certificate that has most of `names`. With it, adding a name does not take TLS from
    /// the others while the CA has yet to agree.
    pub fn nearest(&self, names: &Names) -> Option<Certified> {
        let mut by_name = self.by_name.lock();
        let by_name = by_name.get_or_insert_with(|| self.index());
        let mut counts = HashMap::new();
        for certified in names.iter().filter_map(|name| by_name.get(&**name)).flatten() {
            counts.entry(&certified.key.cert).or_insert((0, certified)).0 += 1;
        }
        let valid = counts.into_values().filter(|(_, it)| it.lapse().is_none());
        valid.max_by_key(|&(count, it)| (count, *it.validity.end())).map(|(_, it)| it.clone())
    }

    /// The name of the file is part of the stored format.
    pub fn path(&self, kind: &str, subject: &str) -> PathBuf {
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, subject.as_bytes());
        let hex: String = hash.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        self.folder.join(format!("{kind}-{hex}.json"))
    }

    fn index(&self) -> HashMap<String, Vec<Certified>> {
        let files = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let files =
            files.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"certificate-"));
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (_, certified) in files.filter_map(|file| read(file.path()).ok()?) {
            for name in dns_names(&certified).unwrap_or_default() {
                by_name.entry(name).or_default().push(certified.clone());
            }
        }
        by_name
    }
}

fn read(path: PathBuf) -> Result<Option<(String, Certified)>> {
    let Some(Stored { directory, chain, key }) = farspan_store::read_json(&path)? else {
        return Ok(None);
    };
    let certified = Certified::from_pem(chain.as_bytes(), key.as_bytes());
    Ok(Some((directory, certified.with_context(|| path.display().to_string())?)))
}

fn dns_names(certified: &Certified) -> Option<Vec<String>> {
    let (_, leaf) = x509_parser::parse_x509_certificate(certified.key.cert.first()?).ok()?;
    let names = leaf.subject_alternative_name().ok()??.value.general_names.iter();
    let names = names.filter_map(|name| match name {
        x509_parser::extensions::GeneralName::DNSName(name) => Some(name.to_string()),
        _ => None,
    });
    Some(names.collect())
}
