//! The lock on the state folder, and the control sockets in it. One node at a time holds the
//! folder. Each of its workers has a socket there, and `control.sock` is a link to the socket of
//! the one that serves.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use farspan_config::ConfigError;
use farspan_sandbox::SystemUser;
use farspan_sys::file::{O_NOFOLLOW, descriptor_path};
use farspan_sys::process::{is_root, with_umask};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::config::Config;
use crate::control;
use crate::control::ControlRequest;
use crate::status::Status;

const NODE_LOCK: &str = "node.lock";
/// Each worker shares this lock for as long as it lives.
const WORKERS_LOCK: &str = "workers.lock";
/// Each command that needs a node shares this lock; see `commands::on_demand`.
const COMMANDS_LOCK: &str = "commands.lock";
const CONTROL: &str = "control.sock";
/// The only folders in which a worker on the CA's node may write.
pub(crate) const WORKER_DIRS: [&str; 4] = ["acme", "flows", "shield", "vpn"];
const CONTROL_TEMP: &str = "control.new";
/// A file system creates this folder at the top of a volume.
const LOST_AND_FOUND: &str = "lost+found";
/// The flow store, which is too large for a backup.
const FLOWS: &str = "flows";
/// The rest of what a node stores in the folder.
const STORED: [&str; 11] = [
    "acme",
    "ca.key",
    "claims.json",
    "fleet.json",
    "identity.json",
    "mesh.json",
    "node.key",
    "quic.key",
    "roster.json",
    "shield",
    "vpn",
];
/// How long a serving node may take to act on a SIGTERM that was sent just before this start.
const SIGNAL_DELAY: Duration = Duration::from_secs(1);
/// How long a node that is stopping may hold the folder without answering.
const EXIT_DELAY: Duration = Duration::from_secs(10);
/// How long to wait for the workers of a killed node to exit.
const WORKERS_TIMEOUT: Duration = Duration::from_secs(5);
/// The size of `sun_path`, which includes the terminating zero.
const MAX_SOCKET_PATH: usize = 108;
const LOCK_POLL: Duration = Duration::from_millis(20);

/// The lock on a state folder, which is held until it is dropped or the process dies.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

/// This process's socket in the folder. It is removed when this is dropped.
pub struct ControlSocket {
    pub listener: UnixListener,
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// Locks the state folder of `config`, which was read from `file`, and gives it to the
    /// configured user. If a node is stopping there, this waits for it.
    pub async fn lock(file: Option<&Path>, config: &Config) -> Result<Self> {
        let path = &*config.node.state_dir;
        let user = crate::confinement::user(config)?.filter(|user| !user.is_current());
        let unusable =
            || format!("cannot use the state folder {}; set `state_dir` in [node]", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unusable)?;
        if let Some(file) =
            file.filter(|file| user.is_some() && farspan_config::resolves_within(file, path))
        {
            Err(ConfigError::new(format!(
                "{} is in the state folder, which goes to `user`, who could then change it; give `state_dir` a folder of its own",
                file.display()
            )))?;
        }
        if config.node.user.is_none() {
            check_owner(path)?;
        }
        if let Some(user) = &user {
            ensure_only_state(path, user)?;
        }
        let lock = open_lock(path, NODE_LOCK).with_context(unusable)?;
        if !await_lock(&lock, path).await.with_context(unusable)? {
            return Err(already_running(path));
        }
        // The workers of a node that was killed a moment ago may still have its ports.
        let workers = open_lock(path, WORKERS_LOCK).with_context(unusable)?;
        let deadline = Instant::now() + WORKERS_TIMEOUT;
        while workers.try_lock().is_err() && Instant::now() < deadline {
            sleep(LOCK_POLL).await;
        }
        let folder = Self { path: path.into(), _lock: lock };
        folder.clear();
        if let Some(user) = user {
            user.chown_tree(path, is_state).with_context(|| {
                format!(
                    "cannot give the state folder {} to {}; start as root",
                    path.display(),
                    user.name
                )
            })?;
        }
        Ok(folder)
    }

