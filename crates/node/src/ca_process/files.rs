//! The files that the CA's process opens and writes for a worker, which is not trusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use farspan_mesh::trust::MeshCa;
use farspan_sys::Errno;
use farspan_sys::file::{O_NOFOLLOW, O_NONBLOCK};

/// The worker's only file at the top of the state folder that is not JSON.
const QUIC_KEY: &str = "quic.key";

pub struct CaFiles {
    pub state_dir: PathBuf,
    /// The operator's files, which the worker may read.
    pub referenced: Vec<PathBuf>,
}

impl CaFiles {
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let is_identity = |name| MeshCa::READ_ONLY_FILES.contains(&name);
        let flags = if self.is_referenced(path) && !self.is_private(path) {
            O_NONBLOCK
        } else if self.name_of(path).is_some_and(|name| is_worker_file(name) || is_identity(name)) {
            O_NONBLOCK | O_NOFOLLOW
        } else {
            return Err(Errno::ACCESS.into());
        };
        File::options().read(true).custom_flags(flags).open(path)
    }

    pub fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        let name = self.name_of(path).filter(|name| is_worker_file(name)).ok_or(Errno::ACCESS)?;
        let path = self.state_dir.join(name);
        if self.is_referenced(&path) {
            return Err(Errno::ACCESS.into());
        }
        farspan_state::replace(&path, text)
    }

    fn is_referenced(&self, path: &Path) -> bool {
        self.referenced.iter().any(|referenced| referenced == path)
    }

    /// Whether `path` leads to one of the CA's own files.
    fn is_private(&self, path: &Path) -> bool {
        let Ok(real) = path.canonicalize() else { return false };
        MeshCa::PRIVATE_FILES.iter().any(|name| {
            self.state_dir.join(name).canonicalize().is_ok_and(|private| private == real)
        })
    }

    /// The file's name, if it is at the top of the state folder.
    fn name_of<'a>(&self, path: &'a Path) -> Option<&'a str> {
        path.file_name().filter(|_| path.parent() == Some(&self.state_dir))?.to_str()
    }
}

/// Whether the worker may write a file of this name. Only lower case is allowed, since a file
/// system may ignore case. Locks and temporary files never match.
fn is_worker_file(name: &str) -> bool {
    let is_plain = |stem: &str| stem.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'-' | b'_'));
    (name == QUIC_KEY || name.strip_suffix(".json").is_some_and(is_plain))
        && !MeshCa::PRIVATE_FILES.contains(&name)
        && !MeshCa::READ_ONLY_FILES.contains(&name)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_worker_gets_its_own_files_and_none_of_the_cas() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::create_dir(at("flows")).unwrap();
        let private = [
            "ca.key",
            "roster.json",
            "trust.lock",
            ".tmpAbc",
            "copy.key",
            "Roster.json",
            "flows/../ca.key",
        ];
        let read_only = ["identity.json", "node.key", "farspan.toml", "users.json"];
        for name in private.iter().chain(&read_only) {
            fs::write(at(name), "before").unwrap();
        }
        std::os::unix::fs::symlink("ca.key", at("link.json")).unwrap();
        let referenced = ["farspan.toml", "users.json", "ca.key", "link.json"].map(at).into();
        let files = CaFiles { state_dir: folder.path().into(), referenced };

        for name in ["mesh.json", "fleet.json", "quic.key"] {
            files.replace(&at(name), "after").unwrap();
            assert_eq!(io::read_to_string(files.open(&at(name)).unwrap()).unwrap(), "after");
        }
        for name in private.iter().chain(&read_only).chain(&["link.json"]) {
            assert_eq!(files.open(&at(name)).is_ok(), read_only.contains(name), "{name}");
            assert!(files.replace(&at(name), "after").is_err(), "{name}");
            assert_eq!(fs::read_to_string(at(name)).unwrap(), "before");
        }
    }
}
