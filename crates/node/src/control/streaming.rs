//! The control requests that last for as long as their client stays connected.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farspan_model::{CloseCode, NodeName, Party};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::protocol::{RELEASE, SpeedtestProgress, send, wait_closed};
use crate::node::{Node, NodePhase};
use crate::tail::TailParams;
use crate::worker::Worker;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// Runs the service in `config` until the client leaves. It fails only before it has sent a reply.
pub(super) async fn attach(
    stream: &mut UnixStream,
    worker: &Worker,
    config: &str,
    awaits_nodes: bool,
) -> Result<()> {
    let node = &worker.node;
    let service_config = crate::config::parse(config, Path::new("forward"))?
        .services
        .pop()
        .context("nothing to attach")?;
    // A worker that has only just started may not have heard of a node yet.
    if let Some(unknown) = service_config
        .exits()
        .find_map(|exit| node.unknown_node_error(exit))
        .filter(|_| !awaits_nodes && node.mesh().is_synced())
    {
        bail!(unknown);
    }
    let service = node.attach(Arc::unwrap_or_clone(service_config)).await?;
    let mut phase = node.phase.subscribe();
    let run = async {
        if send(stream, &Ok::<_, String>(node.addresses(&service).await?)).await.is_err() {
            return Ok(None);
        }
        Ok(tokio::select! {
            byte = stream.read_u8() => byte.ok(),
            _ = phase.wait_for(|&phase| phase == NodePhase::Retired) => None,
        })
    };
    let last_byte = run.await;
    match last_byte {
        Ok(Some(RELEASE)) => node.release_claims(&service).await,
        _ => node.keep_claims_reserved(&service).await,
    }
    // A draining node refuses to detach the service, and keeps its flows.
    if node.detach(&service).await.is_ok() {
        if matches!(last_byte, Ok(Some(byte)) if byte != RELEASE) {
            let limit = worker.settings.lock().stop_timeout();
            tokio::select! {
                _ = timeout(limit, Node::drain_service(&service)) => {}
                () = wait_closed(stream) => {}
            }
        }
        service.state.close_flows(|_| Some(CloseCode::Shutdown.by(Party::Node)));
    }
    last_byte.map(drop)
}

/// Passes the client one end of a socket pair, and carries a flow from the other end to `target`.
pub(super) async fn connect(stream: &UnixStream, node: &Node, target: &str) -> Result<()> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    farspan_sys::process::send(stream, b"+", Some(theirs.as_fd()))?;
    drop(theirs);
    node.connect(ours, target.parse()?).await
}

/// Reports the progress of a speed test until the client hangs up or the test fails.
pub(super) async fn speedtest(
    stream: &mut UnixStream,
    node: &Node,
    peer: &NodeName,
    is_download: bool,
) -> Result<Infallible> {
    node.mesh().route(peer, farspan_net::CONNECT_TIMEOUT).await?;
    let arrived = AtomicU64::new(0);
    let start = Instant::now();
    let report = async {
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let seconds = start.elapsed().as_secs_f64();
            let progress = SpeedtestProgress { seconds, bytes: arrived.load(Relaxed) };
            send(stream, &Ok::<_, String>(progress)).await?;
        }
    };
    tokio::select! {
        failure = report => failure,
        outcome = farspan_mesh::speedtest::run(node.mesh(), peer, is_download, &arrived) => {
            outcome?;
            bail!("the test has ended")
        }
    }
}

/// Sends the lines of a tail. Writes have no time limit, since the client may be behind a pager.
pub(super) async fn tail(
    stream: &mut UnixStream,
    worker: &Arc<Worker>,
    params: &TailParams,
) -> Result<()> {
    let mut lines = crate::tail::follow(worker, params)?;
    let mut next = Some("null".into());
    while let Some(line) = next {
        stream.write_all(format!("{{\"Ok\":{line}}}\n").as_bytes()).await?;
        next = tokio::select! { line = lines.recv() => line, () = wait_closed(stream) => None };
    }
    Ok(())
}
