//! The commands, and what they share: the configuration file and the log.

pub mod check;
pub mod forward;
pub mod mesh;
pub mod report;
pub mod run;
mod starter;

use std::path::{Path, PathBuf};

use farspan_config::{ConfigError, Plan, locate};

use crate::logging::FlowLog;
use crate::output::join;

pub struct Context {
    /// The file that the user chose, or the first of the usual ones that exists.
    file: Option<PathBuf>,
    log: FlowLog,
}

impl Context {
    pub fn new(flag: Option<&Path>, log: FlowLog) -> Self {
        Self {
            file: locate::chosen(flag)
                .or_else(|| locate::candidates().into_iter().find(|path| path.exists())),
            log,
        }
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

    /// With no file, every default applies.
    fn plan(&self) -> Result<Plan, ConfigError> {
        self.file.as_deref().map_or_else(|| Ok(Plan::default()), farspan_config::load)
    }
}
