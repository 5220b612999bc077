//! What a TLS client of this node trusts in place of the system's CAs.

use std::path::PathBuf;

/// A file of certificates: those of CAs, or a server's own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CaFile {
    pub path: PathBuf,
    /// Without it, any certificate that these CAs have issued will do, as under PostgreSQL's `verify-ca`.
    pub verify_name: bool,
}

impl From<PathBuf> for CaFile {
    fn from(path: PathBuf) -> Self {
        Self { path, verify_name: true }
    }
}
