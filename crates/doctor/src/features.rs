//! What the kernel and the interfaces offer of the things that a node uses.

use farspan_sys::survey;

use crate::Level::{Note, Warning};
use crate::{Finding, HostFiles};

/// It brought the links by which a program stays attached through an upgrade.
const XDP_LINKS: (u32, u32) = (5, 9);

pub(crate) fn check(host: &HostFiles) -> [Finding; 4] {
    let for_udp = survey::udp_offloads().unwrap_or_default();
    let interfaces = survey::interface_offloads().unwrap_or_default();
    let [gso, gro] = [(0, "gso", "segments"), (1, "gro", "coalesces")].map(|(index, check, verb)| {
        let off: Vec<_> = interfaces.iter().filter(|(_, is_on)| !is_on[index]).map(|(name, _)| farspan_model::printable(name)).collect();
        let effect = "Each packet crosses the network stack by itself, so the same traffic takes several times the CPU.";
        match (for_udp[index], &off[..]) {
            (false, _) => Finding::ok(check, format!("this kernel never {verb} UDP")).at(Warning, effect, "Move to Linux 5.0 or later."),
            (true, []) => Finding::ok(check, format!("the kernel {verb} UDP, and no interface has it off")),
            (true, _) => Finding::ok(check, format!("it is off on {}", off.join(", "))).note(effect, format!("ethtool -K {} {check} on", off[0])),
        }
    });
    let mptcp = match survey::try_mptcp() {
        Ok(()) => Finding::ok("mptcp", "the kernel has it"),
        Err(why) => Finding::ok("mptcp", format!("such a socket cannot be made: {why}")).note(
            "Services with `mptcp = true` use plain TCP.",
            if host.sysctl_int("net.mptcp.enabled").is_some() {
                "net.mptcp.enabled = 1"
            } else {
                "Use a kernel with CONFIG_MPTCP, from Linux 5.6 on."
            },
        ),
    };
    let has_xdp = host.kernel >= XDP_LINKS && survey::has_bpf();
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
