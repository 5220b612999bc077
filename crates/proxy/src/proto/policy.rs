//! Which targets a client may reach. One policy decides for a new request, for an open flow after
//! a reload, and for each destination of an IP tunnel's packets.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use farspan_model::{
    Authority, CloseCode, CloseReason, DialPolicy, Host, Party, Protocol, TargetPolicy,
};
use farspan_vpn::VpnConfig;

/// What the checks need to know about the machine that the proxy runs on.
pub trait LocalNetwork: Sync {
    /// Whether `ip` is public, and not one of this machine's.
    fn is_public(&self, ip: IpAddr) -> bool;
    fn is_broadcast(&self, ip: IpAddr) -> bool;
    /// Whether dialling `address` would reach one of this node's own listeners.
    fn is_listener(&self, protocol: Protocol, address: SocketAddr) -> bool;
    fn listens_on_all(&self, ports: &RangeInclusive<u16>) -> bool;
}

/// The rules that apply to one client: the service's, narrowed by its user's.
#[derive(Clone, Copy)]
pub struct ClientPolicy<'a> {
    pub service: &'a TargetPolicy,
    pub user: Option<&'a TargetPolicy>,
    pub is_watch_mode: bool,
    pub network: &'a dyn LocalNetwork,
}

/// Those rules, reduced to what they say about one target.
pub struct TargetCheck<'a> {
    policy: ClientPolicy<'a>,
    target: &'a Authority,
    /// The rules in force, which `mode = "watch"` relaxes.
    pub enforced: DialPolicy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    /// The packet passes only because of `mode = "watch"`.
    WouldRefuse,
    Refuse,
}

/// Where a packet of an IP tunnel goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Destination {
    pub ip: IpAddr,
    /// `None` passes if any port would. That is for packets which only follow earlier ones.
    pub port: Option<u16>,
}

impl<'a> ClientPolicy<'a> {
    pub fn for_target(self, target: &'a Authority) -> TargetCheck<'a> {
        TargetCheck {
            policy: self,
            target,
            enforced: self.enforced(&target.host, Some(target.port)),
        }
    }

    pub fn enforced(self, host: &Host, port: Option<u16>) -> DialPolicy {
        let configured = self.configured(host, port);
        if self.is_watch_mode { configured.for_watch_mode() } else { configured }
    }

    /// Checks a packet as if it were a CONNECT to `host`, which has resolved to the destination.
    pub fn check_packet(self, host: Host, destination: Destination, vpn: &VpnConfig) -> Verdict {
        let Destination { ip, port } = destination;
        // A broadcast would reach this machine's sockets, whatever the rules say of its address.
        if self.network.is_broadcast(ip) {
            return Verdict::Refuse;
        }
        let mut configured = self.configured(&host, port);
        if let Some(index) = vpn.pool().index_of(ip) {
            if !vpn.client_to_client || index >= vpn.pool().capacity() {
                return Verdict::Refuse;
            }
            // The service's `allow_targets`, which comes first, does not apply to other clients.
            configured.allowed.remove(0);
        }
        let target = Authority { host, port: port.unwrap_or(0) };
        if self.check_ip(&configured, &target, ip).is_ok() {
            Verdict::Allow
        } else if self.is_watch_mode
            && self.check_ip(&configured.for_watch_mode(), &target, ip).is_ok()
        {
            Verdict::WouldRefuse
        } else {
            Verdict::Refuse
        }
    }

    fn configured(self, host: &Host, port: Option<u16>) -> DialPolicy {
        DialPolicy::for_host([self.service].into_iter().chain(self.user), host, port)
    }

    fn check_ip(
        self,
        rules: &DialPolicy,
        target: &Authority,
        ip: IpAddr,
    ) -> Result<(), CloseReason> {
        rules.check_address(target, ip, |ip| self.network.is_public(ip))
    }
}

impl TargetCheck<'_> {
    /// Checks all that is known before a lookup: the name and port, or a literal address.
    pub fn check_request(&self) -> Result<(), CloseReason> {
        self.check_known(&self.enforced, None)
    }

