//! Where a proxy's flows may go. The lists of the service and of the user are reduced, for one
//! target, to a [`Clearance`], by which whichever node resolves the name judges its addresses.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::public::embedded;
use crate::{Authority, Ending, Grant, Host, Party, Reason, Rules};

/// `allow_targets` and `deny_targets`. Deny wins.
#[derive(Debug, Clone, Default)]
pub struct TargetPolicy {
    /// Absent for a user who may go wherever the service may.
    pub allow: Option<Rules>,
    pub deny: Rules,
}

/// An address passes if every grant in `allowed` covers it, and `denied` does not.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Clearance {
    pub allowed: Vec<Grant>,
    pub denied: Grant,
}

impl Clearance {
    pub fn of<'a>(
        policies: impl IntoIterator<Item = &'a TargetPolicy>,
        target: &Authority,
    ) -> Self {
        Self::on(policies, &target.host, Some(target.port))
    }

    /// With no `port`, what may pass on some port.
    pub fn on<'a>(
        policies: impl IntoIterator<Item = &'a TargetPolicy>,
        host: &Host,
        port: Option<u16>,
    ) -> Self {
        let mut clearance = Self::default();
        for policy in policies {
            clearance
                .allowed
                .extend(policy.allow.iter().map(|rules| rules.grant_on(None, host, port)));
            clearance.denied.join(&policy.deny.grant_on(None, host, port.or(Some(0))));
        }
        clearance
    }

    /// What still holds under `mode = "watch"`: the guard on private addresses, and denied prefixes.
    pub fn lenient(&self) -> Self {
        Self {
            allowed: self
                .allowed
                .iter()
                .map(|grant| Grant { public: true, ..grant.clone() })
                .collect(),
            denied: Grant { prefixes: self.denied.prefixes.clone(), ..Grant::default() },
        }
    }

    /// Fails if the name or the port alone is enough to refuse `target`.
    pub fn judge_name(&self, target: &Authority) -> Result<(), Ending> {
        match self.denied.any || self.allowed.iter().any(Grant::is_empty) {
            true => Err(denial(target)),
            false => Ok(()),
        }
    }

    /// Judges one address of `target`. The error does not give that address away.
    pub fn judge(
        &self,
        target: &Authority,
        ip: IpAddr,
        is_public: impl Fn(IpAddr) -> bool,
    ) -> Result<(), Ending> {
        let is_denied =
            [ip].into_iter().chain(embedded(ip)).any(|ip| self.denied.covers(ip, &is_public));
        if !is_denied && self.allowed.iter().all(|grant| grant.covers(ip, &is_public)) {
            return Ok(());
        } else if self.hides(target) || !is_denied && is_public(ip) {
            return Err(denial(target));
        }
        let why = if is_denied {
            "that `deny_targets` has"
        } else {
            "that is not public; a rule in `allow_targets` can open it"
        };
        Err(Ending::new(Reason::AddressProhibited, Party::Node)
            .because(format_args!("{target} is at an address {why}")))
    }

    /// `failure`, unless that would tell whether a name exists that no rule covers.
    pub fn disguise(&self, target: &Authority, failure: Ending) -> Ending {
        match failure.reason {
            Reason::DnsError | Reason::DnsTimeout if self.hides(target) => denial(target),
            _ => failure,
        }
    }

    /// Whether an address passes if it is public and no denied prefix has it.
    pub fn passes_public(&self) -> bool {
        !self.denied.any
            && !self.denied.public
            && self.allowed.iter().all(|grant| grant.any || grant.public)
    }

    /// Whether a target passes wherever it is, so that its address need not be known.
    pub fn passes_every_address(&self) -> bool {
        let families = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        let is_total =
            |grant: &Grant| grant.any || families.iter().all(|&all| grant.prefixes.contains(all));
        self.denied.is_empty() && self.allowed.iter().all(is_total)
    }

    /// Whether every address that passes `other` is sure to pass this.
    pub fn includes(&self, other: &Self) -> bool {
        let includes = |wide: &Grant, narrow: &Grant| {
            wide.any
                || !narrow.any
                    && (wide.public || !narrow.public)
                    && narrow.prefixes.iter().all(|it| wide.prefixes.contains(it))
        };
        includes(&other.denied, &self.denied)
            && self.allowed.iter().all(|own| other.allowed.iter().any(|it| includes(own, it)))
    }

    fn hides(&self, target: &Authority) -> bool {
        matches!(target.host, Host::Name(_)) && !self.allowed.iter().all(Grant::covers_name)
    }
}

fn denial(target: &Authority) -> Ending {
    Ending::new(Reason::TargetDenied, Party::Node)
        .because(format_args!("the proxy's rules do not allow {target}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AddressRule, Trust, is_public};

    fn policy(allow: &str, deny: &str, trust: Trust) -> TargetPolicy {
        let rules = |text: &str, trust| {
            Rules::new(
                text.split_whitespace().map(|it| AddressRule::parse_denial(it).unwrap().into()),
                trust,
            )
        };
        TargetPolicy {
            allow: (!allow.is_empty()).then(|| rules(allow, trust)),
            deny: rules(deny, Trust::EveryName),
        }
    }

    fn verdict(clearance: &Clearance, target: &Authority, ip: &str) -> &'static str {
        let outcome = clearance
            .judge_name(target)
            .and_then(|()| clearance.judge(target, ip.parse().unwrap(), is_public));
        outcome.map_or_else(|ending| ending.reason.word(), |()| "ok")
    }

    #[test]
    fn a_target_is_judged_by_its_name_and_then_by_its_address() {
        let (denied, prohibited) = ("target_denied", "address_prohibited");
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
            let clearance = Clearance::of([&policy(allow, deny, Trust::NoName)], &target);
            let verdicts =
                [verdict(&clearance, &target, ip), verdict(&clearance.lenient(), &target, ip)];
            assert_eq!(verdicts, [enforced, watched], "{allow} / {deny}: {target} at {ip}");
        }
    }

    #[test]
    fn a_user_only_narrows() {
        let service = policy("public 10.1.0.0/16", "", Trust::NoName);
        let user = policy("*.corp 10.0.0.0/8", "x.corp", Trust::EveryName);
        for (target, ip, passes) in [
            ("a.corp:1", "10.1.0.1", true),
            ("a.corp:1", "10.2.0.1", false),
            ("x.corp:1", "10.1.0.1", false),
            ("a.test:1", "11.0.0.1", false),
        ] {
            let target = target.parse().unwrap();
            assert_eq!(
                verdict(&Clearance::of([&service, &user], &target), &target, ip) == "ok",
                passes,
                "{target} {ip}"
            );
        }
    }
}