    /// Points `control.sock` at the worker `pid`, atomically.
    pub fn set_serving_worker(&self, pid: u32) -> Result<()> {
        let temp = self.path.join(CONTROL_TEMP);
        let _ = fs::remove_file(&temp);
        let linked = symlink(socket_name(pid), &temp)
            .and_then(|()| fs::rename(&temp, self.path.join(CONTROL)));
        linked.with_context(|| format!("cannot link the control socket in {}", self.path.display()))
    }

    /// Removes the socket of a worker that has ended.
    pub(crate) fn remove_socket(&self, pid: u32) {
        let _ = fs::remove_file(self.path.join(socket_name(pid)));
    }

    fn clear(&self) {
        let _ = fs::remove_file(self.path.join(CONTROL));
        workers(&self.path).into_iter().for_each(|pid| self.remove_socket(pid));
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        self.clear();
    }
}

fn already_running(folder: &Path) -> anyhow::Error {
    let users = match File::open(folder.join(COMMANDS_LOCK)) {
        Ok(lock) if lock.try_lock().is_err() => {
            ", and `farspan forward`, `publish` or `connect` is using it"
        }
        _ => "",
    };
    anyhow!(
        "a node is already running with the state folder {}{users}; stop it, or set another \
         `state_dir`",
        folder.display()
    )
}

/// Takes `lock`, and waits for a node that is stopping. Returns false if a serving node holds it.
async fn await_lock(lock: &File, folder: &Path) -> io::Result<bool> {
    let mut deadline = Instant::now() + SIGNAL_DELAY;
    let mut has_logged = false;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(LOCK_POLL).await,
            Err(TryLockError::WouldBlock) => match is_stopping(folder).await {
                Some(false) => return Ok(false),
                Some(true) => {
                    if !std::mem::replace(&mut has_logged, true) {
                        info!("waiting for the node that is stopping in {}", folder.display());
                    }
                    deadline = Instant::now() + SIGNAL_DELAY;
                }
                // A node has no worker in its last moments.
                None if Instant::now() < deadline + EXIT_DELAY => sleep(LOCK_POLL).await,
                None => return Ok(false),
            },
        }
    }
}

async fn is_stopping(folder: &Path) -> Option<bool> {
    let mut node = connect(folder).await.ok()??;
    Some(control::call::<Status>(&mut node, &ControlRequest::Status).await.ok()?.stopping)
}

/// Whether a node, or one of its commands, makes an entry of this name in its folder.
fn is_state(name: &OsStr) -> bool {
    name == FLOWS || STORED.iter().any(|stored| *stored == name) || is_transient(name)
}

/// Whether a backup takes what is at `path` within the folder.
pub fn is_backed_up(path: &Path) -> bool {
    path != FLOWS && path != LOST_AND_FOUND && !path.file_name().is_some_and(is_transient)
}

/// Whether `name` is that of a lock, a socket, or a file that is still being written.
fn is_transient(name: &OsStr) -> bool {
    let name = name.to_str().unwrap_or_default();
    [NODE_LOCK, WORKERS_LOCK, COMMANDS_LOCK, "trust.lock", CONTROL, CONTROL_TEMP].contains(&name)
        || name == "node.key.new"
        || name.starts_with(".tmp")
        || worker_of(name).is_some()
}

/// A folder that is to change its owner must hold nothing but a node's state.
fn ensure_only_state(folder: &Path, user: &SystemUser) -> Result<()> {
    if user.owns(folder)? {
        return Ok(());
    }
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        if !is_state(&name) && name != LOST_AND_FOUND {
            Err(ConfigError::new(format!(
                "{} holds {name:?}, which is not a node's, so it cannot go to the user {}; give `state_dir` a folder of its own",
                folder.display(),
                user.name
            )))?;
        }
    }
    Ok(())
}

