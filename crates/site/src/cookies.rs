//! Keeps a published name from setting cookies for the names of other owners. A cookie keeps its
//! `Domain` only if every name in that domain which this node serves or offers is for the same node.

use std::collections::{HashMap, HashSet};

use farspan_model::{ClaimRule, NameRoutes, NameRule, NodeName};
use farspan_service::ServiceConfig;
use farspan_service::config::HostUse;
use http::header::{Entry, SET_COOKIE};
use http::{HeaderMap, HeaderValue};

use crate::proto::cookie::restrict_domain;

/// Who owns the names in each domain.
#[derive(Default)]
pub(super) struct DomainOwners<'a> {
    /// For each domain, the nodes that every name in it is held by or offered to.
    common: HashMap<Box<str>, Vec<&'a NodeName>>,
    /// The names that a node holds.
    claimed: HashSet<&'a str>,
    /// Whether the most specific wildcard among the offers is for any member.
    is_open: NameRoutes<bool>,
}

impl<'a> DomainOwners<'a> {
    /// `services` must be all that the node runs.
    pub fn new(services: impl Iterator<Item = &'a ServiceConfig>) -> Self {
        let mut owners = Self::default();
        for config in services {
            if let Some(host) = config.claimed_host() {
                owners.claimed.insert(host);
                owners.restrict(domains(host), &Vec::from_iter(config.exits()));
            }
            for (rule, host_use) in config.declared_names().iter() {
                if let NameRule::Exact(name) | NameRule::Wildcard(name) = rule
                    && *host_use == HostUse::Routes
                {
                    owners.restrict(domains(name), &[]);
                }
            }
            for offer in config.virtual_hosts().iter().flat_map(|site| &site.accept_publish) {
                owners.add_offer(offer);
            }
        }
        owners
    }

    /// The values of `Domain` that the holders of `host` may use. Any member could claim a name in
    /// a domain that is open, unless that is itself a name which is held.
    pub fn allowed_for(&self, host: &str) -> Vec<Box<str>> {
        let is_allowed = |domain: &&str| {
            let is_open = self.is_open.get(Some(&format!("*.{domain}"))) == Some(&true);
            self.common.get(*domain).is_some_and(|nodes| !nodes.is_empty())
                && (!is_open || self.claimed.contains(domain))
        };
        domains(host).filter(is_allowed).map(Into::into).collect()
    }

    fn add_offer(&mut self, offer: &'a ClaimRule) {
        let nodes = Vec::from_iter(offer.nodes.iter().flatten());
        let is_open = offer.nodes.is_none();
        let Some(rule) = offer.hosts() else { return };
        match rule {
            NameRule::Wildcard(parent) if !is_open => self.restrict(domains(parent), &nodes),
            NameRule::Exact(name) | NameRule::Wildcard(name) => {
                self.restrict(domains(name).skip(1), &nodes)
            }
            NameRule::Default => {}
        }
        if !matches!(rule, NameRule::Exact(_)) && self.is_open.insert(rule, is_open) == Some(true) {
            self.is_open.insert(rule, true);
        }
    }

    fn restrict<'b>(&mut self, domains: impl Iterator<Item = &'b str>, nodes: &[&'a NodeName]) {
        for domain in domains {
            let common = self.common.entry(domain.into()).or_insert_with(|| nodes.to_vec());
            common.retain(|node| nodes.contains(node));
        }
    }
}

/// Removes each `Domain` that is not among `allowed` from the cookies that `headers` set.
pub(super) fn restrict_domains(headers: &mut HeaderMap, allowed: &[Box<str>]) {
    let Entry::Occupied(mut cookies) = headers.entry(SET_COOKIE) else { return };
    for cookie in cookies.iter_mut() {
        if let Some(restricted) = restrict_domain(cookie.as_bytes(), allowed) {
            *cookie = HeaderValue::from_bytes(&restricted).unwrap_or(HeaderValue::from_static(""));
        }
    }
}

/// Yields `name`, and each domain above it.
fn domains(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
}
