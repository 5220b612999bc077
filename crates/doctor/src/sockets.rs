//! The sockets that are open now: whose buffers are full, and who has stopped reading.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Duration;

use farspan_model::Protocol;
use farspan_model::units::format_size;
use farspan_sys::sock_diag;
use farspan_sys::sock_diag::{DumpProgress, LISTEN, SocketInfo};

use crate::Level::Warning;
use crate::{Finding, HostFiles, MAX_EXAMPLES, examples};

/// The kernel lets a buffer run over by the packet that fills it, which may be 64 KiB and its overhead.
const RCVBUF_SLACK: u32 = 128 << 10;
/// A little that is unread counts only when it is this old.
const STALL_AGE: Duration = Duration::from_secs(30);

pub(crate) fn list(protocol: Protocol) -> io::Result<Vec<SocketInfo>> {
    let mut sockets = Vec::new();
    let mut family = |is_ipv6| {
        farspan_sys::survey::dump_sockets(protocol, is_ipv6, sock_diag::EXTENSIONS, |datagram| {
            match sock_diag::decode(datagram, &mut sockets).map_err(io::Error::other)? {
                DumpProgress::Failed(errno) => Err(io::Error::from_raw_os_error(errno)),
                progress => Ok(progress == DumpProgress::More),
            }
        })
    };
    family(false)?;
    // A kernel may lack IPv6.
    let _ = family(true);
    Ok(sockets)
}

pub(crate) fn check(
    host: &HostFiles,
    previous: &[SocketInfo],
    tcp: &[SocketInfo],
    udp: &[SocketInfo],
) -> [Finding; 5] {
    let most = host.sysctl_ints("net.ipv4.tcp_rmem").map_or(i64::MAX, |[_, _, most]| most);
    let consumed = |it: &SocketInfo| it.received.wrapping_sub(it.recv_queue.into());
    let before: HashMap<_, _> = previous
        .iter()
        .filter(|it| it.recv_queue > 0)
        .map(|it| (it.cookie, consumed(it)))
        .collect();
    let is_stalled = |it: &SocketInfo| {
        before.get(&it.cookie) == Some(&consumed(it))
            && (it.rmem_alloc >= it.rcvbuf / 2 || it.last_data_recv > STALL_AGE)
    };
    let (listeners, flows): (Vec<_>, Vec<_>) =
        tcp.iter().filter(|it| it.inode != 0).partition(|it| it.state == LISTEN);
    let picks = [
        pick(&flows, |it| it.rmem_alloc > it.rcvbuf.saturating_add(RCVBUF_SLACK)),
        pick(&flows, |it| i64::from(it.rcvbuf) >= most / 10 * 9),
        pick(&flows, is_stalled),
        pick(&listeners, |it| it.recv_queue > it.backlog / 10 * 9 && it.recv_queue > 0),
        pick(&udp.iter().collect::<Vec<_>>(), |it| it.drops > 0 && it.rmem_alloc >= it.rcvbuf / 2),
    ];
    let owners = owners(
        host,
        picks.iter().flat_map(|all| all.iter().take(MAX_EXAMPLES)).map(|it| it.inode).collect(),
    );
    let finding = |check, picked: &[&SocketInfo], of: usize, what: &str| {
        let line = |it: &&SocketInfo| {
            let owner =
                owners.get(&it.inode).map_or("another user".into(), |&pid| host.process_name(pid));
            let [unread, memory, budget] =
                [it.recv_queue, it.rmem_alloc, it.rcvbuf].map(|bytes| format_size(bytes.into()));
            match (it.state, it.remote.port()) {
                (LISTEN, _) => {
                    format!("{} of {owner}: {} wait, of {}", it.local, it.recv_queue, it.backlog)
                }
                (_, 0) => format!(
                    "{} of {owner}: {memory} of {budget} taken, {} dropped",
                    it.local, it.drops
                ),
                _ => format!(
                    "{} from {} of {owner}: {unread} unread, {memory} of {budget} taken",
                    it.local, it.remote
                ),
            }
        };
        (
            Finding::ok(
                check,
                examples(format!("{} of {of} {what}", picked.len()), picked.iter().map(line)),
            ),
            Warning.when(!picked.is_empty()),
        )
    };
    let at = |(finding, level): (Finding, _), effect, fix| finding.at(level, effect, fix);
    let [over, grown, stalled, queues, full] = &picks;
    [
        at(
            finding(
                "receive_budget",
                over,
                flows.len(),
                "TCP sockets hold more than their receive buffer",
            ),
            "The kernel then repacks or drops what has come, which stalls a core for up to milliseconds. It comes of small packets to a slow reader.",
            "net.ipv4.tcp_shrink_window = 1, and have the program read sooner.",
        ),
        at(
            finding(
                "receive_maximum",
                grown,
                flows.len(),
                "TCP sockets have a receive buffer near the most that tcp_rmem allows",
            ),
            "Their windows cannot grow, so their senders may be held below the link's rate.",
            "`farspan doctor --rtt RTT --rate RATE` gives the settings for their link.",
        ),
        at(
            finding(
                "stalled_readers",
                stalled,
                flows.len(),
                "TCP sockets have data that is not being read",
            ),
            "Their senders are stopped, and the data takes the kernel's memory.",
            "See what the program waits for. farspan reads only as fast as a flow's other end takes, so there look at that end.",
        ),
        at(
            finding(
                "listen_queues",
                queues,
                listeners.len(),
                "listeners have a queue that is nearly full",
            ),
            "New clients are ignored, and try again after a second or more.",
            "Have the program accept sooner, or raise its backlog and net.core.somaxconn.",
        ),
        at(
            finding(
                "udp_queues",
                full,
                udp.len(),
                "UDP sockets are filling up and have dropped datagrams",
            ),
            "Datagrams are lost on this machine.",
            "Have the program read sooner, or raise its buffer and net.core.rmem_max.",
        ),
    ]
}

/// The fullest first.
fn pick<'a>(all: &[&'a SocketInfo], suits: impl Fn(&SocketInfo) -> bool) -> Vec<&'a SocketInfo> {
    let mut picked: Vec<_> = all.iter().copied().filter(|it| suits(it)).collect();
    picked.sort_by_key(|it| std::cmp::Reverse((it.rmem_alloc, it.recv_queue)));
    picked
}

/// A process that has each of these sockets, as far as this user may see.
fn owners(host: &HostFiles, inodes: HashSet<u32>) -> HashMap<u32, u32> {
    let sockets_of = |pid| {
        host.list(&format!("proc/{pid}/fd")).filter_map(move |name| {
            let target = host.path(&format!("proc/{pid}/fd/{name}")).read_link().ok()?;
            Some((target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?, pid))
        })
    };
    host.processes()
        .take_while(|_| !inodes.is_empty())
        .flat_map(sockets_of)
        .filter(|(inode, _)| inodes.contains(inode))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_counts_when_it_is_well_over_its_budget_or_cannot_grow() {
        let (host, _folder) =
            HostFiles::with((6, 1), &[("net.ipv4.tcp_rmem", "4096 131072 6291456")]);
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
                .filter(|it| it.level == Warning)
                .map(|it| it.check)
                .collect::<Vec<_>>()
        };
        assert_eq!(warned(socket(140_000, 131_072)), [""; 0]);
        assert_eq!(warned(socket(900_000, 131_072)), ["receive_budget"]);
        assert_eq!(warned(socket(0, 6_291_456)), ["receive_maximum"]);
    }
}
