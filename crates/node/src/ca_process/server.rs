//! `farspan authority`, the process that holds the CA's key. It answers only the worker that
//! started it, and exits with that worker.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use farspan_mesh::proto::enrol::JoinRequest;
use farspan_mesh::trust::{CaError, MeshCa, NodeIdentity};
use farspan_model::codec::Message as _;
use farspan_sandbox::{Sandbox, SystemUser};
use farspan_sys::Errno;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::files::CaFiles;
use super::protocol::{CaCall, CaInit, CaSnapshot, read_line, write_line};
use crate::state_dir::WORKER_DIRS;

struct CaServer {
    ca: MeshCa,
    files: CaFiles,
}

#[derive(Default)]
struct Reply {
    value: Value,
    /// The file that the call has opened.
    file: Option<File>,
}

pub fn serve() -> Result<()> {
    let worker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let init = worker.peer_addr().and_then(|_| read_line(&worker));
    let server = match CaServer::start(init.context("only a node can start the CA's process")?) {
        Ok(server) => server,
        Err(error) => return Ok(reply(&worker, Err(error))?),
    };
    reply(&worker, Ok(Reply::default()))?;
    while let Ok(call) = read_line(&worker)
        && reply(&worker, server.handle(call)).is_ok()
    {}
    Ok(())
}

impl CaServer {
    fn start(init: CaInit) -> Result<Self> {
        // A signal that is sent to every process of the node is meant for the others. Tokio's
        // handler stays installed after the drop, so these signals are ignored.
        for kind in [SignalKind::terminate(), SignalKind::hangup(), SignalKind::user_defined2()] {
            drop(signal(kind)?);
        }
        farspan_sys::process::set_thread_name(c"farspan-ca")?;
        let state_dir = PathBuf::from(init.state_dir);
        let sandbox = Sandbox {
            user: init.user.as_deref().map(SystemUser::find).transpose()?,
            writable: vec![state_dir.clone()],
            is_disabled: !init.has_sandbox,
            ..Sandbox::default()
        };
        sandbox.enter()?;
        // Other processes of the same user cannot read this one's memory.
        farspan_sys::process::set_undumpable()?;

        let identity = NodeIdentity::load(&state_dir)?.context("identity.json has gone")?;
        let ca = MeshCa::load(&state_dir, &identity)?.context("ca.key has gone")?;
        ca.verify_roster()?;
        for name in WORKER_DIRS {
            // If a folder cannot be made, the code that needs it reports the error.
            let _ = DirBuilder::new().mode(0o700).create(state_dir.join(name));
        }
        let referenced = init.referenced.into_iter().map(PathBuf::from).collect();
        Ok(Self { ca, files: CaFiles { state_dir, referenced } })
    }

    fn handle(&self, call: CaCall) -> Result<Reply> {
        let ca = &self.ca;
        let value = match call {
            CaCall::Enrol { request } => {
                json!(ca.enrol(&JoinRequest::decode(request.into())?)?.encode().to_vec())
            }
            CaCall::Renew { name } => json!(ca.renew(&name.parse()?)?),
            CaCall::KeyOf { name } => json!(ca.key_of(&name.parse()?)?),
            CaCall::Snapshot => json!(CaSnapshot {
                members: ca.members()?.iter().map(ToString::to_string).collect(),
                revocations: ca.revocations()?.into_iter().map(Vec::from).collect(),
            }),
            CaCall::Open { path } => match self.files.open(Path::new(&path)) {
                Ok(file) => return Ok(Reply { value: Value::Null, file: Some(file) }),
                Err(error) => json!(errno(&error)),
            },
            CaCall::Replace { path, text } => {
                json!(self.files.replace(Path::new(&path), &text).err().as_ref().map(errno))
            }
        };
        Ok(Reply { value, file: None })
    }
}

fn reply(worker: &UnixStream, outcome: Result<Reply>) -> io::Result<()> {
    let file = outcome.as_ref().ok().and_then(|reply| reply.file.as_ref());
    farspan_sys::process::send(worker, b"+", file.map(File::as_fd))?;
    write_line(worker, &outcome.map(|reply| reply.value).map_err(CaError::from))
}

/// An error from a temporary file has lost its `errno`, which is then derived from its kind.
fn errno(error: &io::Error) -> i32 {
    let by_kind = match error.kind() {
        io::ErrorKind::StorageFull => Errno::NOSPC,
        io::ErrorKind::QuotaExceeded => Errno::DQUOT,
        io::ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
        io::ErrorKind::PermissionDenied => Errno::ACCESS,
        _ => Errno::IO,
    };
    error.raw_os_error().unwrap_or(by_kind.raw_os_error())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use farspan_mesh::proto::enrol::{EnrolReply, JoinSecret};

    use super::*;

    #[test]
    fn a_worker_cannot_have_a_key_certified_without_a_token() {
        let folder = tempfile::tempdir().unwrap();
        let identity = MeshCa::init(folder.path(), "hub".parse().unwrap()).unwrap();
        let ca = MeshCa::load(folder.path(), &identity).unwrap().unwrap();
        let expires = SystemTime::now() + Duration::from_secs(600);
        let secret = ca.invite("*".parse().unwrap(), 9, expires, vec![]).unwrap().secret;
        let files = CaFiles { state_dir: folder.path().into(), referenced: Vec::new() };
        let server = CaServer { ca, files };
        let admits = |secret: &JoinSecret, name: &str, key| {
            let request = JoinRequest {
                secret: secret.clone(),
                name: name.parse().unwrap(),
                public_key: [key; 32],
            };
            let reply = server.handle(CaCall::Enrol { request: request.encode().into() }).unwrap();
            let reply: Vec<u8> = serde_json::from_value(reply.value).unwrap();
            matches!(EnrolReply::decode(reply.into()).unwrap(), EnrolReply::Granted(_))
        };
        let renew = |name: &str| server.handle(CaCall::Renew { name: name.into() });

        assert!(!admits(&JoinSecret([0; 16]), "ams", 1));
        assert!(renew("ams").is_err());
        assert!(admits(&secret, "ams", 1));
        assert!(!admits(&secret, "ams", 2) && !admits(&secret, "hub", 2));
        let certificate: Vec<u8> = serde_json::from_value(renew("ams").unwrap().value).unwrap();
        assert!(certificate.windows(32).any(|key| key == [1; 32]));

        server.ca.revoke(&"ams".parse().unwrap()).unwrap();
        assert!(renew("ams").is_err());
        assert!(!admits(&secret, "ams", 1) && !admits(&secret, "ams", 2));
    }
}
