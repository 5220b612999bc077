//! The control socket: one line of JSON to a worker, and one back. Only the node's own user and
//! root are served. Whoever asks may be of a later version, so these messages only ever grow.

mod client;
mod lasting;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub use client::{call, call_for_socket, call_others, final_reply, read_reply};
use farspan_model::{CloseCode, CloseReason, FlowId, Party, Record};
use ipnet::IpNet;
pub use lasting::{RELEASE, SpeedtestProgress};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::state_folder::ControlSocket;
use crate::worker::Worker;

const MAX_REQUEST: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Commands at once, attached ones included. More wait in the socket's backlog.
const MAX_CLIENTS: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum ControlRequest {
    Status,
    Nodes,
    Flows,
    Close {
        id: u64,
    },
    Probe {
        target: String,
    },
    Route {
        node: String,
    },
    /// Has that node log in to a database. `request` is as it goes on the trunk.
    Login {
        node: String,
        request: Vec<u8>,
    },
    /// The CA's list of members has changed.
    Roster,
    /// Yields a socket for the flow, and at its end the outcome.
    Connect {
        target: String,
    },
    /// Yields a [`SpeedtestProgress`] twice a second, until the command hangs up.
    Speedtest {
        node: String,
        is_download: bool,
    },
    /// Yields null, and then each line of the tail.
    Tail(crate::tail::TailParams),
    /// A query is about to read the journal. Yields null, or a warning that the journal lacks records.
    Flush,
    Reload,
    Upgrade,
    /// Yields how long the node waits for its open flows.
    Drain {
        limit: Option<Duration>,
    },
    /// To a worker that drains: close the flows that the file now forbids.
    Enforce,
    /// From a successor: a request to cancel a query of PostgreSQL, whose session is not its own.
    Cancel {
        token: Vec<u8>,
    },
    /// From a successor: the UDP flows that it can take over.
    Ties,
    /// From a successor: the shield's rules, and what it knows of peacetime.
    Legacy,
    Rules,
    Ban {
        prefix: IpNet,
        life: Duration,
    },
    Unban {
        prefix: IpNet,
    },
    Lists {
        accept: bool,
    },
    /// Runs the one forward in `config` for as long as the connection lasts. The worker hangs
    /// up when it has a successor, which the command should then attach to. Anything more that
    /// the command sends has the forward drain, as by SIGTERM.
    Attach {
        config: String,
        /// Whether the forward may name a node that has yet to join.
        #[serde(default)]
        awaits_nodes: bool,
    },
}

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
                // Out of descriptors, most likely.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

/// Waits until the other end hangs up.
pub async fn wait_closed(stream: &mut UnixStream) {
    let _ = stream.read(&mut [0]).await;
}

async fn serve_connection(mut stream: UnixStream, worker: Arc<Worker>) -> Result<()> {
    ensure!(
        farspan_sys::process::is_own_user_or_root(stream.peer_cred()?.uid()),
        "it came from another user"
    );
    let request = receive(&mut stream, MAX_REQUEST, TIMEOUT).await;
    let reply = match request
        .context("the running node does not know this command; `farspan upgrade` may help")
    {
        Ok(ControlRequest::Attach { config, awaits_nodes }) => {
            match lasting::attach(&mut stream, &worker, &config, awaits_nodes).await {
                Ok(()) => return Ok(()),
                Err(error) => Err(error),
            }
        }
        Ok(ControlRequest::Connect { target }) => lasting::connect(&stream, &worker.node, &target)
            .await
            .and_then(|()| Ok(to_raw_value(&())?)),
        Ok(ControlRequest::Speedtest { node, is_download }) => {
            Err(lasting::speedtest(&mut stream, &worker.node, &node, is_download).await)
        }
        Ok(ControlRequest::Tail(watch)) => match crate::tail::follow(&worker, &watch) {
            Ok(lines) => return lasting::tail(&mut stream, lines).await,
            Err(error) => Err(error),
        },
        Ok(request) => handle(&worker, request).await,
        Err(error) => Err(error),
    };
    send(&mut stream, &reply.map_err(|error| format!("{error:#}"))).await
}

async fn handle(worker: &Worker, request: ControlRequest) -> Result<Box<RawValue>> {
    let node = &worker.node;
    Ok(match request {
        ControlRequest::Status => to_raw_value(&worker.status().await)?,
        ControlRequest::Nodes => to_raw_value(&node.mesh().nodes())?,
        ControlRequest::Flows => to_raw_value(
            &node.registry.services().iter().flat_map(|it| it.flows()).collect::<Vec<_>>(),
        )?,
        ControlRequest::Close { id } => {
            let judge = |record: &Record| {
                (record.id == FlowId(id))
                    .then_some(CloseReason::new(CloseCode::Closed, Party::Node))
            };
            to_raw_value(
                &node.registry.services().iter().map(|it| it.close_flows(judge)).sum::<usize>(),
            )?
        }
        ControlRequest::Probe { target } => to_raw_value(&node.probe(&target).await?)?,
        ControlRequest::Login { node: exit, request } => {
            let request = farspan_model::codec::Message::decode(request.into())?;
            to_raw_value(
                &farspan_postgres::fetch_server_params(
                    node.mesh(),
                    &node.registry.budget,
                    &exit.parse()?,
                    &request,
                )
                .await
                .map(drop)?,
            )?
        }
        ControlRequest::Reload => to_raw_value(&worker.reload().await?)?,
        ControlRequest::Upgrade => to_raw_value(&worker.upgrade().await?)?,
        ControlRequest::Drain { limit } => to_raw_value(&worker.drain(limit).await)?,
        ControlRequest::Enforce => to_raw_value(&worker.enforce().await?)?,
        ControlRequest::Flush => to_raw_value(&worker.recorder.flush().await)?,
        ControlRequest::Cancel { token } => to_raw_value(&node.pools.cancel(&token).await)?,
        ControlRequest::Ties => to_raw_value(&node.udp_handovers().await)?,
        ControlRequest::Legacy => to_raw_value(&node.shield.handover())?,
        ControlRequest::Rules => to_raw_value(&node.shield.rules())?,
        ControlRequest::Ban { prefix, life } => {
            to_raw_value(&node.shield.ban(prefix, life).await?)?
        }
        ControlRequest::Unban { prefix } => to_raw_value(&node.shield.unban(prefix).await?)?,
        ControlRequest::Lists { accept } => {
            to_raw_value(&node.shield.refresh_lists(accept).await?)?
        }
        ControlRequest::Route { node: name } => {
            to_raw_value(&node.mesh().route(&name.parse()?, farspan_net::CONNECT_TIMEOUT).await?)?
        }
        ControlRequest::Roster => to_raw_value(
            &node.member.get().map(|member| member.read_roster()).transpose().map(drop)?,
        )?,
        ControlRequest::Attach { .. }
        | ControlRequest::Tail(_)
        | ControlRequest::Connect { .. }
        | ControlRequest::Speedtest { .. } => {
            bail!("that takes the whole connection")
        }
    })
}

pub async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    Ok(timeout(TIMEOUT, stream.write_all(line.as_bytes())).await??)
}

async fn receive<T: DeserializeOwned>(
    stream: &mut UnixStream,
    limit: u64,
    patience: Duration,
) -> Result<T> {
    let mut line = String::new();
    timeout(patience, BufReader::new(stream.take(limit)).read_line(&mut line)).await??;
    Ok(serde_json::from_str(&line)?)
}
