//! Opens files that the sandbox hides, or that its user may not read. A broker outside the sandbox
//! opens them, and it knows which files the node is entitled to.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

pub const RESOLVER_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// A process has one sandbox, and so one broker.
static BROKER: OnceLock<Arc<dyn BrokerClient>> = OnceLock::new();
static STATE_PROXY: OnceLock<Arc<dyn StateProxy>> = OnceLock::new();

/// A request to the broker. Its serialised form passes between a supervisor and a worker of a later
/// version.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpenRequest {
    File(OsString),
    /// A file that a site serves from its folder.
    Beneath {
        root: OsString,
        path: OsString,
    },
    Tun,
}

pub trait BrokerClient: Send + Sync {
    /// Asks the broker for a file. This blocks.
    fn open(&self, request: OpenRequest) -> io::Result<File>;
}

/// Reaches the files in the [protected folder](crate::Sandbox::protected_dir) that this process is
/// entitled to. Each call blocks.
pub trait StateProxy: Send + Sync {
    fn open(&self, path: &Path) -> io::Result<File>;

    /// Replaces the file atomically.
    fn replace(&self, path: &Path, text: &str) -> io::Result<()>;
}

pub fn set_state_proxy(proxy: Arc<dyn StateProxy>) {
    STATE_PROXY.get_or_init(|| proxy);
}

/// Returns the proxy to retry through, if there is one and `error` is a lack of permission.
pub fn state_proxy(error: io::Error) -> io::Result<&'static dyn StateProxy> {
    match STATE_PROXY.get() {
        Some(proxy) if error.kind() == ErrorKind::PermissionDenied => Ok(&**proxy),
        _ => Err(error),
    }
}

pub fn set_broker(broker: Arc<dyn BrokerClient>) {
    BROKER.get_or_init(|| broker);
}

pub fn has_broker() -> bool {
    BROKER.get().is_some()
}

/// Opens a file for reading that the configuration names, or that is in the state folder.
pub fn open(path: &Path) -> io::Result<File> {
    File::open(path)
        .or_else(|error| open_via_broker(error, OpenRequest::File(path.into())))
        .or_else(|error| state_proxy(error)?.open(path))
}

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    path.metadata()
        .or_else(|error| open_via_broker(error, OpenRequest::File(path.into()))?.metadata())
}

/// Retries through the broker, if there is one and `error` is a lack of permission.
pub fn open_via_broker(error: io::Error, request: OpenRequest) -> io::Result<File> {
    match BROKER.get() {
        Some(broker) if error.kind() == ErrorKind::PermissionDenied => broker.open(request),
        _ => Err(error),
    }
}