    /// Checks one address that the target has resolved to.
    pub fn check_address(&self, ip: IpAddr) -> Result<(), CloseReason> {
        self.policy.check_ip(&self.enforced, self.target, ip)
    }

    /// Refuses this node's own listeners, which may trust what comes from their own machine, unless
    /// a rule of the service names the port.
    pub fn check_own_port(&self, protocol: Protocol, ip: IpAddr) -> Result<(), CloseReason> {
        let ClientPolicy { service, network, .. } = self.policy;
        let target = self.target;
        let is_allowed = !network.is_listener(protocol, (ip, target.port).into())
            || service.allow.as_ref().is_some_and(|rules| {
                let grant =
                    rules.lookup_by_ports(None, target, |ports| network.listens_on_all(ports));
                grant.contains(ip, |ip| network.is_public(ip))
            });
        is_allowed.then_some(()).ok_or_else(|| {
            CloseCode::AddressProhibited.by(Party::Node).with_detail(format_args!(
                "the proxy's own node listens at {target}; a rule with that port in `allow_targets` can open it"
            ))
        })
    }

    /// Whether only `mode = "watch"` lets the flow pass. An unknown address is taken to be public.
    pub fn would_refuse(&self, dialled: Option<IpAddr>) -> bool {
        self.policy.is_watch_mode && {
            let configured = self.policy.configured(&self.target.host, Some(self.target.port));
            self.check_known(&configured, dialled).is_err()
                || self.is_unresolved(dialled) && !configured.allows_public()
        }
    }

    /// Checks an open flow that the `previous` rules have admitted.
    pub fn recheck(
        &self,
        previous: ClientPolicy<'_>,
        protocol: Protocol,
        dialled: Option<IpAddr>,
    ) -> Result<(), CloseReason> {
        let target = self.target;
        self.check_known(&self.enforced, dialled)?;
        dialled.map_or(Ok(()), |ip| self.check_own_port(protocol, ip))?;
        // Only an exit or a relay knows this name's address, so any withdrawn rule may cover it.
        if self.is_unresolved(dialled)
            && !self.enforced.includes(&previous.for_target(target).enforced)
        {
            return Err(CloseCode::TargetDenied.by(Party::Node).with_detail(format_args!(
                "the rules on the addresses of {target} have narrowed"
            )));
        }
        Ok(())
    }

    /// Whether the target is a name that may resolve to a forbidden address.
    pub fn depends_on_address(&self) -> bool {
        self.is_unresolved(None) && !self.enforced.allows_any_address()
    }

    fn is_unresolved(&self, dialled: Option<IpAddr>) -> bool {
        dialled.is_none() && matches!(self.target.host, Host::Name(_))
    }

