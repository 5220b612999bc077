//! Reloads. A worker runs its file merged with the fleet's revision. When either changes, it is
//! merged with the current form of the other, and the result takes effect whole or not at all.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use farspan_fleet::{Revision, RevisionRunner};
use farspan_model::NodeName;
use serde::{Deserialize, Serialize};
use tracing::{error, info};

use super::Worker;
use crate::config::Config;
use crate::control::ControlRequest;
use crate::membership::Membership;
use crate::settings::FixedSettings;
use crate::supervisor::WorkerEvent;
use crate::text::plural;
use crate::{control, settings};

pub(super) struct ConfigSources {
    pub file: Config,
    pub revision: Option<Revision>,
}

/// The settings that a reload cannot change, by what it takes to change them.
pub(super) struct StartupSettings {
    until_restart: FixedSettings,
    until_upgrade: FixedSettings,
}

/// Applies the revisions of the fleet's follower to the worker.
pub(super) struct FleetRunner(pub Arc<Worker>);

/// The outcome of a reload. Its JSON form is public.
#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    pub file: String,
    pub services: usize,
    /// The number of open flows that were closed because the new rules forbid them.
    pub closed: usize,
}

impl Worker {
    /// Reads the file again and applies it, or changes nothing. It logs the outcome either way.
    pub async fn reload(&self) -> Result<Reloaded> {
        self.node.ensure_serving()?;
        let outcome = self.try_reload().await.context("refused to reload, and changed nothing");
        match &outcome {
            Ok(reloaded) => info!("{reloaded}"),
            Err(why) => error!("{why:#}"),
        }
        let counter = if outcome.is_ok() { &self.reloads_applied } else { &self.reloads_refused };
        counter.fetch_add(1, Relaxed);
        if let Some(supervisor) = &self.supervisor {
            supervisor.send(&WorkerEvent::Reloaded).await;
        }
        outcome
    }

    /// Applies the current rules to a draining worker. Closes the flows that they forbid, and
    /// returns how many it closed.
    pub async fn enforce(&self) -> Result<usize> {
        let pid = std::process::id();
        let log_unreadable = |why: &_| {
            error!("worker {pid} keeps its flows, since it cannot read the file: {why:#}")
        };
        let (_, file_config) = self.load().inspect_err(log_unreadable)?;
        let config = merge_last_good(&file_config, &self.node.registry.node).unwrap_or(file_config);
        self.share_with.lock().clone_from(&config.records.share_with);
        match config.records.load() {
            Ok(settings) => self.recorder.configure(settings),
            Err(why) => error!("worker {pid} keeps its settings for records: {why:#}"),
        }
        match self.node.shield.prepare(&config.shield).await {
            Ok(shield) => self.node.shield.commit(shield),
            Err(why) => error!("worker {pid} keeps its settings for the shield: {why:#}"),
        }
        self.node.enforce(&config).await.inspect_err(log_unreadable)
    }

    /// Has every draining worker [enforce](Self::enforce) the rules, and returns the sum of their
    /// counts.
    pub async fn enforce_on_draining(&self) -> usize {
        control::call_others::<usize>(&self.state_dir, std::process::id(), &ControlRequest::Enforce)
            .await
            .iter()
            .sum()
    }

    async fn try_reload(&self) -> Result<Reloaded> {
        let mut sources = self.sources.lock().await;
        let (file, file_config) = self.load()?;
        let config = merge(&file_config, sources.revision.as_ref(), &self.node.registry.node)?;
        let reloaded = |closed| Reloaded {
            file: file.display().to_string(),
            services: config.services.len(),
            closed,
        };
        let membership = Membership::for_run(file, &config)?;
        self.startup_settings.ensure_same(&StartupSettings::of(&config, &membership))?;
        if !self.sandbox.allows(&config) {
            self.upgrade().await.context(
                "the change needs a new worker, since this one's sandbox does not allow it",
            )?;
            return Ok(reloaded(0));
        }
        let token = config.admin_token()?;
        let records = config.records.load()?;
        let etcd = config.etcd()?;
        let shield = self.node.shield.prepare(&config.shield).await?;
        let closed = self.node.apply(&config).await?;
        self.node.shield.commit(shield);
        self.recorder.configure(records);
        self.share_with.lock().clone_from(&config.records.share_with);
        self.admin_token.send_if_modified(|old| std::mem::replace(old, token) != *old);
        self.settings.lock().clone_from(&config.node);
        self.etcd.send_replace(etcd);
        sources.file = file_config;
        drop(sources);
        Ok(reloaded(closed + self.enforce_on_draining().await))
    }

    fn load(&self) -> Result<(&PathBuf, Config)> {
        let file = self.file.as_ref().context("this node was started with no file")?;
        let config = crate::config::load(file)?;
        ensure!(!config.is_empty, "{} is empty", file.display());
        Ok((file, config))
    }
}

impl StartupSettings {
    pub fn of(config: &Config, membership: &Membership) -> Self {
        Self {
            until_restart: settings::until_restart(config),
            until_upgrade: settings::until_upgrade(config, membership),
        }
    }

    fn ensure_same(&self, new: &Self) -> Result<()> {
        let restart = settings::difference(&self.until_restart, &new.until_restart, "a restart");
        let remedy = "`farspan upgrade` or a restart";
        let upgrade = settings::difference(&self.until_upgrade, &new.until_upgrade, remedy);
        let changes: Vec<_> = restart.into_iter().chain(upgrade).collect();
        ensure!(changes.is_empty(), "{}", changes.join("; "));
        Ok(())
    }
}

impl RevisionRunner for FleetRunner {
    async fn apply(&self, revision: Option<&Revision>) -> Result<()> {
        let Self(worker) = self;
        let mut sources = worker.sources.lock().await;
        let config = merge(&sources.file, revision, &worker.node.registry.node)?;
        if config.fleet.is_some() {
            Membership::of(&config)?;
            worker.node.apply(&config).await?;
        }
        sources.revision = revision.cloned();
        Ok(())
    }

    async fn on_stored(&self) {
        self.0.enforce_on_draining().await;
    }

    async fn is_ready(&self) -> bool {
        self.0.node.not_ready_reason().await.is_none()
    }
}

impl std::fmt::Display for Reloaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { file, services, closed } = self;
        write!(f, "reloaded {file}, with {services} service{}", plural(*services as u64))?;
        match closed {
            0 => Ok(()),
            _ => write!(f, "; closed {closed} flow{} that it forbids", plural(*closed as u64)),
        }
    }
}

pub(super) fn merge(file: &Config, revision: Option<&Revision>, node: &NodeName) -> Result<Config> {
    let Some(Revision { number, text }) = revision else { return Ok(file.clone()) };
    Ok(file.with_revision(text, &format!("revision {number}"), node)?)
}

/// Merges `file` with the last good revision, which is stored in the state folder.
pub fn merge_last_good(file: &Config, node: &NodeName) -> Result<Config> {
    let revision = file
        .fleet
        .as_ref()
        .map(|fleet| farspan_fleet::last_good(&file.node.state_dir, &fleet.etcd))
        .transpose()?
        .flatten();
    merge(file, revision.as_ref(), node)
}
