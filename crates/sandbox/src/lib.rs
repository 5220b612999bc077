//! What a process gives up before it reads a stranger's first byte: its user, its capabilities,
//! the file system and most system calls. None of it can be had back.

mod broker;
mod files;
mod syscalls;
mod user;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
pub use broker::{
    BrokerClient, OpenRequest, RESOLVER_FILES, StateProxy, has_broker, metadata, open,
    open_via_broker, set_broker, set_state_proxy, state_proxy,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};
pub use user::{SystemUser, as_owner_of};

pub const TUN: &str = "/dev/net/tun";

/// What the process keeps.
#[derive(Default)]
pub struct Sandbox {
    /// It stays who it is when absent.
    pub user: Option<SystemUser>,
    pub privileges: Privileges,
    /// Files and folders, beside what every node needs of the system. Anything when absent.
    pub readable: Option<Vec<PathBuf>>,
    /// Files and folders that exist.
    pub writable: Vec<PathBuf>,
    /// A folder in which it may only list names and bind sockets, even if a readable folder contains it.
    /// Entries of it that are themselves readable or writable stay so.
    pub protected_dir: Option<PathBuf>,
    /// Only a change of user takes place.
    pub is_disabled: bool,
}

/// The jobs that need a capability.
#[derive(Debug, Clone, Copy, Default)]
pub struct Privileges {
    pub bind: bool,
    pub vpn: bool,
    pub xdp: bool,
}

/// What is in force. Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SandboxReport {
    pub uid: u32,
    pub capabilities: Vec<String>,
    pub landlock: bool,
    pub seccomp: bool,
    /// What this kernel lacks, in words.
    pub missing: Vec<String>,
}

impl Sandbox {
    /// The process must have one thread, since most of this binds only the caller and the threads
    /// that it starts. It goes without whatever the kernel lacks.
    pub fn enter(&self) -> Result<SandboxReport> {
        let threads = std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count);
        ensure!(threads == 1, "cannot enter the sandbox with {threads} threads");
        let mut report = SandboxReport::default();
        // While every path can still be reached.
        let rules = (!self.is_disabled).then(|| files::rules(self)).transpose()?;
        if self.privileges.xdp {
            raise_locked_memory_limit();
        }
        self.drop_privileges()?;
        if let Some(rules) = rules {
            let (is_enforced, missing) = files::enforce(rules);
            let refusal = syscalls::restrict(self.privileges).err();
            (report.landlock, report.seccomp) = (is_enforced, refusal.is_none());
            report.missing.extend(missing);
            report.missing.extend(
                refusal.map(|why| format!("seccomp ({why}), so system calls are not limited")),
            );
        }
        report.uid = rustix::process::geteuid().as_raw();
        let kept = rustix::thread::capabilities(None)?.effective;
        report.capabilities = kept.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        Ok(report)
    }

    fn drop_privileges(&self) -> Result<()> {
        match &self.user {
            Some(user) => user.switch_to()?,
            None if self.is_disabled => return Ok(()),
            None => {}
        }
        let mut wanted = self.privileges.capabilities();
        // Root is expected to reach other users' Unix sockets and state folders.
        wanted.set(CapabilitySet::DAC_OVERRIDE, rustix::process::geteuid().is_root());
        let kept = rustix::thread::capabilities(None)?.permitted & wanted;
        let sets = CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        };
        rustix::thread::set_capabilities(None, sets).context("cannot drop capabilities")?;
        Ok(rustix::thread::set_no_new_privs(true)?)
    }
}

/// Before Linux 5.11, BPF's maps count against `RLIMIT_MEMLOCK`, which is often 64 KiB. To pass the
/// hard limit takes `CAP_SYS_RESOURCE`, so this must come before the capabilities are dropped.
fn raise_locked_memory_limit() {
    let raise = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    // If the limit stays too low, the shield says so.
    let _ = raise(None).or_else(|_| raise(getrlimit(Resource::Memlock).maximum));
}

impl Privileges {
    pub fn includes(self, other: Self) -> bool {
        self.bind >= other.bind && self.vpn >= other.vpn && self.xdp >= other.xdp
    }

    fn capabilities(self) -> CapabilitySet {
        let mut set = CapabilitySet::empty();
        set.set(CapabilitySet::NET_BIND_SERVICE, self.bind);
        set.set(CapabilitySet::NET_ADMIN, self.vpn || self.xdp);
        set.set(CapabilitySet::BPF | CapabilitySet::PERFMON, self.xdp);
        set
    }
}
