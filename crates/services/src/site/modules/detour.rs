//! `redirect` and `rewrite`. Each puts its own path in the place of the filter's, and keeps the rest.

use farspan_wire::location::{Path, Prefix};
use http::StatusCode;

use super::Module;
use super::inputs::Url;

pub(in crate::site) enum Detour {
    Redirect(StatusCode, String),
    Rewrite(String),
}

pub(super) struct Redirect {
    pub from: Prefix,
    pub to: String,
    pub status: StatusCode,
}

pub(super) struct Rewrite {
    pub from: Prefix,
    pub to: String,
}

impl Module for Redirect {
    type Input<'a> = Url<'a>;
    type Output = Detour;

    /// A destination with a query or a fragment of its own is meant as it stands.
    fn run(&self, Url { path, query }: Url<'_>) -> Detour {
        let location = match query {
            _ if self.to.contains(['?', '#']) => self.to.clone(),
            Some(query) => format!("{}?{query}", moved(path, &self.from, &self.to)),
            None => moved(path, &self.from, &self.to),
        };
        Detour::Redirect(self.status, location)
    }
}

impl Module for Rewrite {
    type Input<'a> = Url<'a>;
    type Output = Detour;

    fn run(&self, Url { path, .. }: Url<'_>) -> Detour {
        Detour::Rewrite(moved(path, &self.from, &self.to))
    }
}

fn moved(path: Option<&Path>, from: &Prefix, to: &str) -> String {
    match path.map(|path| path.below(from)).unwrap_or_default() {
        rest if rest.is_empty() => to.into(),
        rest => format!("{}{rest}", to.trim_end_matches('/')),
    }
}
