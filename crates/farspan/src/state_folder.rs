//! A node's hold on its state folder, and the control socket in it. One node at a time has both.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tokio::net::{UnixListener, UnixStream};

const LOCK: &str = "node.lock";
const SOCKET: &str = "control.sock";

/// Held until it is dropped or the process dies.
pub struct StateFolder {
    path: PathBuf,
    _lock: File,
}

impl StateFolder {
    pub fn hold(path: &Path) -> Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            File::options().create(true).append(true).mode(0o600).open(path.join(LOCK))
        };
        let unusable =
            || format!("cannot use the state folder {}; set `state_dir` in [node]", path.display());
        let lock = open().with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "a node is already running with the state folder {}; stop it, or set another `state_dir`",
                    path.display()
                )
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        }
    }

    pub fn listen(&self) -> Result<UnixListener> {
        let bind = || {
            let (_folder, socket) = short_path(&self.path)?;
            // One that a killed node left behind.
            let _ = fs::remove_file(&socket);
            let listener = UnixListener::bind(&socket)?;
            fs::set_permissions(&socket, Permissions::from_mode(0o600)).map(|()| listener)
        };
        bind().with_context(|| format!("cannot make the control socket in {}", self.path.display()))
    }
}

impl Drop for StateFolder {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(SOCKET));
    }
}

/// A connection to the node that holds the folder at `path`, if one does.
pub async fn connect(path: &Path) -> Result<Option<UnixStream>> {
    let connect = async {
        let (_folder, socket) = short_path(path)?;
        UnixStream::connect(socket).await
    };
    match connect.await {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some).with_context(|| {
            format!("cannot reach the node in {}; run this as its user", path.display())
        }),
    }
}

/// A path to the socket that fits the 108 bytes of a socket address, however deep the folder is.
/// It holds while the file is open.
fn short_path(folder: &Path) -> io::Result<(File, PathBuf)> {
    let open = File::open(folder)?;
    let direct = folder.join(SOCKET);
    let path = if direct.as_os_str().len() < 108 {
        direct
    } else {
        format!("/proc/self/fd/{}/{SOCKET}", open.as_raw_fd()).into()
    };
    Ok((open, path))
}
