//! Which packets a tunnel carries. The client and the gateway both check both directions, by the
//! same rules.

use std::net::IpAddr;

use farspan_model::{DropCause, IpRoutes};
use ipnet::IpNet;

use super::ip::IpPacket;

/// A proxy's further check on a client's packet that is within the routes.
pub type PacketPolicy = Box<dyn FnMut(&IpPacket<'_>) -> bool + Send>;

/// The default filter passes nothing.
#[derive(Default)]
pub struct PacketFilter {
    /// The addresses that are assigned to the client.
    pub addresses: Vec<IpNet>,
    pub routes: IpRoutes,
    pub policy: Option<PacketPolicy>,
}

impl PacketFilter {
    pub fn check(&mut self, packet: &IpPacket<'_>, is_from_client: bool) -> Result<(), DropCause> {
        if is_from_client { self.check_from_client(packet) } else { self.check_to_client(packet) }
    }

    fn check_from_client(&mut self, packet: &IpPacket<'_>) -> Result<(), DropCause> {
        // An ICMP error about another client's packet would disturb that client's flow.
        let quotes_another = packet.quoted_destination().is_some_and(|ip| !self.is_assigned(ip));
        if !self.is_assigned(packet.source) || quotes_another {
            Err(DropCause::Spoofed)
        } else if !self.is_routed(packet, packet.destination) {
            Err(DropCause::NoRoute)
        } else if self.policy.as_mut().is_some_and(|allows| !allows(packet)) {
            Err(DropCause::TargetDenied)
        } else {
            Ok(())
        }
    }

    fn check_to_client(&self, packet: &IpPacket<'_>) -> Result<(), DropCause> {
        // An ICMP error may come from any router on the path (RFC 9484 §7.2.1).
        let has_valid_source = packet.is_icmp_error() || self.is_routed(packet, packet.source);
        let passes = has_valid_source && self.is_assigned(packet.destination);
        if passes { Ok(()) } else { Err(DropCause::NoRoute) }
    }

    fn is_assigned(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|prefix| prefix.contains(&ip))
    }

    fn is_routed(&self, packet: &IpPacket<'_>, remote: IpAddr) -> bool {
        !packet.is_local()
            && !packet.is_redirect()
            && self.routes.contains(remote, (!packet.is_icmp()).then_some(packet.protocol))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::ip::icmp::IcmpError;
    use crate::proto::ip::tests::packet_between;
    use crate::proto::ip::{TCP, UDP};

    const CLIENT: &str = "100.96.0.2";

    /// Routes UDP to 10.0.0.0/8, but for port 25.
    fn filter() -> PacketFilter {
        PacketFilter {
            addresses: vec![CLIENT.parse::<IpAddr>().unwrap().into()],
            routes: IpRoutes::from_prefixes(["10.0.0.0/8".parse().unwrap()], UDP),
            policy: Some(Box::new(|packet| packet.destination_port() != Some(25))),
        }
    }

    #[test]
    fn a_client_sends_only_from_its_address_and_within_its_routes() {
        for (source, destination, protocol, port, verdict) in [
            (CLIENT, "10.0.0.1", UDP, 53, Ok(())),
            ("100.96.0.3", "10.0.0.1", UDP, 53, Err(DropCause::Spoofed)),
            (CLIENT, "192.0.2.1", UDP, 53, Err(DropCause::NoRoute)),
            (CLIENT, "10.0.0.1", TCP, 53, Err(DropCause::NoRoute)),
            (CLIENT, "10.0.0.1", UDP, 25, Err(DropCause::TargetDenied)),
        ] {
            let bytes = packet_between(source, destination, protocol, &[0, 1, 0, port, 0, 8, 0, 0]);
            assert_eq!(filter().check_from_client(&IpPacket::parse(&bytes).unwrap()), verdict);
        }
    }

    #[test]
    fn only_an_icmp_error_reaches_a_client_from_outside_its_routes() {
        let check = |bytes: &[u8]| filter().check_to_client(&IpPacket::parse(bytes).unwrap());
        let from = |source| packet_between(source, CLIENT, UDP, &[0; 8]);
        assert_eq!(check(&from("10.0.0.1")), Ok(()));
        assert_eq!(check(&from("192.0.2.1")), Err(DropCause::NoRoute));
        let sent = packet_between(CLIENT, "192.0.2.1", UDP, &[0; 8]);
        let error = IpPacket::parse(&sent).unwrap().icmp_error(IcmpError::NoRoute).unwrap();
        assert_eq!(check(&error), Ok(()));
    }
}
