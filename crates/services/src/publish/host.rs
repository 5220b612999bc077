//! The side of a claim that has the ports. A holder keeps them until its flow ends, and a refused
//! claim waits its turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use farspan_config::{CLAIMED_HOST, Member};
use farspan_flow::FarEnd;
use farspan_mesh::{Incoming, Mesh};
use farspan_model::{Ending, NodeName, Offer, Party, Plot, Protocol, Ranged, Reason, Target};
use farspan_wire::requests::Claim;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, watch};

use super::{ClaimState, ClaimStatus, Standing};

/// Of one node, held or not.
const MAX_CLAIMS: usize = 1024;

pub struct Host {
    mesh: Arc<Mesh>,
    /// By their order of arrival.
    entries: Mutex<BTreeMap<u64, Entry>>,
    /// [`Self::settle`] is due.
    pub changed: Notify,
}

struct Entry {
    node: NodeName,
    claim: Claim,
    standing: watch::Sender<Standing>,
}

/// A plot, and the nodes that hold it.
pub struct Holding {
    pub plot: Plot,
    pub protocols: &'static [Protocol],
    holders: Vec<(NodeName, Claim)>,
}

/// No two overlap. The maps lead to places in `all`.
#[derive(Default)]
struct Holdings {
    all: Vec<Holding>,
    by_host: HashMap<Arc<str>, usize>,
    by_first_port: HashMap<Protocol, BTreeMap<u16, usize>>,
}

/// What [`Host::settle`] has decided. Claimants hear of it once the ports are open.
pub struct Verdicts(Vec<(watch::Sender<Standing>, Standing)>);

impl Host {
    pub fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let host = Arc::new(Self {
            mesh: mesh.clone(),
            entries: Mutex::default(),
            changed: Notify::new(),
        });
        let own = host.clone();
        mesh.serve(move |incoming| _ = tokio::spawn(own.clone().attend(incoming)));
        host
    }

    /// Decides who holds what. `open` says why a holding cannot be had, if so, and `url` where a host name is served.
    pub fn settle(
        &self,
        offers: &[Offer],
        url: impl Fn(&str) -> String,
        mut open: impl FnMut(&Holding) -> Result<(), String>,
    ) -> (Vec<Holding>, Verdicts) {
        let mut entries: Vec<_> = self
            .entries
            .lock()
            .values()
            .map(|it| (it.node.clone(), it.claim.clone(), it.standing.clone()))
            .collect();
        entries.sort_by_cached_key(|(.., standing)| standing.borrow().0 != ClaimState::Held);
        let (own, addresses) = (self.mesh.name(), self.mesh.settings().addresses);
        let host = addresses
            .iter()
            .find(|it| it.web.is_none())
            .or(addresses.first())
            .map(|it| it.authority.to_string());
        let host = host
            .as_ref()
            .and_then(|host| host.rsplit_once(':'))
            .map_or(own.as_str(), |(host, _)| host);

        let mut holdings = Holdings::default();
        let mut grant = |node: NodeName, claim: Claim| {
            let (plot, table) = (
                claim.plot.clone(),
                if claim.plot.host().is_some() { "a [[site]]" } else { "[mesh]" },
            );
            match holdings.in_the_way_of(&claim) {
                _ if !offers.iter().any(|offer| offer.admits(&node, &plot)) => {
                    return Err(format!(
                        "{own} does not offer {plot} to {node}; add it to `accept_publish` in {table} on {own}"
                    ));
                }
                Some(holding) => holding.join(node, claim, offers)?,
                None => {
                    let holding = Holding {
                        plot: plot.clone(),
                        protocols: claim.protocols,
                        holders: vec![(node, claim)],
                    };
                    open(&holding).map(|()| holdings.add(holding))?
                }
            }
            Ok(plot.host().map_or_else(|| format!("{host}:{plot}"), |name| url(name)))
        };
        let verdict = |(node, claim, standing)| match grant(node, claim) {
            Ok(address) => (standing, (ClaimState::Held, address)),
            Err(why) => (standing, (ClaimState::Refused, why)),
        };
        let verdicts = Verdicts(entries.into_iter().map(verdict).collect());
        (holdings.all, verdicts)
    }

    pub fn status(&self) -> Vec<ClaimStatus> {
        self.entries
            .lock()
            .values()
            .map(|it| ClaimStatus::new(&it.node, &it.claim, it.standing.borrow().clone()))
            .collect()
    }

    async fn attend(
        self: Arc<Self>,
        Incoming { entry: node, request: claim, channel, .. }: Incoming<Claim>,
    ) {
        let (standing, mut news) = watch::channel((ClaimState::Waiting, String::new()));
        let number = {
            let mut entries = self.entries.lock();
            if entries.values().filter(|entry| entry.node == node).count() == MAX_CLAIMS {
                return channel
                    .close(&Ending::new(Reason::FlowLimit, Party::Node).because(format_args!(
                        "a node has at most {MAX_CLAIMS} claims on another"
                    )));
            }
            let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
            entries.insert(number, Entry { node, claim, standing });
            number
        };
        self.changed.notify_one();
        channel.confirm();
        let (mut reader, mut writer) = tokio::io::split(channel.into_io());
        let tell = async {
            while news.changed().await.is_ok() {
                let (state, words) = news.borrow_and_update().clone();
                let sign = if state == ClaimState::Held { '+' } else { '-' };
                writer.write_all(format!("{sign}{words}\n").as_bytes()).await?;
            }
            std::io::Result::Ok(())
        };
        tokio::select! { _ = tell => {} _ = reader.read_u8() => {} }
        self.entries.lock().remove(&number);
        self.changed.notify_one();
    }
}

