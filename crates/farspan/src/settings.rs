//! The settings that a reload cannot change, by the words that name them to the user. A supervisor
//! passes the first kind to workers of later versions.

use std::collections::BTreeMap;

use farspan_config::Plan;

use crate::membership::Membership;
use crate::output::join;

pub type Settings = BTreeMap<String, String>;

pub fn until_restart(plan: &Plan) -> Settings {
    let state_dir = plan.node.state_dir.components().collect::<std::path::PathBuf>();
    named([
        ("`state_dir` in [node]", state_dir.display().to_string()),
        ("`user` in [node]", join(&plan.node.user)),
        ("`listen` in [mesh]", join(plan.mesh.listen)),
    ])
}

pub fn until_upgrade(plan: &Plan, membership: &Membership) -> Settings {
    named([
        ("`name` in [node]", membership.name.to_string()),
        ("`threads` in [node]", plan.node.threads.to_string()),
        ("`memory_limit` in [node]", plan.node.memory_limit.to_string()),
        ("`sandbox` in [node]", plan.node.has_sandbox.to_string()),
        ("`listen` in [admin]", join(plan.admin.iter().map(|admin| admin.listen))),
        ("being in a mesh", membership.is_alone().to_string()),
    ])
}

/// Names the settings that differ, if any do, and the `remedy`.
pub fn difference(then: &Settings, now: &Settings, remedy: &str) -> Option<String> {
    let changed = now.iter().filter(|(key, value)| then.get(*key).is_some_and(|old| old != *value));
    let keys = join(changed.map(|(key, _)| key));
    (!keys.is_empty()).then(|| format!("a change to {keys} needs {remedy}"))
}

fn named<const N: usize>(settings: [(&str, String); N]) -> Settings {
    settings.map(|(key, value)| (key.into(), value)).into()
}
