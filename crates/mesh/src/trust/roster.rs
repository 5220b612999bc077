//! The CA's list of members and open invitations, and the rules for redeeming one. It holds hashes
//! of secrets, so reading it admits nobody.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use farspan_model::{NamePattern, NodeName, ParseError};
use serde::{Deserialize, Serialize};

use super::sha256;
use crate::proto::enrol::{JoinRequest, JoinSecret};
use crate::proto::gossip::Revocation;

/// How long an expired invitation is remembered, so that its holder is told that it has expired.
const RETENTION_SECONDS: u64 = 30 * 24 * 3600;
/// The bytes of a secret's hash that make an invitation's ID.
const ID_LENGTH: usize = 6;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Roster {
    /// The members by name.
    members: BTreeMap<String, RosterEntry>,
    /// The invitations by the hash of their secret.
    invitations: BTreeMap<String, Invitation>,
    /// The name that each revoked key had.
    #[serde(default)]
    revoked: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct RosterEntry {
    public_key: String,
    invitation: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Invitation {
    names: String,
    uses_left: u32,
    /// The expiry in seconds since 1970.
    expires: u64,
    #[serde(default)]
    is_cancelled: bool,
    /// The revoked names that the token may take, because it was made after their revocation.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    readmits: BTreeSet<String>,
}

/// An invitation that a node can still redeem.
#[derive(Debug, PartialEq)]
pub struct OpenInvitation {
    pub id: String,
    pub names: String,
    pub uses_left: u32,
    /// The expiry in seconds since 1970.
    pub expires: u64,
    /// The members that have joined by it.
    pub joined: Vec<String>,
}

/// Why a token does not admit a node. The text is for the joining node's operator.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum JoinRefusal {
    #[error("the token is not known")]
    UnknownToken,
    #[error(transparent)]
    BadPattern(#[from] ParseError),
    #[error("the token has been cancelled")]
    Cancelled,
    #[error("the token has expired")]
    Expired,
    #[error("this node's key has been revoked; join from an empty `state_dir`")]
    KeyRevoked,
    #[error("another node has this key; join from an empty `state_dir`")]
    KeyTaken,
    #[error("the token has already been used")]
    UsedUp,
    #[error("the token is for {names}, not for {name}")]
    WrongName { names: NamePattern, name: NodeName },
    #[error("the name {0} is taken, and only a token for exactly that name replaces a node")]
    NameTaken(NodeName),
    #[error("{0} has been revoked since the token was made")]
    NameRevoked(NodeName),
}

/// The public name of an invitation, from which its secret cannot be derived.
pub fn invitation_id(secret: &JoinSecret) -> String {
    id_of(&hash(secret))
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

    /// Returns the open invitations in the order of their expiry.
    pub fn open_invitations(&self, now: u64) -> Vec<OpenInvitation> {
        let joined = |hash: &String| {
            let members = self.members.iter().filter(|(_, member)| member.invitation == *hash);
            members.map(|(name, _)| name.clone()).collect()
        };
        let mut open: Vec<_> = self
            .invitations
            .iter()
            .filter(|(_, invitation)| invitation.uses_left > 0 && now < invitation.expires)
            .map(|(hash, invitation)| OpenInvitation {
                id: id_of(hash),
                names: invitation.names.clone(),
                uses_left: invitation.uses_left,
                expires: invitation.expires,
                joined: joined(hash),
            })
            .collect();
        open.sort_by_key(|invitation| invitation.expires);
        open
    }

    /// Returns whether an invitation has that ID.
    pub fn cancel(&mut self, id: &str) -> bool {
        let found = self.invitations.iter_mut().find(|(hash, _)| id_of(hash) == id);
        found.map(|(_, invitation)| invitation.cancel()).is_some()
    }

    /// Revokes the member's key, and keeps any token that it holds from readmitting its name.
    /// Returns whether `name` is or was a member.
    pub fn revoke(&mut self, name: &NodeName) -> bool {
        if let Some(member) = self.members.remove(name.as_str()) {
            self.revoke_key(name, member, None);
        }
        self.is_revoked(name)
    }

    pub fn invite(
        &mut self,
        now: u64,
        secret: &JoinSecret,
        names: &NamePattern,
        uses: u32,
        expires: u64,
    ) {
        self.invitations.retain(|_, old| now < old.expires.saturating_add(RETENTION_SECONDS));
        let revoked = self.revoked().map(|revocation| revocation.name);
        let readmits =
            revoked.filter(|name| names.matches(name)).map(|name| name.to_string()).collect();
        let names = names.to_string();
        let invitation =
            Invitation { names, uses_left: uses, expires, is_cancelled: false, readmits };
        self.invitations.insert(hash(secret), invitation);
    }

    /// Admits the joining node, if its token allows that.
    pub fn redeem(&mut self, now: u64, request: &JoinRequest) -> Result<(), JoinRefusal> {
        let JoinRequest { secret, name, public_key } = request;
        let member = RosterEntry {
            public_key: BASE64_STANDARD.encode(public_key),
            invitation: hash(secret),
        };
        let was_revoked = self.is_revoked(name);
        let invitation =
            self.invitations.get_mut(&member.invitation).ok_or(JoinRefusal::UnknownToken)?;
        let existing = self.members.get(name.as_str());
        let names: NamePattern = invitation.names.parse()?;
        let is_wildcard = matches!(names, NamePattern::Prefix(_));
        let replaces = existing.is_some_and(|entry| entry.public_key != member.public_key);
        let mut others = self.members.iter().filter(|(other, _)| *other != name.as_str());
        if invitation.is_cancelled {
            Err(JoinRefusal::Cancelled)
        } else if now >= invitation.expires {
            Err(JoinRefusal::Expired)
        } else if self.revoked.contains_key(&member.public_key) {
            Err(JoinRefusal::KeyRevoked)
        } else if others.any(|(_, entry)| entry.public_key == member.public_key) {
            // Revoking one of two names with the same key would lock both out.
            Err(JoinRefusal::KeyTaken)
        } else if existing == Some(&member) {
            // This is a retry by the same node, whose reply was lost.
            Ok(())
        } else if invitation.uses_left == 0 {
            Err(JoinRefusal::UsedUp)
        } else if !names.matches(name) {
            Err(JoinRefusal::WrongName { names, name: name.clone() })
        } else if is_wildcard && replaces {
            Err(JoinRefusal::NameTaken(name.clone()))
        } else if was_revoked && !invitation.readmits.contains(name.as_str()) {
            Err(JoinRefusal::NameRevoked(name.clone()))
        } else {
            invitation.uses_left -= 1;
            if existing.is_none() || replaces {
                let used = member.invitation.clone();
                if let Some(replaced) = self.members.insert(name.to_string(), member) {
                    self.revoke_key(name, replaced, Some(&used));
                }
            }
            Ok(())
        }
    }

    /// Whether `name` was revoked, and has not joined again.
    fn is_revoked(&self, name: &NodeName) -> bool {
        !self.members.contains_key(name.as_str())
            && self.revoked.values().any(|revoked| revoked == name.as_str())
    }

    /// Revokes the key that `name` had as `member`. The invitation `keep` stays open.
    fn revoke_key(&mut self, name: &NodeName, member: RosterEntry, keep: Option<&str>) {
        self.revoked.insert(member.public_key, name.to_string());
        for (hash, invitation) in &mut self.invitations {
            invitation.readmits.remove(name.as_str());
            let is_its_own = *hash == member.invitation && invitation.names == name.as_str();
            if is_its_own && invitation.uses_left > 0 && keep != Some(hash) {
                invitation.cancel();
            }
        }
    }
}

impl Invitation {
    fn cancel(&mut self) {
        self.is_cancelled = true;
        self.uses_left = 0;
    }
}

fn id_of(hash: &str) -> String {
    let bytes = BASE64_STANDARD.decode(hash).unwrap_or_default();
    bytes.iter().take(ID_LENGTH).map(|byte| format!("{byte:02x}")).collect()
}

fn decode_key(key: &str) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(key).ok()?.try_into().ok()
}

fn hash(secret: &JoinSecret) -> String {
    BASE64_STANDARD.encode(sha256(&secret.0))
}

#[cfg(test)]
mod tests {
    use super::JoinRefusal::*;
    use super::*;

    fn invite(roster: &mut Roster, secret: u8, names: &str, uses: u32) {
        roster.invite(0, &JoinSecret([secret; 16]), &names.parse().unwrap(), uses, 100);
    }

    fn redeem(
        roster: &mut Roster,
        now: u64,
        secret: u8,
        name: &str,
        key: u8,
    ) -> Option<JoinRefusal> {
        let request = JoinRequest {
            secret: JoinSecret([secret; 16]),
            name: name.parse().unwrap(),
            public_key: [key; 32],
        };
        roster.redeem(now, &request).err()
    }

    #[test]
    fn a_token_admits_one_key_until_it_expires() {
        let roster = &mut Roster::default();
        invite(roster, 1, "home", 1);
        assert!(matches!(redeem(roster, 0, 2, "home", 1), Some(UnknownToken)));
        assert!(matches!(redeem(roster, 0, 1, "away", 1), Some(WrongName { .. })));
        assert!(matches!(redeem(roster, 100, 1, "home", 1), Some(Expired)));
        assert_eq!(redeem(roster, 99, 1, "home", 1), None);
        assert_eq!(redeem(roster, 99, 1, "home", 1), None);
        assert!(matches!(redeem(roster, 99, 1, "home", 2), Some(UsedUp)));
    }

    #[test]
    fn no_token_from_before_a_revocation_brings_the_name_back() {
        let roster = &mut Roster::default();
        invite(roster, 1, "home", 1);
        invite(roster, 2, "home", 1);
        assert_eq!(redeem(roster, 0, 1, "home", 1), None);
        assert!(roster.revoke(&"home".parse().unwrap()));
        assert!(matches!(redeem(roster, 0, 2, "home", 2), Some(NameRevoked(_))));
        invite(roster, 3, "home", 1);
        assert_eq!(redeem(roster, 0, 3, "home", 2), None);
    }

    #[test]
    fn only_an_exact_token_replaces_a_member() {
        let roster = &mut Roster::default();
        invite(roster, 1, "edge-*", 2);
        assert_eq!(redeem(roster, 0, 1, "edge-1", 1), None);
        assert!(matches!(redeem(roster, 0, 1, "edge-1", 2), Some(NameTaken(_))));
        assert!(matches!(redeem(roster, 0, 1, "edge-2", 1), Some(KeyTaken)));
        assert_eq!(redeem(roster, 0, 1, "edge-2", 2), None);
        assert!(matches!(redeem(roster, 0, 1, "edge-3", 3), Some(UsedUp)));
        invite(roster, 2, "edge-1", 1);
        assert_eq!(redeem(roster, 0, 2, "edge-1", 4), None);
        assert!(matches!(redeem(roster, 0, 1, "edge-1", 1), Some(KeyRevoked)));
    }

    #[test]
    fn a_revoked_name_returns_only_by_a_token_that_was_made_afterwards() {
        let roster = &mut Roster::default();
        let name = "edge-1".parse().unwrap();
        invite(roster, 1, "edge-*", 9);
        invite(roster, 2, "*", 9);
        assert_eq!(redeem(roster, 0, 1, "edge-1", 1), None);
        assert!(roster.revoke(&name));
        invite(roster, 3, "edge-*", 9);
        assert!(roster.revoke(&name));
        for secret in [1, 2] {
            assert!(matches!(redeem(roster, 0, secret, "edge-1", 2), Some(NameRevoked(_))));
        }
        assert_eq!(redeem(roster, 0, 3, "edge-1", 2), None);
        assert!(roster.revoke(&name));
        assert!(matches!(redeem(roster, 0, 3, "edge-1", 3), Some(NameRevoked(_))));
    }

    #[test]
    fn a_revoked_or_replaced_node_cannot_use_the_rest_of_its_exact_token() {
        let roster = &mut Roster::default();
        invite(roster, 1, "home", 9);
        assert_eq!(redeem(roster, 0, 1, "home", 1), None);
        assert_eq!(redeem(roster, 0, 1, "home", 2), None);
        invite(roster, 2, "home", 9);
        assert_eq!(redeem(roster, 0, 2, "home", 3), None);
        assert!(matches!(redeem(roster, 0, 1, "home", 4), Some(Cancelled)));
        assert!(roster.revoke(&"home".parse().unwrap()));
        invite(roster, 3, "home", 1);
        assert!(matches!(redeem(roster, 0, 2, "home", 4), Some(Cancelled)));
        assert_eq!(redeem(roster, 0, 3, "home", 4), None);
    }

    #[test]
    fn a_roster_with_only_the_required_fields_keeps_its_revoked_names_out() {
        let text = format!(
            r#"{{"version": 1, "members": {{}}, "revoked": {{"{}": "edge-1"}},
                "invitations": {{"{}": {{"names": "edge-*", "uses_left": 5, "expires": 100}}}}}}"#,
            BASE64_STANDARD.encode([1; 32]),
            hash(&JoinSecret([1; 16]))
        );
        let roster = &mut farspan_state::from_json(text.as_bytes(), "roster".as_ref()).unwrap();
        assert!(matches!(redeem(roster, 0, 1, "edge-1", 2), Some(NameRevoked(_))));
        assert_eq!(redeem(roster, 0, 1, "edge-2", 2), None);
        assert_eq!(roster.open_invitations(99)[0].joined, ["edge-2"]);
        assert_eq!(roster.open_invitations(100), []);
    }
}
