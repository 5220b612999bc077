//! The client's side of the control socket.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::error::Elapsed;
use tokio::time::timeout;
use tracing::warn;

use super::protocol::{ControlRequest, MAX_REQUEST, TIMEOUT, receive, send};
use crate::state_dir;

/// The time limit for requests that wait on the network or on a new worker.
const LONG_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY: u64 = 1 << 30;

/// Sends `request`, and returns the worker's answer.
pub async fn call<T: DeserializeOwned>(
    stream: &mut UnixStream,
    request: &ControlRequest,
) -> Result<T> {
    let time_limit = match request {
        ControlRequest::Probe { .. }
        | ControlRequest::Route { .. }
        | ControlRequest::Login { .. }
        | ControlRequest::Attach { .. }
        | ControlRequest::Lists { .. }
        | ControlRequest::Reload
        | ControlRequest::Upgrade => LONG_TIMEOUT,
        _ => TIMEOUT,
    };
    send(stream, request).await?;
    let reply = receive::<Result<T, String>>(stream, MAX_REPLY, time_limit).await;
    reply.context("the node gave no answer")?.map_err(|why| anyhow!(why))
}

/// Sends `request`, and returns the socket that the worker passes before its [`final_reply`].
pub async fn call_for_socket(
    stream: &mut UnixStream,
    request: &ControlRequest,
) -> Result<std::os::unix::net::UnixStream> {
    send(stream, request).await?;
    let receive = stream.async_io(tokio::io::Interest::READABLE, || {
        farspan_sys::process::receive(&*stream, &mut [0])
    });
    let received = timeout(TIMEOUT, receive).await.context("the node gave no answer")??;
    Ok(received
        .descriptor
        .context("the running node could not take the flow; `farspan upgrade` may help")??
        .into())
}

/// Waits for the last reply, with no time limit.
pub async fn final_reply(stream: &mut UnixStream) -> Result<()> {
    let mut line = String::new();
    stream.take(MAX_REQUEST).read_to_string(&mut line).await?;
    read_reply(&line)
}

/// Parses one line of a reply.
pub fn read_reply<T: DeserializeOwned>(line: &str) -> Result<T> {
    serde_json::from_str::<Result<T, String>>(line)
        .ok()
        .context("the node has stopped")?
        .map_err(|why| anyhow!(why))
}

/// Sends `request` to every worker of the node but `except`, and returns their replies. A worker
/// that hangs up has just ended. One that times out is logged, since the result lacks its part.
pub async fn call_others<T: DeserializeOwned>(
    state_dir: &Path,
    except: u32,
    request: &ControlRequest,
) -> Vec<T> {
    let call_one = |pid| async move {
        let mut worker = state_dir::connect_to_worker(state_dir, pid).await.ok()??;
        let reply = call(&mut worker, request).await;
        if reply.as_ref().is_err_and(|error| error.is::<Elapsed>()) {
            warn!("worker {pid} does not answer, so its flows are left out");
        }
        reply.ok()
    };
    let others = state_dir::workers(state_dir).into_iter().filter(|&pid| pid != except);
    futures_util::future::join_all(others.map(call_one)).await.into_iter().flatten().collect()
}
