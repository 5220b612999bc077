//! `farspan authority`: the process that has the CA's key. It answers the one worker that started it,
//! and ends with that worker.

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
use super::protocol::{CaCall, CaInit, CaListing, read_line, write_line};
use crate::state_folder::WORKER_DIRS;

struct CaServer {
    authority: MeshCa,
    files: CaFiles,
}

/// The outcome of a call, with the file that it has opened.
type CallResult = Result<(Value, Option<File>)>;

pub fn serve() -> Result<()> {
    let worker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let setup = worker.peer_addr().and_then(|_| read_line(&worker));
    let server = match CaServer::start(setup.context("only a node can start the CA's process")?) {
        Ok(server) => server,
        Err(error) => return Ok(reply(&worker, Err(error))?),
    };
    reply(&worker, Ok((Value::Null, None)))?;
    while let Ok(call) = read_line(&worker)
        && reply(&worker, server.handle(call)).is_ok()
    {}
    Ok(())
}

impl CaServer {
    fn start(setup: CaInit) -> Result<Self> {
        // A signal to every process of the node is for the others. Once watched, a signal ends nothing.
        for kind in [SignalKind::terminate(), SignalKind::hangup(), SignalKind::user_defined2()] {
            drop(signal(kind)?);
        }
        farspan_sys::process::set_thread_name(c"farspan-ca")?;
        let state_dir = PathBuf::from(setup.state_dir);
        let sandbox = Sandbox {
            user: setup.user.as_deref().map(SystemUser::find).transpose()?,
            writable: vec![state_dir.clone()],
            is_disabled: !setup.has_sandbox,
            ..Sandbox::default()
        };
        sandbox.enter()?;
        // Other processes of the same user cannot read this one's memory.
        farspan_sys::process::set_undumpable()?;

        let identity = NodeIdentity::load(&state_dir)?.context("identity.json has gone")?;
        let authority = MeshCa::load(&state_dir, &identity)?.context("ca.key has gone")?;
        authority.verify_roster()?;
        for name in WORKER_DIRS {
            // Whatever needs a folder that cannot be made reports that itself.
            let _ = DirBuilder::new().mode(0o700).create(state_dir.join(name));
        }
        let referenced = setup.named.into_iter().map(PathBuf::from).collect();
        Ok(Self { authority, files: CaFiles { state_dir, referenced } })
    }

    fn handle(&self, call: CaCall) -> CallResult {
        let authority = &self.authority;
        let value = match call {
            CaCall::Answer { request } => {
                json!(authority.enrol(&JoinRequest::decode(request.into())?)?.encode().to_vec())
            }
            CaCall::Renew { name } => json!(authority.renew(&name.parse()?)?),
            CaCall::KeyOf { name } => json!(authority.key_of(&name.parse()?)?),
            CaCall::Listing => json!(CaListing {
                members: authority.members()?.iter().map(ToString::to_string).collect(),
                revocations: authority.revocations()?.into_iter().map(Vec::from).collect(),
            }),
            CaCall::Open { path } => match self.files.open(Path::new(&path)) {
                Ok(file) => return Ok((Value::Null, Some(file))),
                Err(error) => json!(errno(&error)),
            },
            CaCall::Replace { path, text } => {
                json!(self.files.replace(Path::new(&path), &text).err().as_ref().map(errno))
            }
        };
        Ok((value, None))
    }
}

fn reply(worker: &UnixStream, answer: CallResult) -> io::Result<()> {
    let file = answer.as_ref().ok().and_then(|(_, file)| file.as_ref());
    farspan_sys::process::send(worker, b"+", file.map(File::as_fd))?;
    write_line(worker, &answer.map(|(value, _)| value).map_err(CaError::from))
}

/// An error about a temporary file keeps only its kind.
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
        let authority = MeshCa::load(folder.path(), &identity).unwrap().unwrap();
        let expires = SystemTime::now() + Duration::from_secs(600);
        let secret = authority.invite("*".parse().unwrap(), 9, expires, vec![]).unwrap().secret;
        let files = CaFiles { state_dir: folder.path().into(), referenced: Vec::new() };
        let server = CaServer { authority, files };
        let admits = |secret: &JoinSecret, name: &str, key| {
            let request = JoinRequest {
                secret: secret.clone(),
                name: name.parse().unwrap(),
                public_key: [key; 32],
            };
            let (reply, _) =
                server.handle(CaCall::Answer { request: request.encode().into() }).unwrap();
            let reply: Vec<u8> = serde_json::from_value(reply).unwrap();
            matches!(EnrolReply::decode(reply.into()).unwrap(), EnrolReply::Granted(_))
        };
        let renew = |name: &str| server.handle(CaCall::Renew { name: name.into() });

        assert!(!admits(&JoinSecret([0; 16]), "ams", 1));
        assert!(renew("ams").is_err());
        assert!(admits(&secret, "ams", 1));
        assert!(!admits(&secret, "ams", 2) && !admits(&secret, "hub", 2));
        let certificate: Vec<u8> = serde_json::from_value(renew("ams").unwrap().0).unwrap();
        assert!(certificate.windows(32).any(|key| key == [1; 32]));

        server.authority.revoke(&"ams".parse().unwrap()).unwrap();
        assert!(renew("ams").is_err());
        assert!(!admits(&secret, "ams", 1) && !admits(&secret, "ams", 2));
    }
}
