//! What a plan needs of the machine, and so what its sandbox leaves open.

use anyhow::Result;
use farspan_config::{ConfigError, Plan, lies_in};
use farspan_sandbox::{Powers, Report, Sandbox, User};
use tracing::warn;

/// The sandbox that this process is in.
#[derive(Clone, Default)]
pub struct Confinement {
    pub report: Report,
    /// All of them when absent.
    powers: Option<Powers>,
}

impl Confinement {
    /// For a worker, whose supervisor binds, and opens whatever a later file may name.
    pub fn of_worker(plan: &Plan) -> Result<Self> {
        // An earlier worker could have put a link in the state folder.
        let named = plan.named.paths().filter(|path| !lies_in(path, &plan.node.state_dir));
        let (readable, writable) =
            (Some(named.cloned().collect()), Some(plan.node.state_dir.clone()));
        Self::enter(Sandbox { readable, writable, ..sandbox(plan)? })
    }

    /// For a command that serves by itself. With nobody to ask, it may read what its user may.
    pub fn of_command(plan: &Plan, has_state: bool) -> Result<Self> {
        let (sandbox, writable) = (sandbox(plan)?, has_state.then(|| plan.node.state_dir.clone()));
        Self::enter(Sandbox {
            powers: Powers { bind: true, ..sandbox.powers },
            writable,
            ..sandbox
        })
    }

    pub fn of_vpn_client(plan: &Plan) -> Result<Self> {
        let powers = Powers { vpn: true, ..Powers::default() };
        Self::enter(Sandbox { powers, is_off: !plan.node.has_sandbox, ..Sandbox::default() })
    }

    /// Whether this process has kept what `plan` needs.
    pub fn suits(&self, plan: &Plan) -> bool {
        self.powers.is_none_or(|kept| kept.cover(powers(plan)))
    }

    fn enter(sandbox: Sandbox) -> Result<Self> {
        let report = sandbox.enter()?;
        report.missing.iter().for_each(|what| warn!("the sandbox does without {what}"));
        Ok(Self {
            report,
            powers: (!sandbox.is_off || sandbox.user.is_some()).then_some(sandbox.powers),
        })
    }
}

pub fn user(plan: &Plan) -> Result<Option<User>, ConfigError> {
    let user = plan.node.user.as_deref().map(User::find).transpose();
    user.map_err(|why| ConfigError::new(format!("`user` in [node]: {why}")))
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
