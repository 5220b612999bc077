//! Ports and host names on one node that lead to a service on another. The [`Publisher`] behind NAT
//! keeps a flow open for each claim, and the [`ClaimServer`] listens for as long as that flow lasts. What a
//! node has held stays among the [`Reservations`] for it until it releases that.

mod allocation;
mod host;
mod names;
mod offers;
mod publisher;
mod reservations;

pub use allocation::GrantedClaim;
use farspan_mesh::proto::requests::ClaimRequest;
use farspan_model::{NodeName, printable};
pub use host::ClaimServer;
pub use names::ExternalNames;
pub use offers::Offers;
pub use publisher::Publisher;
pub use reservations::Reservations;
use serde::{Deserialize, Serialize};

/// Of one node on another, held or not.
const MAX_CLAIMS: usize = 1024;
/// What a claimant writes on the flow of a claim to give it up for good.
const RELEASE: u8 = b'-';

/// One claim, as either side reports it. Its JSON form is public.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClaimStatus {
    /// The node at the other end.
    pub node: String,
    /// The name of the `[[publish]]`.
    pub service: String,
    /// Or the host name.
    pub ports: String,
    pub backup: bool,
    pub state: ClaimState,
    /// Where clients connect, while it is held.
    pub address: Option<String>,
    /// Why it is not held, or why clients cannot use it although it is.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimState {
    /// The other node has not answered.
    Waiting,
    Held,
    /// It is granted as soon as the cause has gone.
    Refused,
}

/// What the node that has the ports says of a claim.
#[derive(Debug, Clone, PartialEq, Eq)]
enum ClaimReply {
    /// With the reason, if one is known.
    Waiting(Option<String>),
    Held {
        address: String,
        error: Option<String>,
    },
    Refused(String),
}

impl ClaimReply {
    /// The line that carries it, which `docs/trunk-protocol.md` describes.
    fn to_line(&self) -> Option<String> {
        match self {
            Self::Waiting(_) => None,
            Self::Held { address, error: None } => Some(format!("+{address}\n")),
            Self::Held { address, error: Some(error) } => Some(format!("+{address} {error}\n")),
            Self::Refused(why) => Some(format!("-{why}\n")),
        }
    }

    fn from_line(line: &str) -> Option<Self> {
        let (sign, words) = line.strip_suffix('\n')?.split_at_checked(1)?;
        Some(match (sign, words.split_once(' ')) {
            ("+", None) => Self::Held { address: printable(words), error: None },
            ("+", Some((address, error))) => {
                Self::Held { address: printable(address), error: Some(printable(error)) }
            }
            _ => Self::Refused(printable(words)),
        })
    }
}

impl ClaimStatus {
    fn new(node: &NodeName, claim: &ClaimRequest, standing: ClaimReply) -> Self {
        let (state, address, error) = match standing {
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

    /// The host in its address.
    fn host(&self) -> Option<&str> {
        let address = self.address.as_deref()?;
        let authority = address.split_once("://").map_or(address, |(_, rest)| rest);
        authority.split(':').next()
    }
}
