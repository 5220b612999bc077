//! Whether the kernel and the interfaces have the features that a node uses.

use farspan_sys::features::{self, Offloads};

use crate::Level::Note;
use crate::{Finding, ProcFs};

/// This version added the BPF links that keep an XDP program attached through an upgrade.
const XDP_LINKS: (u32, u32) = (5, 9);

pub(crate) fn check(host: &ProcFs) -> [Finding; 4] {
    let gso = offload("gso", "segments", |offloads| offloads.gso);
    let gro = offload("gro", "coalesces", |offloads| offloads.gro);
    let mptcp = match features::try_mptcp() {
        Ok(()) => Finding::ok("mptcp", "the kernel has it"),
        Err(error) => Finding::ok("mptcp", format!("such a socket cannot be made: {error}")).note(
            "Services with `mptcp = true` use plain TCP.",
            if host.sysctl_int("net.mptcp.enabled").is_some() {
                "net.mptcp.enabled = 1"
            } else {
                "Use a kernel with CONFIG_MPTCP, from Linux 5.6 on."
            },
        ),
    };
    let has_xdp = host.kernel >= XDP_LINKS && features::has_bpf();
    let evidence = if has_xdp {
        "the kernel has it; a node needs CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN to use it"
    } else {
        "the kernel is too old for it, or offers no `bpf` call here"
    };
    let xdp = Finding::ok("xdp", evidence).at(
        Note.when(!has_xdp),
        "The shield filters in user space, at about four times the CPU.",
        "Use Linux 5.9 or later, with CONFIG_BPF_SYSCALL.",
    );
    [gso, gro, mptcp, xdp]
}

fn offload(check: &'static str, verb: &str, is_on: fn(&Offloads) -> bool) -> Finding {
    let effect = "Each packet crosses the network stack by itself, so the same traffic takes several times the CPU.";
    if !features::udp_offloads().is_ok_and(|offloads| is_on(&offloads)) {
        return Finding::ok(check, format!("this kernel never {verb} UDP"))
            .warn(effect, "Move to Linux 5.0 or later.");
    }
    let mut interfaces = features::interface_offloads().unwrap_or_default();
    interfaces.retain(|_, offloads| !is_on(offloads));
    let off: Vec<_> = interfaces.keys().map(|name| farspan_model::printable(name)).collect();
    match off.first() {
        None => Finding::ok(check, format!("the kernel {verb} UDP, and no interface has it off")),
        Some(first) => Finding::ok(check, format!("it is off on {}", off.join(", ")))
            .note(effect, format!("ethtool -K {first} {check} on")),
    }
}
