//! The settings that a reload cannot change, by the words that name them to the user. A supervisor
//! passes the first kind to workers of later versions.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::membership::Membership;
use crate::text::join;

pub type FixedSettings = BTreeMap<String, String>;

pub fn until_restart(config: &Config) -> FixedSettings {
    let state_dir = config.node.state_dir.components().collect::<std::path::PathBuf>();
    named([
        ("`state_dir` in [node]", state_dir.display().to_string()),
        ("`user` in [node]", join(&config.node.user)),
        ("`listen` in [mesh]", join(config.mesh.listen)),
    ])
}

pub fn until_upgrade(config: &Config, membership: &Membership) -> FixedSettings {
    named([
        ("`name` in [node]", membership.name.to_string()),
        ("`threads` in [node]", config.node.threads.to_string()),
        ("`memory_limit` in [node]", config.node.memory_limit.to_string()),
        ("`sandbox` in [node]", config.node.has_sandbox.to_string()),
        ("`listen` in [admin]", join(config.admin.iter().map(|admin| admin.listen))),
        ("being in a mesh", membership.is_standalone().to_string()),
    ])
}

/// Names the settings that differ, if any do, and the `remedy`.
pub fn difference(then: &FixedSettings, now: &FixedSettings, remedy: &str) -> Option<String> {
    let changed = now.iter().filter(|(key, value)| then.get(*key).is_some_and(|old| old != *value));
    let keys = join(changed.map(|(key, _)| key));
    (!keys.is_empty()).then(|| format!("a change to {keys} needs {remedy}"))
}

fn named<const N: usize>(settings: [(&str, String); N]) -> FixedSettings {
    settings.map(|(key, value)| (key.into(), value)).into()
}
