//! One round of deciding who holds what. No two holdings overlap, and none takes what is reserved
//! for another node.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_mesh::proto::requests::ClaimRequest;
use farspan_model::{ClaimResource, ClaimRule, NodeName, Protocol, Target, WithPortRange};
use farspan_service::config::{CLAIMED_HOST_PREFIX, TargetConfig};

use super::Offers;
use super::reservations::{Reservation, Reservations};

pub(super) struct ClaimAllocator<'a> {
    offers: &'a Offers<'a>,
    reservations: &'a mut Reservations,
    now: SystemTime,
    granted: Vec<GrantedClaim>,
    /// These two lead to places in `holdings`.
    by_host: HashMap<Arc<str>, usize>,
    by_first_port: HashMap<Protocol, BTreeMap<u16, usize>>,
}

/// A plot, and the nodes that hold it.
pub struct GrantedClaim {
    pub resource: ClaimResource,
    pub protocols: &'static [Protocol],
    holders: Vec<(NodeName, ClaimRequest)>,
}

/// Why a claim is not granted.
pub(super) enum ClaimDenial {
    Refused(String),
    /// Another node has just released the plot, and it is free in a moment.
    Deferred,
}

impl<'a> ClaimAllocator<'a> {
    pub fn new(
        offers: &'a Offers<'a>,
        reservations: &'a mut Reservations,
        now: SystemTime,
    ) -> Self {
        Self {
            offers,
            reservations,
            now,
            granted: Vec::new(),
            by_host: HashMap::new(),
            by_first_port: HashMap::new(),
        }
    }

    /// Claims that come first win. `open` says why a new holding cannot be had, if so.
    pub fn grant(
        &mut self,
        node: &NodeName,
        claim: &ClaimRequest,
        open: impl FnOnce(&GrantedClaim) -> Result<(), String>,
    ) -> Result<(), ClaimDenial> {
        let ClaimRequest { resource, protocols, .. } = claim;
        let rules = self.offers.matching_rules(node, resource).map_err(ClaimDenial::Refused)?;
        let wanted = Reservation { node: node.clone(), resource: resource.clone(), protocols };
        if let Some(holding) = self.find_overlap(claim) {
            holding.join(node.clone(), claim.clone(), &rules).map_err(ClaimDenial::Refused)?;
        } else {
            let void = self.check_reservations(&wanted, &rules)?;
            let holders = vec![(node.clone(), claim.clone())];
            let holding = GrantedClaim { resource: resource.clone(), protocols, holders };
            open(&holding).map_err(ClaimDenial::Refused)?;
            void.iter().for_each(|rival| self.reservations.remove(rival));
            self.add(holding);
        }
        self.reservations.renew(&wanted, self.now);
        Ok(())
    }

    pub fn into_granted(self) -> Vec<GrantedClaim> {
        self.granted
    }

    /// Fails if another node's reservation is in the way of `wanted`, which `rules` admit. Returns
    /// those that would be, but whose nodes are not offered their plots any more.
    fn check_reservations(
        &self,
        wanted: &Reservation,
        rules: &[&ClaimRule],
    ) -> Result<Vec<Reservation>, ClaimDenial> {
        let mut void = Vec::new();
        if self.reservations.contains(wanted) {
            return Ok(void);
        }
        let lists_nodes = |rules: &[&ClaimRule]| rules.iter().any(|rule| rule.nodes.is_some());
        for rival in self.reservations.conflicts(wanted) {
            let Ok(rivals_rules) = self.offers.matching_rules(&rival.node, &rival.resource) else {
                void.push(rival.clone());
                continue;
            };
            // A subdomain gets the cookies of its parent, so only a rule that lists a node gives
            // it one below another node's name.
            let may_coexist = if wanted.is_subdomain_of(rival) {
                lists_nodes(rules)
            } else if rival.is_subdomain_of(wanted) {
                lists_nodes(&rivals_rules)
            } else {
                let nodes = [&rival.node, &wanted.node];
                rules.iter().any(|rule| rule.allows_sharing(nodes.into_iter(), &wanted.resource))
            };
            if !may_coexist {
                return Err(self.deny(wanted, rival));
            }
        }
        Ok(void)
    }

    fn deny(&self, wanted: &Reservation, rival: &Reservation) -> ClaimDenial {
        let Some(expiry) = self.reservations.expires_at(rival, self.now) else {
            return ClaimDenial::Deferred;
        };
        let Reservation { node, resource, .. } = rival;
        ClaimDenial::Refused(if rival.overlaps(wanted) {
            format!(
                "{resource} is reserved for {node} until {:.10}; release it on {node}, or list {} in \
                 the `nodes` of an `accept_publish` rule for just that",
                humantime::format_rfc3339_seconds(expiry).to_string(),
                wanted.node,
            )
        } else {
            format!(
                "{} would share cookies with {resource}, which belongs to {node}; choose a name that \
                 is neither above nor below that",
                wanted.resource,
            )
        })
    }

    fn add(&mut self, holding: GrantedClaim) {
        match &holding.resource {
            ClaimResource::Host(host) => _ = self.by_host.insert(host.clone(), self.granted.len()),
            ClaimResource::Ports(ports) => {
                for &protocol in holding.protocols {
                    self.by_first_port
                        .entry(protocol)
                        .or_default()
                        .insert(ports.first, self.granted.len());
                }
            }
        }
        self.granted.push(holding);
    }

    fn find_overlap(&mut self, claim: &ClaimRequest) -> Option<&mut GrantedClaim> {
        let index = match &claim.resource {
            ClaimResource::Host(host) => *self.by_host.get(host)?,
            ClaimResource::Ports(ports) => {
                let nearest = |protocol| {
                    Some(*self.by_first_port.get(protocol)?.range(..=ports.last).next_back()?.1)
                };
                claim
                    .protocols
                    .iter()
                    .filter_map(nearest)
                    .find(|&index| self.granted[index].resource.overlaps(&claim.resource))?
            }
        };
        self.granted.get_mut(index)
    }
}

impl GrantedClaim {
    /// No service of the file can have it.
    pub fn name(&self) -> Arc<str> {
        let protocol = if let [only] = self.protocols { only.word() } else { "both" };
        match &self.resource {
            ClaimResource::Ports(ports) => format!("{protocol}:{ports}").into(),
            ClaimResource::Host(host) => format!("{CLAIMED_HOST_PREFIX}{host}").into(),
        }
    }

    pub fn members(&self) -> Vec<TargetConfig> {
        let member = |(node, claim): &(NodeName, ClaimRequest)| {
            let first =
                Target::Published { service: claim.service.as_str().into(), node: node.clone() };
            TargetConfig {
                target: WithPortRange { first, extra_ports: 0 },
                weight: 1,
                backup: claim.backup,
                is_auto: false,
            }
        };
        self.holders.iter().map(member).collect()
    }

    fn join(
        &mut self,
        node: NodeName,
        claim: ClaimRequest,
        offers: &[&ClaimRule],
    ) -> Result<(), String> {
        let is_alike = (&self.resource, self.protocols) == (&claim.resource, claim.protocols);
        let nodes = || self.holders.iter().map(|(node, _)| node).chain([&node]);
        let may_share = offers.iter().any(|offer| offer.allows_sharing(nodes(), &self.resource));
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
                    self.resource, held.service
                ));
            }
        }
        Ok(())
    }
}
