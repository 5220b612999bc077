//! Connects to a node by the best transport that gets through, at any of its addresses.

use std::sync::Arc;
use std::time::Duration;

use farspan_model::{AdvertisedAddress, TransportKind, Uplink};
use farspan_net::{CONNECT_TIMEOUT, Dialer};
use farspan_quic::{Disconnect, PeerInfo};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::{DialParams, DialTarget, Transport, TrunkProxy};

/// Each way to connect starts this long after the preferred one before it.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);
/// The most failed attempts that an error lists.
const MAX_LISTED_FAILURES: usize = 4;

/// The ways in which this node may connect to others.
#[derive(Clone, Default)]
pub struct TrunkDialer {
    pub dialer: Arc<Dialer>,
    /// The transports, in order of preference.
    pub transports: Vec<TransportKind>,
    pub proxy: Option<Arc<TrunkProxy>>,
    /// With none, the kernel's routes choose.
    pub uplinks: Vec<Uplink>,
}

#[derive(Clone, Default)]
pub struct DialAddresses {
    /// Addresses from this node's operator, such as those in a token.
    pub trusted: Vec<AdvertisedAddress>,
    /// Addresses from the other node's own advertisement.
    pub advertised: Vec<AdvertisedAddress>,
}

pub struct Dialled {
    pub transport: Transport,
    pub peer: PeerInfo,
    /// How to make another connection like this one.
    pub target: DialTarget,
}

impl DialAddresses {
    pub fn trusted(addresses: &[AdvertisedAddress]) -> Self {
        Self { trusted: addresses.into(), advertised: Vec::new() }
    }
}

impl TrunkDialer {
    /// Whether these settings would make a connection to `target`.
    pub(crate) fn allows(&self, target: &DialTarget) -> bool {
        let has_uplink = match &target.uplink {
            Some(uplink) => self.uplinks.contains(uplink),
            None => self.uplinks.is_empty() || target.proxy.is_some(),
        };
        let has_proxy = match &target.proxy {
            Some(_) => self.proxy == target.proxy,
            None => self.may_dial_directly(),
        };
        has_uplink && has_proxy && self.transports.contains(&target.transport)
    }

    pub(crate) fn may_dial_directly(&self) -> bool {
        self.proxy.as_ref().is_none_or(|proxy| proxy.is_fallback())
    }

    /// Returns the first connection that is made to any of the addresses.
    pub(crate) async fn dial(
        &self,
        params: DialParams<'_>,
        addresses: &DialAddresses,
    ) -> Result<Dialled, Disconnect> {
        let mut attempts = FuturesUnordered::new();
        for (rank, targets) in (0..).zip(self.ranked_targets(addresses)) {
            attempts.extend(targets.into_iter().map(|target| async move {
                sleep(rank * FALLBACK_DELAY).await;
                let outcome = timeout(CONNECT_TIMEOUT, target.dial(&self.dialer, params)).await;
                (target, outcome.unwrap_or(Err(Disconnect::TimedOut)))
            }));
        }
        let mut failures = Vec::new();
        let mut refusal = None;
        while let Some((target, outcome)) = attempts.next().await {
            match outcome {
                Ok((transport, peer)) => {
                    let resolved = peer.remote.map(|(_, address)| address.ip());
                    return Ok(Dialled {
                        transport,
                        peer,
                        target: DialTarget { resolved, ..target },
                    });
                }
                Err(error @ Disconnect::Refused { .. }) => {
                    let node = params.node;
                    let address = &target.address;
                    refusal =
                        Some(format!("it is not node {node} of this mesh ({address}: {error})"));
                    // Another transport would only reach the same node.
                    if addresses.trusted.len() + addresses.advertised.len() == 1 {
                        break;
                    }
                }
                Err(error) => {
                    failures.push((target.transport, format!("{target}: {error}")));
                }
            }
        }
        failures.sort();
        let failures: Vec<_> =
            failures.into_iter().map(|(_, text)| text).take(MAX_LISTED_FAILURES).collect();
        Err(Disconnect::Other(match refusal {
            Some(refusal) => refusal,
            None if failures.is_empty() => "it advertises no address for that `transport`".into(),
            None => format!(
                "{}; is `farspan run` running there, and is that port open?",
                failures.join("; ")
            ),
        }))
    }

    /// Groups of targets to try together, the preferred group first.
    fn ranked_targets(&self, addresses: &DialAddresses) -> Vec<Vec<DialTarget>> {
        let direct = self.may_dial_directly().then_some(None);
        let proxies = direct.into_iter().chain(self.proxy.clone().map(Some));
        let groups = proxies.flat_map(|proxy| {
            self.transports.iter().map(move |&transport| self.targets(addresses, transport, &proxy))
        });
        groups.filter(|targets| !targets.is_empty()).collect()
    }

    fn targets(
        &self,
        DialAddresses { trusted, advertised }: &DialAddresses,
        transport: TransportKind,
        proxy: &Option<Arc<TrunkProxy>>,
    ) -> Vec<DialTarget> {
        let suits = |address: &&AdvertisedAddress| {
            let is_proxied = |proxy: &Arc<TrunkProxy>| {
                transport != TransportKind::Quic && proxy.is_for(&address.authority.host)
            };
            (address.websocket.is_none() || transport == TransportKind::WebSocket)
                && proxy.as_ref().is_none_or(is_proxied)
        };
        let uplinks = match proxy.is_some() || self.uplinks.is_empty() {
            true => vec![None],
            false => self.uplinks.iter().cloned().map(Some).collect(),
        };
        let targets = trusted.iter().chain(advertised).filter(suits).flat_map(|address| {
            uplinks.iter().map(|uplink| DialTarget {
                address: address.clone(),
                is_trusted: trusted.contains(address),
                transport,
                uplink: uplink.clone(),
                proxy: proxy.clone(),
                resolved: None,
            })
        });
        targets.collect()
    }
}
