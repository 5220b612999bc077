//! The `[relay.NAME]` table: another proxy, which services name in `through`.

use std::path::Path;

use anyhow::Context;
use farspan_config::Secret;
use farspan_config::keys::{ca_file, check_name, secret};
use farspan_config::reader::{Result, Value};
use farspan_model::{CaFile, HttpVersion, RelayUrl, Scheme};

use crate::RelayHop;

#[derive(Debug, Clone)]
pub struct RelayConfig {
    pub name: String,
    pub url: RelayUrl,
    pub secret: Option<Secret>,
    /// `None` means the best version that works.
    pub http: Option<HttpVersion>,
    pub ca: Option<CaFile>,
}

impl RelayConfig {
    /// Reads the relay's secret and its CA.
    pub fn load(&self) -> anyhow::Result<RelayHop> {
        let Self { name, secret, .. } = self;
        let key = format!("`secret` in [relay.{name}]");
        let secret =
            secret.as_ref().map(|secret| secret.reveal(&key, str::parse::<String>)).transpose()?;
        RelayHop::new(self, secret.as_deref()).with_context(|| format!("relay {name}"))
    }

    pub fn parse(name: &str, value: Value<'_>, folder: &Path) -> Result<RelayConfig> {
        let table = value.table("[relay]", &["url", "secret", "http", "ca", "verify"])?;
        check_name(name, "relay").map_err(|error| value.error(error.problem, error.hint))?;
        let url_value = table.require("url", "https://relay.example.com")?;
        let mut url: RelayUrl = url_value.parse()?;
        let password = url.password.take().map(Secret::Inline);
        if password.is_some() {
            table.forbid(
                "secret",
                "cannot stand beside a password in `url`",
                "keep one of the two",
            )?;
        }
        let secret = table.optional("secret", |value| secret(value, folder))?.or(password);
        match (&url.user, &secret) {
            (Some(_), None) => {
                let hint = "write USER:PASSWORD@HOST, or in a file add secret = { file = \"relay.secret\" }";
                return Err(url_value.error("this URL has a user and no password", hint));
            }
            (None, Some(_)) if url.scheme == Scheme::Socks5 => {
                return Err(url_value
                    .error("SOCKS5 needs a user for its `secret`", "write socks5://USER@HOST"));
            }
            _ => {}
        }
        let versions = HttpVersion::ALL.iter().map(|&version| (version.word(), Some(version)));
        let versions: Vec<_> = [("auto", None)].into_iter().chain(versions).collect();
        let http = table
            .optional("http", |value| value.keyword("a version of HTTP", &versions))?
            .flatten();
        if url.scheme != Scheme::Https {
            table.forbid("ca", "is for an https URL", "remove it")?;
            if http
                .is_some_and(|version| version != HttpVersion::One || url.scheme == Scheme::Socks5)
            {
                table.forbid(
                    "http",
                    "does not suit this URL",
                    "HTTP/2 and 3 need https, and SOCKS5 is not HTTP",
                )?;
            }
        }
        Ok(RelayConfig { name: name.into(), url, secret, http, ca: ca_file(&table, folder)? })
    }
}
