//! TCP on long links. A flow moves one window in each round trip, and the buffers at both ends
//! limit the window. The far end is assumed to have the same settings as this host.

use std::time::Duration;

use farspan_model::units::format_size;
use serde::Serialize;

use crate::Level::{Note, Warning};
use crate::{Finding, ProcFs};

/// From this version on, the kernel measures each socket's overhead and ignores
/// `tcp_adv_win_scale`.
const MEASURES_OVERHEAD: (u32, u32) = (6, 6);
const CAN_SHRINK_WINDOW: (u32, u32) = (6, 5);
/// The share of a full packet's memory that is payload: 1,448 bytes of 2,048, plus 256 of metadata.
const RECEIVED_PAYLOAD: f64 = 1448.0 / 2304.0;
/// A writer is woken only when a third of its buffer is free, so on average a sixth is unused.
const SENT_PAYLOAD: f64 = 5.0 / 6.0;
/// Some drivers spend a page on each packet, and a loss holds a second window in both buffers.
const HEADROOM: u64 = 4;
/// RFC 7323 §2.3.
const MAX_WINDOW: u64 = 1 << 30;
/// Buffers of this size need `tcp_notsent_lowat` and `tcp_shrink_window`, or they fill needlessly.
const LARGE_BUFFER: i64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct LinkSpec {
    pub rtt: Duration,
    pub bytes_per_second: u64,
}

/// The value of `tcp_rmem` or `tcp_wmem`.
#[derive(Clone, Copy)]
struct BufferSizes {
    min: i64,
    default: i64,
    max: i64,
}

/// Its JSON form is public.
#[derive(Debug, Serialize)]
pub struct TcpWindow {
    /// The bandwidth-delay product.
    pub bdp_bytes: u64,
    /// The bytes in flight that the current buffers allow, and the rate that follows from them.
    pub window_bytes: u64,
    pub ceiling_mbit_per_s: f64,
    /// The lines for `/etc/sysctl.d` that raise the ceiling to the link's rate.
    pub sysctls: Vec<String>,
}

pub(crate) fn check(host: &ProcFs, link: Option<LinkSpec>) -> (Option<TcpWindow>, Vec<Finding>) {
    let sizes =
        |name| host.sysctl_ints(name).map(|[min, default, max]| BufferSizes { min, default, max });
    let Some((receive, send)) = sizes("net.ipv4.tcp_rmem").zip(sizes("net.ipv4.tcp_wmem")) else {
        let finding = Finding::ok("tcp_window", "net.ipv4.tcp_rmem cannot be read")
            .note("TCP's buffers were not examined.", "Run this where /proc/sys is mounted.");
        return (None, vec![finding]);
    };
    let (window, finding) = tcp_window(host, link, receive, send);
    let will_grow = window.as_ref().is_some_and(|window| !window.sysctls.is_empty());
    let findings = [
        finding,
        notsent_lowat(host, will_grow || send.max >= LARGE_BUFFER),
        shrink_window(host, will_grow || receive.max >= LARGE_BUFFER),
        udp_buffers(host),
        congestion(host, link.is_some()),
    ];
    (window, findings.into())
}

