//! What the kernel shows in `/proc`, `/sys` and `/boot`. Whatever cannot be read is `None` or
//! empty.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::PathBuf;

use farspan_model::printable;

pub struct ProcFs {
    root: PathBuf,
    /// The kernel's major and minor version.
    pub kernel: (u32, u32),
}

/// The network counters, by the names that nstat(8) gives them.
pub type NetCounters = HashMap<String, u64>;

/// The threads in uninterruptible sleep, each with its count of context switches.
pub type BlockedTasks = BTreeMap<TaskId, u64>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId {
    pub pid: u32,
    pub tid: u32,
}

impl ProcFs {
    pub fn local() -> Self {
        Self::with_root("/".into(), crate::host::kernel_version())
    }

    pub fn with_root(root: PathBuf, kernel: (u32, u32)) -> Self {
        Self { root, kernel }
    }

    pub fn sysctl(&self, name: &str) -> Option<String> {
        self.read(&format!("proc/sys/{}", name.replace('.', "/")))
    }

    pub fn sysctl_int(&self, name: &str) -> Option<i64> {
        self.sysctl(name)?.parse().ok()
    }

    pub fn sysctl_ints<const N: usize>(&self, name: &str) -> Option<[i64; N]> {
        let numbers: Option<Vec<_>> =
            self.sysctl(name)?.split_whitespace().map(|word| word.parse().ok()).collect();
        numbers?.try_into().ok()
    }

    pub fn net_counters(&self) -> NetCounters {
        let [netstat, snmp, snmp6] = ["netstat", "snmp", "snmp6"]
            .map(|name| self.read(&format!("proc/net/{name}")).unwrap_or_default());
        // The first two files have a line of names and then a line of values for each group.
        let lines: Vec<_> =
            netstat.lines().chain(snmp.lines()).filter_map(|line| line.split_once(": ")).collect();
        let tables = lines.as_chunks().0.iter().flat_map(|[(group, names), (_, values)]| {
            names.split(' ').map(move |name| format!("{group}{name}")).zip(values.split(' '))
        });
        let pairs = snmp6
            .lines()
            .filter_map(|line| line.split_once([' ', '\t']))
            .map(|(name, value)| (name.into(), value));
        tables
            .chain(pairs)
            .filter_map(|(name, value)| Some((name, value.trim().parse().ok()?)))
            .collect()
    }

    /// Returns `name (pid)`, which is safe to print.
    pub fn process_name(&self, pid: u32) -> String {
        let name = self.read(&format!("proc/{pid}/comm")).unwrap_or_default();
        format!("{} ({pid})", printable(&name))
    }

    /// Returns the soft limit of process `pid`, or of this process.
    pub fn descriptor_limit(&self, pid: Option<u32>) -> Option<i64> {
        let limits = self.read(&format!("{}/limits", process_dir(pid)))?;
        limits.split_once("Max open files")?.1.split_whitespace().next()?.parse().ok()
    }

    /// Returns 0 for another user's process.
    pub fn open_descriptors(&self, pid: Option<u32>) -> usize {
        self.numbered_entries(&format!("{}/fd", process_dir(pid))).count()
    }

    /// Maps each of the socket `inodes` to a process that has it open, as far as this user may see.
    pub fn socket_owners(&self, inodes: &HashSet<u32>) -> HashMap<u32, u32> {
        let sockets_of = |pid| {
            self.numbered_entries(&format!("proc/{pid}/fd")).filter_map(move |fd| {
                let target = self.root.join(format!("proc/{pid}/fd/{fd}")).read_link().ok()?;
                let inode = target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
                Some((inode.parse().ok().filter(|inode| inodes.contains(inode))?, pid))
            })
        };
        self.numbered_entries("proc")
            .take_while(|_| !inodes.is_empty())
            .flat_map(sockets_of)
            .collect()
    }

    pub fn blocked_tasks(&self) -> BlockedTasks {
        let tasks_of = |pid| {
            self.numbered_entries(&format!("proc/{pid}/task")).map(move |tid| TaskId { pid, tid })
        };
        let if_blocked = |task @ TaskId { pid, tid }| {
            let status = self.read(&format!("proc/{pid}/task/{tid}/status"))?;
            let switches = status
                .lines()
                .filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok());
            status.contains("\nState:\tD").then(|| (task, switches.sum()))
        };
        self.numbered_entries("proc").flat_map(tasks_of).filter_map(if_blocked).collect()
    }

    /// Returns the kernel function in which a task sleeps.
    pub fn wait_channel(&self, TaskId { pid, tid }: TaskId) -> Option<String> {
        self.read(&format!("proc/{pid}/task/{tid}/wchan")).filter(|name| name != "0")
    }

    /// Returns `none`, `integrity` or `confidentiality`. See kernel_lockdown(7).
    pub fn lockdown_mode(&self) -> Option<String> {
        let modes = self.read("sys/kernel/security/lockdown")?;
        Some(modes.split_once('[')?.1.split_once(']')?.0.into())
    }

    pub fn enforces_module_signatures(&self) -> bool {
        self.read("sys/module/module/parameters/sig_enforce").as_deref() == Some("Y")
    }

    pub fn has_boot_flag(&self, flag: &str) -> bool {
        self.read("proc/cmdline").is_some_and(|line| line.split(' ').any(|word| word == flag))
    }

    /// Looks `option` up in the running kernel's configuration in `/boot`.
    pub fn is_built_with(&self, option: &str) -> Option<bool> {
        let config = self.read(&format!("boot/config-{}", self.sysctl("kernel.osrelease")?))?;
        Some(config.lines().any(|line| line.strip_suffix("=y") == Some(option)))
    }

    /// Returns where the kernel's code starts, or 0 if that is hidden from this user.
    pub fn kernel_text_address(&self) -> Option<u64> {
        let symbols = self.read("proc/kallsyms")?;
        symbols
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_suffix(" T _text")?, 16).ok())
    }

    fn read(&self, path: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.root.join(path)).ok()?).trim().into())
    }

    fn numbered_entries(&self, dir: &str) -> impl Iterator<Item = u32> + use<> {
        let entries = fs::read_dir(self.root.join(dir)).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
    }
}

fn process_dir(pid: Option<u32>) -> String {
    pid.map_or("proc/self".into(), |pid| format!("proc/{pid}"))
}
