//! `farspan tail` and `/api/tail`. The live records of this node and of others are merged into one
//! stream of JSON lines. The stream also has notices, which say why a node's records are missing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Parser, value_parser};
use farspan_flow::{Channel, EarlyData};
use farspan_mesh::proto::requests::TailRequest;
use farspan_mesh::{IncomingFlow, Mesh};
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol};
use farspan_net::CONNECT_TIMEOUT;
use farspan_records::tail::{DEFAULT_RATE, MAX_RATE, MIN_RATE};
use futures_util::future::join;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::node::{Node, NodePhase};
use crate::worker::Worker;

const MAX_LINE: u64 = 16 << 10;
/// How often a tail looks for new nodes, retries a failed node, and checks `share_with` again.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// When this many lines wait, the sources wait too, and each node samples its records.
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
    #[arg(long, value_name = "N", default_value_t = DEFAULT_RATE)]
    #[arg(value_parser = value_parser!(u32).range(i64::from(MIN_RATE)..=i64::from(MAX_RATE)))]
    pub rate: u32,
}

/// The other nodes that a tail reads.
enum Peers {
    None,
    One(NodeName),
    All,
}

/// Copies the tail of one other node into the merged stream.
struct PeerReader {
    mesh: Arc<Mesh>,
    name: NodeName,
    request: TailRequest,
    lines: mpsc::Sender<String>,
    /// The notice that was sent since the last record, which is not repeated.
    last_notice: Option<String>,
}

/// Starts a tail, which runs until the receiver is dropped.
pub(crate) fn follow(worker: &Arc<Worker>, params: &TailParams) -> Result<mpsc::Receiver<String>> {
    let filter = params.filter.parse()?;
    let peers = Peers::named(params.node.as_deref(), &worker.node)?;
    let local = match peers {
        Peers::One(_) => None,
        Peers::None | Peers::All => Some(worker.recorder.subscribe(filter, params.rate)?),
    };
    let (lines, receiver) = mpsc::channel(QUEUE_CAPACITY);
    let node = worker.node.clone();
    let request = TailRequest { filter: params.filter.clone(), rate: params.rate.into() };
    tokio::spawn(async move {
        let local = async {
            let Some(mut local) = local else { return };
            while let Some(line) = local.recv().await
                && lines.send(line).await.is_ok()
            {}
        };
        tokio::select! {
            _ = join(local, peers.follow(&node, request, &lines)) => {}
            () = lines.closed() => {}
        }
    });
    Ok(receiver)
}

/// Lets the nodes in `share_with` read the tail of this one.
pub(crate) fn serve_peers(worker: &Arc<Worker>) {
    let weak = Arc::downgrade(worker);
    worker.node.mesh().serve(move |incoming| {
        if let Some(worker) = weak.upgrade() {
            serve_peer(worker, incoming);
        }
    });
}

fn serve_peer(worker: Arc<Worker>, incoming: IncomingFlow<TailRequest>) {
    let IncomingFlow { entry, request: TailRequest { filter, rate }, channel, .. } = incoming;
    let refuse = |code: CloseCode, why| channel.close(&code.by(Party::Node).with_detail(why));
    if let Err(why) = authorize(&worker, &entry) {
        return refuse(CloseCode::Denied, why);
    }
    let subscribe = || worker.recorder.subscribe(filter.parse()?, rate.min(MAX_RATE.into()) as u32);
    let mut lines = match subscribe() {
        Ok(lines) => lines,
        Err(why) => return refuse(CloseCode::FlowLimit, why),
    };
    channel.confirm_connected();
    tokio::spawn(async move {
        let (mut reader, mut writer) = tokio::io::split(channel.into_io());
        let write = async {
            loop {
                let line = timeout(POLL_INTERVAL, lines.recv()).await.ok().flatten();
                authorize(&worker, &entry)?;
                if let Some(line) = line {
                    writer.write_all((line + "\n").as_bytes()).await?;
                }
            }
        };
        tokio::select! {
            failure = write => failure,
            _ = reader.read_u8() => anyhow::Ok(()),
        }
    });
}

fn authorize(worker: &Worker, reader: &NodeName) -> Result<()> {
    let local = worker.node.mesh().name();
    ensure!(
        worker.share_with.lock().as_ref().is_none_or(|names| names.contains(reader)),
        "{local} does not share its records with {reader}; add it to `share_with` in [records] on \
         {local}"
    );
    Ok(())
}

impl Peers {
    fn named(name: Option<&str>, node: &Node) -> Result<Self> {
        let name: NodeName = match name {
            None => return Ok(Self::None),
            Some("all") => return Ok(Self::All),
            Some(name) => name.parse()?,
        };
        match node.unknown_node_error(&name) {
            _ if name == *node.mesh().name() => Ok(Self::None),
            Some(error) if node.mesh().is_synced() => bail!(error),
            _ => Ok(Self::One(name)),
        }
    }

    /// Reads the peers until this worker retires. Its successor then reads them.
    async fn follow(&self, node: &Node, request: TailRequest, lines: &mpsc::Sender<String>) {
        let mesh = &node.router.mesh;
        let mut known = HashSet::new();
        let mut readers = JoinSet::new();
        while *node.phase.borrow() != NodePhase::Retired {
            let names = match self {
                Self::None => return,
                Self::One(name) => vec![name.clone()],
                Self::All => {
                    mesh.nodes().iter().filter_map(|peer| peer.name.parse().ok()).collect()
                }
            };
            for name in names.into_iter().filter(|name| known.insert(name.clone())) {
                let request = request.clone();
                let lines = lines.clone();
                let mesh = mesh.clone();
                readers.spawn(PeerReader { mesh, name, request, lines, last_notice: None }.run());
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

impl PeerReader {
    async fn run(mut self) {
        loop {
            let Err(error) = self.read().await else { continue };
            let close_reason = error
                .downcast_ref::<std::io::Error>()
                .and_then(|error| error.get_ref()?.downcast_ref::<CloseReason>());
            let is_refusal = close_reason.is_some_and(|reason| reason.code == CloseCode::Denied);
            let notice = format!("no records from {}: {error}", self.name);
            if self.last_notice.as_ref() != Some(&notice) {
                let line = json!({ "notice": notice, "refused": is_refusal }).to_string();
                let _ = self.lines.send(line).await;
                self.last_notice = Some(notice);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns without an error when the peer has a new worker.
    async fn read(&mut self) -> Result<()> {
        let channel =
            self.mesh.open(&self.name, Protocol::Tcp, &self.request, CONNECT_TIMEOUT).await?;
        let peer_draining = channel.peer_draining();
        let mut stream = BufReader::new(channel.into_io());
        let copy = async {
            loop {
                let mut line = String::new();
                (&mut stream).take(MAX_LINE).read_line(&mut line).await?;
                let mut record: Map<String, Value> = serde_json::from_str(&line)?;
                // A peer must not forge a notice or another node's record.
                record.insert("node".into(), self.name.as_str().into());
                record.remove("notice");
                self.last_notice = None;
                self.lines.send(Value::from(record).to_string()).await?;
            }
        };
        tokio::select! {
            biased;
            () = peer_draining => Ok(()),
            failure = copy => failure,
        }
    }
}
