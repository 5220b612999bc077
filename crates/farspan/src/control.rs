//! The control socket: one line of JSON to the running node, and one back. Only the node's own
//! user and root are served.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::node::Node;

const MAX_REQUEST: u64 = 1 << 20;
const MAX_REPLY: u64 = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(10);
/// Commands at once, attached ones included. More wait in the socket's backlog.
const MAX_CLIENTS: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Status,
    Nodes,
    /// Runs the one forward in `config` for as long as the connection lasts.
    Attach {
        config: String,
    },
}

pub async fn serve(listener: UnixListener, node: Arc<Node>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            Some(outcome) = clients.join_next() => {
                if let Ok(Err(error)) = outcome {
                    debug!("a command on the control socket failed: {error:#}");
                }
            }
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(answer(stream, node.clone())),
                // Out of descriptors, most likely.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

/// Sends `request`, and returns the node's answer.
pub async fn ask<T: DeserializeOwned>(stream: &mut UnixStream, request: &Request) -> Result<T> {
    send(stream, request).await?;
    receive::<Result<T, String>>(stream, MAX_REPLY)
        .await
        .context("the node gave no answer")?
        .map_err(|why| anyhow!(why))
}

/// Waits until the other end hangs up.
pub async fn hang_up(stream: &mut UnixStream) {
    let _ = stream.read(&mut [0]).await;
}

async fn answer(mut stream: UnixStream, node: Arc<Node>) -> Result<()> {
    ensure!(
        farspan_sys::host::is_own_user_or_root(stream.peer_cred()?.uid()),
        "it came from another user"
    );
    let mut attached = None;
    let reply = receive(&mut stream, MAX_REQUEST).await.and_then(|request| {
        Ok(match request {
            Request::Status => serde_json::to_value(node.status())?,
            Request::Nodes => serde_json::to_value(node.mesh().nodes())?,
            Request::Attach { config } => {
                let plan = farspan_config::parse(&config, Path::new("forward"))?
                    .forwards
                    .pop()
                    .context("nothing to attach")?;
                if let Some(unknown) = plan.exits().find_map(|exit| node.unknown(exit)) {
                    bail!(unknown);
                }
                serde_json::to_value(attached.insert(node.attach(plan)?).addresses())?
            }
        })
    });
    send(&mut stream, &reply.map_err(|error| format!("{error:#}"))).await?;
    if attached.is_some() {
        hang_up(&mut stream).await;
    }
    Ok(())
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    Ok(timeout(PATIENCE, stream.write_all(line.as_bytes())).await??)
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream, limit: u64) -> Result<T> {
    let mut line = String::new();
    timeout(PATIENCE, BufReader::new(stream.take(limit)).read_line(&mut line)).await??;
    Ok(serde_json::from_str(&line)?)
}
