//! A machine of the lab: a network namespace. Sockets, threads and processes belong to the one that
//! their maker was in.

use std::fs::{self, File};
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{run, tool};

#[derive(Clone)]
pub struct Host(Arc<File>);

impl Host {
    /// A new host, which has only loopback.
    pub fn boot() -> Self {
        let host = Self::current().within(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("hosts are made inside a sandbox");
            Self::current()
        });
        host.ip("link set lo up");
        host
    }

    pub fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").unwrap().into())
    }

    /// Runs `work` on this host.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let home = Self::current();
        setns(&*self.0, CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(&*home.0, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    /// Runs ip(8).
    pub fn ip(&self, arguments: &str) {
        self.within(|| run(tool("ip").args(arguments.split(' '))).success());
    }

    /// Sets a variable under `net`, such as `ipv4/ip_local_port_range`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.within(|| fs::write(format!("/proc/sys/net/{name}"), value).unwrap());
    }
}

/// Runs `work` on one of the cores that this thread may use. Whatever it starts stays there.
pub fn on_core<T>(index: usize, work: impl FnOnce() -> T) -> T {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(index);
    let mut one = CpuSet::new();
    one.set(core.expect("this needs another core"));
    sched_setaffinity(None, &one).unwrap();
    let result = work();
    sched_setaffinity(None, &allowed).unwrap();
    result
}
