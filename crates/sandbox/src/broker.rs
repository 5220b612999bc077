//! Files that the sandbox hides, or that its user may not read. Someone outside opens them, who
//! knows which are the node's business.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

pub const RESOLVER_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// One for the process, as its sandbox is.
static OPENER: OnceLock<Arc<dyn BrokerClient>> = OnceLock::new();
static STATE_PROXY: OnceLock<Arc<dyn StateProxy>> = OnceLock::new();

/// It passes between a supervisor and a worker of a later version.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpenRequest {
    File(OsString),
    /// What a site serves from its folder.
    Beneath {
        root: OsString,
        path: OsString,
    },
    Tun,
}

pub trait BrokerClient: Send + Sync {
    /// It blocks.
    fn open(&self, wish: OpenRequest) -> io::Result<File>;
}

/// Reaches the files of a [guarded](crate::Sandbox::guarded) folder that are this process's business.
/// Each call blocks.
pub trait StateProxy: Send + Sync {
    fn open(&self, path: &Path) -> io::Result<File>;

    /// Replaces the file whole or not at all.
    fn replace(&self, path: &Path, text: &str) -> io::Result<()>;
}

pub fn set_state_proxy(proxy: Arc<dyn StateProxy>) {
    STATE_PROXY.get_or_init(|| proxy);
}

/// The proxy to try again through, if there is one and `failure` was for lack of permission.
pub fn state_proxy(failure: io::Error) -> io::Result<&'static dyn StateProxy> {
    match STATE_PROXY.get() {
        Some(proxy) if failure.kind() == ErrorKind::PermissionDenied => Ok(&**proxy),
        _ => Err(failure),
    }
}

pub fn set_broker(opener: Arc<dyn BrokerClient>) {
    OPENER.get_or_init(|| opener);
}

pub fn has_broker() -> bool {
    OPENER.get().is_some()
}

/// Opens a file that the configuration names, or one of the state folder, to read it.
pub fn open(path: &Path) -> io::Result<File> {
    File::open(path)
        .or_else(|error| open_via_broker(error, OpenRequest::File(path.into())))
        .or_else(|error| state_proxy(error)?.open(path))
}

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    path.metadata()
        .or_else(|error| open_via_broker(error, OpenRequest::File(path.into()))?.metadata())
}

/// Tries again through the opener, if `failure` was for lack of permission.
pub fn open_via_broker(failure: io::Error, wish: OpenRequest) -> io::Result<File> {
    match OPENER.get() {
        Some(opener) if failure.kind() == ErrorKind::PermissionDenied => opener.open(wish),
        _ => Err(failure),
    }
}
