//! A service's `allow`, `deny` and `limits`, and the counts that they are judged by.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use farspan_model::{ClientAcl, CloseCode, CloseReason, Limits, Party, client_key};

use crate::proto::rate_limit::ClientRateLimiter;

#[derive(Default)]
pub(crate) struct Admission {
    pub acl: Arc<ClientAcl>,
    pub limits: Limits,
    flows: usize,
    /// Only clients with open flows are here, so those bound it.
    flows_by_client: HashMap<IpAddr, usize>,
    rate_limiter: ClientRateLimiter,
}

impl Admission {
    /// Counts a flow from `ip` until it [leaves](Self::leave), or says why not.
    pub fn acquire(&mut self, ip: IpAddr, is_new: bool) -> Result<(), CloseReason> {
        let client = client_key(ip);
        let limits = self.limits;
        let refusal = |reason| CloseReason::new(reason, Party::Node);
        if !self.acl.allows(ip) {
            return Err(refusal(CloseCode::Denied));
        }
        if limits
            .flows_per_client
            .is_some_and(|most| self.flows_by_client.get(&client) >= Some(&most))
        {
            return Err(refusal(CloseCode::ClientLimit));
        }
        if let Some(most) = limits.flows.filter(|&most| self.flows >= most) {
            return Err(refusal(CloseCode::FlowLimit)
                .with_detail(format_args!("its limit of {most} flows is reached")));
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
