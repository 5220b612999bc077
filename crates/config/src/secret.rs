//! A value that is never printed. It is fetched only when needed, so a join token's file or
//! variable can be removed once the node has joined.

use std::fmt;
use std::path::PathBuf;

use crate::ConfigError;

#[derive(Clone)]
pub enum Secret {
    Given(String),
    File(PathBuf),
    Env(String),
}

impl Secret {
    /// The value, as `parse` reads it. `key` says where in the file the secret stands.
    pub fn reveal<T, E: fmt::Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        let (source, text) = match self {
            Self::Given(text) => ("the file itself".into(), Ok(text.clone())),
            Self::File(path) => (format!("the file {}", path.display()), crate::read_text(path)),
            Self::Env(name) => (
                format!("the variable {name}"),
                std::env::var(name).map_err(|_| "it is not set; a running node has only the variables that it was started with".into()),
            ),
        };
        let value = text.and_then(|text| match text.trim_start_matches('\u{feff}').trim() {
            "" => Err("it is empty".into()),
            text => parse(text).map_err(|error| error.to_string()),
        });
        value.map_err(|why| ConfigError::new(format!("{key} comes from {source}, but {why}")))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