fn tcp_window(
    host: &ProcFs,
    link: Option<LinkSpec>,
    receive: BufferSizes,
    send: BufferSizes,
) -> (Option<TcpWindow>, Finding) {
    let scale = host.sysctl_int("net.ipv4.tcp_adv_win_scale").unwrap_or(1).clamp(-31, 31);
    let (share, reason) = match scale {
        _ if host.kernel >= MEASURES_OVERHEAD => {
            (RECEIVED_PAYLOAD, "this kernel ignores tcp_adv_win_scale".into())
        }
        ..=0 => (2f64.powi(scale as i32), format!("tcp_adv_win_scale = {scale}")),
        _ => (1.0 - 2f64.powi(-scale as i32), format!("tcp_adv_win_scale = {scale}")),
    };
    let switches = ["net.ipv4.tcp_moderate_rcvbuf", "net.ipv4.tcp_window_scaling"];
    let is_off = |name: &str| host.sysctl_int(name) == Some(0);
    let [is_fixed, is_unscaled] = switches.map(is_off);
    let max_window = if is_unscaled { u16::MAX.into() } else { MAX_WINDOW };
    let receive_window =
        (if is_fixed { receive.default } else { receive.max } as f64 * share) as u64;
    let send_window = (send.max as f64 * SENT_PAYLOAD) as u64;
    let window = receive_window.min(send_window).min(max_window);
    let size = |bytes: u64| format_size(bytes as f64);
    let buffers = format!(
        "tcp_rmem allows a window of {} ({reason}), and tcp_wmem one of {}",
        size(receive_window.min(max_window)),
        size(send_window.min(max_window))
    );
    let megabits = |rtt: Duration| (window as f64 * 8e-5 / rtt.as_secs_f64()).round() / 10.0;
    let Some(LinkSpec { rtt, bytes_per_second }) = link else {
        let example = megabits(Duration::from_millis(100));
        let evidence =
            format!("{buffers}: {example} Mbit/s over 100 ms; --rtt and --rate ask about a link");
        return (None, Finding::ok("tcp_window", evidence));
    };
    let bdp = (bytes_per_second as f64 * rtt.as_secs_f64()) as u64;
    let wanted = bdp.min(MAX_WINDOW).next_power_of_two();
    let mut sysctls = Vec::new();
    if window < bdp {
        let buffer = (HEADROOM * wanted).min(i32::MAX as u64) as i64;
        // A scale of -2 leaves a quarter of the buffer for the window, which is too little for some
        // links.
        let needs_scale = host.kernel < MEASURES_OVERHEAD && buffer as u64 / 4 >= bdp;
        for (name, BufferSizes { min, default, max }) in [("rmem", receive), ("wmem", send)] {
            if max < buffer {
                sysctls.push(format!("net.ipv4.tcp_{name} = {min} {default} {buffer}"));
            }
        }
        sysctls
            .extend((needs_scale && scale != -2).then(|| "net.ipv4.tcp_adv_win_scale = -2".into()));
        sysctls.extend(
            switches.into_iter().filter(|name| is_off(name)).map(|name| format!("{name} = 1")),
        );
    }
    let rate = bytes_per_second as f64 * 8e-6;
    let ceiling = megabits(rtt);
    let evidence = format!(
        "{rate:.0} Mbit/s over {rtt:?} is {} in flight, which needs a window of about {}\n{buffers}",
        size(bdp),
        size(wanted)
    );
    let beyond =
        (bdp > MAX_WINDOW).then(|| "No TCP window passes 1GiB, so use several flows.".into());
    let finding = Finding::ok("tcp_window", evidence).at(
        Warning.when(window < bdp),
        format!("One TCP flow stops at about {ceiling} Mbit/s. Flows inside a trunk over QUIC are not held to that."),
        ["On both ends, in /etc/sysctl.d:".into()].into_iter().chain(sysctls.clone()).chain(beyond).collect::<Vec<_>>().join("\n"),
    );
    let window =
        TcpWindow { bdp_bytes: bdp, window_bytes: window, ceiling_mbit_per_s: ceiling, sysctls };
    (Some(window), finding)
}

fn notsent_lowat(host: &ProcFs, is_large: bool) -> Finding {
    let limit = host
        .sysctl_int("net.ipv4.tcp_notsent_lowat")
        .filter(|limit| (0..i32::MAX.into()).contains(limit));
    let evidence = limit
        .map_or("no limit on unsent bytes; farspan sets one on its own sockets".into(), |bytes| {
            format!("unsent bytes stop at {}", format_size(bytes as f64))
        });
    Finding::ok("tcp_notsent_lowat", evidence).at(
        Note.when(is_large && limit.is_none()),
        "Other programs can fill a large send buffer with data that only waits, which costs memory and delay.",
        format!("net.ipv4.tcp_notsent_lowat = {}", farspan_sys::tcp::NOTSENT_LOWAT),
    )
}

fn shrink_window(host: &ProcFs, is_large: bool) -> Finding {
    let (evidence, fix) = match host.sysctl_int("net.ipv4.tcp_shrink_window") {
        Some(1..) => return Finding::ok("tcp_shrink_window", "it is on"),
        Some(_) => ("it is off", "net.ipv4.tcp_shrink_window = 1".into()),
        None => (
            "this kernel lacks it",
            format!("Move to Linux {}.{} or later.", CAN_SHRINK_WINDOW.0, CAN_SHRINK_WINDOW.1),
        ),
    };
    let effect = "With a large window, small packets to a slow reader can grow its buffer past tcp_rmem without bound.";
    Finding::ok("tcp_shrink_window", evidence).at(Note.when(is_large), effect, fix)
}

