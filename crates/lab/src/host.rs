//! A machine of the lab: a network namespace. Sockets, threads and processes belong to the one that
//! their maker was in.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Output, run, tool};

#[derive(Clone)]
pub struct Host(Arc<File>);

impl Host {
    /// A new host, which has only loopback.
    pub fn create() -> Self {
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
        self.run(&format!("ip {arguments}")).success();
    }

    /// Runs a program with its arguments, which spaces part.
    pub fn run(&self, line: &str) -> Output {
        let mut words = line.split(' ');
        self.within(|| run(tool(words.next().unwrap()).args(words)))
    }

    /// A new host at the far end of a veth pair. Their addresses are `v4` and `v6` with a 1 here
    /// and a 2 there, in a /24 and a /64.
    pub fn add_neighbour(&self, [near, far]: [&str; 2], [v4, v6]: [&str; 2]) -> Self {
        let other = Self::create();
        self.connect(&other, [near, far], [v4, v6]);
        other
    }

    /// As [`Self::add_neighbour`], with a host that exists.
    pub fn connect(&self, other: &Self, [near, far]: [&str; 2], [v4, v6]: [&str; 2]) {
        let place = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.ip(&format!("link add {near} type veth peer name {far} netns {place}"));
        for (host, device, own) in [(self, near, 1), (other, far, 2)] {
            host.sysctl(&format!("ipv6/conf/{device}/accept_dad"), "0");
            host.ip(&format!("address add {v4}{own}/24 dev {device}"));
            host.ip(&format!("address add {v6}{own}/64 dev {device}"));
            host.ip(&format!("link set {device} up"));
        }
    }

    /// A neighbour of this host's `edge0`, which has 192.0.2.1 and 2001:db8:ffff::1. It may send
    /// from any address in 198.18.0.0/15 and 2001:db8::/33.
    pub fn add_external_peer(&self) -> Self {
        let outside = self.add_neighbour(["edge0", "out0"], ["192.0.2.", "2001:db8:ffff::"]);
        outside.sysctl("ipv6/ip_nonlocal_bind", "1");
        for (prefix, gateway) in
            [("198.18.0.0/15", "192.0.2.2"), ("2001:db8::/33", "2001:db8:ffff::2")]
        {
            outside.ip(&format!("route add local {prefix} dev lo"));
            self.ip(&format!("route add {prefix} via {gateway}"));
        }
        outside
    }

    /// A new host that forwards IPv4.
    pub fn create_router() -> Self {
        let router = Self::create();
        router.sysctl("ipv4/ip_forward", "1");
        router
    }

    /// The bytes of IPv4, with their headers, that the host has sent.
    pub fn bytes_sent(&self) -> u64 {
        let table = self.within(|| fs::read_to_string("/proc/thread-self/net/netstat").unwrap());
        let mut lines = table.lines().filter(|line| line.starts_with("IpExt:"));
        let column = lines.next().unwrap().split(' ').position(|name| name == "OutOctets");
        lines.next().unwrap().split(' ').nth(column.unwrap()).unwrap().parse().unwrap()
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
