//! `redirect` and `rewrite`. Each puts its own path in the place of the filter's, and keeps the rest.

use farspan_http::proto::location::{PathPrefix, RequestPath};
use http::StatusCode;

use super::Module;
use super::inputs::RequestUrl;

pub(crate) enum Reroute {
    Redirect(StatusCode, String),
    Rewrite(String),
}

pub(super) struct Redirect {
    pub from: PathPrefix,
    pub to: String,
    pub status: StatusCode,
}

pub(super) struct Rewrite {
    pub from: PathPrefix,
    pub to: String,
}

impl Module for Redirect {
    type Input<'a> = RequestUrl<'a>;
    type Output = Reroute;

    /// A destination with a query or a fragment of its own is meant as it stands.
    fn run(&self, RequestUrl { path, query }: RequestUrl<'_>) -> Reroute {
        let location = match query {
            _ if self.to.contains(['?', '#']) => self.to.clone(),
            Some(query) => format!("{}?{query}", replace_prefix(path, &self.from, &self.to)),
            None => replace_prefix(path, &self.from, &self.to),
        };
        Reroute::Redirect(self.status, location)
    }
}

impl Module for Rewrite {
    type Input<'a> = RequestUrl<'a>;
    type Output = Reroute;

    fn run(&self, RequestUrl { path, .. }: RequestUrl<'_>) -> Reroute {
        Reroute::Rewrite(replace_prefix(path, &self.from, &self.to))
    }
}

fn replace_prefix(path: Option<&RequestPath>, from: &PathPrefix, to: &str) -> String {
    match path.map(|path| path.strip_prefix(from)).unwrap_or_default() {
        rest if rest.is_empty() => to.into(),
        rest => format!("{}{rest}", to.trim_end_matches('/')),
    }
}
