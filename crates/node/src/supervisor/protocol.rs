//! The JSON protocol between a supervisor and its workers. A worker may be of any later version, so
//! messages and fields are only ever added, and each side skips the messages that it does not know.
//!
//! The worker's standard output is a stream socket. It carries [`WorkerCommand`]s to the worker and
//! [`WorkerEvent`]s back, one on each line. Its standard input is a packet socket, on which it
//! makes one [`SupervisorRequest`] at a time and receives descriptors.
//!
//! The names in the JSON are fixed, since other versions speak them. Some differ from ours in Rust.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use farspan_config::ConfigError;
use farspan_net::ListenKey;
use farspan_sandbox::OpenRequest;
use farspan_sys::process::{receive, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

use crate::settings::FixedSettings;

const MAX_PACKET: usize = 64 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
pub enum WorkerCommand {
    Reload,
    /// Leave new flows to the successor, which serves already.
    Retire,
    /// Stop gracefully, as on SIGTERM.
    Drain,
    Stop,
    /// The answer to [`WorkerEvent::WantsUpgrade`].
    Upgraded {
        outcome: Result<Upgraded, String>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum WorkerEvent {
    /// The worker has loaded its configuration, bound every port and begun to serve.
    Ready {
        version: String,
    },
    Failed {
        why: String,
        is_configuration: bool,
    },
    /// A reload has finished, whether it was applied or refused.
    Reloaded,
    WantsUpgrade,
    /// `farspan drain` has told the node to stop.
    Draining,
}

impl WorkerEvent {
    pub fn failed(error: &anyhow::Error) -> Self {
        Self::Failed { why: format!("{error:#}"), is_configuration: error.is::<ConfigError>() }
    }
}

/// Rebuilds the error that a [`WorkerEvent::Failed`] carries.
pub fn startup_error(why: String, is_configuration: bool) -> anyhow::Error {
    if is_configuration { ConfigError::new(why).into() } else { anyhow::anyhow!(why) }
}

/// The worker that an upgrade has started. Its JSON form is public.
#[derive(Clone, Serialize, Deserialize)]
pub struct Upgraded {
    pub pid: u32,
    pub version: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "errand", rename_all = "snake_case")]
pub(super) enum SupervisorRequest {
    /// Returns a [`WorkerInit`]. The descriptors are the socket on which the worker receives QUIC
    /// packets, and then one that sends to each of its `predecessors`.
    Hello,
    /// Returns `count` listening sockets, or as many as are bound to `listen_key` already.
    Bind {
        #[serde(rename = "spot")]
        listen_key: ListenKey,
        count: usize,
    },
    Release {
        #[serde(rename = "spot")]
        listen_key: ListenKey,
    },
    /// Replaces the stored descriptors. The request carries one for each name.
    #[serde(rename = "keep")]
    StoreFds { names: Vec<String> },
    /// Returns the stored names and descriptors.
    #[serde(rename = "kept")]
    LoadFds,
    /// Returns null with a descriptor, or else an `errno`.
    Open {
        #[serde(rename = "wish")]
        request: OpenRequest,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WorkerInit {
    pub run: u64,
    pub generation: u64,
    /// The generations of the workers that are still running.
    #[serde(rename = "elders")]
    pub predecessors: Vec<u64>,
    pub fixed: FixedSettings,
}

/// The first packet of a message. One more packet follows for each descriptor.
#[derive(Serialize, Deserialize)]
struct FdMessage<T> {
    content: T,
    descriptors: usize,
}

/// Errors are ignored. A peer that does not read has exited or stopped, which is noticed elsewhere.
pub(super) async fn send_line(writer: &mut OwnedWriteHalf, message: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = timeout(SEND_TIMEOUT, writer.write_all((line + "\n").as_bytes())).await;
    }
}

/// Returns the next message that this version knows, or `None` once the peer has gone.
pub(super) async fn recv_line<T: DeserializeOwned>(
    lines: &mut Lines<BufReader<OwnedReadHalf>>,
) -> Option<T> {
    loop {
        if let Ok(message) = serde_json::from_str(&lines.next_line().await.ok()??) {
            return Some(message);
        }
    }
}

pub(super) fn send_with_fds(
    socket: impl AsFd,
    content: &impl Serialize,
    descriptors: &[impl AsFd],
) -> io::Result<()> {
    let packet = serde_json::to_vec(&FdMessage { content, descriptors: descriptors.len() })?;
    send(&socket, &packet, None)?;
    descriptors.iter().try_for_each(|descriptor| send(&socket, b"+", Some(descriptor.as_fd())))
}

/// Blocks until a message arrives. It reads every packet even of a message that it cannot use, so
/// that the next message is read from its start.
pub(super) fn recv_with_fds<T: DeserializeOwned>(
    socket: impl AsFd,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut buffer = vec![0; MAX_PACKET];
    let length = match receive(&socket, &mut buffer)?.length {
        0 => return Err(io::ErrorKind::BrokenPipe.into()),
        length => length,
    };
    let message: FdMessage<serde_json::Value> = serde_json::from_slice(&buffer[..length])?;
    let next = |_| {
        receive(&socket, &mut buffer)?.descriptor.unwrap_or(Err(io::ErrorKind::BrokenPipe.into()))
    };
    let descriptors: Vec<_> = (0..message.descriptors).map(next).collect();
    let content = serde_json::from_value(message.content)?;
    Ok((content, descriptors.into_iter().collect::<io::Result<_>>()?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn assert_round_trip<T: Serialize + DeserializeOwned>(message: Value) {
        assert_eq!(json!(T::deserialize(&message).unwrap()), message);
    }

    #[test]
    fn requests_keep_the_form_that_a_running_supervisor_reads() {
        let key =
            json!({"address": "[::]:1", "udp": true, "mptcp": false, "quic": true, "owner": null});
        for request in [
            json!({"errand": "hello"}),
            json!({"errand": "bind", "spot": key, "count": 2}),
            json!({"errand": "release", "spot": key}),
            json!({"errand": "keep", "names": ["eth0"]}),
            json!({"errand": "kept"}),
            json!({"errand": "open", "wish": {"file": {"Unix": [47]}}}),
        ] {
            assert_round_trip::<SupervisorRequest>(request);
        }
        assert_round_trip::<WorkerInit>(
            json!({"run": 7, "generation": 2, "elders": [1], "fixed": {}}),
        );
    }
}
