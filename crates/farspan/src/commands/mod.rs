//! The commands, and what they share: the configuration file and the log.

pub mod attach;
pub mod change;
pub mod check;
pub mod connect;
pub mod doctor;
pub mod fleet;
pub mod flows;
pub mod manual;
pub mod mesh;
pub mod query;
pub mod report;
pub mod run;
pub mod shield;
pub mod speedtest;
mod starter;
pub mod systemd;
pub mod tail;
pub mod vpn;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use farspan_config::{ConfigError, Plan, locate};
use serde::de::DeserializeOwned;

use crate::control::{self, Request};
use crate::logging::FlowLog;
use crate::membership::{identity, no_mesh};
use crate::output::join;
use crate::state_folder;

pub struct Context {
    /// The file that the user chose, or the first of the usual ones that exists.
    file: Option<PathBuf>,
    is_chosen: bool,
    log: FlowLog,
}

impl Context {
    pub fn new(flag: Option<&Path>, log: FlowLog) -> Self {
        Self {
            file: locate::chosen(flag)
                .or_else(|| locate::candidates().into_iter().find(|path| path.exists())),
            is_chosen: locate::chosen(flag).is_some(),
            log,
        }
    }

    pub fn log(&self) -> FlowLog {
        self.log.clone()
    }

    /// For commands that have nothing to do without a file.
    fn required_plan(&self) -> Result<(&Path, Plan), ConfigError> {
        let Some(file) = &self.file else {
            let places = join(locate::candidates().iter().map(|path| path.display()));
            return Err(ConfigError::new(format!(
                "found no configuration file at {places}; name one with -c, or have one written by \
                 `farspan forward LISTEN TARGET --print-config > farspan.toml`"
            )));
        };
        Ok((file, farspan_config::load(file)?))
    }

    /// Where the running node is, even if its file has been edited badly since it started.
    fn state_dir(&self) -> Result<PathBuf, ConfigError> {
        match (self.plan(), &self.file) {
            (Ok(plan), _) => Ok(plan.node.state_dir),
            (Err(_), Some(file)) if file.is_file() => {
                Ok(farspan_config::state_dir_in(file).unwrap_or(Plan::default().node.state_dir))
            }
            (Err(error), _) => Err(error),
        }
    }

    /// The running node's answer to `request`.
    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        control::ask(&mut self.node().await?, request).await
    }

    async fn node(&self) -> Result<tokio::net::UnixStream> {
        let folder = self.state_dir()?;
        let node = state_folder::connect(&folder).await?;
        if node.is_none() {
            self.plan()?;
        }
        node.with_context(|| {
            format!(
                "no node is running with the state folder {}; start one with `farspan run`{}",
                folder.display(),
                if locate::is_system_file_hidden() {
                    ", or use sudo for the system's node"
                } else {
                    ""
                }
            )
        })
    }

    /// Runs `work`, which needs a node in the mesh. If none is running, this process is one meanwhile, as `plan` says.
    async fn with_node<T>(
        &self,
        plan: impl FnOnce() -> Result<Plan, ConfigError>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if state_folder::connect(&self.state_dir()?).await?.is_some() {
            return work.await;
        }
        let plan = plan()?;
        identity(&plan)?.with_context(|| no_mesh(&plan))?;
        let (started, _folder) = attach::be_the_node(self, plan, &[], Some(1)).await?;
        let node = started.worker.node.clone();
        let outcome = tokio::select! { outcome = work => outcome, outcome = started.run() => return outcome.and(Err(anyhow!("it was interrupted"))) };
        node.stop().await;
        outcome
    }

    /// With no file, every default applies.
    fn plan(&self) -> Result<Plan, ConfigError> {
        self.file.as_deref().map_or_else(|| Ok(Plan::default()), farspan_config::load)
    }
}
