//! The certificates that a TLS client of this node trusts in place of the system's CAs.

use std::path::PathBuf;

/// A file of certificates: those of CAs, or a server's own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CaFile {
    pub path: PathBuf,
    /// If this is false, any certificate from these CAs is accepted, as with PostgreSQL's
    /// `verify-ca`.
    pub verify_name: bool,
}

impl From<PathBuf> for CaFile {
    fn from(path: PathBuf) -> Self {
        Self { path, verify_name: true }
    }
}
