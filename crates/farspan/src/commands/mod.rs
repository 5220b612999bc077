//! The commands, and what they share: the configuration file and the log.

pub mod attach;
pub mod backup;
pub mod check;
pub mod connect;
pub mod doctor;
pub mod fleet;
pub mod flows;
pub mod generate;
mod initial_config;
mod join;
pub mod lifecycle;
pub mod mesh;
pub mod on_demand;
pub mod probe;
pub mod query;
pub mod run;
pub mod shield;
mod speedtest;
pub mod status;
pub mod systemd;
pub mod tail;
pub mod vpn;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use farspan_config::{ConfigError, locate};
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::logging::FlowLog;
use farspan_node::membership::{identity, no_mesh_message};
use farspan_node::{control, state_dir};
use on_demand::NodeLease;
use serde::de::DeserializeOwned;

use crate::cli::OnDemandArgs;

pub struct CommandContext {
    /// The file that the user chose, or the first of the usual ones that exists.
    file: Option<PathBuf>,
    is_explicit: bool,
    log: FlowLog,
}

impl CommandContext {
    pub fn new(flag: Option<&Path>, log: FlowLog) -> Result<Self, ConfigError> {
        Ok(match locate::explicit_file(flag) {
            Some(file) => Self { file: Some(file), is_explicit: true, log },
            None => {
                let file = locate::find(farspan_sys::process::effective_uid())?;
                Self { file, is_explicit: false, log }
            }
        })
    }

    /// Makes a context for a command that reads no configuration file.
    pub fn without_file(log: FlowLog) -> Self {
        Self { file: None, is_explicit: false, log }
    }

    pub fn log(&self) -> FlowLog {
        self.log.clone()
    }

    /// Loads the configuration file, and fails if there is none.
    fn required_config(&self) -> Result<(&Path, Config), ConfigError> {
        let Some(file) = &self.file else {
            let places =
                farspan_node::text::join(locate::candidates().iter().map(|path| path.display()));
            return Err(ConfigError::new(format!(
                "found no configuration file at {places}; name one with -c, or have one written by \
                 `farspan forward LISTEN TARGET --print-config > farspan.toml`"
            )));
        };
        Ok((file, farspan_node::config::load(file)?))
    }

    /// Returns the node's state folder, even if its file has become invalid since the node started.
    fn state_dir(&self) -> Result<PathBuf, ConfigError> {
        match (self.config(), &self.file) {
            (Ok(config), _) => Ok(config.node.state_dir),
            (Err(_), Some(file)) if file.is_file() => Ok(farspan_node::config::state_dir_in(file)
                .unwrap_or(Config::default().node.state_dir)),
            (Err(error), _) => Err(error),
        }
    }

    /// Sends `request` to the running node, and returns the reply.
    async fn call<T: DeserializeOwned>(&self, request: &ControlRequest) -> Result<T> {
        control::call(&mut self.connect().await?, request).await
    }

    async fn connect(&self) -> Result<tokio::net::UnixStream> {
        let folder = self.state_dir()?;
        let node = state_dir::connect(&folder).await?;
        if node.is_none() {
            self.config()?;
        }
        node.with_context(|| {
            let is_hidden = locate::is_system_file_hidden();
            format!(
                "no node is running with the state folder {}; start one with `farspan run`{}",
                folder.display(),
                if is_hidden { ", or use sudo for the system's node" } else { "" }
            )
        })
    }

    /// Runs `work`, which needs a node in the mesh. If none is running, one starts for it.
    async fn with_node<T>(
        &self,
        options: OnDemandArgs,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let has_mesh =
            |config: &Config| identity(config)?.map(drop).with_context(|| no_mesh_message(config));
        let lease = NodeLease::acquire(self, options, has_mesh).await?;
        let outcome = work.await;
        lease.release().await;
        outcome
    }

    /// Loads the configuration file. Without one, every default applies.
    fn config(&self) -> Result<Config, ConfigError> {
        self.file.as_deref().map_or_else(|| Ok(Config::default()), farspan_node::config::load)
    }
}
