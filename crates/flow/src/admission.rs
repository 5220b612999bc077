//! The `allow`, `deny` and `limits` of a service or a user, and the counts that they apply to.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use farspan_model::{ClientAcl, CloseCode, CloseReason, Limits, Party, client_key};

use crate::proto::rate_limit::ClientRateLimiter;

#[derive(Default)]
pub(crate) struct Admission {
    acl: Arc<ClientAcl>,
    limits: Limits,
    flows: usize,
    /// Only clients with open flows have an entry, so the number of flows bounds this map.
    flows_by_client: HashMap<IpAddr, usize>,
    rate_limiter: ClientRateLimiter,
}

impl Admission {
    pub fn set_rules(&mut self, acl: Arc<ClientAcl>, limits: Limits) {
        self.acl = acl;
        self.limits = limits;
    }

    pub fn allows(&self, ip: IpAddr) -> bool {
        self.acl.allows(ip)
    }

    /// Counts a flow from `ip` until it is [released](Self::release), or returns why it is refused.
    /// Only a new flow counts against its client's rate.
    pub fn acquire(&mut self, ip: IpAddr, is_new: bool) -> Result<(), CloseReason> {
        let client = client_key(ip);
        let limits = self.limits;
        let refusal = |code: CloseCode| code.by(Party::Node);
        if !self.acl.allows(ip) {
            return Err(refusal(CloseCode::Denied));
        }
        if limits
            .flows_per_client
            .is_some_and(|limit| self.flows_by_client.get(&client) >= Some(&limit))
        {
            return Err(refusal(CloseCode::ClientLimit));
        }
        if let Some(limit) = limits.flows.filter(|&limit| self.flows >= limit) {
            return Err(refusal(CloseCode::FlowLimit)
                .with_detail(format_args!("its limit of {limit} flows is reached")));
        }
        if limits
            .new_flows_per_client
            .is_some_and(|rate| is_new && !self.rate_limiter.admit(Instant::now(), client, rate))
        {
            return Err(refusal(CloseCode::RateLimit));
        }
        self.flows += 1;
        *self.flows_by_client.entry(client).or_default() += 1;
        Ok(())
    }

    pub fn release(&mut self, ip: IpAddr) {
        self.flows -= 1;
        match self.flows_by_client.entry(client_key(ip)) {
            Entry::Occupied(mut entry) if *entry.get() > 1 => *entry.get_mut() -= 1,
            Entry::Occupied(entry) => _ = entry.remove(),
            Entry::Vacant(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_limited_across_its_ipv6_prefix_until_it_releases_a_flow() {
        let mut admission = Admission::default();
        admission
            .set_rules(Arc::default(), Limits { flows_per_client: Some(1), ..Limits::default() });
        let ip = |text: &str| text.parse().unwrap();
        admission.acquire(ip("2001:db8::1"), true).unwrap();
        assert_eq!(
            admission.acquire(ip("2001:db8::2"), true).unwrap_err().code,
            CloseCode::ClientLimit
        );
        admission.acquire(ip("2001:db8:0:1::1"), true).unwrap();
        admission.release(ip("2001:db8::1"));
        admission.acquire(ip("2001:db8::2"), true).unwrap();
    }

    #[test]
    fn a_readmitted_flow_does_not_count_against_the_rate() {
        let mut admission = Admission::default();
        let rate = farspan_model::units::parse_rate("1/d").ok();
        admission
            .set_rules(Arc::default(), Limits { new_flows_per_client: rate, ..Limits::default() });
        let results = [false, true, true, false].map(|is_new| {
            admission.acquire([192, 0, 2, 1].into(), is_new).err().map(|refusal| refusal.code)
        });
        assert_eq!(results, [None, None, Some(CloseCode::RateLimit), None]);
    }
}
