//! From a place in the pool to addresses, and back. A client has the same place in either family.

use std::net::IpAddr;

use ipnet::{IpAdd, IpNet, IpSub};

/// The prefix's own address and the gateway's come before the clients'.
const FIRST_CLIENT: usize = 2;
/// What a /16 holds.
const MAX_CLIENTS: usize = 65_533;

#[derive(Clone, Copy)]
pub struct AddressPool<'a>(pub &'a [IpNet]);

impl AddressPool<'_> {
    /// The last address of each prefix is left out too.
    pub fn capacity(self) -> usize {
        let of =
            |it: &IpNet| (1 << (it.max_prefix_len() - it.prefix_len()).min(16)) - FIRST_CLIENT - 1;
        self.0.iter().map(of).fold(MAX_CLIENTS, usize::min)
    }

    /// This machine's own addresses, with the prefixes that they lead to.
    pub fn gateways(self) -> Vec<IpNet> {
        self.0.iter().map(|it| IpNet::new_assert(nth(it, 1), it.prefix_len())).collect()
    }

    pub fn addresses(self, place: usize) -> Option<Vec<IpAddr>> {
        (place < self.capacity())
            .then(|| self.0.iter().map(|it| nth(it, FIRST_CLIENT + place)).collect())
    }

    /// Of any address in the pool that is past the gateway's.
    pub fn index_of(self, ip: IpAddr) -> Option<usize> {
        let offset = match (ip, self.0.iter().find(|it| it.contains(&ip))?.network()) {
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
    fn a_place_is_the_same_in_both_families() {
        let prefixes = ["10.0.0.0/23", "fd00::/64"].map(|it| it.parse().unwrap());
        let pool = AddressPool(&prefixes);
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        assert_eq!((pool.capacity(), AddressPool(&prefixes[1..]).capacity()), (509, MAX_CLIENTS));
        assert_eq!(
            (pool.addresses(508), pool.addresses(509)),
            (Some(vec![ip("10.0.1.254"), ip("fd00::1fe")]), None)
        );
        assert_eq!(
            ["10.0.1.254", "fd00::1fe", "10.0.0.1", "10.0.2.2"].map(|it| pool.index_of(ip(it))),
            [Some(508), Some(508), None, None]
        );
    }
}
