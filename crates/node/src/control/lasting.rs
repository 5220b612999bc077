//! The requests that go on for as long as their command stays connected.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail};
use farspan_model::{CloseCode, CloseReason, Party};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{send, wait_closed};
use crate::node::{Node, NodePhase};
use crate::worker::Worker;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// What an attached command sends to release its claims. Any other byte asks for a drain.
pub const RELEASE: u8 = b'-';

/// What has arrived since a speed test began.
#[derive(Serialize, Deserialize)]
pub struct SpeedtestProgress {
    pub seconds: f64,
    pub bytes: u64,
}

/// An error comes before anything has been sent.
pub(super) async fn attach(
    stream: &mut UnixStream,
    worker: &Worker,
    config: &str,
    awaits_nodes: bool,
) -> Result<()> {
    let node = &worker.node;
    let plan = crate::config::parse(config, Path::new("forward"))?
        .services
        .pop()
        .context("nothing to attach")?;
    // A worker that has only just started may not have heard of a node yet.
    if let Some(unknown) = plan
        .exits()
        .find_map(|exit| node.unknown_node_error(exit))
        .filter(|_| !awaits_nodes && node.mesh().is_synced())
    {
        bail!(unknown);
    }
    let service = node.attach(std::sync::Arc::unwrap_or_clone(plan)).await?;
    let mut phase = node.phase.subscribe();
    let stay = async {
        if send(stream, &Ok::<_, String>(node.addresses(&service).await?)).await.is_err() {
            return Ok(None);
        }
        Ok(tokio::select! {
            order = stream.read_u8() => order.ok(),
            _ = phase.wait_for(|&phase| phase == NodePhase::Retired) => None,
        })
    };
    let order = stay.await;
    match order {
        Ok(Some(RELEASE)) => node.release_claims(&service).await,
        _ => node.keep_claims_reserved(&service).await,
    }
    // A node that drains refuses this, and keeps the flows.
    if node.detach(&service).await.is_ok() {
        if matches!(order, Ok(Some(byte)) if byte != RELEASE) {
            let limit = worker.settings.lock().stop_timeout();
            tokio::select! {
                _ = timeout(limit, Node::drain_service(&service)) => {}
                () = wait_closed(stream) => {}
            }
        }
        service.state.close_flows(|_| Some(CloseReason::new(CloseCode::Shutdown, Party::Node)));
    }
    order.map(drop)
}

pub(super) async fn connect(stream: &UnixStream, node: &Node, target: &str) -> Result<()> {
    let (own, theirs) = std::os::unix::net::UnixStream::pair()?;
    farspan_sys::process::send(stream, b"+", Some(theirs.as_fd()))?;
    drop(theirs);
    node.connect(own, target.parse()?).await
}

pub(super) async fn speedtest(
    stream: &mut UnixStream,
    node: &Node,
    name: &str,
    is_download: bool,
) -> Error {
    let test = async {
        let name = name.parse()?;
        let arrived = AtomicU64::new(0);
        node.mesh().route(&name, farspan_net::CONNECT_TIMEOUT).await?;
        let start = Instant::now();
        let report = async {
            loop {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                let progress = SpeedtestProgress {
                    seconds: start.elapsed().as_secs_f64(),
                    bytes: arrived.load(Relaxed),
                };
                send(stream, &Ok::<_, String>(progress)).await?;
            }
        };
        tokio::select! {
            failure = report => failure,
            outcome = farspan_mesh::speedtest::run(node.mesh(), &name, is_download, &arrived) => Ok(outcome?),
        }
    };
    let outcome: Result<()> = test.await;
    outcome.err().unwrap_or(Error::msg("the test has ended"))
}

/// A command that has stopped reading, as behind a pager, is waited for.
pub(super) async fn tail(
    stream: &mut UnixStream,
    mut lines: tokio::sync::mpsc::Receiver<String>,
) -> Result<()> {
    let mut next = Some("null".into());
    while let Some(line) = next {
        stream.write_all(format!("{{\"Ok\":{line}}}\n").as_bytes()).await?;
        next = tokio::select! { line = lines.recv() => line, () = wait_closed(stream) => None };
    }
    Ok(())
}
