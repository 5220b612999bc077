//! Converts between an index in the pool and addresses. A client has the same index in each family.

use std::net::IpAddr;

use ipnet::{IpAdd, IpNet, IpSub};

/// The prefix's own address and the gateway's come before the clients'.
const FIRST_CLIENT: usize = 2;
/// A /16 holds this many clients.
const MAX_CLIENTS: usize = 65_533;

#[derive(Clone, Copy)]
pub struct AddressPool<'a>(pub &'a [IpNet]);

impl AddressPool<'_> {
    /// The number of clients that fit. The last address of each prefix is not used either.
    pub fn capacity(self) -> usize {
        let hosts = |prefix: &IpNet| {
            (1 << (prefix.max_prefix_len() - prefix.prefix_len()).min(16)) - FIRST_CLIENT - 1
        };
        self.0.iter().map(hosts).fold(MAX_CLIENTS, usize::min)
    }

    /// The gateway's own addresses, with the lengths of their prefixes.
    pub fn gateways(self) -> Vec<IpNet> {
        self.0.iter().map(|prefix| IpNet::new_assert(nth(prefix, 1), prefix.prefix_len())).collect()
    }

    pub fn addresses(self, index: usize) -> Option<Vec<IpNet>> {
        let addresses = self.0.iter().map(|prefix| nth(prefix, FIRST_CLIENT + index).into());
        (index < self.capacity()).then(|| addresses.collect())
    }

    /// The index of any address in the pool above the gateway's. It may exceed the capacity.
    pub fn index_of(self, ip: IpAddr) -> Option<usize> {
        let offset = match (ip, self.0.iter().find(|prefix| prefix.contains(&ip))?.network()) {
            (IpAddr::V4(ip), IpAddr::V4(first)) => ip.saturating_sub(first).into(),
            (IpAddr::V6(ip), IpAddr::V6(first)) => ip.saturating_sub(first),
            _ => return None,
        };
        usize::try_from(offset).unwrap_or(usize::MAX).checked_sub(FIRST_CLIENT)
    }
}

fn nth(prefix: &IpNet, offset: usize) -> IpAddr {
    match prefix.network() {
        IpAddr::V4(first) => first.saturating_add(offset as u32).into(),
        IpAddr::V6(first) => first.saturating_add(offset as u128).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_is_the_same_in_both_families() {
        let prefixes = ["10.0.0.0/23", "fd00::/64"].map(|text| text.parse().unwrap());
        let pool = AddressPool(&prefixes);
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        assert_eq!((pool.capacity(), AddressPool(&prefixes[1..]).capacity()), (509, MAX_CLIENTS));
        assert_eq!(pool.addresses(508).unwrap(), [ip("10.0.1.254").into(), ip("fd00::1fe").into()]);
        assert_eq!(pool.addresses(509), None);
        assert_eq!(
            ["10.0.1.254", "fd00::1fe", "10.0.0.1", "10.0.2.2"].map(|text| pool.index_of(ip(text))),
            [Some(508), Some(508), None, None]
        );
    }
}
