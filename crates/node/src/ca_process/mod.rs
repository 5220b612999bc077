//! The worker's handle to the CA's process. On the CA's node, the CA's key and roster stay in a
//! separate process, which reads nothing from the network. A worker starts that process just before
//! it enters its sandbox.
//!
//! Landlock cannot allow a folder without allowing everything in it. The worker therefore has no
//! access to the top of the state folder, and the CA's process opens and writes the worker's files
//! there.

mod files;
mod protocol;
mod server;

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use farspan_mesh::proto::enrol::{EnrolReply, JoinRequest};
use farspan_mesh::trust::{CaError, RemoteCa, RosterSnapshot};
use farspan_model::NodeName;
use farspan_model::codec::Message as _;
use farspan_sandbox::StateProxy;
use farspan_sys::process::{OWN_EXECUTABLE, Received};
use parking_lot::Mutex;
use protocol::{CaCall, CaInit, CaSnapshot, read_line, write_line};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use server::serve;
use tokio::io::AsyncReadExt;
use tokio::task::AbortHandle;
use tracing::error;

use crate::config::Config;
use crate::worker::Worker;

/// How long a call waits for the one before it.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an exiting worker waits for the CA's process to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const ENDED: &str = "the CA's process has ended";

pub struct CaProcess {
    socket: UnixStream,
    /// Held throughout each call, so that replies cannot be mixed up.
    call_lock: Mutex<()>,
    child: Mutex<Child>,
}

/// Asks for a new worker if the CA's process dies. Dropping the monitor ends that process.
pub struct CaMonitor {
    process: Arc<CaProcess>,
    task: AbortHandle,
}

struct CaResponse<T> {
    outcome: Result<T, CaError>,
    /// The descriptor that came with the reply, or the reason why it was lost.
    descriptor: Option<io::Result<OwnedFd>>,
}

impl CaProcess {
    /// Starts the process, which will open the `referenced` files for this worker on request. Fails
    /// if the CA's files are unusable.
    pub fn start(config: &Config, referenced: Vec<PathBuf>) -> Result<Arc<Self>> {
        let (socket, theirs) = UnixStream::pair()?;
        let child = Command::new(OWN_EXECUTABLE)
            .arg0("farspan")
            .arg("authority")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            // A separate process group keeps Ctrl-C from reaching the process.
            .process_group(0)
            .spawn()
            .context("cannot start the CA's process")?;
        let process = Self { socket, call_lock: Mutex::new(()), child: child.into() };
        process.call::<()>(&CaInit {
            state_dir: config.node.state_dir.clone().into(),
            user: config.node.user.clone(),
            has_sandbox: config.node.has_sandbox,
            referenced: referenced.into_iter().map(Into::into).collect(),
        })?;
        Ok(process.into())
    }

    pub fn watch(self: Arc<Self>, worker: Arc<Worker>) -> Result<CaMonitor> {
        let output = self.child.lock().stdout.take().context("it is watched already")?;
        let mut output = tokio::process::ChildStdout::from_std(output)?;
        let task = tokio::spawn(async move {
            // The process writes nothing, so the read returns when it exits.
            let _ = output.read(&mut [0]).await;
            error!("{ENDED}; a new worker starts another");
            if let Err(why) = worker.upgrade().await {
                error!("no node can join until `farspan upgrade` or a restart succeeds: {why:#}");
            }
        });
        Ok(CaMonitor { process: self, task: task.abort_handle() })
    }

    fn call<T: DeserializeOwned>(&self, message: &impl Serialize) -> Result<T, CaError> {
        self.exchange(message).map_err(anyhow::Error::from)?.outcome
    }

    fn exchange<T: DeserializeOwned>(&self, message: &impl Serialize) -> io::Result<CaResponse<T>> {
        let _guard = self
            .call_lock
            .try_lock_for(LOCK_TIMEOUT)
            .ok_or_else(|| io::Error::other("the CA's process does not answer"))?;
        let explain_exit = |error: io::Error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => io::Error::other(ENDED),
            _ => error,
        };
        write_line(&self.socket, message).map_err(explain_exit)?;
        loop {
            match farspan_sys::process::receive(&self.socket, &mut [0]) {
                Ok(Received { length: 0, .. }) => return Err(io::Error::other(ENDED)),
                Ok(Received { descriptor, .. }) => {
                    return Ok(CaResponse { outcome: read_line(&self.socket)?, descriptor });
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(explain_exit(error)),
            }
        }
    }

    /// Makes a call whose reply is an `errno` or null.
    fn file_call(&self, call: &CaCall) -> io::Result<Option<OwnedFd>> {
        let CaResponse { outcome, descriptor } = self.exchange::<Option<i32>>(call)?;
        match outcome.map_err(io::Error::other)? {
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            None => descriptor.transpose(),
        }
    }
}

impl RemoteCa for CaProcess {
    fn enrol(&self, request: &JoinRequest) -> Result<EnrolReply, CaError> {
        let reply: Vec<u8> = self.call(&CaCall::Enrol { request: request.encode().into() })?;
        Ok(EnrolReply::decode(reply.into()).map_err(|malformed| anyhow!(malformed))?)
    }

    fn renew(&self, name: &NodeName) -> Result<Vec<u8>, CaError> {
        self.call(&CaCall::Renew { name: name.to_string() })
    }

    fn key_of(&self, name: &NodeName) -> Result<Option<[u8; 32]>, CaError> {
        self.call(&CaCall::KeyOf { name: name.to_string() })
    }

    fn snapshot(&self) -> Result<RosterSnapshot, CaError> {
        let CaSnapshot { members, revocations } = self.call(&CaCall::Snapshot)?;
        Ok(RosterSnapshot {
            members: members.iter().filter_map(|name| name.parse().ok()).collect(),
            revocations: revocations.into_iter().map(Into::into).collect(),
        })
    }
}

impl StateProxy for CaProcess {
    fn open(&self, path: &Path) -> io::Result<File> {
        let descriptor = self.file_call(&CaCall::Open { path: path.into() })?;
        descriptor.map(File::from).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        self.file_call(&CaCall::Replace { path: path.into(), text: text.into() }).map(drop)
    }
}

impl Drop for CaMonitor {
    /// Reaps the process. In a container the supervisor is process 1, and would leave an orphan as
    /// a zombie.
    fn drop(&mut self) {
        self.task.abort();
        let _ = self.process.socket.shutdown(Shutdown::Write);
        let deadline = Instant::now() + EXIT_TIMEOUT;
        let mut child = self.process.child.lock();
        while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
