//! The format of a backup: a tar archive whose first member, the manifest, lists all the others
//! with their hashes. An archive that was cut short or damaged is therefore refused whole.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

const MANIFEST: &str = "farspan-backup.json";
/// A backup is held in memory. Block lists of millions of prefixes are the largest part of one.
pub const MAX_SIZE: u64 = 4 << 30;

pub struct BackupFile {
    pub role: BackupRole,
    pub path: PathBuf,
    pub mode: u32,
    pub content: Vec<u8>,
}

/// The kind of a saved file, which decides what its path is relative to.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackupRole {
    /// The configuration file, by its absolute path.
    Configuration,
    /// A file that the configuration names. A relative path starts at the configuration's folder.
    Named,
    /// A file in the state folder. Its path is relative to that folder.
    State,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// In the order of the archive's other members.
    files: Vec<ManifestEntry>,
}

#[derive(Serialize, Deserialize)]
struct ManifestEntry {
    role: BackupRole,
    path: PathBuf,
    sha256: String,
}

pub fn pack(files: &[BackupFile]) -> Result<Vec<u8>> {
    let listed = files.iter().map(|file| ManifestEntry {
        role: file.role,
        path: file.path.clone(),
        sha256: sha256(&file.content),
    });
    let manifest = farspan_state::to_json(&Manifest { files: listed.collect() })?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut archive = tar::Builder::new(Vec::new());
    let mut append = |name: &Path, mode, content: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_mtime(now);
        archive.append_data(&mut header, name, content)
    };
    append(Path::new(MANIFEST), 0o600, manifest.as_bytes())?;
    for (index, file) in files.iter().enumerate() {
        let name = match file.role {
            BackupRole::Configuration => "farspan.toml".into(),
            BackupRole::Named => Path::new("files")
                .join(index.to_string())
                .join(file.path.file_name().unwrap_or_default()),
            BackupRole::State => Path::new("state").join(&file.path),
        };
        append(&name, file.mode, &file.content)?;
    }
    Ok(archive.into_inner()?)
}

/// Unpacks an archive and verifies every member. `name` is for error messages.
pub fn unpack(bytes: &[u8], name: &Path) -> Result<Vec<BackupFile>> {
    ensure!(is_backup(bytes), "{} was not written by `farspan backup`", name.display());
    let damaged = || format!("{} is damaged or cut short", name.display());
    let mut archive = tar::Archive::new(bytes);
    let mut members = archive.entries().with_context(damaged)?;
    let mut next = || {
        let mut member =
            members.next()?.ok().filter(|entry| entry.header().entry_type().is_file())?;
        let mut content = Vec::new();
        member.read_to_end(&mut content).ok()?;
        (content.len() as u64 == member.size()).then_some((member.header().mode().ok()?, content))
    };
    let (_, manifest) = next().with_context(damaged)?;
    let manifest: Manifest = farspan_state::from_json(&manifest, name)?;
    let files = manifest.files.into_iter().map(|ManifestEntry { role, path, sha256: expected }| {
        let (mode, content) = next().filter(|(_, content)| sha256(content) == expected)?;
        Some(BackupFile { role, path, mode: mode & 0o777, content })
    });
    files.collect::<Option<_>>().with_context(damaged)
}

/// Whether a file that starts with `bytes` is a backup. A tar archive starts with its first name.
pub fn is_backup(bytes: &[u8]) -> bool {
    bytes.starts_with(MANIFEST.as_bytes())
}

fn sha256(content: &[u8]) -> String {
    digest(&SHA256, content).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_that_is_cut_or_changed_anywhere_never_yields_other_content() {
        let content = |seed: u8| vec![seed; 700];
        let file = |seed| BackupFile {
            role: BackupRole::State,
            path: "a/b".into(),
            mode: 0o600,
            content: content(seed),
        };
        let whole = pack(&[file(1), file(2)]).unwrap();
        let contents = |bytes: &[u8]| {
            let files = unpack(bytes, Path::new("backup")).ok()?;
            Some(files.into_iter().map(|file| file.content).collect::<Vec<_>>())
        };
        let expected = vec![content(1), content(2)];
        assert_eq!(contents(&whole).as_ref(), Some(&expected));
        for at in (0..whole.len()).step_by(7) {
            let mut changed = whole.clone();
            changed[at] ^= 0x10;
            for damaged in [&whole[..at], &changed] {
                assert!(contents(damaged).is_none_or(|contents| contents == expected), "{at}");
            }
        }
    }
}
