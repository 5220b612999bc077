//! The kernel's counters of dropped and collapsed packets. A counter that is growing is a warning,
//! and one that has grown at some time since the boot is a note.

use farspan_sys::procfs::NetCounters;

use crate::{Finding, Level};

struct CounterCheck {
    name: &'static str,
    counters: &'static [&'static str],
    effect: &'static str,
    fix: &'static str,
}

const CHECKS: [CounterCheck; 5] = [
    CounterCheck {
        name: "tcp_collapse",
        counters: &["TcpExtTCPRcvCollapsed"],
        effect: "A full receive buffer was repacked, which stalls a core for longer the larger it is.",
        fix: "Look for stalled readers. Set net.ipv4.tcp_shrink_window = 1, or before Linux 6.6 net.ipv4.tcp_adv_win_scale = -2.",
    },
    CounterCheck {
        name: "tcp_pruning",
        counters: &["TcpExtPruneCalled", "TcpExtRcvPruned", "TcpExtOfoPruned"],
        effect: "A receive buffer ran out of memory within its window, so data may have been thrown away and sent again.",
        fix: "Look for stalled readers, and raise the last figure of net.ipv4.tcp_rmem.",
    },
    CounterCheck {
        name: "tcp_queue_drops",
        counters: &[
            "TcpExtTCPRcvQDrop",
            "TcpExtTCPOFODrop",
            "TcpExtTCPBacklogDrop",
            "TcpExtTCPZeroWindowDrop",
        ],
        effect: "Segments arrived and found no room, which their senders take for congestion.",
        fix: "Look for stalled readers, and raise net.ipv4.tcp_rmem, or net.ipv4.tcp_mem if all of TCP is short.",
    },
    CounterCheck {
        name: "listen_overflows",
        counters: &["TcpExtListenOverflows", "TcpExtListenDrops"],
        effect: "New clients were ignored, and tried again after a second or more.",
        fix: "Raise net.core.somaxconn and the program's backlog, or have it accept sooner.",
    },
    CounterCheck {
        name: "udp_drops",
        counters: &["UdpRcvbufErrors", "UdpSndbufErrors", "Udp6RcvbufErrors", "Udp6SndbufErrors"],
        effect: "Datagrams were lost on this machine.",
        fix: "Raise net.core.rmem_max and net.core.wmem_max, and give the node more `threads`.",
    },
];

pub(crate) fn check(before: &NetCounters, after: &NetCounters) -> [Finding; 5] {
    CHECKS.map(|CounterCheck { name: check, counters: names, effect, fix }| {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake_host;

    #[test]
    fn a_growing_counter_is_a_warning_and_a_steady_one_a_note() {
        let counters = |udp: u32| {
            let ipv6 = format!("Udp6RcvbufErrors   \t{udp}");
            let files = [
                ("proc/net/netstat", "TcpExt: PruneCalled ListenDrops\nTcpExt: 0 4"),
                ("proc/net/snmp6", &ipv6),
            ];
            let (host, _dir) = fake_host((6, 1), &files);
            host.net_counters()
        };
        let levels = check(&counters(1), &counters(2)).map(|finding| finding.level);
        assert_eq!(levels, [Level::Ok, Level::Ok, Level::Ok, Level::Note, Level::Warning]);
    }
}
