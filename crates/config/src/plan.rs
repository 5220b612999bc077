//! The compiled configuration. Every value in it has been checked, and every default filled in.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::{Authority, Expose, NodeName, Protocol, Target};
use farspan_wire::Token;

use crate::{ConfigError, locate};

/// A byte of each QUIC connection ID names the thread.
pub const MAX_THREADS: usize = 256;

const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// RFC 4787 §4.3 asks this much of a NAT, so applications are built to keep alive within it.
const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub node: Node,
    pub mesh: Mesh,
    pub forwards: Vec<Forward>,
}

#[derive(Debug, Clone)]
pub struct Node {
    /// When absent, the name in the node's certificate, or else the host name.
    pub name: Option<NodeName>,
    pub state_dir: PathBuf,
    pub threads: usize,
    pub drain_timeout: Duration,
    pub memory_limit: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Mesh {
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<Authority>,
    pub expose: Expose,
    pub join: Option<Secret>,
}

#[derive(Debug, Clone)]
pub struct Forward {
    pub name: Arc<str>,
    pub listen: Vec<SocketAddr>,
    pub protocols: &'static [Protocol],
    /// Never empty.
    pub to: Vec<Arc<Target>>,
    pub idle_timeout: Option<Duration>,
}

/// Where a join token comes from. It is fetched only when needed, so its file or variable can be
/// removed once the node has joined.
#[derive(Debug, Clone)]
pub enum Secret {
    Given(Box<Token>),
    File(PathBuf),
    Env(String),
}

impl Default for Node {
    fn default() -> Self {
        Self {
            name: None,
            state_dir: locate::default_state_dir(),
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            drain_timeout: Duration::from_secs(600),
            memory_limit: 1 << 30,
        }
    }
}

impl Forward {
    pub fn idle_timeout_for(&self, protocol: Protocol) -> Duration {
        self.idle_timeout.unwrap_or(match protocol {
            Protocol::Tcp => TCP_IDLE_TIMEOUT,
            Protocol::Udp => UDP_IDLE_TIMEOUT,
        })
    }

    /// The nodes that its targets name.
    pub fn exits(&self) -> impl Iterator<Item = &NodeName> {
        self.to.iter().filter_map(|target| target.exit.as_ref())
    }
}

impl Secret {
    pub fn token(&self) -> Result<Token, ConfigError> {
        let (source, text) = match self {
            Self::Given(token) => return Ok((**token).clone()),
            Self::File(path) => (format!("the file {}", path.display()), crate::read_text(path)),
            Self::Env(name) => (
                format!("the variable {name}"),
                std::env::var(name).map_err(|_| "it is not set".into()),
            ),
        };
        text.and_then(|text| text.parse::<Token>().map_err(|error| error.to_string())).map_err(
            |why| {
                ConfigError::new(format!(
                    "`join` in [mesh] takes its token from {source}, but {why}"
                ))
            },
        )
    }
}
