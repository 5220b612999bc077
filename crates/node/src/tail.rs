//! The tails of this node and of others, as one run of JSON lines. Beside records it has notices,
//! which say why a node's records are missing.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Parser, value_parser};
use farspan_flow::{Channel, EarlyData};
use farspan_mesh::proto::requests::TailRequest;
use farspan_mesh::{IncomingFlow, Mesh};
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol};
use farspan_net::CONNECT_TIMEOUT;
use farspan_records::tail::{DEFAULT_RATE, MAX_RATE, MIN_RATE};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::node::NodePhase;
use crate::worker::Worker;

const MAX_LINE: u64 = 16 << 10;
/// Between two looks for new nodes, for a node that has failed, and at the consent.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Past this, each node's own sampling takes over.
const QUEUE_CAPACITY: usize = 64;

/// The flags of `farspan tail`, and the parameters of `/api/tail`.
#[derive(Parser, Clone, Serialize, Deserialize)]
pub struct TailParams {
    /// Only flows that pass this filter
    #[arg(long = "where", value_name = "EXPR", default_value = "", hide_default_value = true)]
    pub filter: String,
    /// Another node, or `all`; each must list this one in its `share_with`
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// The most flows a second from each node; more are sampled, and get weights
    #[arg(long, value_name = "N", default_value_t = DEFAULT_RATE, value_parser = value_parser!(u32).range(i64::from(MIN_RATE)..=i64::from(MAX_RATE)))]
    pub rate: u32,
}

/// It runs until the receiver is dropped. Other nodes are left to a successor, once there is one.
pub fn follow(worker: &Arc<Worker>, watch: &TailParams) -> Result<mpsc::Receiver<String>> {
    let filter = watch.filter.parse()?;
    let is_all = watch.node.as_deref() == Some("all");
    let only: Option<NodeName> =
        watch.node.as_ref().filter(|_| !is_all).map(|name| name.parse()).transpose()?;
    let only = only.filter(|name| name != worker.node.mesh().name());
    if let Some(unknown) = only
        .as_ref()
        .and_then(|name| worker.node.unknown_node_error(name))
        .filter(|_| worker.node.mesh().is_synced())
    {
        bail!(unknown);
    }
    let own = only.is_none().then(|| worker.recorder.subscribe(filter, watch.rate)).transpose()?;
    let (lines, receiver) = mpsc::channel(QUEUE_CAPACITY);
    let node = worker.node.clone();
    let request = TailRequest { filter: watch.filter.clone(), rate: watch.rate.into() };
    tokio::spawn(async move {
        let own = async {
            let Some(mut own) = own else { return };
            while let Some(line) = own.recv().await
                && lines.send(line).await.is_ok()
            {}
        };
        let others = async {
            let mut known = HashSet::new();
            let mut tasks = JoinSet::new();
            while (is_all || only.is_some()) && *node.phase.borrow() != NodePhase::Retired {
                let all = node
                    .mesh()
                    .nodes()
                    .into_iter()
                    .filter(|_| is_all)
                    .filter_map(|it| it.name.parse().ok());
                for name in all.chain(only.clone()).filter(|name| known.insert(name.clone())) {
                    tasks.spawn(read_loop(
                        node.router.mesh.clone(),
                        name,
                        request.clone(),
                        lines.clone(),
                    ));
                }
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::select! { _ = async { tokio::join!(own, others) } => {}, () = lines.closed() => {} }
    });
    Ok(receiver)
}

/// Lets the nodes in `share_with` read this one's tail.
pub fn serve_peers(worker: &Arc<Worker>) {
    let own: Weak<Worker> = Arc::downgrade(worker);
    worker.node.mesh().serve(move |IncomingFlow { entry, request: TailRequest { filter, rate }, channel, .. }| {
        let Some(worker) = own.upgrade() else { return };
        let follow = || worker.recorder.subscribe(filter.parse()?, rate.min(MAX_RATE.into()) as u32);
        let refusal = |reason, why: anyhow::Error| CloseReason::new(reason, Party::Node).with_detail(why);
        let mut lines = match authorize(&worker, &entry).map_err(|why| refusal(CloseCode::Denied, why)).and_then(|()| follow().map_err(|why| refusal(CloseCode::FlowLimit, why))) {
            Ok(lines) => lines,
            Err(close_reason) => return channel.close(&close_reason),
        };
        channel.confirm_connected();
        tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(channel.into_io());
            let write = async {
                loop {
                    let line = timeout(POLL_INTERVAL, lines.recv()).await.ok().flatten();
                    authorize(&worker, &entry)?;
                    writer.write_all(line.map(|line| line + "\n").unwrap_or_default().as_bytes()).await?;
                }
            };
            tokio::select! { failure = write => failure, _ = reader.read_u8() => anyhow::Ok(()) }
        });
    });
}

fn authorize(worker: &Worker, reader: &NodeName) -> Result<()> {
    let own = worker.node.mesh().name();
    ensure!(
        worker.share_with.lock().as_ref().is_none_or(|names| names.contains(reader)),
        "{own} does not share its records with {reader}; add it to `share_with` in [records] on {own}"
    );
    Ok(())
}

async fn read_loop(
    mesh: Arc<Mesh>,
    name: NodeName,
    request: TailRequest,
    lines: mpsc::Sender<String>,
) {
    let mut told = None;
    loop {
        let Err(error) = read(&mesh, &name, &request, &lines, &mut told).await else { continue };
        let close_reason = error
            .downcast_ref::<std::io::Error>()
            .and_then(|error| error.get_ref()?.downcast_ref::<CloseReason>());
        let words = format!("no records from {name}: {error}");
        let is_refusal = close_reason.is_some_and(|it| it.code == CloseCode::Denied);
        if told.replace(words.clone()).as_ref() != Some(&words) {
            let _ = lines.send(json!({ "notice": words, "refused": is_refusal }).to_string()).await;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// It ends without an error when that node has a new worker.
async fn read(
    mesh: &Mesh,
    name: &NodeName,
    request: &TailRequest,
    lines: &mpsc::Sender<String>,
    told: &mut Option<String>,
) -> Result<()> {
    let channel = mesh.open(name, Protocol::Tcp, request, CONNECT_TIMEOUT).await?;
    let retirement = channel.peer_draining();
    let mut stream = BufReader::new(channel.into_io());
    let pass_on = async {
        loop {
            let mut line = String::new();
            (&mut stream).take(MAX_LINE).read_line(&mut line).await?;
            let mut record: Map<String, Value> = serde_json::from_str(&line)?;
            // A node speaks for itself alone.
            record.insert("node".into(), name.as_str().into());
            record.remove("notice");
            *told = None;
            lines.send(Value::from(record).to_string()).await?;
        }
    };
    tokio::select! { biased; () = retirement => Ok(()), failure = pass_on => failure }
}