/// Fails if root runs a node in another user's folder. It would leave files that the owner cannot
/// read.
fn check_owner(folder: &Path) -> Result<()> {
    let owner = fs::metadata(folder)?.uid();
    // Root's own node may have started in another user's empty folder, such as a new volume.
    let is_root_node = folder.join(NODE_LOCK).symlink_metadata().is_ok_and(|lock| lock.uid() == 0);
    let is_used = fs::read_dir(folder)?.flatten().any(|entry| entry.file_name() != COMMANDS_LOCK);
    if is_root() && owner != 0 && is_used && !is_root_node {
        Err(ConfigError::new(format!(
            "the state folder {} belongs to the user with ID {owner}; run this as that user, or name them as `user` in [node]",
            folder.display()
        )))?;
    }
    Ok(())
}

impl ControlSocket {
    pub fn listen(folder: &Path) -> Result<Self> {
        Self::bind(folder, &socket_name(std::process::id()))
            .with_context(|| format!("cannot make the control socket in {}", folder.display()))
    }

    fn bind(folder: &Path, name: &str) -> io::Result<Self> {
        let lock = open_lock(folder, WORKERS_LOCK)?;
        lock.lock_shared()?;
        let (_folder, socket) = short_path(folder, name)?;
        // The sandbox forbids `chmod`, since Landlock cannot limit it to certain paths.
        let listener = with_umask(0o177, || UnixListener::bind(&socket))?;
        Ok(Self { listener, path: folder.join(name), _lock: lock })
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Connects to the serving worker of the node in `path`, if one runs.
pub async fn connect(path: &Path) -> Result<Option<UnixStream>> {
    connect_to(path, CONTROL).await
}

/// Connects to the worker `pid`, unless it has ended.
pub async fn connect_to_worker(path: &Path, pid: u32) -> Result<Option<UnixStream>> {
    connect_to(path, &socket_name(pid)).await
}

/// What a worker on the CA's node may write to in the folder at `path`.
pub(crate) fn worker_entries(path: &Path) -> impl Iterator<Item = PathBuf> {
    WORKER_DIRS.iter().chain(&[WORKERS_LOCK]).map(|name| path.join(name))
}

/// Whether a node has the folder, even if it has no worker just now.
pub fn is_locked(path: &Path) -> bool {
    path.join(CONTROL).is_symlink()
        && File::open(path.join(NODE_LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// The process IDs of the workers that have a socket in the folder.
pub fn workers(path: &Path) -> Vec<u32> {
    let names = fs::read_dir(path)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names.filter_map(|name| worker_of(&name)).collect()
}

/// The process ID of the worker that commands go to.
pub fn serving_worker(path: &Path) -> Option<u32> {
    worker_of(fs::read_link(path.join(CONTROL)).ok()?.to_str()?)
}

/// Opens the lock of the commands that need a node, and makes the folder if there is none.
pub fn commands_lock(path: &Path) -> Result<File> {
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        open_lock(path, COMMANDS_LOCK)
    };
    farspan_sandbox::as_owner_of(path, open)
        .with_context(|| format!("cannot use the state folder {}", path.display()))
}

fn worker_of(socket: &str) -> Option<u32> {
    socket.strip_prefix("worker-")?.strip_suffix(".sock")?.parse().ok()
}

async fn connect_to(path: &Path, name: &str) -> Result<Option<UnixStream>> {
    let connect = async {
        let (_folder, socket) = short_path(path, name)?;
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

fn socket_name(pid: u32) -> String {
    format!("worker-{pid}.sock")
}

fn open_lock(folder: &Path, name: &str) -> io::Result<File> {
    File::options()
        .create(true)
        .read(true)
        .append(true)
        .mode(0o600)
        .custom_flags(O_NOFOLLOW)
        .open(folder.join(name))
}

/// Returns a path to the socket that fits a socket address, however deep the folder is. The path is
/// valid while the returned file is open.
fn short_path(folder: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let open = File::open(folder)?;
    let direct = folder.join(name);
    let path = if direct.as_os_str().len() < MAX_SOCKET_PATH {
        direct
    } else {
        descriptor_path(&open).join(name)
    };
    Ok((open, path))
}
