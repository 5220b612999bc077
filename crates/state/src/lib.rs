//! The files in the state folder. Each is private to the user, and is replaced atomically.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rcgen::KeyPair;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The format version of every JSON file here. A later format must still read this one.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Keeps other processes from changing the folder's keys and lists until the result is dropped.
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

/// Parses a versioned document, which may have been stored elsewhere. Errors call it `path`.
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

/// Reads the key at `path`, and generates it if there is none.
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

/// Replaces the file at `path` atomically and durably.
pub fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    farspan_sandbox::as_owner_of(folder, || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // A temporary file is created with mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    type Content = BTreeMap<String, u32>;

    #[test]
    fn a_file_is_private_and_reads_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/file.json");
        assert_eq!(read_json::<Content>(&path).unwrap(), None);
        let content = Content::from([("count".into(), 3)]);
        write_json(&path, &content).unwrap();
        assert_eq!(read_json(&path).unwrap(), Some(content));
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }

    #[test]
    fn a_later_format_is_told_from_a_damaged_file() {
        let error = |text: &str| {
            from_json::<Content>(text.as_bytes(), "f".as_ref()).unwrap_err().to_string()
        };
        assert!(error(r#"{"version": 2, "count": []}"#).ends_with("upgrade farspan"));
        assert_eq!(error(r#"{"version": 1, "count": []}"#), corrupt_message("f".as_ref()));
    }

    #[test]
    fn a_key_is_generated_only_once() {
        let folder = tempfile::tempdir().unwrap();
        let key = || ensure_key(&folder.path().join("key")).unwrap().serialize_der();
        assert!(key() == key());
    }
}
