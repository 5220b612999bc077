//! The trunks that this node should have to one peer: a single one, or one for each uplink of either.

use farspan_model::AdvertisedAddress;

use crate::peer::MeshPeer;
use crate::proto::frame::TrunkBinding;
use crate::transport::{DialAddresses, DialTarget, TrunkDialer};

/// The most uplinks of one node.
pub const MAX_UPLINKS: usize = 8;

pub(super) struct TrunkPlan {
    /// The trunk's number among those on different links, from 1, and their count. Both are zero for
    /// a single trunk.
    pub uplink: u32,
    pub uplinks: u32,
    pub dialer: TrunkDialer,
    pub addresses: DialAddresses,
}

#[derive(Clone, Copy)]
pub(super) struct PeerAddresses<'a> {
    /// The addresses from this node's invitation.
    pub trusted: &'a [AdvertisedAddress],
    pub advertised: &'a [AdvertisedAddress],
    /// Whether each advertised address needs a trunk of its own.
    pub are_uplinks: bool,
}

impl TrunkPlan {
    /// Whether this plan would make a trunk like one that takes a particular link.
    pub fn describes(&self, binding: TrunkBinding, target: &DialTarget) -> bool {
        let DialAddresses { trusted, advertised } = &self.addresses;
        let has_address = !self.dialer.uplinks.is_empty()
            || trusted.iter().chain(advertised).any(|address| *address == target.address);
        (binding.uplink, binding.uplinks) == (self.uplink, self.uplinks)
            && self.dialer.allows(target)
            && has_address
    }
}

pub(super) fn plan_trunks(
    peer: &MeshPeer,
    dialer: &TrunkDialer,
    addresses: PeerAddresses<'_>,
) -> Vec<TrunkPlan> {
    let is_failing = |uplink| peer.dials.get(&uplink).is_some_and(|dial| dial.is_failing);
    if !dialer.uplinks.is_empty() {
        let plan = |(uplink, own): (u32, &_)| TrunkPlan {
            uplink,
            uplinks: dialer.uplinks.len() as u32,
            dialer: TrunkDialer {
                uplinks: vec![Clone::clone(own)],
                // A proxy is reached by one way, so it stands in for only one uplink.
                proxy: dialer.proxy.clone().filter(|_| uplink == 1),
                ..dialer.clone()
            },
            addresses: addresses.any(is_failing(uplink)),
        };
        return (1..).zip(&dialer.uplinks).map(plan).collect();
    }
    let count = match addresses.are_uplinks && dialer.may_dial_directly() {
        true => addresses.advertised.len().min(MAX_UPLINKS) as u32,
        false => 0,
    };
    let plan = |uplink, uplinks, addresses| TrunkPlan {
        uplink,
        uplinks,
        dialer: dialer.clone(),
        addresses,
    };
    let each = (1..=count).zip(addresses.advertised);
    let mut plans: Vec<_> =
        each.map(|(uplink, address)| plan(uplink, count, addresses.only(address))).collect();
    if (1..=count).all(is_failing) {
        plans.push(plan(0, 0, addresses.any(is_failing(0))));
    }
    plans
}

impl PeerAddresses<'_> {
    /// The invitation's addresses were chosen for this node, so the advertised ones are tried only
    /// after those have failed.
    fn any(self, has_failed: bool) -> DialAddresses {
        let mut addresses = DialAddresses::trusted(self.trusted);
        if has_failed || self.trusted.is_empty() {
            let others = self.advertised.iter().filter(|address| !self.trusted.contains(address));
            addresses.advertised = others.cloned().collect();
        }
        addresses
    }

    fn only(self, address: &AdvertisedAddress) -> DialAddresses {
        match self.trusted.contains(address) {
            true => DialAddresses::trusted(std::slice::from_ref(address)),
            false => DialAddresses { trusted: Vec::new(), advertised: vec![address.clone()] },
        }
    }
}