fn udp_buffers(host: &ProcFs) -> Finding {
    let names = ["net.core.rmem_max", "net.core.wmem_max"];
    let wanted = farspan_sys::udp::BUFFER_SIZE as i64;
    let [Some(receive), Some(send)] = names.map(|name| host.sysctl_int(name)) else {
        return Finding::ok("udp_buffers", "net.core.rmem_max cannot be read")
            .note("UDP's buffers were not examined.", "Run this outside the container too.");
    };
    let lines = names
        .iter()
        .zip([receive, send])
        .filter(|(_, now)| *now < wanted)
        .map(|(name, _)| format!("{name} = {wanted}"));
    let [shown_receive, shown_send, asked] =
        [receive, send, wanted].map(|bytes| format_size(bytes as f64));
    Finding::ok("udp_buffers", format!("rmem_max is {shown_receive} and wmem_max {shown_send}; farspan asks for {asked}")).at(
        Warning.when(receive.min(send) < wanted),
        format!("At 1 Gbit/s a socket holds {:.1} ms, so any longer pause drops packets of HTTP/3 and UDP flows. Trunks make up for it with more sockets.", receive.min(send) as f64 * 8e-6),
        lines.collect::<Vec<_>>().join("\n"),
    )
}

fn congestion(host: &ProcFs, is_long: bool) -> Finding {
    let [name, others] =
        ["net.ipv4.tcp_congestion_control", "net.ipv4.tcp_available_congestion_control"]
            .map(|name| host.sysctl(name).unwrap_or_default());
    let load = if others.contains("bbr") { "" } else { "modprobe tcp_bbr\n" };
    Finding::ok("congestion_control", format!("TCP uses {name}, of: {others}")).at(
        if is_long { Warning } else { Note }.when(!name.starts_with("bbr")),
        "It takes each loss for congestion, so on a long link a little loss holds a flow far below its window. Trunks over QUIC have their own.",
        format!("{load}net.ipv4.tcp_congestion_control = bbr"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: LinkSpec =
        LinkSpec { rtt: Duration::from_millis(300), bytes_per_second: 3_500_000_000 / 8 };

    fn window(kernel: (u32, u32), receive: &str, send: &str, scale: &str) -> TcpWindow {
        let (host, _dir) = crate::fake_host(
            kernel,
            &[
                ("net.ipv4.tcp_rmem", receive),
                ("net.ipv4.tcp_wmem", send),
                ("net.ipv4.tcp_adv_win_scale", scale),
            ],
        );
        check(&host, Some(LONG)).0.unwrap()
    }

    #[test]
    fn the_suggested_sysctls_raise_the_ceiling_on_old_and_new_kernels() {
        let lines = [
            "net.ipv4.tcp_rmem = 4096 131072 536870912",
            "net.ipv4.tcp_wmem = 4096 16384 536870912",
            "net.ipv4.tcp_adv_win_scale = -2",
        ];
        for (kernel, lines) in [((6, 1), &lines[..]), ((6, 6), &lines[..2])] {
            let before = window(kernel, "4096\t131072\t6291456", "4096 16384 4194304", "1");
            assert_eq!(before.bdp_bytes, 131_250_000);
            assert!((80.0..100.0).contains(&before.ceiling_mbit_per_s), "{before:?}");
            assert_eq!(before.sysctls, lines);
            let after = window(kernel, "4096 131072 536870912", "4096 16384 536870912", "-2");
            assert!(after.ceiling_mbit_per_s > 3500.0 && after.sysctls.is_empty(), "{after:?}");
        }
    }

    #[test]
    fn only_kernels_before_6_6_heed_the_scale() {
        let windows = |kernel| {
            ["1", "2", "-2"].map(|scale| {
                window(kernel, "1 1 8388608", "1 1 99999999", scale).window_bytes >> 20
            })
        };
        assert_eq!(windows((6, 5)), [4, 6, 2]);
        assert_eq!(windows((6, 6)), [5, 5, 5]);
    }
}
