//! The HTTP or SOCKS5 proxy that a node dials its trunks through.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use farspan_flow::{Budget, FlowRegistry, Stream};
use farspan_model::{Authority, Host, HttpVersion, RelayUrl};
use farspan_net::{DialOptions, Dialer, Egress};
use farspan_quic::Disconnect;
use farspan_relay::{RelayChain, RelayConfig};
use ipnet::IpNet;

/// The memory for a relay's replies, and for its buffers if it speaks HTTP/2 or 3.
const RELAY_BUDGET: usize = 256 << 20;

pub struct TrunkProxy {
    url: RelayUrl,
    relay: RelayChain,
    /// For a proxy from the environment, the value of `no_proxy`. Such a proxy is tried only after
    /// the direct ways.
    exceptions: Option<String>,
}

impl TrunkProxy {
    /// Reads the relay's secret and its CA.
    pub fn new(
        config: &RelayConfig,
        exceptions: Option<String>,
        dialer: Arc<Dialer>,
    ) -> Result<Self> {
        // The connections of a trunk gain nothing if they share one connection to the proxy.
        let http = config.http.or(Some(HttpVersion::One));
        let hop = RelayConfig { http, ..config.clone() }.load()?;
        // The relay counts its connections here, and they leave no records.
        let registry = FlowRegistry::new("mesh".parse()?, Budget::new(RELAY_BUDGET), drop);
        let state = registry.service_state(&"[mesh]".into());
        let relay = RelayChain::new(vec![hop], dialer, Egress::by_uplink(None).into(), state);
        Ok(Self { url: config.url.clone(), relay, exceptions })
    }

    pub(super) fn is_fallback(&self) -> bool {
        self.exceptions.is_some()
    }

    pub(super) fn is_for(&self, host: &Host) -> bool {
        self.exceptions.as_deref().is_none_or(|exceptions| !is_excepted(exceptions, host))
    }

    pub(super) async fn connect(&self, target: &Authority) -> Result<Stream, Disconnect> {
        self.relay.tcp(target, &[], DialOptions::default()).await.map_err(Disconnect::other)
    }
}

/// A reload makes a new value, which must not close the trunks of the old one.
impl PartialEq for TrunkProxy {
    fn eq(&self, other: &Self) -> bool {
        self.url == other.url
    }
}

impl fmt::Display for TrunkProxy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the proxy at {}", self.url.authority)
    }
}

/// Reads `no_proxy` as curl does: `*`, or a list of addresses, prefixes and domains.
fn is_excepted(exceptions: &str, host: &Host) -> bool {
    exceptions.split([',', ' ']).filter(|entry| !entry.is_empty()).any(|entry| match host {
        _ if entry == "*" => true,
        Host::Ip(ip) => {
            entry.parse() == Ok(*ip) || entry.parse::<IpNet>().is_ok_and(|net| net.contains(ip))
        }
        Host::Name(name) => {
            let domain = entry.trim_start_matches('*').trim_matches('.').to_ascii_lowercase();
            name.strip_suffix(&domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_matches_whole_labels_and_prefixes() {
        let exceptions = "localhost, .Example.com,10.0.0.0/8,::1";
        for (address, expected) in [
            ("example.com:1", true),
            ("a.example.com:1", true),
            ("badexample.com:1", false),
            ("10.1.2.3:1", true),
            ("[::1]:1", true),
            ("192.0.2.1:1", false),
        ] {
            let host = address.parse::<Authority>().unwrap().host;
            assert_eq!(is_excepted(exceptions, &host), expected, "{address}");
            assert!(is_excepted("*", &host) && !is_excepted("", &host));
        }
    }
}
