//! A service's `allow`, `deny` and `limits`, and the counts that they are judged by.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use farspan_logic::limits::Arrivals;
use farspan_model::{Clients, Ending, Limits, Party, Reason, client_key};

#[derive(Default)]
pub(crate) struct Admission {
    pub clients: Arc<Clients>,
    pub limits: Limits,
    flows: usize,
    /// Only clients with open flows are here, so those bound it.
    flows_by_client: HashMap<IpAddr, usize>,
    arrivals: Arrivals,
}

impl Admission {
    /// Counts a flow from `ip` until it [leaves](Self::leave), or says why not.
    pub fn enter(&mut self, ip: IpAddr, is_new: bool) -> Result<(), Ending> {
        let (client, limits) = (client_key(ip), self.limits);
        let refusal = |reason| Ending::new(reason, Party::Node);
        if !self.clients.admits(ip) {
            return Err(refusal(Reason::Denied));
        }
        if limits
            .flows_per_client
            .is_some_and(|most| self.flows_by_client.get(&client) >= Some(&most))
        {
            return Err(refusal(Reason::ClientLimit));
        }
        if let Some(most) = limits.flows.filter(|&most| self.flows >= most) {
            return Err(refusal(Reason::FlowLimit)
                .because(format_args!("its limit of {most} flows is reached")));
        }
        if limits
            .new_flows_per_client
            .is_some_and(|rate| is_new && !self.arrivals.admit(Instant::now(), client, rate))
        {
            return Err(refusal(Reason::RateLimit));
        }
        self.flows += 1;
        *self.flows_by_client.entry(client).or_default() += 1;
        Ok(())
    }

    pub fn leave(&mut self, ip: IpAddr) {
        self.flows -= 1;
        match self.flows_by_client.entry(client_key(ip)) {
            Entry::Occupied(mut entry) if *entry.get() > 1 => *entry.get_mut() -= 1,
            Entry::Occupied(entry) => _ = entry.remove(),
            Entry::Vacant(_) => {}
        }
    }
}
