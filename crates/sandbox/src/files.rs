//! Landlock: what may be read and written, and who may be signalled. A rule holds for a file and not
//! for its name, so one that has been replaced must come from the [`crate::Opener`].

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, LandlockStatus, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};

use crate::{RESOLVER_FILES, Sandbox, TUN};

/// That of Linux 6.12. Later ones can limit Unix sockets by their paths, which a reload may add to.
const VERSION: ABI = ABI::V6;

/// Settings of the kernel, the count of cores, and where distributions keep the public CAs.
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
        Some(own) => {
            let system = SYSTEM_PATHS.into_iter().chain(RESOLVER_FILES).map(PathBuf::from);
            let chosen =
                chosen_cas.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>());
            system.chain(chosen).chain(own.iter().cloned()).collect()
        }
        None => vec!["/".into()],
    };
    let ReadablePaths { recursive, listable } = match &sandbox.protected_dir {
        Some(guarded) => ReadablePaths::excluding(readable, guarded)
            .with_context(|| format!("cannot keep {} out of the sandbox", guarded.display()))?,
        None => ReadablePaths { recursive: readable, listable: Vec::new() },
    };
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let all = AccessFs::from_all(VERSION);
    let write =
        all & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev);
    let device = sandbox.privileges.vpn.then_some(Path::new(TUN));
    let build = || {
        Ruleset::default()
            // The first version forbids every move between folders, which the flow store needs.
            .set_compatibility(CompatLevel::SoftRequirement)
            .handle_access(AccessFs::Refer)?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(all)?
            .scope(Scope::from_all(VERSION))?
            .create()?
            .add_rules(path_beneath_rules(recursive, read))?
            .add_rules(path_beneath_rules(listable, AccessFs::ReadDir))?
            .add_rules(path_beneath_rules(
                &sandbox.protected_dir,
                AccessFs::ReadDir | AccessFs::MakeSock,
            ))?
            .add_rules(path_beneath_rules(&sandbox.writable, write))?
            .add_rules(path_beneath_rules(
                device,
                AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
            ))
    };
    build().context("cannot set up Landlock; `sandbox = false` in [node] does without")
}

/// Landlock only grants, and a rule covers all that is beneath it. A folder that contains the guarded
/// one is therefore granted entry by entry.
#[derive(Default)]
struct ReadablePaths {
    recursive: Vec<PathBuf>,
    /// The folders on the way to the guarded one.
    listable: Vec<PathBuf>,
}

impl ReadablePaths {
    fn excluding(paths: Vec<PathBuf>, guarded: &Path) -> std::io::Result<Self> {
        let guarded = guarded.canonicalize()?;
        let mut readable = Self::default();
        for path in paths.iter().filter_map(|path| path.canonicalize().ok()) {
            readable.add(path, &guarded);
        }
        Ok(readable)
    }

    /// `path` has no link in it.
    fn add(&mut self, path: PathBuf, guarded: &Path) {
        if !guarded.starts_with(&path) {
            self.recursive.push(path);
        } else if path != guarded {
            for entry in path.read_dir().into_iter().flatten().flatten() {
                // A rule would follow the link, perhaps to the guarded folder.
                if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
                    self.add(entry.path(), guarded);
                }
            }
            self.listable.push(path);
        }
    }
}

/// Returns whether files are limited now, and what is missing.
pub(crate) fn enforce(rules: RulesetCreated) -> (bool, Option<String>) {
    let without = |why: &dyn std::fmt::Display| {
        (false, Some(format!("Landlock ({why}), so files are not limited")))
    };
    match rules.restrict_self().map(|status| (status.ruleset, status.landlock)) {
        Ok((RulesetStatus::FullyEnforced, _)) => (true, None),
        Ok((RulesetStatus::PartiallyEnforced, _)) => (
            true,
            Some(
                "the Landlock of Linux 6.12, so signals and abstract sockets are not limited"
                    .into(),
            ),
        ),
        Ok((_, LandlockStatus::NotEnabled)) => {
            without(&"add it to `lsm=` on the kernel's command line")
        }
        Ok(_) => without(&"it needs Linux 5.19"),
        Err(error) => without(&error),
    }
}
