//! The protocol of the control socket. A client sends one request as a line of JSON, and each reply
//! is a line with `{"Ok": value}` or `{"Err": text}`. The two sides may be of different versions, so
//! requests and fields are only ever added.

use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

pub(super) const MAX_REQUEST: u64 = 1 << 20;
/// How long one message may take to send or to arrive.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// The byte with which an attached command releases its claims. Any other byte asks for a drain.
pub const RELEASE: u8 = b'-';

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
    /// Asks `node` to log in to a database. `request` is encoded as it is on a trunk.
    Login {
        node: String,
        request: Vec<u8>,
    },
    /// The CA's list of members has changed.
    Roster,
    /// Returns a socket that carries the flow, and later how the flow ended.
    Connect {
        target: String,
    },
    /// Returns a [`SpeedtestProgress`] twice a second, until the client hangs up.
    Speedtest {
        node: String,
        is_download: bool,
    },
    /// Returns null, and then each line of the tail.
    Tail(crate::tail::TailParams),
    /// Writes out the journal before a query. Returns null, or a warning that records are missing.
    Flush,
    Reload,
    Upgrade,
    /// Returns how long the node will wait for its open flows.
    Drain {
        limit: Option<Duration>,
    },
    /// Asks a draining worker to close the flows that the configuration now forbids.
    Enforce,
    /// A successor passes on a PostgreSQL cancel request for a session that it does not have.
    Cancel {
        token: Vec<u8>,
    },
    /// A successor asks for the UDP flows that it can take over.
    #[serde(rename = "ties")]
    UdpHandovers,
    /// A successor asks for the shield's rules and baselines.
    #[serde(rename = "legacy")]
    ShieldHandover,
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
    /// Runs the one service in `config` for as long as the connection lasts. The worker hangs up
    /// when it has a successor, and the command should then attach to that. See also [`RELEASE`].
    Attach {
        config: String,
        /// Whether the forward may name a node that has yet to join.
        #[serde(default)]
        awaits_nodes: bool,
    },
}

/// The bytes that have arrived since a speed test began.
#[derive(Serialize, Deserialize)]
pub struct SpeedtestProgress {
    pub seconds: f64,
    pub bytes: u64,
}

pub async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    Ok(timeout(TIMEOUT, stream.write_all(line.as_bytes())).await??)
}

pub(super) async fn receive<T: DeserializeOwned>(
    stream: &mut UnixStream,
    limit: u64,
    time_limit: Duration,
) -> Result<T> {
    let mut line = String::new();
    timeout(time_limit, BufReader::new(stream.take(limit)).read_line(&mut line)).await??;
    Ok(serde_json::from_str(&line)?)
}

/// Waits until the other end hangs up.
pub async fn wait_closed(stream: &mut UnixStream) {
    let _ = stream.read(&mut [0]).await;
}
