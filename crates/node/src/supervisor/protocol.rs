//! What a supervisor and a worker say to each other, as JSON. The worker may be of any later
//! version, so these messages only ever grow, and each side skips those that it does not know.
//!
//! The worker's standard output is a stream of lines: [`WorkerCommand`]s to it and [`WorkerEvent`]s from it. Its
//! standard input is the desk, where it makes one [`SupervisorRequest`] at a time and gets descriptors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use farspan_config::ConfigError;
use farspan_net::ListenKey;
use farspan_sandbox::OpenRequest;
use farspan_sys::process::{receive, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::settings::FixedSettings;

const MAX_PACKET: usize = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
pub enum WorkerCommand {
    Reload,
    /// A successor serves.
    Retire,
    /// As by SIGTERM.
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
    /// It has loaded and bound all of the file, and serves.
    Ready {
        version: String,
    },
    Failed {
        why: String,
        is_configuration: bool,
    },
    /// A reload is over, either way.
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

/// The error that an [`WorkerEvent::Failed`] stands for.
pub fn failure(why: String, is_configuration: bool) -> anyhow::Error {
    if is_configuration { ConfigError::new(why).into() } else { anyhow::anyhow!(why) }
}

/// The new worker. Its JSON form is public.
#[derive(Clone, Serialize, Deserialize)]
pub struct Upgraded {
    pub pid: u32,
    pub version: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "errand", rename_all = "snake_case")]
pub(super) enum SupervisorRequest {
    /// Yields a [`WorkerInit`], the worker's own inlet, and then each elder's.
    Hello,
    Bind {
        spot: ListenKey,
        count: usize,
    },
    Release {
        spot: ListenKey,
    },
    /// Comes with a descriptor for each name, to be held in place of the earlier ones.
    Keep {
        names: Vec<String>,
    },
    /// Yields those names and descriptors.
    Kept,
    /// Yields a descriptor, or else the number of an error.
    Open {
        wish: OpenRequest,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WorkerInit {
    pub run: u64,
    pub generation: u64,
    /// The generations of the other workers.
    pub elders: Vec<u64>,
    pub fixed: FixedSettings,
}

/// A packet that is followed by one more for each descriptor.
#[derive(Serialize, Deserialize)]
struct FdMessage<T> {
    content: T,
    descriptors: usize,
}

pub(super) fn send_with_fds(
    desk: impl AsFd,
    content: &impl Serialize,
    descriptors: &[impl AsFd],
) -> io::Result<()> {
    send(
        &desk,
        &serde_json::to_vec(&FdMessage { content, descriptors: descriptors.len() })?,
        None,
    )?;
    descriptors.iter().try_for_each(|descriptor| send(&desk, b"+", Some(descriptor.as_fd())))
}

/// Blocks. It takes the whole parcel even if it must fail, so that the next one is read rightly.
pub(super) fn recv_with_fds<T: DeserializeOwned>(desk: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut buffer = vec![0; MAX_PACKET];
    let length = match receive(&desk, &mut buffer)?.length {
        0 => return Err(io::ErrorKind::BrokenPipe.into()),
        length => length,
    };
    let outgoing: FdMessage<serde_json::Value> = serde_json::from_slice(&buffer[..length])?;
    let next = |_| {
        receive(&desk, &mut buffer)?.descriptor.unwrap_or(Err(io::ErrorKind::BrokenPipe.into()))
    };
    let descriptors: Vec<_> = (0..outgoing.descriptors).map(next).collect();
    Ok((
        serde_json::from_value(outgoing.content)?,
        descriptors.into_iter().collect::<io::Result<_>>()?,
    ))
}
