//! Ephemeral ports. TCP needs one for each connection with the same source address and destination.
//! UDP, as most programs use it, needs one for each socket.

use std::collections::{HashMap, HashSet};

use farspan_sys::sock_diag::{LISTEN, SocketInfo, TIME_WAIT};

use crate::Level::Warning;
use crate::{Finding, ProcFs, examples};

/// Above this share of used ports, `connect` takes ever longer to find a free one.
const WARN_RATIO: f64 = 0.7;

#[derive(Default)]
struct PortUse {
    taken: usize,
    time_wait: usize,
}

pub(crate) fn check(host: &ProcFs, tcp: &[SocketInfo], udp: &[SocketInfo]) -> Finding {
    let [first, last] = host
        .sysctl_ints("net.ipv4.ip_local_port_range")
        .map_or([32768, 60999], |range| range.map(|port| port as u16));
    let reserved = host.sysctl("net.ipv4.ip_local_reserved_ports").unwrap_or_default();
    let reserved = reserved.split(',').filter_map(|item| {
        let (from, to) = item.split_once('-').unwrap_or((item, item));
        Some(from.parse::<u16>().ok()?..=to.parse().ok()?)
    });
    let listening =
        tcp.iter().filter(|socket| socket.state == LISTEN).map(|socket| socket.local.port());
    let mut ports: HashSet<_> = (first..=last).collect();
    reserved.flatten().chain(listening).for_each(|port| _ = ports.remove(&port));

    let mut uses = HashMap::<_, PortUse>::new();
    for socket in tcp.iter().filter(|socket| ports.contains(&socket.local.port())) {
        let used = uses.entry((socket.local.ip(), socket.remote)).or_default();
        used.taken += 1;
        used.time_wait += usize::from(socket.state == TIME_WAIT);
    }
    let udp_ports: HashSet<_> =
        udp.iter().map(|socket| socket.local.port()).filter(|port| ports.contains(port)).collect();
    let tcp_uses = uses.into_iter().map(|((from, to), PortUse { taken, time_wait })| {
        (taken, format!("TCP from {from} to {to}, {time_wait} of them in TIME-WAIT"))
    });
    let mut all: Vec<_> = tcp_uses.chain([(udp_ports.len(), "UDP".into())]).collect();
    all.sort_by(|one, other| other.cmp(one));
    let crowded =
        all.partition_point(|(taken, _)| *taken as f64 >= WARN_RATIO * ports.len() as f64);
    let lines = all.iter().take(crowded.max(1)).map(|(taken, what)| {
        format!("{taken} ({}%) are taken by {what}", 100 * taken / ports.len().max(1))
    });
    Finding::ok("ephemeral_ports", examples(format!("{first}-{last} has {} ports to give", ports.len()), lines)).at(
        Warning.when(crowded > 0),
        "New flows there get slower to open, and fail when none is left.",
        "Widen net.ipv4.ip_local_port_range, list more addresses in the service's `source`, or give the target more ports. \
         For TIME-WAIT, set net.ipv4.tcp_tw_reuse = 1.",
    )
}
