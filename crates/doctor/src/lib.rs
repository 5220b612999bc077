//! `farspan doctor`: checks of the host. They only read, need no privileges, and report what they
//! cannot see. `farspan-sys` reads the facts, and each module here checks one topic.

mod counters;
mod features;
mod hardening;
mod limits;
mod link;
mod ports;
mod sockets;
mod tasks;

use std::time::Duration;

use farspan_model::Protocol;
use farspan_sys::procfs::ProcFs;
use farspan_sys::sock_diag;
pub use link::{LinkSpec, TcpWindow};
use serde::Serialize;

/// The host is sampled twice, this far apart, to show what is stuck or growing.
const INTERVAL: Duration = Duration::from_secs(1);
/// A finding names at most this many sockets, destinations or tasks.
const MAX_EXAMPLES: usize = 5;

/// Its JSON form is public.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub evidence: String,
    /// The effect and the fix are `None` at [`Level::Ok`].
    pub effect: Option<String>,
    pub fix: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// The setting may be deliberate, or could not be read.
    Note,
    Warning,
}

/// Its JSON form is public.
#[derive(Serialize)]
pub struct Diagnosis {
    pub link: Option<TcpWindow>,
    pub findings: Vec<Finding>,
}

/// Blocks for about a second. `worker` is the process ID of a running node's worker.
pub fn diagnose(link: Option<LinkSpec>, worker: Option<u32>) -> Diagnosis {
    let host = &ProcFs::local();
    let sockets_before = sock_diag::list(Protocol::Tcp);
    let counters_before = host.net_counters();
    let tasks_before = host.blocked_tasks();
    std::thread::sleep(INTERVAL);
    let sockets = sock_diag::list(Protocol::Tcp);
    let counters = host.net_counters();
    let tasks = host.blocked_tasks();
    let (link, mut findings) = link::check(host, link);
    match (sockets_before, sockets) {
        (Ok(previous), Ok(tcp)) => {
            let udp = sock_diag::list(Protocol::Udp).unwrap_or_default();
            findings.extend(sockets::check(host, &previous, &tcp, &udp));
            findings.push(ports::check(host, &tcp, &udp));
        }
        (Err(error), _) | (_, Err(error)) => {
            findings.push(Finding::ok("sockets", format!("sock_diag fails: {error}")).note(
                "Buffers, stalled readers and the use of ports were not examined.",
                "modprobe tcp_diag",
            ))
        }
    }
    findings.extend(counters::check(&counters_before, &counters));
    findings.extend(limits::check(host, worker));
    findings.extend(features::check(host));
    findings.push(tasks::check(host, &tasks_before, &tasks));
    findings.extend(hardening::check(host));
    Diagnosis { link, findings }
}

impl Finding {
    pub fn ok(check: &'static str, evidence: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, evidence: evidence.into(), effect: None, fix: None }
    }

    pub fn note(self, effect: impl Into<String>, fix: impl Into<String>) -> Self {
        self.at(Level::Note, effect, fix)
    }

    pub fn warn(self, effect: impl Into<String>, fix: impl Into<String>) -> Self {
        self.at(Level::Warning, effect, fix)
    }

    /// Raises the finding to `level`. At [`Level::Ok`] it stays as it is.
    pub fn at(self, level: Level, effect: impl Into<String>, fix: impl Into<String>) -> Self {
        match level {
            Level::Ok => self,
            _ => Self { level, effect: Some(effect.into()), fix: Some(fix.into()), ..self },
        }
    }
}

impl Level {
    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::Ok }
    }
}

/// Returns `heading` with the first few of `lines` below it.
fn examples(heading: String, lines: impl ExactSizeIterator<Item = String>) -> String {
    let more =
        (lines.len() > MAX_EXAMPLES).then(|| format!("and {} more", lines.len() - MAX_EXAMPLES));
    [heading].into_iter().chain(lines.take(MAX_EXAMPLES)).chain(more).collect::<Vec<_>>().join("\n")
}

/// Returns a host that has only these files. A name without a slash is that of a sysctl.
#[cfg(test)]
fn fake_host(kernel: (u32, u32), files: &[(&str, &str)]) -> (ProcFs, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    for &(name, text) in files {
        let sysctl = format!("proc/sys/{}", name.replace('.', "/"));
        let path = dir.path().join(if name.contains('/') { name } else { &sysctl });
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    (ProcFs::with_root(dir.path().into(), kernel), dir)
}
