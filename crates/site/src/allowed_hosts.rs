//! `allowed_hosts`, the defence against DNS rebinding. A web page whose name is made to resolve to
//! this machine can read what a browser nearby can, but its requests carry that name.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use farspan_model::{CloseCode, CloseReason, NameRule, Party};

use super::answer::LocalReply;
use super::request::RequestMeta;

/// No public name server answers for these: RFC 6761 §6.3, RFC 6762 §3 and appendix G, RFC 8375.
const LOCAL_DOMAINS: [&str; 5] = [".localhost", ".local", ".internal", ".lan", ".home.arpa"];

impl RequestMeta {
    /// Whether its host is local, is in `allowed`, or is a name that this machine is published as.
    /// A client on the internet may use any name, since it needs no trick to reach the site.
    /// This machine and its IPv6 neighbours are not on the internet, whatever their addresses.
    pub(super) async fn has_allowed_host(&self, allowed: &[NameRule]) -> bool {
        let host = self.summary.host();
        is_local(host)
            || allowed.iter().any(|rule| rule.matches(host))
            || self.site.dialer.is_public(self.client.ip())
            || self.site.published_names.contains(host).await
    }
}

pub(super) fn host_not_allowed() -> Box<LocalReply> {
    const WHY: &str = "the host name is not allowed; add it with `farspan serve --host NAME`, or \
                       to the site's `allowed_hosts`";
    let mut answer: Box<LocalReply> =
        CloseReason::new(CloseCode::Denied, Party::Node).with_detail(WHY).into();
    answer.body = format!("{}: {WHY}\n", answer.head.status()).into();
    answer
}

fn is_local(host: &str) -> bool {
    static MACHINE: LazyLock<String> =
        LazyLock::new(|| farspan_sys::host::hostname().to_ascii_lowercase());
    let is_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
    is_address
        || !host.contains('.')
        || LOCAL_DOMAINS.iter().any(|domain| host.ends_with(domain))
        || host == *MACHINE
}
