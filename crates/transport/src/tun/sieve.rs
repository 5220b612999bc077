//! Which packets a tunnel carries. Both of its ends judge both directions, by the same rules.

use std::net::IpAddr;

use farspan_model::{DropCause, Routes};
use farspan_wire::ip::Packet;
use ipnet::IpNet;

/// What a proxy adds: whether its client may send a packet that is within the routes.
pub type Policy = Box<dyn FnMut(&Packet<'_>) -> bool + Send>;

/// An empty one passes nothing.
#[derive(Default)]
pub struct Sieve {
    /// The client's.
    pub addresses: Vec<IpNet>,
    pub routes: Routes,
    pub policy: Option<Policy>,
}

impl Sieve {
    /// From the client.
    pub(super) fn judge_up(&mut self, packet: &Packet<'_>) -> Result<(), DropCause> {
        // An error about another's packet would disturb that one's flow.
        if ![packet.source]
            .into_iter()
            .chain(packet.quoted_destination())
            .all(|ip| self.is_assigned(ip))
        {
            Err(DropCause::Spoofed)
        } else if !self.is_routed(packet, packet.destination) {
            Err(DropCause::NoRoute)
        } else if self.policy.as_mut().is_some_and(|allows| !allows(packet)) {
            Err(DropCause::TargetDenied)
        } else {
            Ok(())
        }
    }

    /// To the client. An ICMP error may come from any router on the way (RFC 9484 §7.2.1).
    pub(super) fn judge_down(&self, packet: &Packet<'_>) -> Result<(), DropCause> {
        let may_come = packet.is_icmp_error() || self.is_routed(packet, packet.source);
        if may_come && self.is_assigned(packet.destination) {
            Ok(())
        } else {
            Err(DropCause::NoRoute)
        }
    }

    fn is_assigned(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|it| it.contains(&ip))
    }

    fn is_routed(&self, packet: &Packet<'_>, far: IpAddr) -> bool {
        !packet.is_local()
            && !packet.is_redirect()
            && self.routes.covers(far, (!packet.is_icmp()).then_some(packet.protocol))
    }
}
