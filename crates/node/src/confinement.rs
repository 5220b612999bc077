//! Derives the sandbox of a process from its configuration: the paths and privileges that it keeps.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use farspan_config::{ConfigError, resolves_within};
use farspan_mesh::trust::MeshCa;
use farspan_sandbox::{Privileges, Sandbox, SandboxReport, SystemUser};
use tracing::warn;

use crate::ca_process::CaProcess;
use crate::config::Config;
use crate::state_dir;
use crate::state_dir::WORKER_DIRS;

/// The sandbox that this process is in.
#[derive(Clone, Default)]
pub struct SandboxState {
    pub report: SandboxReport,
    /// On the CA's node, the process that has the CA's key.
    pub ca: Option<Arc<CaProcess>>,
    /// The privileges that were kept, or `None` if none were dropped.
    privileges: Option<Privileges>,
    /// On the CA's node, the operator's paths inside the state folder that stay readable.
    within_state: Option<BTreeSet<PathBuf>>,
}

impl SandboxState {
    /// Enters the sandbox of a worker. Its supervisor binds its ports, and opens the files that a
    /// reload adds.
    pub fn for_worker(config: &Config, file: &Path) -> Result<Self> {
        let is_in_state = |path: &Path| resolves_within(path, &config.node.state_dir);
        // An earlier worker could have put a link in the state folder.
        let readable =
            config.references.paths().filter(|path| !is_in_state(path)).cloned().collect();
        // The supervisor opens nothing in the state folder.
        let referenced =
            referenced_files(config, Some(file)).filter(|path| is_in_state(path)).collect();
        let sandbox = Sandbox { readable: Some(readable), ..sandbox(config)? };
        Self::enter_with_state(config, referenced, sandbox)
    }

    /// Enters the sandbox of a command that runs a node with no supervisor.
    pub fn for_node(config: &Config, file: Option<&Path>) -> Result<Self> {
        let referenced = referenced_files(config, file).collect();
        Self::enter_with_state(config, referenced, command_sandbox(config)?)
    }

    /// Enters the sandbox of a command that serves by itself and has no state folder.
    pub fn for_command(config: &Config) -> Result<Self> {
        Self::enter(command_sandbox(config)?)
    }

    /// Starts the demo's CA process. The demo's nodes share one process, which has no sandbox.
    pub fn for_demo(config: &Config) -> Result<Self> {
        Ok(Self { ca: Some(CaProcess::start(config, Vec::new())?), ..Self::default() })
    }

    pub fn for_vpn_client(config: &Config) -> Result<Self> {
        let privileges = Privileges { vpn: true, ..Privileges::default() };
        Self::enter(Sandbox {
            privileges,
            is_disabled: !config.node.has_sandbox,
            ..Sandbox::default()
        })
    }

    /// Whether this process has kept everything that `config` needs.
    pub fn allows(&self, config: &Config) -> bool {
        self.privileges.is_none_or(|kept| kept.includes(privileges(config)))
            && self.within_state.as_ref().is_none_or(|open| within_state(config).is_subset(open))
    }

    /// On the CA's node the state folder is protected, and the CA's process opens the `referenced`
    /// files.
    fn enter_with_state(
        config: &Config,
        referenced: Vec<PathBuf>,
        mut sandbox: Sandbox,
    ) -> Result<Self> {
        let state_dir = &config.node.state_dir;
        if !MeshCa::exists_in(state_dir)? {
            return Self::enter(Sandbox { writable: vec![state_dir.clone()], ..sandbox });
        }
        let ca = CaProcess::start(config, referenced)?;
        farspan_sandbox::set_state_proxy(ca.clone());
        sandbox.protected_dir = Some(state_dir.clone());
        sandbox.writable =
            state_dir::worker_entries(state_dir).filter(|path| !path.is_symlink()).collect();
        let served = config.references.dirs.iter().filter(|path| is_operator_dir(path, state_dir));
        sandbox.readable.get_or_insert_with(|| vec!["/".into()]).extend(served.cloned());
        Ok(Self { ca: Some(ca), within_state: Some(within_state(config)), ..Self::enter(sandbox)? })
    }

    fn enter(sandbox: Sandbox) -> Result<Self> {
        let report = sandbox.enter()?;
        report.missing.iter().for_each(|what| warn!("the sandbox does without {what}"));
        Ok(Self {
            report,
            ca: None,
            within_state: None,
            privileges: (!sandbox.is_disabled || sandbox.user.is_some())
                .then_some(sandbox.privileges),
        })
    }
}

pub fn user(config: &Config) -> Result<Option<SystemUser>, ConfigError> {
    let user = config.node.user.as_deref().map(SystemUser::find).transpose();
    user.map_err(|why| ConfigError::new(format!("`user` in [node]: {why}")))
}

/// The configuration `file` and the files that it names.
fn referenced_files<'a>(
    config: &'a Config,
    file: Option<&'a Path>,
) -> impl Iterator<Item = PathBuf> {
    let all = config.references.files.iter().map(PathBuf::as_path).chain(file);
    all.filter(|path| !is_worker_writable(path, &config.node.state_dir)).map(Path::to_path_buf)
}

fn within_state(config: &Config) -> BTreeSet<PathBuf> {
    config
        .references
        .paths()
        .filter(|path| resolves_within(path, &config.node.state_dir))
        .cloned()
        .collect()
}

/// Whether a worker could have put a link on the way to `path`.
fn is_worker_writable(path: &Path, state_dir: &Path) -> bool {
    WORKER_DIRS.iter().any(|name| resolves_within(path, &state_dir.join(name)))
}

/// Whether `path` is a folder that the operator keeps inside the state folder.
fn is_operator_dir(path: &Path, state_dir: &Path) -> bool {
    let is_inside =
        path.canonicalize().is_ok_and(|real| real.is_dir() && resolves_within(&real, state_dir));
    is_inside && !is_worker_writable(path, state_dir)
}

/// A command has no supervisor, so it binds its own ports and may read whatever its user may.
fn command_sandbox(config: &Config) -> Result<Sandbox> {
    let sandbox = sandbox(config)?;
    Ok(Sandbox { privileges: Privileges { bind: true, ..sandbox.privileges }, ..sandbox })
}

fn sandbox(config: &Config) -> Result<Sandbox> {
    Ok(Sandbox {
        user: user(config)?,
        privileges: privileges(config),
        is_disabled: !config.node.has_sandbox,
        ..Sandbox::default()
    })
}

fn privileges(config: &Config) -> Privileges {
    let vpn = config.services.iter().any(|service| service.kind_config.needs_tun())
        || config.fleet.as_ref().is_some_and(|fleet| fleet.allow_vpn);
    Privileges { bind: false, vpn, xdp: !config.shield.xdp.is_empty() }
}
