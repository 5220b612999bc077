//! Joining a mesh, from both sides. The joiner sends its secret only after the handshake has shown
//! that the server is the inviter that the token names, under the CA that the token pins.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use farspan_flow::Budget;
use farspan_model::{NodeName, Transport};
use farspan_transport::carrier::{Carrier, Peer};
use farspan_transport::{CONNECT_TIMEOUT, Dialer};
use farspan_wire::Token;
use farspan_wire::enrol::{Inquiry, Reply, Request};
use rcgen::KeyPair;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::Member;
use crate::trunk::connect;
use crate::trust::{
    CaError, Identity, Inviter, RemoteAuthority, Subject, invitation_id, node_key, tls,
};

/// Enough for the one small reply.
const MEMORY: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    /// Trying again may help.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Final(#[from] anyhow::Error),
}

/// Enrols the node whose state is in `folder` as `name`, and stores its identity there.
pub async fn join(
    folder: &Path,
    token: &Token,
    name: NodeName,
    dialer: &Dialer,
    transports: &[Transport],
) -> Result<Identity, JoinError> {
    join_with(node_key(folder)?, folder, token, name, dialer, transports).await
}

/// As [`join`], with a new key, for a node that is shut out. It keeps its `old` identity if that fails.
pub async fn rejoin(
    old: &Identity,
    folder: &Path,
    token: &Token,
    name: NodeName,
    dialer: &Dialer,
    transports: &[Transport],
) -> Result<Identity, JoinError> {
    let identity =
        join_with(old.next_key(folder)?, folder, token, name, dialer, transports).await?;
    identity.commit_key(folder)?;
    Ok(identity)
}

/// Asks the inviter of `token` whether `identity` is still a member's. The token is not used up.
pub async fn is_member(
    identity: &Identity,
    token: &Token,
    dialer: &Dialer,
    transports: &[Transport],
) -> Result<bool, JoinError> {
    let inquiry = Inquiry { name: identity.name.clone(), public_key: public_key(&identity.key)? };
    match exchange(inquiry.encode(), token, dialer, transports).await? {
        (Reply::Standing { is_member }, _) => Ok(is_member),
        _ => Err(anyhow!("the inviter answered another question"))?,
    }
}

async fn join_with(
    key: KeyPair,
    folder: &Path,
    token: &Token,
    name: NodeName,
    dialer: &Dialer,
    transports: &[Transport],
) -> Result<Identity, JoinError> {
    let request =
        Request { secret: token.secret.clone(), name: name.clone(), public_key: public_key(&key)? };
    let (reply, peer) = exchange(request.encode(), token, dialer, transports).await?;
    let certificate = match reply {
        Reply::Granted(certificate) => certificate.to_vec().into(),
        Reply::Refused(why) => {
            let inviter = &token.inviter;
            Err(anyhow!(
                "{inviter} refused: {why}; `farspan mesh invite {name}` on {inviter} makes a new token"
            ))?
        }
        Reply::Standing { .. } => Err(anyhow!("the inviter answered another question"))?,
    };
    let ca = tls::find_ca(&peer.chain, token.ca_fingerprint)
        .context("the inviter showed no CA")?
        .clone();
    let inviter = Inviter {
        name: token.inviter.clone(),
        addresses: token.addresses.clone(),
        invitation: Some(invitation_id(&token.secret)),
    };
    let identity = Identity { name, key, certificate, ca, inviter: Some(inviter) };
    if Subject::of(&identity.certificate).is_none_or(|it| it.name != identity.name)
        || identity.certified().is_err()
    {
        Err(anyhow!("the inviter sent a certificate that is not for this node"))?;
    }
    identity.save(folder)?;
    Ok(identity)
}

/// Sends `message` to the inviter of `token`, and returns its reply.
async fn exchange(
    message: Bytes,
    token: &Token,
    dialer: &Dialer,
    transports: &[Transport],
) -> Result<(Reply, Peer), JoinError> {
    let unreachable = |why: String| {
        JoinError::Unreachable(format!("cannot join through {}: {why}", token.inviter))
    };
    let tls = tls::joiner(token.ca_fingerprint)?;
    let inviter = (&token.inviter, &token.addresses[..]);
    let (mut connection, peer) = connect(dialer, inviter, transports, &tls, &Budget::new(MEMORY))
        .await
        .map_err(unreachable)?;
    connection.send_first(message);
    let reply = timeout(CONNECT_TIMEOUT, connection.receive_first())
        .await
        .map_err(|_| unreachable("it did not reply".into()))?
        .map_err(|why| unreachable(why.to_string()))?;
    Ok((Reply::decode(reply).context("cannot read the inviter's reply")?, peer))
}

fn public_key(key: &KeyPair) -> Result<[u8; 32]> {
    key.public_key_raw().try_into().context("node.key is not an Ed25519 key")
}

impl Member {
    /// Answers a joiner. The caller limits the time.
    pub(crate) async fn enrol(&self, mut carrier: Carrier, peer: &Peer) -> Result<()> {
        let (Some(_), Some((_, address))) = (&self.setup.authority, peer.link) else {
            carrier.close("it does not hold the mesh's CA").await;
            return Ok(());
        };
        let message = carrier.receive_first().await?;
        let answer = match (Request::decode(message.clone()), Inquiry::decode(message)) {
            (Ok(request), _) => {
                self.with_authority(move |this, authority| this.admit(authority, &request, address))
                    .await?
            }
            (_, Ok(inquiry)) => {
                self.with_authority(move |this, authority| this.standing(authority, &inquiry))
                    .await?
            }
            (Err(malformed), _) => {
                carrier.close(&malformed.to_string()).await;
                return Err(malformed.into());
            }
        };
        match answer {
            Ok(reply) => {
                carrier.send_first(reply.encode());
                carrier.closed().await;
            }
            // A refusal would be final, and a node that joins unattended should try again.
            Err(error) => {
                warn!("cannot answer a join from {address}: {error}");
                carrier.close(&error.public_reason).await;
            }
        }
        Ok(())
    }

    fn admit(
        &self,
        authority: &dyn RemoteAuthority,
        request: &Request,
        address: SocketAddr,
    ) -> Result<Reply, CaError> {
        let reply = authority.answer(request)?;
        if let Reply::Refused(why) = &reply {
            warn!("refused a join from {address}: {why}");
        } else {
            self.read_roster()?;
            info!("{} joined the mesh from {address}", request.name);
        }
        Ok(reply)
    }

    fn standing(
        &self,
        authority: &dyn RemoteAuthority,
        inquiry: &Inquiry,
    ) -> Result<Reply, CaError> {
        let is_listed = authority.key_of(&inquiry.name)? == Some(inquiry.public_key);
        // The mesh remembers a revocation that a restored roster lacks.
        let is_revoked = self.mesh.state.lock().board.is_revoked(&inquiry.public_key);
        Ok(Reply::Standing { is_member: is_listed && !is_revoked })
    }
}
