//! What a process gives up before it reads any untrusted input: its user, its capabilities, most of
//! the file system and most system calls. None of these can be regained.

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
    /// The user to switch to, or `None` to stay the current one.
    pub user: Option<SystemUser>,
    pub privileges: Privileges,
    /// The files and folders that may be read, besides the system files that every node needs.
    /// `None` allows all.
    pub readable: Option<Vec<PathBuf>>,
    /// The files and folders that may be written. They must exist.
    pub writable: Vec<PathBuf>,
    /// A folder in which the process may only list names and bind sockets, even if a readable
    /// folder contains it. Its entries that are listed as readable or writable stay so.
    pub protected_dir: Option<PathBuf>,
    /// If this is set, the process only changes its user.
    pub is_disabled: bool,
}

/// The jobs that need a capability.
#[derive(Debug, Clone, Copy, Default)]
pub struct Privileges {
    pub bind: bool,
    pub vpn: bool,
    pub xdp: bool,
}

/// The restrictions that are in force. The JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SandboxReport {
    pub uid: u32,
    pub capabilities: Vec<String>,
    pub landlock: bool,
    pub seccomp: bool,
    /// A description of each protection that this kernel lacks.
    pub missing: Vec<String>,
}

impl Sandbox {
    /// Applies every restriction that the kernel supports. The process must have one thread,
    /// because most restrictions bind only the caller and the threads that it starts.
    pub fn enter(&self) -> Result<SandboxReport> {
        let threads = std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count);
        ensure!(threads == 1, "cannot enter the sandbox with {threads} threads");
        let mut report = SandboxReport::default();
        // The rules are built first, while every path can still be opened.
        let rules = (!self.is_disabled).then(|| files::rules(self)).transpose()?;
        if self.privileges.xdp {
            raise_locked_memory_limit();
        }
        self.drop_privileges()?;
        if let Some(rules) = rules {
            files::enforce(rules, &mut report);
            match syscalls::restrict(self.privileges) {
                Ok(()) => report.seccomp = true,
                Err(why) => {
                    report.missing.push(format!("seccomp ({why}), so system calls are not limited"))
                }
            }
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

/// Before Linux 5.11, BPF maps count against `RLIMIT_MEMLOCK`, which is often 64 KiB. Raising the
/// hard limit takes `CAP_SYS_RESOURCE`, so this must run before the capabilities are dropped.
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