    fn check_known(&self, rules: &DialPolicy, dialled: Option<IpAddr>) -> Result<(), CloseReason> {
        rules.check_name(self.target)?;
        match (&self.target.host, dialled) {
            (&Host::Ip(ip), _) | (_, Some(ip)) => self.policy.check_ip(rules, self.target, ip),
            (Host::Name(_), None) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::{AddressRule, NameTrust, TargetRules, is_public};

    use super::*;

    /// A machine in 10.0.0.0/24 that listens on 10.0.0.1:9000.
    struct Network;

    impl LocalNetwork for Network {
        fn is_public(&self, ip: IpAddr) -> bool {
            is_public(ip)
        }

        fn is_broadcast(&self, ip: IpAddr) -> bool {
            ip == IpAddr::from([10, 0, 0, 255])
        }

        fn is_listener(&self, _: Protocol, address: SocketAddr) -> bool {
            address == ([10, 0, 0, 1], 9000).into()
        }

        fn listens_on_all(&self, ports: &RangeInclusive<u16>) -> bool {
            *ports == (9000..=9000)
        }
    }

    fn allowing(text: &str) -> TargetPolicy {
        let rules = text.split(' ').map(|rule| AddressRule::parse_deny(rule).unwrap().into());
        TargetPolicy {
            allow: Some(TargetRules::new(rules, NameTrust::NoName)),
            ..Default::default()
        }
    }

    fn client(service: &TargetPolicy) -> ClientPolicy<'_> {
        ClientPolicy { service, user: None, is_watch_mode: false, network: &Network }
    }

    #[test]
    fn a_listener_of_the_node_is_reached_only_by_a_rule_with_its_port() {
        for (allow, target, passes) in [
            ("10.0.0.0/8", "10.0.0.1:80", true),
            ("10.0.0.0/8", "10.0.0.1:9000", false),
            ("10.0.0.1:9000", "10.0.0.1:9000", true),
        ] {
            let rules = allowing(allow);
            let target = target.parse().unwrap();
            let check = client(&rules).for_target(&target);
            assert_eq!(check.check_own_port(Protocol::Tcp, [10, 0, 0, 1].into()).is_ok(), passes);
        }
    }

    #[test]
    fn watch_mode_marks_a_public_target_and_still_refuses_a_private_one() {
        let rules = allowing("a.test:443");
        let policy = ClientPolicy { is_watch_mode: true, ..client(&rules) };
        for (target, passes, would_refuse) in
            [("a.test:443", true, false), ("b.test:443", true, true), ("10.0.0.2:443", false, true)]
        {
            let target = target.parse().unwrap();
            let check = policy.for_target(&target);
            assert_eq!(
                (check.check_request().is_ok(), check.would_refuse(None)),
                (passes, would_refuse)
            );
        }
    }

    #[test]
    fn narrower_rules_close_a_flow_unless_its_address_is_known_to_pass() {
        let [wide, narrow] = ["public 10.0.0.0/8", "public"].map(allowing);
        let target = "a.test:443".parse().unwrap();
        let survives = |before, after, dialled: Option<[u8; 4]>| {
            let check = client(after).for_target(&target);
            check.recheck(client(before), Protocol::Tcp, dialled.map(IpAddr::from)).is_ok()
        };
        assert!(survives(&wide, &narrow, Some([11, 0, 0, 1])));
        assert!(!survives(&wide, &narrow, Some([10, 0, 0, 2])));
        assert!(!survives(&wide, &narrow, None));
        assert!(survives(&narrow, &wide, None));
    }

    #[test]
    fn a_packet_reaches_no_broadcast_address_and_another_client_only_by_consent() {
        let [service, user] = ["10.0.0.0/8", "10.0.0.0/24"].map(allowing);
        let vpn = |client_to_client| VpnConfig {
            pools: vec!["100.96.0.0/24".parse().unwrap()],
            routes: Vec::new(),
            client_to_client,
            device: String::new(),
            has_offloads: false,
        };
        let open = client(&service);
        for (policy, ip, client_to_client, verdict) in [
            (open, "10.0.0.2", false, Verdict::Allow),
            (open, "10.0.0.255", false, Verdict::Refuse),
            (open, "11.0.0.1", false, Verdict::Refuse),
            (ClientPolicy { is_watch_mode: true, ..open }, "11.0.0.1", false, Verdict::WouldRefuse),
            (open, "100.96.0.2", false, Verdict::Refuse),
            (open, "100.96.0.2", true, Verdict::Allow),
            (open, "100.96.0.255", true, Verdict::Refuse),
            (ClientPolicy { user: Some(&user), ..open }, "100.96.0.2", true, Verdict::Refuse),
        ] {
            let ip = ip.parse().unwrap();
            let destination = Destination { ip, port: Some(443) };
            let actual = policy.check_packet(Host::Ip(ip), destination, &vpn(client_to_client));
            assert_eq!(actual, verdict, "{ip}");
        }
    }
}
