//! What the kernel says of a running process, whoever started it.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProcessHandle(pub Pid);

impl ProcessHandle {
    pub fn signal(&self, signal: Signal) {
        kill_process(self.0, signal).unwrap();
    }

    /// Runs `work` while every thread of the process is stopped.
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        self.signal(Signal::STOP);
        crate::eventually("a process to stop", || {
            let mut threads = fs::read_dir(self.entry("task")).unwrap();
            let state = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
            threads
                .all(|thread| {
                    thread.and_then(state).is_ok_and(|status| status.contains("(stopped)"))
                })
                .then_some(())
        });
        let result = work();
        self.signal(Signal::CONT);
        result
    }

    /// Whether the process has ended and has been reaped.
    pub fn is_gone(&self) -> bool {
        !fs::exists(self.entry("")).unwrap()
    }

    /// The resident memory of the process, in bytes.
    pub fn memory(&self) -> u64 {
        self.kilobytes("VmRSS:") << 10
    }

    /// The most memory that the process has ever had resident, in bytes.
    pub fn peak_memory(&self) -> u64 {
        self.kilobytes("VmHWM:") << 10
    }

    /// The processor time that the process has used.
    pub fn cpu_time(&self) -> Duration {
        cpu_time(&fs::read_to_string(self.entry("stat")).unwrap())
    }

    /// The processor time that each thread has used.
    pub fn thread_cpu_times(&self) -> Vec<Duration> {
        let threads = fs::read_dir(self.entry("task")).unwrap();
        let stats =
            threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("stat")).ok());
        stats.map(|stat| cpu_time(&stat)).collect()
    }

    /// What each open descriptor leads to, such as `pipe:[7]`.
    pub fn descriptors(&self) -> Vec<String> {
        let entries = fs::read_dir(self.entry("fd")).unwrap();
        let targets = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.map(|target| target.display().to_string()).collect()
    }

    /// The path of the process's file `name` under `/proc`.
    pub fn entry(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0.as_raw_pid())
    }

    fn kilobytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(self.entry("status")).unwrap();
        status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

fn cpu_time(stat: &str) -> Duration {
    // proc_pid_stat(5): fields 14 and 15, of which the name in brackets is the second.
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    let ticks: u64 = times.map(|ticks| ticks.parse::<u64>().unwrap()).sum();
    Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32
}
