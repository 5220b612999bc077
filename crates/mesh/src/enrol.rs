//! Joining a mesh, from both sides. The joiner sends its secret only after the handshake has shown
//! that the server is the inviter that the token names, under the CA that the token pins.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use farspan_flow::Budget;
use farspan_model::{NodeName, Transport};
use farspan_transport::carrier::Carrier;
use farspan_transport::{CONNECT_TIMEOUT, Dialer};
use farspan_wire::Token;
use farspan_wire::enrol::{Reply, Request};
use tokio::time::timeout;

use crate::trunk::connect;
use crate::trust::{Authority, Identity, Inviter, Subject, node_key, tls};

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
    let key = node_key(folder)?;
    let public_key = key.public_key_raw().try_into().context("node.key is not an Ed25519 key")?;
    let request = Request { secret: token.secret.clone(), name: name.clone(), public_key };
    let inviter = Inviter { name: token.inviter.clone(), addresses: token.addresses.clone() };
    let unreachable = |why: String| {
        JoinError::Unreachable(format!("cannot join through {}: {why}", inviter.name))
    };

    let tls = tls::joiner(token.ca_fingerprint)?;
    let (to, budget) = ((&inviter.name, &inviter.addresses[..]), Budget::new(MEMORY));
    let (mut connection, peer) =
        connect(dialer, to, transports, &tls, &budget).await.map_err(unreachable)?;
    connection.send_first(request.encode());
    let reply = timeout(CONNECT_TIMEOUT, connection.receive_first()).await;
    let reply = reply
        .map_err(|_| unreachable("it did not reply".into()))?
        .map_err(|why| unreachable(why.to_string()))?;

    let certificate = match Reply::decode(reply).context("cannot read the inviter's reply")? {
        Reply::Granted(certificate) => certificate.to_vec().into(),
        Reply::Refused(why) => {
            let inviter = &inviter.name;
            Err(anyhow!(
                "{inviter} refused: {why}; `farspan mesh invite {name}` on {inviter} makes a new token"
            ))?
        }
    };
    let ca = tls::find_ca(&peer.chain, token.ca_fingerprint)
        .context("the inviter showed no CA")?
        .clone();
    let identity = Identity { name, key, certificate, ca, inviter: Some(inviter) };
    if Subject::of(&identity.certificate).is_none_or(|it| it.name != identity.name)
        || identity.certified().is_err()
    {
        Err(anyhow!("the inviter sent a certificate that is not for this node"))?;
    }
    identity.save(folder)?;
    Ok(identity)
}

/// Answers a joiner. The caller limits the time, and keeps the connection until the reply is through.
pub(crate) async fn admit(connection: &mut Carrier, authority: Arc<Authority>) -> Result<NodeName> {
    let request = Request::decode(connection.receive_first().await?)?;
    let name = request.name.clone();
    let reply = tokio::task::spawn_blocking(move || authority.answer(&request)).await??;
    connection.send_first(reply.encode());
    match reply {
        Reply::Granted(_) => Ok(name),
        Reply::Refused(why) => bail!("{why}"),
    }
}
