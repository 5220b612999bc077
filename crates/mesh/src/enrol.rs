//! Both sides of joining a mesh. A joining node sends its secret only after the handshake has shown
//! that the server is the inviter that the token names, under the CA that the token pins.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use farspan_flow::Budget;
use farspan_model::NodeName;
use farspan_model::codec::Message;
use farspan_net::CONNECT_TIMEOUT;
use farspan_quic::{Disconnect, PeerInfo};
use rcgen::KeyPair;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::MeshMember;
use crate::proto::enrol::{EnrolReply, EnrolRequest, JoinRequest};
use crate::proto::token::JoinToken;
use crate::transport::{DialAddresses, DialParams, Dialled, Transport, TrunkDialer};
use crate::trust::{
    CaError, CertSubject, Inviter, NodeIdentity, RemoteCa, invitation_id, node_key, tls,
};

/// The memory budget of the connection, which is enough for the one small reply.
const JOIN_BUDGET: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    /// Trying again may help.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Fatal(#[from] anyhow::Error),
}

/// Enrols the node whose state is in `folder` as `name`, and stores its identity there.
pub async fn join(
    folder: &Path,
    token: &JoinToken,
    name: NodeName,
    dialer: &TrunkDialer,
) -> Result<NodeIdentity, JoinError> {
    join_with(node_key(folder)?, folder, token, name, dialer).await
}

/// Like [`join`], but with a new key, for a node whose key is revoked. The node keeps its `old`
/// identity if this fails.
pub async fn rejoin(
    old: &NodeIdentity,
    folder: &Path,
    token: &JoinToken,
    name: NodeName,
    dialer: &TrunkDialer,
) -> Result<NodeIdentity, JoinError> {
    let identity = join_with(old.next_key(folder)?, folder, token, name, dialer).await?;
    identity.commit_key(folder)?;
    Ok(identity)
}

/// Asks the inviter of `token` whether `identity` is still a member's. The token is not used up.
pub async fn is_member(
    identity: &NodeIdentity,
    token: &JoinToken,
    dialer: &TrunkDialer,
) -> Result<bool, JoinError> {
    let request = EnrolRequest::Membership {
        name: identity.name.clone(),
        public_key: public_key(&identity.key)?,
    };
    match exchange(request, token, dialer).await? {
        (EnrolReply::Membership { is_member }, _) => Ok(is_member),
        _ => Err(anyhow!("the inviter answered another question"))?,
    }
}

async fn join_with(
    key: KeyPair,
    folder: &Path,
    token: &JoinToken,
    name: NodeName,
    dialer: &TrunkDialer,
) -> Result<NodeIdentity, JoinError> {
    let public_key = public_key(&key)?;
    let request = JoinRequest { secret: token.secret.clone(), name: name.clone(), public_key };
    let (reply, peer) = exchange(EnrolRequest::Join(request), token, dialer).await?;
    let certificate = match reply {
        EnrolReply::Granted(certificate) => certificate.to_vec().into(),
        EnrolReply::Refused(reason) => {
            let inviter = &token.inviter;
            Err(anyhow!(
                "{inviter} refused: {reason}; `farspan mesh invite {name}` on {inviter} makes a \
                 new token"
            ))?
        }
        EnrolReply::Membership { .. } => Err(anyhow!("the inviter answered another question"))?,
    };
    let ca = tls::find_ca(&peer.chain, token.ca_fingerprint)
        .context("the inviter showed no CA")?
        .clone();
    let inviter = Inviter {
        name: token.inviter.clone(),
        addresses: token.addresses.clone(),
        invitation: Some(invitation_id(&token.secret)),
    };
    let identity = NodeIdentity { name, key, certificate, ca, inviter: Some(inviter) };
    if CertSubject::parse(&identity.certificate).is_none_or(|subject| subject.name != identity.name)
        || identity.certified_key().is_err()
    {
        Err(anyhow!("the inviter sent a certificate that is not for this node"))?;
    }
    identity.save(folder)?;
    Ok(identity)
}

/// Sends `request` to the inviter of `token`, and returns its reply.
async fn exchange(
    request: EnrolRequest,
    token: &JoinToken,
    dialer: &TrunkDialer,
) -> Result<(EnrolReply, PeerInfo), JoinError> {
    let unreachable = |cause: Disconnect| {
        JoinError::Unreachable(format!("cannot join through {}: {cause}", token.inviter))
    };
    let tls = &tls::join_client(token.ca_fingerprint)?;
    let budget = &Budget::new(JOIN_BUDGET);
    let params = DialParams::new(&token.inviter, tls, budget);
    let addresses = DialAddresses::trusted(&token.addresses);
    let Dialled { mut transport, peer, .. } =
        dialer.dial(params, &addresses).await.map_err(unreachable)?;
    transport.send_first(request.encode());
    let reply = timeout(CONNECT_TIMEOUT, transport.receive_first()).await;
    let reply = reply.unwrap_or(Err(Disconnect::other("it did not reply"))).map_err(unreachable)?;
    Ok((EnrolReply::decode(reply).context("cannot read the inviter's reply")?, peer))
}

fn public_key(key: &KeyPair) -> Result<[u8; 32]> {
    key.public_key_raw().try_into().context("node.key is not an Ed25519 key")
}

impl MeshMember {
    /// Answers a joining node. The caller sets the timeout.
    pub(crate) async fn serve_enrolment(
        self: &Arc<Self>,
        mut transport: Transport,
        peer: &PeerInfo,
    ) -> Result<()> {
        let Some((_, address)) = peer.remote.filter(|_| self.setup.ca.is_some()) else {
            transport.close("it does not hold the mesh's CA").await;
            return Ok(());
        };
        let answer = match EnrolRequest::decode(transport.receive_first().await?) {
            Ok(EnrolRequest::Join(request)) => {
                self.with_ca(move |this, ca| this.handle_join(ca, &request, address)).await?
            }
            Ok(EnrolRequest::Membership { name, public_key }) => {
                self.with_ca(move |this, ca| this.check_membership(ca, &name, public_key)).await?
            }
            Err(malformed) => {
                transport.close(&malformed.to_string()).await;
                return Err(malformed.into());
            }
        };
        match answer {
            Ok(reply) => {
                transport.send_first(reply.encode());
                transport.closed().await;
            }
            // A refusal would be final, and a node that joins unattended should try again.
            Err(error) => {
                warn!("cannot answer a join from {address}: {error}");
                transport.close(&error.public_reason).await;
            }
        }
        Ok(())
    }

    fn handle_join(
        &self,
        ca: &dyn RemoteCa,
        request: &JoinRequest,
        address: SocketAddr,
    ) -> Result<EnrolReply, CaError> {
        let reply = ca.enrol(request)?;
        if let EnrolReply::Refused(reason) = &reply {
            warn!("refused a join from {address}: {reason}");
        } else {
            self.read_roster()?;
            info!("{} joined the mesh from {address}", request.name);
        }
        Ok(reply)
    }

    fn check_membership(
        &self,
        ca: &dyn RemoteCa,
        name: &NodeName,
        public_key: [u8; 32],
    ) -> Result<EnrolReply, CaError> {
        let is_listed = ca.key_of(name)? == Some(public_key);
        // The mesh remembers a revocation that a restored roster lacks.
        let is_revoked = self.mesh.state.lock().lsdb.is_revoked(&public_key);
        Ok(EnrolReply::Membership { is_member: is_listed && !is_revoked })
    }
}
