//! `[acme]` in the configuration file.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use farspan_config::keys::{ca_file, secret};
use farspan_config::reader::{Result, Value};
use farspan_config::{ConfigError, Secret};
use farspan_model::{CaFile, NodeName, ParseError};

use crate::{AcmeDirectory, AcmeSettings};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

#[derive(Debug, Clone)]
pub struct AcmeConfig {
    pub email: Option<String>,
    /// Never empty.
    pub directories: Vec<DirectoryConfig>,
    pub ca: Option<CaFile>,
    pub preferred_chain: Option<String>,
    /// The nodes whose challenges this one answers.
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone)]
pub struct DirectoryConfig {
    pub url: String,
    /// The ID and the key of an external account.
    pub external_account: Option<(String, Secret)>,
}

impl Default for AcmeConfig {
    fn default() -> Self {
        let directories =
            vec![DirectoryConfig { url: LETS_ENCRYPT.into(), external_account: None }];
        Self { email: None, directories, ca: None, preferred_chain: None, nodes: Vec::new() }
    }
}

impl AcmeConfig {
    pub fn parse(value: Value<'_>, folder: &Path) -> Result<Self> {
        let table = value.table(
            "[acme]",
            &["email", "directories", "ca", "verify", "preferred_chain", "nodes"],
        )?;
        let email = |text: &str| match text.split_once('@') {
            Some((user, domain))
                if !user.is_empty() && domain.contains('.') && !text.contains([' ', ',', ':']) =>
            {
                Ok(text.into())
            }
            _ => Err(ParseError::new(
                format!("{text:?} is not an email address"),
                "write one, like ops@example.com",
            )),
        };
        let directories = table
            .optional("directories", |all| all.nonempty_list(|value| directory(value, folder)))?;
        Ok(Self {
            email: table.optional("email", |value| value.parse_with(email))?,
            directories: directories.unwrap_or(Self::default().directories),
            ca: ca_file(&table, folder)?,
            preferred_chain: table.optional("preferred_chain", Value::text)?,
            nodes: table.list("nodes", Value::parse)?,
        })
    }

    /// Reads the keys of the external accounts.
    pub fn load(&self) -> Result<AcmeSettings, ConfigError> {
        let Self { email, directories, ca, preferred_chain, nodes } = self.clone();
        let load = |directory: DirectoryConfig| {
            Ok(AcmeDirectory {
                external_account: directory.external_account()?,
                url: directory.url,
            })
        };
        let directories = directories.into_iter().map(load).collect::<Result<_, _>>()?;
        Ok(AcmeSettings { email, directories, ca, preferred_chain, nodes })
    }
}

impl DirectoryConfig {
    fn external_account(&self) -> Result<Option<(String, Vec<u8>)>, ConfigError> {
        let Some((id, secret)) = &self.external_account else { return Ok(None) };
        let decode = |text: &str| {
            let text = text.trim_end_matches('=').replace('+', "-").replace('/', "_");
            BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| "it is not base64")
        };
        Ok(Some((id.clone(), secret.reveal("`hmac` in [acme]", decode)?)))
    }
}

fn directory(value: Value<'_>, folder: &Path) -> Result<DirectoryConfig> {
    let url = |text: &str| match text.strip_prefix("https://") {
        Some(rest) if !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Ok(text.into())
        }
        _ => Err(ParseError::new(
            format!("{text:?} is not an https URL"),
            "write it like https://acme.example.com/directory",
        )),
    };
    if !value.is_table() {
        return Ok(DirectoryConfig { url: value.parse_with(url)?, external_account: None });
    }
    let table = value.table("a directory with an external account", &["url", "key_id", "hmac"])?;
    Ok(DirectoryConfig {
        url: table.require("url", "https://acme.example.com/directory")?.parse_with(url)?,
        external_account: Some((
            table.require("key_id", "ID")?.text()?,
            secret(table.require("hmac", "KEY")?, folder)?,
        )),
    })
}
