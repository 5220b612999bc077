//! Decides which claims are granted, with no I/O and no clock. No two grants overlap, and none
//! takes a port or name that is reserved for another node.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_mesh::proto::requests::ClaimRequest;
use farspan_model::{ClaimResource, ClaimRule, NodeName, Protocol, Target, WithPortRange};
use farspan_service::config::{CLAIMED_HOST_PREFIX, TargetConfig};

use super::Offers;
use super::reservations::{Reservation, Reservations};

/// One round of allocation, which starts with nothing granted.
pub(super) struct ClaimAllocator<'a> {
    offers: &'a Offers<'a>,
    reservations: &'a mut Reservations,
    now: SystemTime,
    granted: Vec<GrantedClaim>,
    /// The index in `granted` of each host name.
    by_host: HashMap<Arc<str>, usize>,
    /// The index in `granted` of each port range.
    by_first_port: HashMap<Protocol, BTreeMap<u16, usize>>,
}

/// A port range or host name, and the nodes that hold it.
pub struct GrantedClaim {
    pub resource: ClaimResource,
    pub protocols: &'static [Protocol],
    holders: Vec<Holder>,
}

struct Holder {
    node: NodeName,
    claim: ClaimRequest,
}

/// Why a claim is not granted.
pub(super) enum ClaimDenial {
    Refused(String),
    /// Another node has just released the resource, which will be free in a moment.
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

    /// Grants `claim` to `node`, unless a rule, an earlier grant or a reservation forbids it.
    /// `open` tries to bind a new grant, and its error refuses the claim.
    pub fn grant(
        &mut self,
        node: &NodeName,
        claim: &ClaimRequest,
        open: impl FnOnce(&GrantedClaim) -> Result<(), String>,
    ) -> Result<(), ClaimDenial> {
        let ClaimRequest { resource, protocols, .. } = claim;
        let rules = self.offers.matching_rules(node, resource).map_err(ClaimDenial::Refused)?;
        let wanted = Reservation { node: node.clone(), resource: resource.clone(), protocols };
        let holder = Holder { node: node.clone(), claim: claim.clone() };
        if let Some(grant) = self.find_overlap(claim) {
            grant.share(holder, &rules).map_err(ClaimDenial::Refused)?;
        } else {
            let stale = self.check_reservations(&wanted, &rules)?;
            let holders = vec![holder];
            let grant = GrantedClaim { resource: resource.clone(), protocols, holders };
            open(&grant).map_err(ClaimDenial::Refused)?;
            stale.iter().for_each(|conflict| self.reservations.remove(conflict));
            self.add(grant);
        }
        self.reservations.renew(&wanted, self.now);
        Ok(())
    }

    pub fn into_granted(self) -> Vec<GrantedClaim> {
        self.granted
    }

    /// Fails if another node's reservation conflicts with `wanted`, which `rules` allow. Returns
    /// the stale conflicts, which no rule allows any more and which therefore do not count.
    fn check_reservations(
        &self,
        wanted: &Reservation,
        rules: &[&ClaimRule],
    ) -> Result<Vec<Reservation>, ClaimDenial> {
        let mut stale = Vec::new();
        if self.reservations.contains(wanted) {
            return Ok(stale);
        }
        let lists_nodes = |rules: &[&ClaimRule]| rules.iter().any(|rule| rule.nodes.is_some());
        for conflict in self.reservations.conflicts(wanted) {
            let Ok(conflict_rules) = self.offers.matching_rules(&conflict.node, &conflict.resource)
            else {
                stale.push(conflict.clone());
                continue;
            };
            // A subdomain receives the cookies of its parent. A node may therefore claim a name
            // below the name of another node only by a rule that lists it.
            let may_coexist = if wanted.is_subdomain_of(conflict) {
                lists_nodes(rules)
            } else if conflict.is_subdomain_of(wanted) {
                lists_nodes(&conflict_rules)
            } else {
                let nodes = [&conflict.node, &wanted.node];
                rules.iter().any(|rule| rule.allows_sharing(nodes.into_iter(), &wanted.resource))
            };
            if !may_coexist {
                return Err(self.deny(wanted, conflict));
            }
        }
        Ok(stale)
    }

