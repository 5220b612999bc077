//! Who has which place in a VPN's pool. A place stays its user's after the tunnel has ended, until
//! the pool has no other left.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default)]
pub struct LeaseTable {
    /// By their places.
    all: Vec<AddressLease>,
    by_user: HashMap<Arc<str>, Vec<usize>>,
    /// Counts takings and releases.
    clock: u64,
}

/// Its JSON form is stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressLease {
    pub user: Arc<str>,
    /// What tells one user's machines apart, if the client has said.
    pub device: Option<Arc<str>>,
    used: u64,
    /// Two only while one replaces the other.
    #[serde(skip)]
    tunnels: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocated {
    pub index: usize,
    /// It was not this device's before.
    pub is_new: bool,
}

impl LeaseTable {
    pub fn restore(all: Vec<AddressLease>) -> Self {
        let mut by_user: HashMap<_, Vec<_>> = HashMap::new();
        all.iter()
            .enumerate()
            .for_each(|(place, it)| by_user.entry(it.user.clone()).or_default().push(place));
        Self { clock: all.iter().map(|it| it.used).max().unwrap_or(0), all, by_user }
    }

    pub fn all(&self) -> &[AddressLease] {
        &self.all
    }

    /// The place that an open tunnel of this device has.
    pub fn held_by(&self, user: &str, device: &Arc<str>) -> Option<usize> {
        let is_held = |place: &usize| {
            self.all[*place].tunnels > 0 && self.all[*place].device.as_ref() == Some(device)
        };
        self.by_user.get(user)?.iter().copied().find(is_held)
    }

    /// A place below `capacity`: the device's own, even if its earlier tunnel still has that; one
    /// that the user has left; one that nobody has had; or the one that has been free the longest.
    pub fn allocate(
        &mut self,
        user: &Arc<str>,
        device: Option<&Arc<str>>,
        capacity: usize,
    ) -> Option<Allocated> {
        let own = || {
            self.by_user.get(user).into_iter().flatten().copied().filter(|&place| place < capacity)
        };
        let is_free = |place: &usize| self.all[*place].tunnels == 0;
        let used = |place: &usize| self.all[*place].used;
        let index = own()
            .find(|&place| device.is_some() && self.all[place].device.as_ref() == device)
            .or_else(|| own().filter(is_free).max_by_key(used))
            .or(Some(self.all.len()).filter(|&place| place < capacity))
            .or_else(|| (0..capacity).filter(is_free).min_by_key(used))?;
        self.clock = self.clock.saturating_add(1);
        let lease = AddressLease {
            user: user.clone(),
            device: device.cloned(),
            used: self.clock,
            tunnels: 1,
        };
        let previous = match self.all.get_mut(index) {
            Some(held) => {
                Some(std::mem::replace(held, AddressLease { tunnels: held.tunnels + 1, ..lease }))
            }
            None => {
                self.all.push(lease);
                None
            }
        };
        if previous.as_ref().is_none_or(|it| it.user != *user) {
            previous.iter().for_each(|it| self.remove_from_user(&it.user, index));
            self.by_user.entry(user.clone()).or_default().push(index);
        }
        Some(Allocated {
            index,
            is_new: previous.is_none_or(|it| (&it.user, it.device.as_ref()) != (user, device)),
        })
    }

    pub fn release(&mut self, place: usize) {
        self.clock = self.clock.saturating_add(1);
        let lease = &mut self.all[place];
        (lease.tunnels, lease.used) = (lease.tunnels - 1, self.clock);
    }

    fn remove_from_user(&mut self, user: &str, place: usize) {
        if let Some(places) = self.by_user.get_mut(user) {
            places.retain(|&it| it != place);
            if places.is_empty() {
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

    fn take(leases: &mut LeaseTable, user: &str, device: Option<&str>) -> Option<usize> {
        leases.allocate(&user.into(), device.map(Arc::from).as_ref(), 3).map(|it| it.index)
    }

    #[test]
    fn a_place_is_kept_until_the_pool_has_no_other() {
        let leases = &mut LeaseTable::default();
        assert_eq!(
            [("a", None), ("a", None), ("b", Some("x")), ("c", Some("x"))]
                .map(|(user, device)| take(leases, user, device)),
            [Some(0), Some(1), Some(2), None]
        );
        assert_eq!(take(leases, "b", Some("x")), Some(2));
        [2, 1, 0].into_iter().for_each(|place| leases.release(place));
        assert_eq!(["c", "a", "b"].map(|user| take(leases, user, None)), [Some(1), Some(0), None]);
        let leases = &mut LeaseTable::restore(
            leases.all().iter().map(|it| AddressLease { tunnels: 0, ..it.clone() }).collect(),
        );
        assert_eq!(
            ["b", "c", "a"].map(|user| take(leases, user, Some("y"))),
            [Some(2), Some(1), Some(0)]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_one_device_ever_holds_a_place(steps in prop::collection::vec(("[a-d]", prop::option::of("[xy]"), prop::option::of(0..4usize)), 0..60)) {
            let mut leases = LeaseTable::default();
            let mut open = Vec::<(usize, String, Option<String>)>::new();
            for (user, device, close_reason) in steps {
                if let Some(index) = close_reason.filter(|&index| index < open.len()) {
                    leases.release(open.remove(index).0);
                }
                match take(&mut leases, &user, device.as_deref()) {
                    Some(place) => {
                        prop_assert!(open.iter().all(|it| it.0 != place || device.is_some() && (&it.1, &it.2) == (&user, &device)));
                        open.push((place, user, device));
                    }
                    None => prop_assert!((0..3).all(|place| open.iter().any(|it| it.0 == place))),
                }
                prop_assert_eq!(leases.by_user.values().map(Vec::len).sum::<usize>(), leases.all.len());
            }
        }
    }
}
