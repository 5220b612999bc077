//! Ports and host names on one node that lead to a service on another. The [`Publisher`] behind NAT keeps a flow
//! open for each claim, and the [`Host`] listens for as long as that flow lasts.

mod host;
mod publisher;

pub use host::{Holding, Host};
pub use publisher::Publisher;
use serde::{Deserialize, Serialize};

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

/// A claim's state, with its address or its error.
type Standing = (ClaimState, String);

impl ClaimStatus {
    fn new(
        node: &farspan_model::NodeName,
        claim: &farspan_wire::requests::Claim,
        (state, words): Standing,
    ) -> Self {
        let words = Some(words).filter(|words| !words.is_empty());
        let (address, error) =
            if state == ClaimState::Held { (words, None) } else { (None, words) };
        Self {
            node: node.to_string(),
            service: claim.service.clone(),
            ports: claim.plot.to_string(),
            backup: claim.backup,
            state,
            address,
            error,
        }
    }
}
