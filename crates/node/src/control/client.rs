//! The side of the control socket that asks.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::error::Elapsed;
use tokio::time::timeout;
use tracing::warn;

use super::{ControlRequest, MAX_REQUEST, TIMEOUT, receive, send};
use crate::state_folder;

/// For the requests that have waits of their own.
const LONG_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY: u64 = 1 << 30;

/// Sends `request`, and returns the worker's answer.
pub async fn call<T: DeserializeOwned>(
    stream: &mut UnixStream,
    request: &ControlRequest,
) -> Result<T> {
    let patience = match request {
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
    let reply = receive::<Result<T, String>>(stream, MAX_REPLY, patience).await;
    reply.context("the node gave no answer")?.map_err(|why| anyhow!(why))
}

/// Sends `request`, and returns the socket that comes before the [`outcome`].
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

/// Waits for the last answer, however long that takes.
pub async fn final_reply(stream: &mut UnixStream) -> Result<()> {
    let mut line = String::new();
    stream.take(MAX_REQUEST).read_to_string(&mut line).await?;
    read_reply(&line)
}

pub fn read_reply<T: DeserializeOwned>(line: &str) -> Result<T> {
    serde_json::from_str::<Result<T, String>>(line)
        .ok()
        .context("the node has stopped")?
        .map_err(|why| anyhow!(why))
}

/// The answers of the workers in `folder` other than `except`. One that hangs up has just ended.
/// One that stays silent is named in the log, since the result then lacks its part.
pub async fn call_others<T: DeserializeOwned>(
    folder: &Path,
    except: u32,
    request: &ControlRequest,
) -> Vec<T> {
    let ask_one = |pid| async move {
        let mut worker = state_folder::connect_to_worker(folder, pid).await.ok()??;
        let answer = call(&mut worker, request).await;
        if answer.as_ref().is_err_and(|error| error.is::<Elapsed>()) {
            warn!("worker {pid} does not answer, so its flows are left out");
        }
        answer.ok()
    };
    let others = state_folder::workers(folder).into_iter().filter(|&pid| pid != except);
    futures_util::future::join_all(others.map(ask_one)).await.into_iter().flatten().collect()
}
