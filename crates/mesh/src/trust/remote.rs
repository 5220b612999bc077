//! The CA as the worker sees it. The worker faces the network and is not trusted, so nothing here
//! yields the CA's key, makes an invitation, or certifies a key that no token has admitted.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use farspan_model::NodeName;
use serde::{Deserialize, Serialize};

use crate::proto::enrol::{EnrolReply, JoinRequest};

/// A [`MeshCa`](super::MeshCa) in another process. Each call blocks.
pub trait RemoteCa: Send + Sync {
    /// Admits a joining node, if its token allows that.
    fn enrol(&self, request: &JoinRequest) -> Result<EnrolReply, CaError>;

    /// Issues a new certificate, in DER, for the key that the CA knows `name` by.
    fn renew(&self, name: &NodeName) -> Result<Vec<u8>, CaError>;

    fn key_of(&self, name: &NodeName) -> Result<Option<[u8; 32]>, CaError>;

    fn snapshot(&self) -> Result<RosterSnapshot, CaError>;
}

/// The public part of the roster.
pub struct RosterSnapshot {
    pub members: Vec<NodeName>,
    /// Each revocation is signed by the CA.
    pub revocations: Vec<Bytes>,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{detail}")]
pub struct CaError {
    /// The text for this node's log.
    pub detail: String,
    /// The text for a joining node, which is not authenticated. It names no file.
    pub public_reason: String,
}

impl From<anyhow::Error> for CaError {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.chain().find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
        let public_reason = match kind {
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                "its disk is full, so it cannot record a new member"
            }
            Some(ErrorKind::ReadOnlyFilesystem) => {
                "its disk is read-only, so it cannot record a new member"
            }
            _ => "it cannot use its list of members, and its log says why",
        };
        Self { detail: format!("{error:#}"), public_reason: public_reason.into() }
    }
}
