//! Which user and device holds each index of a VPN's address pool. An index stays its user's after
//! the tunnel has ended, until the pool has no other left.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default)]
pub struct LeaseTable {
    /// A lease's position is its index in the pool.
    leases: Vec<AddressLease>,
    by_user: HashMap<Arc<str>, Vec<usize>>,
    /// A logical clock, which ticks with each allocation and release.
    clock: u64,
}

/// The JSON form of a lease is stored in the state folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressLease {
    user: Arc<str>,
    /// Tells one user's machines apart, if the client has sent it.
    device: Option<Arc<str>>,
    /// The table's clock when the lease was last allocated or released.
    used: u64,
    /// The open tunnels. There are two only while one replaces the other.
    #[serde(skip)]
    tunnels: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocated {
    pub index: usize,
    /// The index has changed hands, so the table must be saved.
    pub is_new: bool,
}

impl LeaseTable {
    pub fn restore(leases: Vec<AddressLease>) -> Self {
        let mut by_user: HashMap<_, Vec<_>> = HashMap::new();
        for (index, lease) in leases.iter().enumerate() {
            by_user.entry(lease.user.clone()).or_default().push(index);
        }
        Self { clock: leases.iter().map(|lease| lease.used).max().unwrap_or(0), leases, by_user }
    }

    pub fn all(&self) -> &[AddressLease] {
        &self.leases
    }

    /// The index that an open tunnel of this device holds.
    pub fn held_by(&self, user: &str, device: &Arc<str>) -> Option<usize> {
        self.by_user.get(user)?.iter().copied().find(|&index| {
            self.leases[index].tunnels > 0 && self.leases[index].device.as_ref() == Some(device)
        })
    }

    pub fn allocate(
        &mut self,
        user: &Arc<str>,
        device: Option<&Arc<str>>,
        capacity: usize,
    ) -> Option<Allocated> {
        let index = self.choose(user, device, capacity)?;
        self.clock = self.clock.saturating_add(1);
        let previous = self.leases.get(index).cloned();
        let tunnels = previous.as_ref().map_or(0, |lease| lease.tunnels) + 1;
        let lease =
            AddressLease { user: user.clone(), device: device.cloned(), used: self.clock, tunnels };
        match self.leases.get_mut(index) {
            Some(slot) => *slot = lease,
            None => self.leases.push(lease),
        }
        let is_new_user = previous.as_ref().is_none_or(|lease| lease.user != *user);
        if is_new_user {
            previous.iter().for_each(|lease| self.remove_from_user(&lease.user, index));
            self.by_user.entry(user.clone()).or_default().push(index);
        }
        let is_new_device = previous.is_some_and(|lease| lease.device.as_ref() != device);
        Some(Allocated { index, is_new: is_new_user || is_new_device })
    }

    pub fn release(&mut self, index: usize) {
        self.clock = self.clock.saturating_add(1);
        self.leases[index].tunnels -= 1;
        self.leases[index].used = self.clock;
    }

    /// In order of preference: the device's own index, even if its earlier tunnel still holds that;
    /// the one that the user released last; an unused one; the one that has been free the longest.
    fn choose(&self, user: &str, device: Option<&Arc<str>>, capacity: usize) -> Option<usize> {
        let fits = |index: &usize| *index < capacity;
        let is_free = |index: &usize| self.leases[*index].tunnels == 0;
        let last_used = |index: &usize| self.leases[*index].used;
        let of_user = || self.by_user.get(user).into_iter().flatten().copied().filter(fits);
        of_user()
            .find(|&index| device.is_some() && self.leases[index].device.as_ref() == device)
            .or_else(|| of_user().filter(is_free).max_by_key(last_used))
            .or(Some(self.leases.len()).filter(fits))
            .or_else(|| (0..capacity).filter(is_free).min_by_key(last_used))
    }

    fn remove_from_user(&mut self, user: &str, index: usize) {
        if let Some(indices) = self.by_user.get_mut(user) {
            indices.retain(|&other| other != index);
            if indices.is_empty() {
                self.by_user.remove(user);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn allocate(leases: &mut LeaseTable, user: &str, device: Option<&str>) -> Option<usize> {
        leases
            .allocate(&user.into(), device.map(Arc::from).as_ref(), 3)
            .map(|allocated| allocated.index)
    }

    #[test]
    fn an_index_is_kept_until_the_pool_has_no_other() {
        let leases = &mut LeaseTable::default();
        assert_eq!(
            [("a", None), ("a", None), ("b", Some("x")), ("c", Some("x"))]
                .map(|(user, device)| allocate(leases, user, device)),
            [Some(0), Some(1), Some(2), None]
        );
        assert_eq!(allocate(leases, "b", Some("x")), Some(2));
        [2, 1, 0].into_iter().for_each(|index| leases.release(index));
        assert_eq!(
            ["c", "a", "b"].map(|user| allocate(leases, user, None)),
            [Some(1), Some(0), None]
        );
        let leases = &mut LeaseTable::restore(
            leases.all().iter().map(|lease| AddressLease { tunnels: 0, ..lease.clone() }).collect(),
        );
        assert_eq!(
            ["b", "c", "a"].map(|user| allocate(leases, user, Some("y"))),
            [Some(2), Some(1), Some(0)]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_one_device_ever_holds_an_index(steps in prop::collection::vec(("[a-d]", prop::option::of("[xy]"), prop::option::of(0..4usize)), 0..60)) {
            let mut leases = LeaseTable::default();
            let mut open = Vec::<(usize, String, Option<String>)>::new();
            for (user, device, to_close) in steps {
                if let Some(at) = to_close.filter(|&at| at < open.len()) {
                    leases.release(open.remove(at).0);
                }
                match allocate(&mut leases, &user, device.as_deref()) {
                    Some(index) => {
                        prop_assert!(open.iter().all(|held| held.0 != index || device.is_some() && (&held.1, &held.2) == (&user, &device)));
                        open.push((index, user, device));
                    }
                    None => prop_assert!((0..3).all(|index| open.iter().any(|held| held.0 == index))),
                }
                prop_assert_eq!(leases.by_user.values().map(Vec::len).sum::<usize>(), leases.all().len());
            }
        }
    }
}
