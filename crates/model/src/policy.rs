//! Where a proxy's flows may go. For one target, the lists of the service and of the user are
//! reduced to a [`DialPolicy`]. Whichever node resolves the name checks its addresses against that.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::public_address::embedded_ipv4;
use crate::{AddressMatch, Authority, CloseCode, CloseReason, Host, Party, TargetRules};

/// `allow_targets` and `deny_targets`. Deny wins.
#[derive(Debug, Clone, Default)]
pub struct TargetPolicy {
    /// This is `None` for a user who may go wherever the service may.
    pub allow: Option<TargetRules>,
    pub deny: TargetRules,
}

/// An address passes if every match in `allowed` contains it, and `denied` does not.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DialPolicy {
    pub allowed: Vec<AddressMatch>,
    pub denied: AddressMatch,
}

impl DialPolicy {
    pub fn for_target<'a>(
        policies: impl IntoIterator<Item = &'a TargetPolicy>,
        target: &Authority,
    ) -> Self {
        Self::for_host(policies, &target.host, Some(target.port))
    }

    /// With no `port`, the policy passes what is allowed on at least one port.
    pub fn for_host<'a>(
        policies: impl IntoIterator<Item = &'a TargetPolicy>,
        host: &Host,
        port: Option<u16>,
    ) -> Self {
        let mut dial_policy = Self::default();
        for policy in policies {
            dial_policy
                .allowed
                .extend(policy.allow.iter().map(|rules| rules.lookup_host(None, host, port)));
            dial_policy.denied.merge(&policy.deny.lookup_host(None, host, port.or(Some(0))));
        }
        dial_policy
    }

    /// Returns what is still enforced with `mode = "watch"`: the guard on private addresses, and
    /// denied prefixes.
    pub fn for_watch_mode(&self) -> Self {
        Self {
            allowed: self
                .allowed
                .iter()
                .map(|allowed| AddressMatch { public: true, ..allowed.clone() })
                .collect(),
            denied: AddressMatch {
                prefixes: self.denied.prefixes.clone(),
                ..AddressMatch::default()
            },
        }
    }

    /// Fails if the name or the port alone is enough to refuse `target`.
    pub fn check_name(&self, target: &Authority) -> Result<(), CloseReason> {
        match self.denied.any || self.allowed.iter().any(AddressMatch::is_empty) {
            true => Err(target_denied(target)),
            false => Ok(()),
        }
    }

    /// Checks one address of `target`. The error does not reveal that address.
    pub fn check_address(
        &self,
        target: &Authority,
        ip: IpAddr,
        is_public: impl Fn(IpAddr) -> bool,
    ) -> Result<(), CloseReason> {
        let is_denied = [ip]
            .into_iter()
            .chain(embedded_ipv4(ip))
            .any(|ip| self.denied.contains(ip, &is_public));
        if !is_denied && self.allowed.iter().all(|allowed| allowed.contains(ip, &is_public)) {
            return Ok(());
        } else if self.hides_name(target) || !is_denied && is_public(ip) {
            return Err(target_denied(target));
        }
        let why = if is_denied {
            "that `deny_targets` has"
        } else {
            "that is not public; a rule in `allow_targets` can open it"
        };
        Err(CloseCode::AddressProhibited
            .by(Party::Node)
            .with_detail(format_args!("{target} is at an address {why}")))
    }

    /// Returns `failure`, unless that would reveal whether a name exists that no rule covers.
    pub fn mask_dns_error(&self, target: &Authority, failure: CloseReason) -> CloseReason {
        match failure.code {
            CloseCode::DnsError | CloseCode::DnsTimeout if self.hides_name(target) => {
                target_denied(target)
            }
            _ => failure,
        }
    }

    /// Whether an address passes if it is public and no denied prefix has it.
    pub fn allows_public(&self) -> bool {
        !self.denied.any
            && !self.denied.public
            && self.allowed.iter().all(|allowed| allowed.any || allowed.public)
    }

    /// Whether a target passes wherever it is, so that its address need not be known.
    pub fn allows_any_address(&self) -> bool {
        let families = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        let is_total = |allowed: &AddressMatch| {
            allowed.any || families.iter().all(|&all| allowed.prefixes.contains(all))
        };
        self.denied.is_empty() && self.allowed.iter().all(is_total)
    }

    /// Whether every address that passes `other` is sure to pass this.
    pub fn includes(&self, other: &Self) -> bool {
        let includes = |wide: &AddressMatch, narrow: &AddressMatch| {
            wide.any
                || !narrow.any
                    && (wide.public || !narrow.public)
                    && narrow.prefixes.iter().all(|prefix| wide.prefixes.contains(prefix))
        };
        includes(&other.denied, &self.denied)
            && self
                .allowed
                .iter()
                .all(|own| other.allowed.iter().any(|theirs| includes(own, theirs)))
    }

    fn hides_name(&self, target: &Authority) -> bool {
        matches!(target.host, Host::Name(_)) && !self.allowed.iter().all(AddressMatch::matches_name)
    }
}

