//! A machine of the lab: a network namespace. Sockets, threads and processes belong to the one that
//! their maker was in.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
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

    /// Joins this host's `edge0`, which has 192.0.2.1 and 2001:db8:ffff::1, to a new host by a veth
    /// pair. That one may send from any address in 198.18.0.0/15 and 2001:db8::/33.
    pub fn face_outside(&self) -> Self {
        let outside = Self::boot();
        let place = format!("/proc/{}/fd/{}", std::process::id(), outside.0.as_raw_fd());
        self.ip(&format!("link add edge0 type veth peer name out0 netns {place}"));
        for (host, device, own) in [(self, "edge0", 1), (&outside, "out0", 2)] {
            host.sysctl(&format!("ipv6/conf/{device}/accept_dad"), "0");
            host.ip(&format!("address add 192.0.2.{own}/24 dev {device}"));
            host.ip(&format!("address add 2001:db8:ffff::{own}/64 dev {device}"));
            host.ip(&format!("link set {device} up"));
        }
        outside.sysctl("ipv6/ip_nonlocal_bind", "1");
        for (prefix, gateway) in
            [("198.18.0.0/15", "192.0.2.2"), ("2001:db8::/33", "2001:db8:ffff::2")]
        {
            outside.ip(&format!("route add local {prefix} dev lo"));
            self.ip(&format!("route add {prefix} via {gateway}"));
        }
        outside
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
