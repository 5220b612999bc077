//! `[node]` and `[admin]`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use farspan_config::keys::secret;
use farspan_config::reader::{Result, Value};
use farspan_config::{Secret, locate};
use farspan_model::units::parse_size;
use farspan_model::{NodeName, ParseError, Protocol, parse_listen};
use farspan_service::config::PortMap;

/// A byte of each QUIC connection ID names the thread.
pub const MAX_THREADS: usize = 256;

/// How long open flows may run on after an upgrade or `farspan drain`, unless the file says.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);
/// The same after SIGTERM. The ports are closed meanwhile, and Docker kills after 10 s.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Below this, the fixed buffers of a trunk would not fit.
const MIN_MEMORY: u64 = 8 << 20;

#[derive(Debug, Clone)]
pub struct NodeConfig {
    /// When absent, the name in the node's certificate, or else the host name.
    pub name: Option<NodeName>,
    pub state_dir: PathBuf,
    pub threads: usize,
    pub drain_timeout: Option<Duration>,
    pub memory_limit: usize,
    pub user: Option<String>,
    pub has_sandbox: bool,
}

#[derive(Debug, Clone)]
pub struct AdminConfig {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            name: None,
            state_dir: locate::default_state_dir(),
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            drain_timeout: None,
            memory_limit: 1 << 30,
            user: None,
            has_sandbox: true,
        }
    }
}

impl NodeConfig {
    pub fn drain_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(DRAIN_TIMEOUT)
    }

    pub fn stop_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(STOP_TIMEOUT)
    }

    pub fn parse(value: Value<'_>, folder: &Path) -> Result<Self> {
        let table = value.table(
            "[node]",
            &["name", "state_dir", "threads", "drain_timeout", "memory_limit", "user", "sandbox"],
        )?;
        let default = Self::default();
        Ok(Self {
            name: table.optional("name", Value::parse)?,
            state_dir: table
                .optional("state_dir", |value| value.path(folder))?
                .unwrap_or(default.state_dir),
            threads: table
                .optional("threads", |value| value.count(MAX_THREADS))?
                .unwrap_or(default.threads),
            drain_timeout: table.optional("drain_timeout", Value::duration)?,
            memory_limit: table
                .optional("memory_limit", memory_limit)?
                .unwrap_or(default.memory_limit),
            user: table.optional("user", |value| value.parse_with(user))?,
            has_sandbox: table.optional("sandbox", Value::boolean)?.unwrap_or(default.has_sandbox),
        })
    }
}

fn user(name: &str) -> Result<String, ParseError> {
    match !name.is_empty()
        && !name.contains(|c: char| c.is_whitespace() || c.is_control() || c == ':')
    {
        true => Ok(name.into()),
        false => Err(ParseError::new(
            format!("{name:?} is not the name of a user"),
            "write one name or number, like \"farspan\"",
        )),
    }
}

fn memory_limit(value: Value<'_>) -> Result<usize> {
    match value.parse_with(parse_size)? {
        ..MIN_MEMORY => Err(value.error("`memory_limit` is too small", "8MiB is the least")),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

impl AdminConfig {
    pub fn parse(value: Value<'_>, folder: &Path, ports: &mut PortMap) -> Result<Self> {
        let table = value.table("[admin]", &["listen", "token"])?;
        let listen = table.require("listen", "127.0.0.1:9180")?;
        let address = listen.parse_with(|text| {
            ports.reserve_exclusive(parse_listen(text)?, Protocol::Tcp, "[admin]")
        })?;
        let token = table.optional("token", |value| secret(value, folder))?;
        if token.is_none() && !address.ip().is_loopback() {
            return Err(listen.error(
                "off loopback, [admin] needs a `token`",
                "add token = { file = \"admin.token\" }",
            ));
        }
        Ok(Self { listen: address, token })
    }
}
