//! Files in the state folder. Each is private to the user, and is replaced whole or not at all.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rcgen::KeyPair;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of every JSON file here. A later format must go on reading this one.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Keeps other processes from changing the folder's keys and lists until it is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(folder.join("trust.lock"))?;
        file.lock().map(|()| file)
    };
    farspan_sandbox::as_owner_of(folder, open)
        .with_context(|| format!("cannot write to the state folder {}", folder.display()))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read(path)?.map(|text| from_json(text.as_bytes(), path)).transpose()
}

pub fn write_json(path: &Path, content: &impl Serialize) -> Result<()> {
    write(path, &to_json(content)?)
}

/// What is kept elsewhere has the same form. Errors call it `path`.
pub fn from_json<T: DeserializeOwned>(text: &[u8], path: &Path) -> Result<T> {
    let Versioned { version, content } =
        serde_json::from_slice(text).with_context(|| corrupt_message(path))?;
    ensure!(
        version <= VERSION,
        "{} has format {version}, and this farspan reads up to {VERSION}; upgrade farspan",
        path.display()
    );
    serde_json::from_value(content).with_context(|| corrupt_message(path))
}

pub fn to_json(content: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(&Versioned { version: VERSION, content })? + "\n")
}

pub fn read_key(path: &Path) -> Result<Option<KeyPair>> {
    // The parser's own error is left out, since it may quote the key.
    read(path)?
        .map(|pem| KeyPair::from_pem(&pem).ok().with_context(|| corrupt_message(path)))
        .transpose()
}

/// The key at `path`, which is made if there is none.
pub fn ensure_key(path: &Path) -> Result<KeyPair> {
    if let Some(key) = read_key(path)? {
        return Ok(key);
    }
    let key = KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
    write(path, &key.serialize_pem())?;
    Ok(key)
}

pub fn corrupt_message(path: &Path) -> String {
    format!("{} is damaged; restore it from a backup", path.display())
}

fn read(path: &Path) -> Result<Option<String>> {
    match farspan_sandbox::open(path).and_then(io::read_to_string) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    replace(path, text)
        .or_else(|error| farspan_sandbox::state_proxy(error)?.replace(path, text))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Puts `text` at `path`, whole or not at all.
pub fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    farspan_sandbox::as_owner_of(folder, || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // A temporary file is made with mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    })
}