    fn deny(&self, wanted: &Reservation, conflict: &Reservation) -> ClaimDenial {
        let Some(expiry) = self.reservations.expires_at(conflict, self.now) else {
            return ClaimDenial::Deferred;
        };
        let Reservation { node, resource, .. } = conflict;
        ClaimDenial::Refused(if conflict.overlaps(wanted) {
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

    fn add(&mut self, grant: GrantedClaim) {
        match &grant.resource {
            ClaimResource::Host(host) => _ = self.by_host.insert(host.clone(), self.granted.len()),
            ClaimResource::Ports(ports) => {
                for &protocol in grant.protocols {
                    self.by_first_port
                        .entry(protocol)
                        .or_default()
                        .insert(ports.first, self.granted.len());
                }
            }
        }
        self.granted.push(grant);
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
    /// The name of the service that runs for this grant. No configured service can have it.
    pub fn name(&self) -> Arc<str> {
        let protocol = if let [only] = self.protocols { only.word() } else { "both" };
        match &self.resource {
            ClaimResource::Ports(ports) => format!("{protocol}:{ports}").into(),
            ClaimResource::Host(host) => format!("{CLAIMED_HOST_PREFIX}{host}").into(),
        }
    }

    /// The targets of that service, one for each holder.
    pub fn members(&self) -> Vec<TargetConfig> {
        let member = |Holder { node, claim }: &Holder| {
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

    /// Adds a holder to a resource that is already granted, if the nodes may share it.
    fn share(&mut self, new: Holder, rules: &[&ClaimRule]) -> Result<(), String> {
        let is_same = self.resource == new.claim.resource && self.protocols == new.claim.protocols;
        let nodes = || self.holders.iter().chain([&new]).map(|holder| &holder.node);
        let may_share = rules.iter().any(|rule| rule.allows_sharing(nodes(), &self.resource));
        match self.holders.iter_mut().find(|holder| holder.node == new.node) {
            // A later worker of the same node claims again for the same service.
            Some(old) if is_same && old.claim.service == new.claim.service => *old = new,
            None if is_same && may_share => self.holders.push(new),
            _ => {
                let Holder { node, claim } = &self.holders[0];
                return Err(format!(
                    "{} is taken by service {} on {node}; nodes share a claim only if it is the \
                     same, and one `accept_publish` rule lists them all",
                    self.resource, claim.service
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use farspan_model::ClaimScope;

    use super::*;

    fn rule(ports: &str, nodes: &[&str]) -> ClaimRule {
        let nodes = nodes.iter().map(|node| node.parse().ok()).collect::<Option<Vec<_>>>();
        let scope = ClaimScope::Ports(ports.parse().unwrap());
        ClaimRule { scope, nodes: nodes.filter(|nodes| !nodes.is_empty()) }
    }

    /// Runs one round over claims of the form `NODE:PORTS`. Returns `+` for each that is granted,
    /// `-` for each that is refused and `?` for each that is deferred. Port 99 cannot be bound.
    fn allocate(rules: &[ClaimRule], reservations: &mut Reservations, claims: &[&str]) -> String {
        let hub = "hub".parse().unwrap();
        let offers = Offers::new(&hub, rules, std::iter::empty());
        let mut allocator = ClaimAllocator::new(&offers, reservations, UNIX_EPOCH);
        let outcome = |claim: &&str| {
            let (node, ports) = claim.split_once(':').unwrap();
            let resource = ports.parse().unwrap();
            let protocols = &[Protocol::Tcp];
            let claim = ClaimRequest { service: "web".into(), resource, protocols, backup: false };
            let open = |_: &_| if ports == "99" { Err("in use".into()) } else { Ok(()) };
            match allocator.grant(&node.parse().unwrap(), &claim, open) {
                Ok(()) => '+',
                Err(ClaimDenial::Refused(_)) => '-',
                Err(ClaimDenial::Deferred) => '?',
            }
        };
        claims.iter().map(outcome).collect()
    }

    #[test]
    fn the_first_claim_on_an_offered_free_port_is_granted() {
        let claims = ["a:10-20", "b:20-30", "b:21-30", "c:5-10", "c:100", "c:99", "a:10-20"];
        assert_eq!(allocate(&[rule("1-99", &[])], &mut Default::default(), &claims), "+-+---+");
    }

    #[test]
    fn only_nodes_that_one_rule_lists_share_a_port() {
        let rules = [rule("1-99", &[]), rule("80", &["a", "b"])];
        let claims = ["c:80", "a:80", "b:80", "a:81", "b:81"];
        assert_eq!(allocate(&rules, &mut Default::default(), &claims), "-+++-");
    }

    #[test]
    fn a_reservation_keeps_others_out_until_it_is_released_or_its_rule_has_gone() {
        let rules = [rule("1-99", &[])];
        let reservations = &mut Reservations::default();
        assert_eq!(allocate(&rules, reservations, &["a:80", "a:81"]), "++");
        reservations.release(&"a".parse().unwrap(), &"81".parse().unwrap(), UNIX_EPOCH);
        assert_eq!(allocate(&rules, reservations, &["b:80", "b:81"]), "-?");
        assert_eq!(allocate(&[rule("80", &["b"])], reservations, &["b:80"]), "+");
        assert_eq!(allocate(&rules, reservations, &["a:80"]), "-");
    }
}
