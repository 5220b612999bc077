//! The worker's side of the control socket. It accepts connections and dispatches their requests.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farspan_model::codec::Message;
use farspan_model::{CloseCode, FlowId, Party, Record};
use farspan_net::CONNECT_TIMEOUT;
use serde_json::value::{RawValue, to_raw_value};
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::debug;

use super::protocol::{ControlRequest, MAX_REQUEST, TIMEOUT, receive, send};
use super::streaming;
use crate::node::Node;
use crate::state_dir::ControlSocket;
use crate::worker::Worker;

/// The most connections at once, attached commands included. More wait in the socket's backlog.
const MAX_CLIENTS: usize = 1024;
/// The pause after a failed `accept`, which usually means that no descriptor is left.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub async fn serve(socket: ControlSocket, worker: Arc<Worker>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            Some(outcome) = clients.join_next() => {
                if let Ok(Err(error)) = outcome {
                    debug!("a command on the control socket failed: {error:#}");
                }
            }
            accepted = socket.listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(serve_connection(stream, worker.clone())),
                Err(_) => sleep(ACCEPT_BACKOFF).await,
            },
        }
    }
}

async fn serve_connection(mut stream: UnixStream, worker: Arc<Worker>) -> Result<()> {
    let uid = stream.peer_cred()?.uid();
    ensure!(farspan_sys::process::is_own_user_or_root(uid), "it came from another user");
    match handle(&mut stream, &worker).await.transpose() {
        Some(reply) => send(&mut stream, &reply.map_err(|error| format!("{error:#}"))).await,
        None => Ok(()),
    }
}

/// Reads and runs one request. Returns the last reply, unless the request has sent that itself.
async fn handle(stream: &mut UnixStream, worker: &Arc<Worker>) -> Result<Option<Box<RawValue>>> {
    let request = receive(stream, MAX_REQUEST, TIMEOUT)
        .await
        .context("the running node does not know this command; `farspan upgrade` may help")?;
    let node = &worker.node;
    let reply = match request {
        ControlRequest::Status => to_raw_value(&worker.status().await),
        ControlRequest::Nodes => to_raw_value(&node.mesh().nodes()),
        ControlRequest::Flows => {
            let services = node.registry.services();
            to_raw_value(&Vec::from_iter(services.iter().flat_map(|service| service.flows())))
        }
        ControlRequest::Close { id } => to_raw_value(&close_flow(node, FlowId(id))),
        ControlRequest::Probe { target } => to_raw_value(&node.probe(&target).await?),
        ControlRequest::Route { node: name } => {
            to_raw_value(&node.mesh().route(&name.parse()?, CONNECT_TIMEOUT).await?)
        }
        ControlRequest::Login { node: exit, request } => {
            let request = Message::decode(request.into())?;
            let budget = &node.registry.budget;
            farspan_postgres::fetch_server_params(node.mesh(), budget, &exit.parse()?, &request)
                .await?;
            to_raw_value(&())
        }
        ControlRequest::Roster => {
            node.member.get().map(|member| member.read_roster()).transpose()?;
            to_raw_value(&())
        }
        ControlRequest::Reload => to_raw_value(&worker.reload().await?),
        ControlRequest::Upgrade => to_raw_value(&worker.upgrade().await?),
        ControlRequest::Drain { limit } => to_raw_value(&worker.drain(limit).await),
        ControlRequest::Enforce => to_raw_value(&worker.enforce().await?),
        ControlRequest::Flush => to_raw_value(&worker.recorder.flush().await),
        ControlRequest::Cancel { token } => to_raw_value(&node.pools.cancel(&token).await),
        ControlRequest::UdpHandovers => to_raw_value(&node.udp_handovers().await),
        ControlRequest::ShieldHandover => to_raw_value(&node.shield.handover()),
        ControlRequest::Rules => to_raw_value(&node.shield.rules()),
        ControlRequest::Ban { prefix, life } => to_raw_value(&node.shield.ban(prefix, life).await?),
        ControlRequest::Unban { prefix } => to_raw_value(&node.shield.unban(prefix).await?),
        ControlRequest::Lists { accept } => to_raw_value(&node.shield.refresh_lists(accept).await?),
        ControlRequest::Connect { target } => {
            to_raw_value(&streaming::connect(stream, node, &target).await?)
        }
        ControlRequest::Speedtest { node: name, is_download } => {
            match streaming::speedtest(stream, node, &name.parse()?, is_download).await? {}
        }
        ControlRequest::Tail(params) => {
            return streaming::tail(stream, worker, &params).await.map(|()| None);
        }
        ControlRequest::Attach { config, awaits_nodes } => {
            return streaming::attach(stream, worker, &config, awaits_nodes).await.map(|()| None);
        }
    };
    Ok(Some(reply?))
}

/// Returns how many flows had that ID.
fn close_flow(node: &Node, id: FlowId) -> usize {
    let reason = |record: &Record| (record.id == id).then_some(CloseCode::Closed.by(Party::Node));
    node.registry.services().iter().map(|service| service.close_flows(reason)).sum()
}
