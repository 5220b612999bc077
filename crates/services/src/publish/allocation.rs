//! One round of deciding who holds what. No two holdings overlap, and none takes what is reserved
//! for another node.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_config::{CLAIMED_HOST, Member};
use farspan_model::{NodeName, Offer, Plot, Protocol, Ranged, Target};
use farspan_wire::requests::Claim;

use super::Offers;
use super::reservations::{Reservation, Reservations};

pub(super) struct Allocation<'a> {
    offers: &'a Offers<'a>,
    reservations: &'a mut Reservations,
    now: SystemTime,
    holdings: Vec<Holding>,
    /// These two lead to places in `holdings`.
    by_host: HashMap<Arc<str>, usize>,
    by_first_port: HashMap<Protocol, BTreeMap<u16, usize>>,
}

/// A plot, and the nodes that hold it.
pub struct Holding {
    pub plot: Plot,
    pub protocols: &'static [Protocol],
    holders: Vec<(NodeName, Claim)>,
}

/// Why a claim is not granted.
pub(super) enum Denial {
    Refused(String),
    /// Another node has just released the plot, and it is free in a moment.
    Deferred,
}

impl<'a> Allocation<'a> {
    pub fn new(
        offers: &'a Offers<'a>,
        reservations: &'a mut Reservations,
        now: SystemTime,
    ) -> Self {
        Self {
            offers,
            reservations,
            now,
            holdings: Vec::new(),
            by_host: HashMap::new(),
            by_first_port: HashMap::new(),
        }
    }

    /// Claims that come first win. `open` says why a new holding cannot be had, if so.
    pub fn grant(
        &mut self,
        node: &NodeName,
        claim: &Claim,
        open: impl FnOnce(&Holding) -> Result<(), String>,
    ) -> Result<(), Denial> {
        let Claim { plot, protocols, .. } = claim;
        let rules = self.offers.admitting(node, plot).map_err(Denial::Refused)?;
        let wanted = Reservation { node: node.clone(), plot: plot.clone(), protocols };
        if let Some(holding) = self.in_the_way_of(claim) {
            holding.join(node.clone(), claim.clone(), &rules).map_err(Denial::Refused)?;
        } else {
            let void = self.check_reservations(&wanted, &rules)?;
            let holders = vec![(node.clone(), claim.clone())];
            let holding = Holding { plot: plot.clone(), protocols, holders };
            open(&holding).map_err(Denial::Refused)?;
            void.iter().for_each(|rival| self.reservations.remove(rival));
            self.add(holding);
        }
        self.reservations.renew(&wanted, self.now);
        Ok(())
    }

    pub fn into_holdings(self) -> Vec<Holding> {
        self.holdings
    }

    /// Fails if another node's reservation is in the way of `wanted`, which `rules` admit. Returns
    /// those that would be, but whose nodes are not offered their plots any more.
    fn check_reservations(
        &self,
        wanted: &Reservation,
        rules: &[&Offer],
    ) -> Result<Vec<Reservation>, Denial> {
        let mut void = Vec::new();
        if self.reservations.contains(wanted) {
            return Ok(void);
        }
        let lists_nodes = |rules: &[&Offer]| rules.iter().any(|rule| rule.nodes.is_some());
        for rival in self.reservations.rivals(wanted) {
            let Ok(rivals_rules) = self.offers.admitting(&rival.node, &rival.plot) else {
                void.push(rival.clone());
                continue;
            };
            // A subdomain gets the cookies of its parent, so only a rule that lists a node gives
            // it one below another node's name.
            let may_coexist = if wanted.is_below(rival) {
                lists_nodes(rules)
            } else if rival.is_below(wanted) {
                lists_nodes(&rivals_rules)
            } else {
                let nodes = [&rival.node, &wanted.node];
                rules.iter().any(|rule| rule.lets_share(nodes.into_iter(), &wanted.plot))
            };
            if !may_coexist {
                return Err(self.deny(wanted, rival));
            }
        }
        Ok(void)
    }

    fn deny(&self, wanted: &Reservation, rival: &Reservation) -> Denial {
        let Some(expiry) = self.reservations.lasts_until(rival, self.now) else {
            return Denial::Deferred;
        };
        let Reservation { node, plot, .. } = rival;
        Denial::Refused(if rival.overlaps(wanted) {
            format!(
                "{plot} is reserved for {node} until {:.10}; release it on {node}, or list {} in \
                 the `nodes` of an `accept_publish` rule for just that",
                humantime::format_rfc3339_seconds(expiry).to_string(),
                wanted.node,
            )
        } else {
            format!(
                "{} would share cookies with {plot}, which belongs to {node}; choose a name that \
                 is neither above nor below that",
                wanted.plot,
            )
        })
    }

    fn add(&mut self, holding: Holding) {
        match &holding.plot {
            Plot::Host(host) => _ = self.by_host.insert(host.clone(), self.holdings.len()),
            Plot::Ports(ports) => {
                for &protocol in holding.protocols {
                    self.by_first_port
                        .entry(protocol)
                        .or_default()
                        .insert(ports.first, self.holdings.len());
                }
            }
        }
        self.holdings.push(holding);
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
                    .find(|&index| self.holdings[index].plot.overlaps(&claim.plot))?
            }
        };
        self.holdings.get_mut(index)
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

    fn join(&mut self, node: NodeName, claim: Claim, offers: &[&Offer]) -> Result<(), String> {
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