impl Holdings {
    fn add(&mut self, holding: Holding) {
        match &holding.plot {
            Plot::Host(host) => _ = self.by_host.insert(host.clone(), self.all.len()),
            Plot::Ports(ports) => {
                for &protocol in holding.protocols {
                    self.by_first_port
                        .entry(protocol)
                        .or_default()
                        .insert(ports.first, self.all.len());
                }
            }
        }
        self.all.push(holding);
    }

    fn in_the_way_of(&mut self, claim: &Claim) -> Option<&mut Holding> {
        let index = match &claim.plot {
            Plot::Host(host) => *self.by_host.get(host)?,
            Plot::Ports(ports) => {
                let nearest = |protocol| {
                    Some(*self.by_first_port.get(protocol)?.range(..=ports.last).next_back()?.1)
                };
                claim
                    .protocols
                    .iter()
                    .filter_map(nearest)
                    .find(|&index| self.all[index].plot.overlaps(&claim.plot))?
            }
        };
        self.all.get_mut(index)
    }
}

impl Holding {
    /// No service of the file can have it.
    pub fn name(&self) -> Arc<str> {
        let protocol = if let [only] = self.protocols { only.word() } else { "both" };
        match &self.plot {
            Plot::Ports(ports) => format!("{protocol}:{ports}").into(),
            Plot::Host(host) => format!("{CLAIMED_HOST}{host}").into(),
        }
    }

    pub fn members(&self) -> Vec<Member> {
        let member = |(node, claim): &(NodeName, Claim)| {
            let first =
                Target::Published { service: claim.service.as_str().into(), node: node.clone() };
            Member {
                target: Ranged { first, more: 0 },
                weight: 1,
                backup: claim.backup,
                is_auto: false,
            }
        };
        self.holders.iter().map(member).collect()
    }

    fn join(&mut self, node: NodeName, claim: Claim, offers: &[Offer]) -> Result<(), String> {
        let is_alike = (&self.plot, self.protocols) == (&claim.plot, claim.protocols);
        let nodes = || self.holders.iter().map(|(node, _)| node).chain([&node]);
        let may_share = offers.iter().any(|offer| offer.lets_share(nodes(), &self.plot));
        match self.holders.iter().position(|(other, _)| *other == node) {
            // The same service again, from a later worker.
            Some(at) if is_alike && self.holders[at].1.service == claim.service => {
                self.holders[at].1 = claim
            }
            None if is_alike && may_share => self.holders.push((node, claim)),
            _ => {
                let (holder, held) = &self.holders[0];
                let hint = "nodes share a claim only if it is the same, and one `accept_publish` rule lists them all";
                return Err(format!(
                    "{} is taken by service {} on {holder}; {hint}",
                    self.plot, held.service
                ));
            }
        }
        Ok(())
    }
}

impl Verdicts {
    pub fn announce(self) {
        for (standing, verdict) in self.0 {
            standing.send_if_modified(|old| std::mem::replace(old, verdict.clone()) != verdict);
        }
    }
}
