//! What a plan needs of the machine, and so what its sandbox leaves open.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use farspan_config::{ConfigError, Plan, lies_in};
use farspan_mesh::trust::Authority;
use farspan_sandbox::{Powers, Report, Sandbox, User};
use tracing::warn;

use crate::ca_process::CaProcess;
use crate::state_folder::{self, WORKER_FOLDERS};

/// The sandbox that this process is in.
#[derive(Clone, Default)]
pub struct Confinement {
    pub report: Report,
    /// On the CA's node, the process that has the CA's key.
    pub ca: Option<Arc<CaProcess>>,
    /// All of them when absent.
    powers: Option<Powers>,
    /// Where the state folder is guarded, the operator's paths in there that stay open.
    within_state: Option<BTreeSet<PathBuf>>,
}

impl Confinement {
    /// For a worker that runs `file`. Its supervisor binds, and opens whatever a later file may name.
    pub fn of_worker(plan: &Plan, file: &Path) -> Result<Self> {
        let is_in_state = |path: &Path| lies_in(path, &plan.node.state_dir);
        // An earlier worker could have put a link in the state folder.
        let readable = plan.named.paths().filter(|path| !is_in_state(path)).cloned().collect();
        // The supervisor opens nothing in there.
        let named = named_files(plan, Some(file)).filter(|path| is_in_state(path)).collect();
        Self::enter_with_state(plan, named, Sandbox { readable: Some(readable), ..sandbox(plan)? })
    }

    /// For a command that is the node of `plan`, which is from `file`.
    pub fn of_node(plan: &Plan, file: Option<&Path>) -> Result<Self> {
        Self::enter_with_state(plan, named_files(plan, file).collect(), command_sandbox(plan)?)
    }

    /// For a command that serves by itself, and has no state.
    pub fn of_command(plan: &Plan) -> Result<Self> {
        Self::enter(command_sandbox(plan)?)
    }

    /// For the founder of the demo's mesh, which shares a process with the other nodes and so has no sandbox.
    pub fn of_demo(plan: &Plan) -> Result<Self> {
        Ok(Self { ca: Some(CaProcess::start(plan, Vec::new())?), ..Self::default() })
    }

    pub fn of_vpn_client(plan: &Plan) -> Result<Self> {
        let powers = Powers { vpn: true, ..Powers::default() };
        Self::enter(Sandbox { powers, is_off: !plan.node.has_sandbox, ..Sandbox::default() })
    }

    /// Whether this process has kept what `plan` needs.
    pub fn suits(&self, plan: &Plan) -> bool {
        self.powers.is_none_or(|kept| kept.cover(powers(plan)))
            && self.within_state.as_ref().is_none_or(|open| within_state(plan).is_subset(open))
    }

    /// On the CA's node the state folder is guarded, and the CA's process opens the `named` files.
    fn enter_with_state(plan: &Plan, named: Vec<PathBuf>, mut sandbox: Sandbox) -> Result<Self> {
        let state_dir = &plan.node.state_dir;
        if !Authority::is_in(state_dir)? {
            return Self::enter(Sandbox { writable: vec![state_dir.clone()], ..sandbox });
        }
        let ca = CaProcess::start(plan, named)?;
        farspan_sandbox::set_state_proxy(ca.clone());
        sandbox.guarded = Some(state_dir.clone());
        sandbox.writable =
            state_folder::worker_entries(state_dir).filter(|path| !path.is_symlink()).collect();
        let served = plan.named.folders.iter().filter(|path| is_operators(path, state_dir));
        sandbox.readable.get_or_insert_with(|| vec!["/".into()]).extend(served.cloned());
        Ok(Self { ca: Some(ca), within_state: Some(within_state(plan)), ..Self::enter(sandbox)? })
    }

    fn enter(sandbox: Sandbox) -> Result<Self> {
        let report = sandbox.enter()?;
        report.missing.iter().for_each(|what| warn!("the sandbox does without {what}"));
        Ok(Self {
            report,
            ca: None,
            within_state: None,
            powers: (!sandbox.is_off || sandbox.user.is_some()).then_some(sandbox.powers),
        })
    }
}

pub fn user(plan: &Plan) -> Result<Option<User>, ConfigError> {
    let user = plan.node.user.as_deref().map(User::find).transpose();
    user.map_err(|why| ConfigError::new(format!("`user` in [node]: {why}")))
}

/// The configuration `file` and the files that it names.
fn named_files<'a>(plan: &'a Plan, file: Option<&'a Path>) -> impl Iterator<Item = PathBuf> {
    let all = plan.named.files.iter().map(PathBuf::as_path).chain(file);
    all.filter(|path| !is_workers(path, &plan.node.state_dir)).map(Path::to_path_buf)
}

fn within_state(plan: &Plan) -> BTreeSet<PathBuf> {
    plan.named.paths().filter(|path| lies_in(path, &plan.node.state_dir)).cloned().collect()
}

/// Whether a worker could have put a link on the way to `path`.
fn is_workers(path: &Path, state_dir: &Path) -> bool {
    WORKER_FOLDERS.iter().any(|name| lies_in(path, &state_dir.join(name)))
}

/// Whether `path` is a folder that the operator keeps inside the state folder.
fn is_operators(path: &Path, state_dir: &Path) -> bool {
    let is_inside =
        path.canonicalize().is_ok_and(|real| real.is_dir() && lies_in(&real, state_dir));
    is_inside && !is_workers(path, state_dir)
}

/// With nobody to ask, a command binds its own ports, and may read what its user may.
fn command_sandbox(plan: &Plan) -> Result<Sandbox> {
    let sandbox = sandbox(plan)?;
    Ok(Sandbox { powers: Powers { bind: true, ..sandbox.powers }, ..sandbox })
}

fn sandbox(plan: &Plan) -> Result<Sandbox> {
    Ok(Sandbox {
        user: user(plan)?,
        powers: powers(plan),
        is_off: !plan.node.has_sandbox,
        ..Sandbox::default()
    })
}

fn powers(plan: &Plan) -> Powers {
    let vpn = plan.services.iter().any(|it| it.vpn().is_some())
        || plan.fleet.as_ref().is_some_and(|it| it.allow_vpn);
    Powers { bind: false, vpn, xdp: !plan.shield.xdp.is_empty() }
}
