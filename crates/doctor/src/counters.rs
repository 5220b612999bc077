//! The kernel's counts of what it has dropped or repacked. One that grows now is a warning, and one
//! that has grown at some time since the boot is a note.

use std::collections::HashMap;

use crate::{Finding, HostFiles, Level};

pub(crate) type NetCounters = HashMap<String, u64>;

/// The check, its counters, their effect, and the fix.
const CHECKS: [(&str, &[&str], &str, &str); 5] = [
    (
        "tcp_collapse",
        &["TcpExtTCPRcvCollapsed"],
        "A full receive buffer was repacked, which stalls a core for longer the larger it is.",
        "Look for stalled readers. Set net.ipv4.tcp_shrink_window = 1, or before Linux 6.6 net.ipv4.tcp_adv_win_scale = -2.",
    ),
    (
        "tcp_pruning",
        &["TcpExtPruneCalled", "TcpExtRcvPruned", "TcpExtOfoPruned"],
        "A receive buffer ran out of memory within its window, so data may have been thrown away and sent again.",
        "Look for stalled readers, and raise the last figure of net.ipv4.tcp_rmem.",
    ),
    (
        "tcp_queue_drops",
        &[
            "TcpExtTCPRcvQDrop",
            "TcpExtTCPOFODrop",
            "TcpExtTCPBacklogDrop",
            "TcpExtTCPZeroWindowDrop",
        ],
        "Segments arrived and found no room, which their senders take for congestion.",
        "Look for stalled readers, and raise net.ipv4.tcp_rmem, or net.ipv4.tcp_mem if all of TCP is short.",
    ),
    (
        "listen_overflows",
        &["TcpExtListenOverflows", "TcpExtListenDrops"],
        "New clients were ignored, and tried again after a second or more.",
        "Raise net.core.somaxconn and the program's backlog, or have it accept sooner.",
    ),
    (
        "udp_drops",
        &["UdpRcvbufErrors", "UdpSndbufErrors", "Udp6RcvbufErrors", "Udp6SndbufErrors"],
        "Datagrams were lost on this machine.",
        "Raise net.core.rmem_max and net.core.wmem_max, and give the node more `threads`.",
    ),
];

/// By the names that nstat(8) gives them.
pub(crate) fn read(host: &HostFiles) -> NetCounters {
    let [tcp, udp, ipv6] = ["netstat", "snmp", "snmp6"]
        .map(|name| host.read(&format!("proc/net/{name}")).unwrap_or_default());
    // Two of the files have a line of names and then one of values, each after the name of its group.
    let lines: Vec<_> =
        tcp.lines().chain(udp.lines()).filter_map(|line| line.split_once(": ")).collect();
    let tables = lines.as_chunks().0.iter().flat_map(|[(group, names), (_, values)]| {
        names.split(' ').map(move |name| format!("{group}{name}")).zip(values.split(' '))
    });
    let pairs = ipv6
        .lines()
        .filter_map(|line| line.split_once([' ', '\t']))
        .map(|(name, value)| (name.into(), value));
    tables
        .chain(pairs)
        .filter_map(|(name, value)| Some((name, value.trim().parse().ok()?)))
        .collect()
}

pub(crate) fn check(before: &NetCounters, after: &NetCounters) -> [Finding; 5] {
    CHECKS.map(|(check, names, effect, fix)| {
        let counts =
            names.iter().filter_map(|&name| Some((name, *before.get(name)?, *after.get(name)?)));
        let (levels, lines): (Vec<_>, Vec<_>) = counts
            .filter(|(.., count)| *count > 0)
            .map(|(name, previous, count)| match count.saturating_sub(previous) {
                0 => (Level::Note, format!("{name} is {count} since the boot, and still")),
                more => (Level::Warning, format!("{name} is {count}, and grew by {more} just now")),
            })
            .unzip();
        match levels.into_iter().max() {
            Some(level) => Finding::ok(check, lines.join("\n")).at(level, effect, fix),
            None if after.is_empty() => Finding::ok(check, "/proc/net cannot be read")
                .note("This was not examined.", "Run this where /proc is mounted."),
            None => Finding::ok(check, "none since the boot"),
        }
    })
}
