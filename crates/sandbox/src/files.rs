//! The Landlock rules, which limit what the process may read, write and signal. A rule applies to a
//! file and not to its name, so a file that has been replaced must come from the
//! [broker](crate::BrokerClient).

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, LandlockStatus, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};

use crate::{RESOLVER_FILES, Sandbox, SandboxReport, TUN};

/// The ABI of Linux 6.12. Later ones limit Unix sockets by path, and a reload may add new paths.
const VERSION: ABI = ABI::V6;

/// The kernel's settings, the number of cores, and the places where distributions keep public CAs.
const SYSTEM_PATHS: [&str; 18] = [
    "/dev/null",
    "/dev/urandom",
    "/proc",
    "/sys/devices/system/cpu",
    "/sys/fs/cgroup",
    "/sys/kernel/btf",
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/nix/store",
    "/opt/etc/ssl",
    "/usr/lib/ssl/certs",
    "/usr/local/share/ca-certificates",
    "/usr/share",
    "/var/lib/ca-certificates",
];

pub(crate) fn rules(sandbox: &Sandbox) -> Result<RulesetCreated> {
    let chosen_cas = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter_map(std::env::var_os);
    let readable: Vec<PathBuf> = match &sandbox.readable {
        Some(configured) => {
            let system = SYSTEM_PATHS.into_iter().chain(RESOLVER_FILES).map(PathBuf::from);
            let chosen =
                chosen_cas.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>());
            system.chain(chosen).chain(configured.iter().cloned()).collect()
        }
        None => vec!["/".into()],
    };
    let ReadablePaths { recursive, listable } = match &sandbox.protected_dir {
        Some(protected) => ReadablePaths::excluding(readable, protected)
            .with_context(|| format!("cannot keep {} out of the sandbox", protected.display()))?,
        None => ReadablePaths { recursive: readable, listable: Vec::new() },
    };
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let all = AccessFs::from_all(VERSION);
    let write =
        all & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev);
    let list_and_bind = AccessFs::ReadDir | AccessFs::MakeSock;
    let use_device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    let device = sandbox.privileges.vpn.then_some(Path::new(TUN));
    let build = || {
        Ruleset::default()
            // The first ABI forbids every move between folders, and the flow store needs those.
            .set_compatibility(CompatLevel::SoftRequirement)
            .handle_access(AccessFs::Refer)?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(all)?
            .scope(Scope::from_all(VERSION))?
            .create()?
            .add_rules(path_beneath_rules(recursive, read))?
            .add_rules(path_beneath_rules(listable, AccessFs::ReadDir))?
            .add_rules(path_beneath_rules(&sandbox.protected_dir, list_and_bind))?
            .add_rules(path_beneath_rules(&sandbox.writable, write))?
            .add_rules(path_beneath_rules(device, use_device))
    };
    build().context("cannot set up Landlock; `sandbox = false` in [node] does without")
}

/// Landlock only grants access, and a rule covers all that is beneath it. A folder that contains
/// the protected one is therefore granted entry by entry.
#[derive(Default)]
struct ReadablePaths {
    recursive: Vec<PathBuf>,
    /// The ancestors of the protected folder, which may only be listed.
    listable: Vec<PathBuf>,
}

impl ReadablePaths {
    fn excluding(paths: Vec<PathBuf>, protected: &Path) -> std::io::Result<Self> {
        let protected = protected.canonicalize()?;
        let mut readable = Self::default();
        for path in paths.iter().filter_map(|path| path.canonicalize().ok()) {
            readable.add(path, &protected);
        }
        Ok(readable)
    }

    /// `path` must be canonical.
    fn add(&mut self, path: PathBuf, protected: &Path) {
        if !protected.starts_with(&path) {
            self.recursive.push(path);
        } else if path != protected {
            for entry in path.read_dir().into_iter().flatten().flatten() {
                // A rule would follow the link, perhaps to the protected folder.
                if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
                    self.add(entry.path(), protected);
                }
            }
            self.listable.push(path);
        }
    }
}

/// Enforces `rules`, and notes in `report` how much of them this kernel supports.
pub(crate) fn enforce(rules: RulesetCreated, report: &mut SandboxReport) {
    let why = match rules.restrict_self().map(|status| (status.ruleset, status.landlock)) {
        Ok((RulesetStatus::FullyEnforced, _)) => {
            report.landlock = true;
            return;
        }
        Ok((RulesetStatus::PartiallyEnforced, _)) => {
            report.landlock = true;
            let missing =
                "the Landlock of Linux 6.12, so signals and abstract sockets are not limited";
            return report.missing.push(missing.into());
        }
        Ok((_, LandlockStatus::NotEnabled)) => {
            "add it to `lsm=` on the kernel's command line".into()
        }
        Ok(_) => "it needs Linux 5.19".into(),
        Err(error) => error.to_string(),
    };
    report.missing.push(format!("Landlock ({why}), so files are not limited"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_around_the_protected_one_is_granted_entry_by_entry_without_links() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for name in ["site", "state"] {
            std::fs::create_dir(root.join(name)).unwrap();
        }
        std::os::unix::fs::symlink("state", root.join("link")).unwrap();
        let readable = ReadablePaths::excluding(vec![root.clone()], &root.join("state")).unwrap();
        assert_eq!(readable.recursive, [root.join("site")]);
        assert_eq!(readable.listable, [root]);
    }
}
