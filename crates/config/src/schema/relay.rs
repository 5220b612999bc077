//! `[relay.NAME]`: another proxy, which services name in `through`.

use std::path::Path;

use farspan_model::{HttpVersion, RelayUrl, Scheme};

use super::{secret, service};
use crate::reader::{Result, Value};
use crate::{RelayConfig, Secret};

pub(super) fn relay(name: &str, value: Value<'_>, folder: &Path) -> Result<RelayConfig> {
    let table = value.table("[relay]", &["url", "secret", "http", "ca", "verify"])?;
    service::check_name(name, "relay").map_err(|error| value.error(error.problem, error.hint))?;
    let place = table.require("url", "https://relay.example.com")?;
    let mut url: RelayUrl = place.parse()?;
    let password = url.password.take().map(Secret::Inline);
    if password.is_some() {
        table.forbid("secret", "cannot stand beside a password in `url`", "keep one of the two")?;
    }
    let secret = table.optional("secret", |value| secret(value, folder))?.or(password);
    match (&url.user, &secret) {
        (Some(_), None) => {
            return Err(place.error(
                "this URL has a user and no password",
                "write USER:PASSWORD@HOST, or in a file add secret = { file = \"relay.secret\" }",
            ));
        }
        (None, Some(_)) if url.scheme == Scheme::Socks5 => {
            return Err(
                place.error("SOCKS5 needs a user for its `secret`", "write socks5://USER@HOST")
            );
        }
        _ => {}
    }
    let versions = HttpVersion::ALL.iter().map(|&it| (it.word(), Some(it)));
    let versions: Vec<_> = [("auto", None)].into_iter().chain(versions).collect();
    let http =
        table.optional("http", |value| value.keyword("a version of HTTP", &versions))?.flatten();
    if url.scheme != Scheme::Https {
        table.forbid("ca", "is for an https URL", "remove it")?;
        if http.is_some_and(|version| version != HttpVersion::One || url.scheme == Scheme::Socks5) {
            table.forbid(
                "http",
                "does not suit this URL",
                "HTTP/2 and 3 need https, and SOCKS5 is not HTTP",
            )?;
        }
    }
    Ok(RelayConfig { name: name.into(), url, secret, http, ca: service::ca_file(&table, folder)? })
}
