//! The open sockets whose buffers are full, or whose owners have stopped reading.

use std::collections::HashMap;
use std::time::Duration;

use farspan_model::units::format_size;
use farspan_sys::sock_diag::{LISTEN, SocketInfo};

use crate::Level::Warning;
use crate::{Finding, MAX_EXAMPLES, ProcFs, examples};

/// The kernel lets the last packet overrun a buffer, and that may be 64 KiB plus its overhead.
const RCVBUF_SLACK: u32 = 128 << 10;
/// A small amount of unread data counts as a stall only when it is this old.
const STALL_AGE: Duration = Duration::from_secs(30);

struct SocketCheck<'a> {
    name: &'static str,
    sockets: &'a [&'a SocketInfo],
    is_affected: &'a dyn Fn(&SocketInfo) -> bool,
    /// Completes the sentence "3 of 40 ...".
    summary: &'static str,
    effect: &'static str,
    fix: &'static str,
}

pub(crate) fn check(
    host: &ProcFs,
    previous: &[SocketInfo],
    tcp: &[SocketInfo],
    udp: &[SocketInfo],
) -> [Finding; 5] {
    let max_rcvbuf =
        host.sysctl_ints("net.ipv4.tcp_rmem").map_or(i64::MAX, |[_, _, max_rcvbuf]| max_rcvbuf);
    let consumed = |socket: &SocketInfo| socket.received.wrapping_sub(socket.recv_queue.into());
    let before: HashMap<_, _> = previous
        .iter()
        .filter(|socket| socket.recv_queue > 0)
        .map(|socket| (socket.cookie, consumed(socket)))
        .collect();
    let is_stalled = |socket: &SocketInfo| {
        before.get(&socket.cookie) == Some(&consumed(socket))
            && (socket.rmem_alloc >= socket.rcvbuf / 2 || socket.last_data_recv > STALL_AGE)
    };
    let (listeners, flows): (Vec<_>, Vec<_>) =
        tcp.iter().filter(|socket| socket.inode != 0).partition(|socket| socket.state == LISTEN);
    let udp: Vec<_> = udp.iter().collect();
    let checks = [
        SocketCheck {
            name: "receive_budget",
            sockets: &flows,
            is_affected: &|socket| socket.rmem_alloc > socket.rcvbuf.saturating_add(RCVBUF_SLACK),
            summary: "TCP sockets hold more than their receive buffer",
            effect: "The kernel then repacks or drops what has come, which stalls a core for up to milliseconds. It comes of small packets to a slow reader.",
            fix: "net.ipv4.tcp_shrink_window = 1, and have the program read sooner.",
        },
        SocketCheck {
            name: "receive_maximum",
            sockets: &flows,
            is_affected: &|socket| i64::from(socket.rcvbuf) >= max_rcvbuf / 10 * 9,
            summary: "TCP sockets have a receive buffer near the most that tcp_rmem allows",
            effect: "Their windows cannot grow, so their senders may be held below the link's rate.",
            fix: "`farspan doctor --rtt RTT --rate RATE` gives the settings for their link.",
        },
        SocketCheck {
            name: "stalled_readers",
            sockets: &flows,
            is_affected: &is_stalled,
            summary: "TCP sockets have data that is not being read",
            effect: "Their senders are stopped, and the data takes the kernel's memory.",
            fix: "See what the program waits for. farspan reads only as fast as a flow's other end takes, so there look at that end.",
        },
        SocketCheck {
            name: "listen_queues",
            sockets: &listeners,
            is_affected: &|socket| socket.recv_queue > socket.backlog / 10 * 9,
            summary: "listeners have a queue that is nearly full",
            effect: "New clients are ignored, and try again after a second or more.",
            fix: "Have the program accept sooner, or raise its backlog and net.core.somaxconn.",
        },
        SocketCheck {
            name: "udp_queues",
            sockets: &udp,
            is_affected: &|socket| socket.drops > 0 && socket.rmem_alloc >= socket.rcvbuf / 2,
            summary: "UDP sockets are filling up and have dropped datagrams",
            effect: "Datagrams are lost on this machine.",
            fix: "Have the program read sooner, or raise its buffer and net.core.rmem_max.",
        },
    ];
    // Finding the owners walks every process, so it is done once for all checks.
    let shown = checks.iter().flat_map(|check| check.affected().into_iter().take(MAX_EXAMPLES));
    let owners = host.socket_owners(&shown.map(|socket| socket.inode).collect());
    checks.map(|check| {
        let affected = check.affected();
        let heading = format!("{} of {} {}", affected.len(), check.sockets.len(), check.summary);
        let lines = affected.iter().map(|socket| {
            let owner = owners.get(&socket.inode).map(|&pid| host.process_name(pid));
            describe(socket, owner.as_deref().unwrap_or("another user"))
        });
        let level = Warning.when(!affected.is_empty());
        Finding::ok(check.name, examples(heading, lines)).at(level, check.effect, check.fix)
    })
}

impl SocketCheck<'_> {
    /// Returns the affected sockets, with the fullest first.
    fn affected(&self) -> Vec<&SocketInfo> {
        let mut sockets = self.sockets.to_vec();
        sockets.retain(|socket| (self.is_affected)(socket));
        sockets.sort_by_key(|socket| std::cmp::Reverse((socket.rmem_alloc, socket.recv_queue)));
        sockets
    }
}

fn describe(socket: &SocketInfo, owner: &str) -> String {
    let SocketInfo { local, remote, recv_queue, backlog, drops, .. } = socket;
    let size = |bytes: u32| format_size(bytes.into());
    let memory = format!("{} of {} taken", size(socket.rmem_alloc), size(socket.rcvbuf));
    match (socket.state, remote.port()) {
        (LISTEN, _) => format!("{local} of {owner}: {recv_queue} wait, of {backlog}"),
        (_, 0) => format!("{local} of {owner}: {memory}, {drops} dropped"),
        _ => format!("{local} from {remote} of {owner}: {} unread, {memory}", size(*recv_queue)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_counts_when_it_is_well_over_its_budget_or_cannot_grow() {
        let (host, _dir) =
            crate::fake_host((6, 1), &[("net.ipv4.tcp_rmem", "4096 131072 6291456")]);
        let address = ([192, 0, 2, 1], 80).into();
        let socket = |rmem_alloc, rcvbuf| SocketInfo {
            state: 1,
            local: address,
            remote: address,
            cookie: 1,
            inode: 1,
            recv_queue: 1,
            backlog: 0,
            rmem_alloc,
            rcvbuf,
            drops: 0,
            received: 1,
            last_data_recv: Duration::ZERO,
        };
        let warned = |socket| {
            check(&host, &[], &[socket], &[])
                .into_iter()
                .filter(|finding| finding.level == Warning)
                .map(|finding| finding.check)
                .collect::<Vec<_>>()
        };
        assert_eq!(warned(socket(140_000, 131_072)), [""; 0]);
        assert_eq!(warned(socket(900_000, 131_072)), ["receive_budget"]);
        assert_eq!(warned(socket(0, 6_291_456)), ["receive_maximum"]);
    }
}
