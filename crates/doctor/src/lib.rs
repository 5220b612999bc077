//! An examination of the host. It only reads, needs no privilege, and says what it cannot see.

mod counters;
mod features;
mod hardening;
mod host;
mod limits;
mod link;
mod ports;
mod sockets;
mod tasks;

use std::time::Duration;

use farspan_model::Protocol;
use host::HostFiles;
pub use link::{LinkSpec, TcpWindow};
use serde::Serialize;

/// Between the two looks that tell what is stuck or growing.
const INTERVAL: Duration = Duration::from_secs(1);
/// How many sockets, destinations or tasks a finding names.
const MAX_EXAMPLES: usize = 5;

/// Its JSON form is public.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub evidence: String,
    /// Both are absent when all is well.
    pub effect: Option<String>,
    pub fix: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// It may be as it is meant to be, or could not be seen.
    Note,
    Warning,
}

/// Its JSON form is public.
#[derive(Serialize)]
pub struct Diagnosis {
    pub link: Option<TcpWindow>,
    pub findings: Vec<Finding>,
}

/// It takes about a second. `worker` is the process of a running node.
pub fn diagnose(link: Option<LinkSpec>, worker: Option<u32>) -> Diagnosis {
    let host = &HostFiles::local();
    let look = || (sockets::list(Protocol::Tcp), counters::read(host), tasks::blocked(host));
    let before = look();
    std::thread::sleep(INTERVAL);
    let after = look();
    let (link, mut findings) = link::check(host, link);
    match (before.0, after.0) {
        (Ok(previous), Ok(tcp)) => {
            let udp = sockets::list(Protocol::Udp).unwrap_or_default();
            findings.extend(sockets::check(host, &previous, &tcp, &udp));
            findings.push(ports::check(host, &tcp, &udp));
        }
        (Err(why), _) | (_, Err(why)) => {
            findings.push(Finding::ok("sockets", format!("sock_diag fails: {why}")).note(
                "Buffers, stalled readers and the use of ports were not examined.",
                "modprobe tcp_diag",
            ))
        }
    }
    findings.extend(counters::check(&before.1, &after.1));
    findings.extend(limits::check(host, worker));
    findings.extend(features::check(host));
    findings.push(tasks::check(host, &before.2, &after.2));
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

    /// At [`Level::Ok`] it stays as it is.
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

/// The first few of `lines`, below a `heading`.
fn examples(heading: String, lines: impl ExactSizeIterator<Item = String>) -> String {
    let more =
        (lines.len() > MAX_EXAMPLES).then(|| format!("and {} more", lines.len() - MAX_EXAMPLES));
    [heading].into_iter().chain(lines.take(MAX_EXAMPLES)).chain(more).collect::<Vec<_>>().join("\n")
}
