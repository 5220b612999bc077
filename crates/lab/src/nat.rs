//! A home router: nftables masquerades one host behind it, and drops whatever that host has not
//! asked for.

use crate::{EmulatedLink, Host, LinkParams, run, tool};

/// How a router picks the outside port of a new flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PortMapping {
    /// The inside port, if it is free. Every destination then sees the same address.
    Preserved,
    /// Another for each destination, which defeats hole punching.
    Random,
}

pub struct NatRouter {
    pub host: Host,
    /// The router is at end 0, which has its public address.
    pub uplink: EmulatedLink,
}

impl NatRouter {
    /// Puts `inside` on 192.168.`subnet`.2, behind a router that has a link to `internet`.
    pub fn new(
        inside: &Host,
        subnet: u8,
        internet: &Host,
        shape: LinkParams,
        ports: PortMapping,
    ) -> Self {
        let host = Host::create_router();
        host.connect(
            inside,
            ["lan0", "eth0"],
            [&format!("192.168.{subnet}."), &format!("fd00:{subnet}::")],
        );
        inside.ip(&format!("route add default via 192.168.{subnet}.1"));
        let uplink = EmulatedLink::with_default_route(&host, internet, shape);
        let flags = match ports {
            PortMapping::Preserved => "",
            PortMapping::Random => "fully-random",
        };
        // Without the input chain, a packet from outside would leave a connection tracking entry,
        // which would then take the port from the flow that goes out to meet it.
        let rules = format!(
            "table ip router {{
                chain input {{ type filter hook input priority filter; iifname != lan0 drop; }}
                chain forward {{
                    type filter hook forward priority filter; policy drop;
                    iifname lan0 accept; ct state established,related accept;
                }}
                chain postrouting {{
                    type nat hook postrouting priority srcnat; oifname != lan0 masquerade {flags};
                }}
            }}"
        );
        host.within(|| run(tool("nft").arg(rules))).success();
        Self { host, uplink }
    }
}
