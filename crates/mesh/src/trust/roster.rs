//! The CA's list of members and open invitations, and the rules for redeeming one. It holds hashes
//! of secrets, so reading it admits nobody.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use farspan_model::{NamePattern, NodeName};
use farspan_wire::enrol::{Request, Secret};
use farspan_wire::gossip::Revocation;
use serde::{Deserialize, Serialize};

use super::sha256;

/// How long an expired invitation is remembered, to say so to whoever brings it.
const MEMORY_SECONDS: u64 = 30 * 24 * 3600;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Roster {
    /// By name.
    members: BTreeMap<String, Member>,
    /// By the hash of the secret.
    invitations: BTreeMap<String, Invitation>,
    /// The name that each revoked key had.
    #[serde(default)]
    revoked: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Member {
    public_key: String,
    invitation: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Invitation {
    names: String,
    uses_left: u32,
    /// In seconds since 1970.
    expires: u64,
}

impl Roster {
    pub fn members(&self) -> impl Iterator<Item = NodeName> {
        self.members.keys().filter_map(|name| name.parse().ok())
    }

    pub fn key_of(&self, name: &NodeName) -> Option<[u8; 32]> {
        decode_key(&self.members.get(name.as_str())?.public_key)
    }

    pub fn revoked(&self) -> impl Iterator<Item = Revocation> {
        self.revoked.iter().filter_map(|(key, name)| {
            Some(Revocation { name: name.parse().ok()?, key: decode_key(key)? })
        })
    }

    /// Returns whether `name` is or was a member.
    pub fn revoke(&mut self, name: &NodeName) -> bool {
        self.revoked.extend(
            self.members.remove(name.as_str()).map(|member| (member.public_key, name.to_string())),
        );
        self.revoked.values().any(|revoked| revoked == name.as_str())
    }

    pub fn invite(
        &mut self,
        now: u64,
        secret: &Secret,
        names: &NamePattern,
        uses: u32,
        expires: u64,
    ) {
        self.invitations.retain(|_, old| now < old.expires.saturating_add(MEMORY_SECONDS));
        self.invitations.insert(
            hash(secret),
            Invitation { names: names.to_string(), uses_left: uses, expires },
        );
    }

    /// Admits the joiner, or says why not in words for its operator.
    pub fn redeem(&mut self, now: u64, request: &Request) -> Result<(), String> {
        let Request { secret, name, public_key } = request;
        let member =
            Member { public_key: BASE64_STANDARD.encode(public_key), invitation: hash(secret) };
        let invitation =
            self.invitations.get_mut(&member.invitation).ok_or("the token is not known")?;
        let existing = self.members.get(name.as_str());
        let names = invitation.names.parse::<NamePattern>().map_err(|error| error.to_string())?;
        if now >= invitation.expires {
            Err("the token has expired".into())
        } else if self.revoked.contains_key(&member.public_key) {
            Err("this node's key has been revoked; join from an empty `state_dir`".into())
        } else if self
            .members
            .iter()
            .any(|(other, it)| it.public_key == member.public_key && other != name.as_str())
        {
            // Revoking one of two names would shut both out.
            Err("another node has this key; join from an empty `state_dir`".into())
        } else if existing == Some(&member) {
            // The same joiner again, whose reply was lost.
            Ok(())
        } else if invitation.uses_left == 0 {
            Err("the token has already been used".into())
        } else if !names.covers(name) {
            Err(format!("the token is for {names}, not for {name}"))
        } else if existing.is_some() && matches!(names, NamePattern::Prefix(_)) {
            Err(format!(
                "the name {name} is taken, and only a token for exactly that name replaces a node"
            ))
        } else {
            invitation.uses_left -= 1;
            if existing.is_some_and(|replaced| replaced.public_key != member.public_key) {
                self.revoke(name);
            }
            self.members.insert(name.to_string(), member);
            Ok(())
        }
    }
}

fn decode_key(key: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(key).ok()?.try_into().ok()
}

fn hash(secret: &Secret) -> String {
    BASE64_STANDARD.encode(sha256(&secret.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn invite(roster: &mut Roster, secret: u8, names: &str, uses: u32) {
        roster.invite(0, &Secret([secret; 16]), &names.parse().unwrap(), uses, 100);
    }

    fn redeem(roster: &mut Roster, now: u64, secret: u8, name: &str, key: u8) -> String {
        let request = Request {
            secret: Secret([secret; 16]),
            name: name.parse().unwrap(),
            public_key: [key; 32],
        };
        roster.redeem(now, &request).err().unwrap_or("admitted".into())
    }

    #[test]
    fn a_token_admits_one_key_until_it_expires() {
        let roster = &mut Roster::default();
        invite(roster, 1, "home", 1);
        assert!(redeem(roster, 0, 2, "home", 1).contains("not known"));
        assert!(redeem(roster, 0, 1, "away", 1).contains("is for home"));
        assert!(redeem(roster, 100, 1, "home", 1).contains("expired"));
        assert_eq!(redeem(roster, 99, 1, "home", 1), "admitted");
        assert_eq!(redeem(roster, 99, 1, "home", 1), "admitted");
        assert!(redeem(roster, 99, 1, "home", 2).contains("already been used"));
    }

    #[test]
    fn only_an_exact_token_replaces_a_member() {
        let roster = &mut Roster::default();
        invite(roster, 1, "edge-*", 2);
        assert_eq!(redeem(roster, 0, 1, "edge-1", 1), "admitted");
        assert!(redeem(roster, 0, 1, "edge-1", 2).contains("is taken"));
        assert!(redeem(roster, 0, 1, "edge-2", 1).contains("another node has this key"));
        assert_eq!(redeem(roster, 0, 1, "edge-2", 2), "admitted");
        assert!(redeem(roster, 0, 1, "edge-3", 3).contains("already been used"));
        invite(roster, 2, "edge-1", 1);
        assert_eq!(redeem(roster, 0, 2, "edge-1", 4), "admitted");
        assert!(redeem(roster, 0, 1, "edge-1", 1).contains("revoked"));
    }
}