fn target_denied(target: &Authority) -> CloseReason {
    CloseCode::TargetDenied
        .by(Party::Node)
        .with_detail(format_args!("the proxy's rules do not allow {target}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AddressRule, NameTrust, is_public};

    fn policy(allow: &str, deny: &str, trust: NameTrust) -> TargetPolicy {
        let rules = |text: &str, trust| {
            TargetRules::new(
                text.split_whitespace().map(|rule| AddressRule::parse_deny(rule).unwrap().into()),
                trust,
            )
        };
        TargetPolicy {
            allow: (!allow.is_empty()).then(|| rules(allow, trust)),
            deny: rules(deny, NameTrust::EveryName),
        }
    }

    fn outcome_of(dial_policy: &DialPolicy, target: &Authority, ip: &str) -> &'static str {
        let outcome = dial_policy
            .check_name(target)
            .and_then(|()| dial_policy.check_address(target, ip.parse().unwrap(), is_public));
        outcome.map_or_else(|reason| reason.code.word(), |()| "ok")
    }

    #[test]
    fn a_target_is_checked_by_its_name_and_then_by_its_address() {
        let denied = "target_denied";
        let prohibited = "address_prohibited";
        for (allow, deny, target, ip, enforced, watched) in [
            ("public", "", "a.test:443", "11.0.0.1", "ok", "ok"),
            ("public", "", "a.test:443", "169.254.169.254", prohibited, prohibited),
            ("public", "", "a.test:443", "64:ff9b::a00:1", prohibited, prohibited),
            ("public", "*:25", "a.test:25", "11.0.0.1", denied, "ok"),
            ("public", "*.test", "a.test:1", "11.0.0.1", denied, "ok"),
            ("public", "11.0.0.0/8", "a.test:1", "11.0.0.1", prohibited, prohibited),
            ("public", "11.0.0.0/8", "a.test:1", "64:ff9b::b00:1", prohibited, prohibited),
            ("a.test:443", "", "a.test:443", "10.0.0.1", prohibited, prohibited),
            ("a.test:443", "", "a.test:80", "11.0.0.1", denied, "ok"),
            ("a.test:443", "", "b.test:443", "10.0.0.1", denied, prohibited),
            ("10.1.0.0/16", "", "b.test:1", "10.1.0.1", "ok", "ok"),
            ("10.1.0.0/16", "", "b.test:1", "10.2.0.1", denied, prohibited),
            ("10.1.0.0/16", "", "11.0.0.1:1", "11.0.0.1", denied, "ok"),
        ] {
            let target = target.parse().unwrap();
            let dial_policy =
                DialPolicy::for_target([&policy(allow, deny, NameTrust::NoName)], &target);
            let outcomes = [
                outcome_of(&dial_policy, &target, ip),
                outcome_of(&dial_policy.for_watch_mode(), &target, ip),
            ];
            assert_eq!(outcomes, [enforced, watched], "{allow} / {deny}: {target} at {ip}");
        }
    }

    #[test]
    fn a_user_only_narrows() {
        let service = policy("public 10.1.0.0/16", "", NameTrust::NoName);
        let user = policy("*.corp 10.0.0.0/8", "x.corp", NameTrust::EveryName);
        for (target, ip, passes) in [
            ("a.corp:1", "10.1.0.1", true),
            ("a.corp:1", "10.2.0.1", false),
            ("x.corp:1", "10.1.0.1", false),
            ("a.test:1", "11.0.0.1", false),
        ] {
            let target = target.parse().unwrap();
            assert_eq!(
                outcome_of(&DialPolicy::for_target([&service, &user], &target), &target, ip)
                    == "ok",
                passes,
                "{target} {ip}"
            );
        }
    }
}
