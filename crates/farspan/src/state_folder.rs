//! A node's hold on its state folder, and the control sockets in it. One node at a time has the
//! folder. Each of its workers has a socket there, and `control.sock` leads to the newest.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use farspan_config::{ConfigError, Plan};
use rustix::fs::{Mode, OFlags};
use rustix::process::umask;
use tokio::net::{UnixListener, UnixStream};

const NODE_LOCK: &str = "node.lock";
/// Each worker shares this lock for as long as it lives.
const WORKERS_LOCK: &str = "workers.lock";
const CONTROL: &str = "control.sock";

/// Held until it is dropped or the process dies.
pub struct StateFolder {
    path: PathBuf,
    _lock: File,
}

/// This process's socket in the folder. It is removed when this is dropped.
pub struct ControlSocket {
    pub listener: UnixListener,
    path: PathBuf,
    _lock: File,
}

impl StateFolder {
    /// That of `plan`, which is from `file`. It goes to the plan's user.
    pub fn hold(file: Option<&Path>, plan: &Plan) -> Result<Self> {
        let (path, user) = (
            &*plan.node.state_dir,
            crate::confinement::user(plan)?.filter(|user| !user.is_current()),
        );
        let unusable =
            || format!("cannot use the state folder {}; set `state_dir` in [node]", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unusable)?;
        if let Some(file) =
            file.filter(|file| user.is_some() && farspan_config::lies_in(file, path))
        {
            Err(ConfigError::new(format!(
                "{} is in the state folder, which goes to `user`, who could then change it; give `state_dir` a folder of its own",
                file.display()
            )))?;
        }
        if plan.node.user.is_none() {
            ensure_own(path)?;
        }
        let lock = open_lock(path, NODE_LOCK).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(
                "a node is already running with the state folder {}; stop it, or set another `state_dir`",
                path.display()
            ),
            Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
        }
        // The workers of a node that was killed a moment ago may still have its ports.
        let workers = open_lock(path, WORKERS_LOCK).with_context(unusable)?;
        for _ in (0..500).take_while(|_| workers.try_lock().is_err()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let folder = Self { path: path.into(), _lock: lock };
        folder.clear();
        if let Some(user) = user {
            user.give(path).with_context(|| {
                format!(
                    "cannot give the state folder {} to {}; start as root",
                    path.display(),
                    user.name
                )
            })?;
        }
        Ok(folder)
    }

    /// Has commands go to the worker `pid` from now on.
    pub fn point_to(&self, pid: u32) -> Result<()> {
        let draft = self.path.join("control.new");
        let _ = fs::remove_file(&draft);
        let linked = symlink(socket_name(pid), &draft)
            .and_then(|()| fs::rename(&draft, self.path.join(CONTROL)));
        linked.with_context(|| format!("cannot link the control socket in {}", self.path.display()))
    }

    /// Removes the socket of a worker that has ended.
    pub fn forget(&self, pid: u32) {
        let _ = fs::remove_file(self.path.join(socket_name(pid)));
    }

    fn clear(&self) {
        let _ = fs::remove_file(self.path.join(CONTROL));
        workers(&self.path).into_iter().for_each(|pid| self.forget(pid));
    }
}

/// Root would leave files there that the folder's owner cannot read, and so break that user's node.
fn ensure_own(folder: &Path) -> Result<()> {
    let owner = fs::metadata(folder)?.uid();
    if rustix::process::geteuid().is_root() && owner != 0 && fs::read_dir(folder)?.next().is_some()
    {
        Err(ConfigError::new(format!(
            "the state folder {} belongs to the user with ID {owner}; run this as that user, or name them as `user` in [node]",
            folder.display()
        )))?;
    }
    Ok(())
}

impl Drop for StateFolder {
    fn drop(&mut self) {
        self.clear();
    }
}

impl ControlSocket {
    pub fn listen(folder: &Path) -> Result<Self> {
        let (name, listen) = (socket_name(std::process::id()), |name: &str| {
            let lock = open_lock(folder, WORKERS_LOCK)?;
            lock.lock_shared()?;
            let (_folder, socket) = short_path(folder, name)?;
            // The sandbox has no `chmod`, since Landlock cannot limit that.
            let mask = umask(Mode::from_raw_mode(0o177));
            let listener = UnixListener::bind(&socket);
            umask(mask);
            io::Result::Ok(Self { listener: listener?, path: folder.join(name), _lock: lock })
        });
        listen(&name)
            .with_context(|| format!("cannot make the control socket in {}", folder.display()))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A connection to the node that holds the folder at `path`, if one does.
pub async fn connect(path: &Path) -> Result<Option<UnixStream>> {
    connect_to(path, CONTROL).await
}

/// A connection to the worker `pid`, unless it has ended.
pub async fn connect_to_worker(path: &Path, pid: u32) -> Result<Option<UnixStream>> {
    connect_to(path, &socket_name(pid)).await
}

/// Whether a node has the folder, even if it has no worker just now.
pub fn is_held(path: &Path) -> bool {
    path.join(CONTROL).is_symlink()
        && File::open(path.join(NODE_LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// The process IDs of the workers that have a socket in the folder.
pub fn workers(path: &Path) -> Vec<u32> {
    let names = fs::read_dir(path)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names
        .filter_map(|name| name.strip_prefix("worker-")?.strip_suffix(".sock")?.parse().ok())
        .collect()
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
    let no_link = OFlags::NOFOLLOW.bits() as _;
    File::options()
        .create(true)
        .read(true)
        .append(true)
        .mode(0o600)
        .custom_flags(no_link)
        .open(folder.join(name))
}

/// A path to the socket that fits the 108 bytes of a socket address, however deep the folder is.
/// It holds while the file is open.
fn short_path(folder: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let (open, direct) = (File::open(folder)?, folder.join(name));
    let path = if direct.as_os_str().len() < 108 {
        direct
    } else {
        format!("/proc/self/fd/{}/{name}", open.as_raw_fd()).into()
    };
    Ok((open, path))
}
