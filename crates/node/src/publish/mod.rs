//! Publishing: a port or host name on one node leads to a service on another, which may be behind
//! NAT.
//!
//! The node with the service is the claimant. Its [`Publisher`] keeps one flow open for each claim.
//! The [`ClaimServer`] on the other node listens for as long as that flow lasts. `allocation`
//! grants or refuses each claim, by the rules in [`Offers`]. A granted port or name stays in
//! [`Reservations`] until the claimant releases it.

mod allocation;
mod external_names;
mod offers;
mod publisher;
mod reservations;
mod server;

pub use allocation::GrantedClaim;
pub use external_names::ExternalNames;
use farspan_mesh::proto::requests::ClaimRequest;
use farspan_model::{NodeName, printable};
pub use offers::Offers;
pub use publisher::Publisher;
pub use reservations::Reservations;
use serde::{Deserialize, Serialize};
pub use server::{ClaimDecisions, ClaimServer};

/// The most claims that one node may have on another, whether they are held or not.
const MAX_CLAIMS: usize = 1024;
/// The byte that a claimant writes on the flow of a claim to give up its reservation.
const RELEASE: u8 = b'-';

/// One claim, as either side reports it. Its JSON form is public.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClaimStatus {
    /// The node at the other end.
    pub node: String,
    /// The name of the `[[publish]]`.
    pub service: String,
    /// The claimed ports or host name.
    pub ports: String,
    pub backup: bool,
    pub state: ClaimState,
    /// The address that clients connect to while the claim is held.
    pub address: Option<String>,
    /// Why the claim is not held, or why clients cannot use a claim that is.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimState {
    /// The other node has not answered.
    Waiting,
    Held,
    /// The claim stays queued, and is granted as soon as the cause has gone.
    Refused,
}

/// The claim server's latest answer to a claim.
#[derive(Debug, Clone, PartialEq, Eq)]
enum ClaimReply {
    /// There is no answer yet. The reason is given if it is known.
    Waiting(Option<String>),
    Held {
        address: String,
        error: Option<String>,
    },
    Refused(String),
}

impl ClaimReply {
    /// Encodes the reply as a line, in the format of `docs/trunk-protocol.md`.
    fn to_line(&self) -> Option<String> {
        match self {
            Self::Waiting(_) => None,
            Self::Held { address, error: None } => Some(format!("+{address}\n")),
            Self::Held { address, error: Some(error) } => Some(format!("+{address} {error}\n")),
            Self::Refused(why) => Some(format!("-{why}\n")),
        }
    }

    fn from_line(line: &str) -> Option<Self> {
        let (sign, text) = line.strip_suffix('\n')?.split_at_checked(1)?;
        Some(match (sign, text.split_once(' ')) {
            ("+", None) => Self::Held { address: printable(text), error: None },
            ("+", Some((address, error))) => {
                Self::Held { address: printable(address), error: Some(printable(error)) }
            }
            _ => Self::Refused(printable(text)),
        })
    }
}

impl ClaimStatus {
    fn new(node: &NodeName, claim: &ClaimRequest, reply: ClaimReply) -> Self {
        let (state, address, error) = match reply {
            ClaimReply::Waiting(why) => (ClaimState::Waiting, None, why),
            ClaimReply::Held { address, error } => (ClaimState::Held, Some(address), error),
            ClaimReply::Refused(why) => (ClaimState::Refused, None, Some(why)),
        };
        Self {
            node: node.to_string(),
            service: claim.service.clone(),
            ports: claim.resource.to_string(),
            backup: claim.backup,
            state,
            address,
            error,
        }
    }

    /// The host part of `address`.
    fn host(&self) -> Option<&str> {
        let address = self.address.as_deref()?;
        let authority = address.split_once("://").map_or(address, |(_, rest)| rest);
        authority.split(':').next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_survives_its_encoding_and_a_truncated_one_is_rejected() {
        for reply in [
            ClaimReply::Held { address: "hub:80".into(), error: None },
            ClaimReply::Held { address: "https://a.test".into(), error: Some("no key".into()) },
            ClaimReply::Refused("80 is taken".into()),
        ] {
            let line = reply.to_line().unwrap();
            assert_eq!(ClaimReply::from_line(line.trim_end()), None);
            assert_eq!(ClaimReply::from_line(&line), Some(reply));
        }
    }
}
