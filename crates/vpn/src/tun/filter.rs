//! Which packets a tunnel carries. Both of its ends judge both directions, by the same rules.

use std::net::IpAddr;

use farspan_model::{DropCause, IpRoutes};
use ipnet::IpNet;

use crate::proto::ip::IpPacket;

/// What a proxy adds: whether its client may send a packet that is within the routes.
pub type PacketPolicy = Box<dyn FnMut(&IpPacket<'_>) -> bool + Send>;

/// An empty one passes nothing.
#[derive(Default)]
pub struct PacketFilter {
    /// The client's.
    pub addresses: Vec<IpNet>,
    pub routes: IpRoutes,
    pub policy: Option<PacketPolicy>,
}

impl PacketFilter {
    /// From the client.
    pub(super) fn check_from_client(&mut self, packet: &IpPacket<'_>) -> Result<(), DropCause> {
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
    pub(super) fn check_to_client(&self, packet: &IpPacket<'_>) -> Result<(), DropCause> {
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

    fn is_routed(&self, packet: &IpPacket<'_>, far: IpAddr) -> bool {
        !packet.is_local()
            && !packet.is_redirect()
            && self.routes.contains(far, (!packet.is_icmp()).then_some(packet.protocol))
    }
}
