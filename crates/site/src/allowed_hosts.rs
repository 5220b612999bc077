//! `allowed_hosts`, the defence against DNS rebinding. A web page whose name is made to resolve to
//! this machine can read what a browser nearby can, but its requests carry that name.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use farspan_http::Body;
use farspan_model::{CloseCode, NameRule, Party};
use http::Response;

use crate::request::RequestMeta;
use crate::{Site, local_reply};

/// No public name server answers for these: RFC 6761 §6.3, RFC 6762 §3 and appendix G, RFC 8375.
const LOCAL_DOMAINS: [&str; 5] = [".localhost", ".local", ".internal", ".lan", ".home.arpa"];

impl Site {
    /// Whether the request's host is local, is in `allowed`, or is a name that this machine is published as.
    /// A client on the internet may use any name, since it needs no trick to reach the site.
    /// This machine and its IPv6 neighbours are not on the internet, whatever their addresses.
    pub(crate) async fn allows_host(&self, allowed: &[NameRule], meta: &RequestMeta) -> bool {
        let host = meta.summary.host();
        is_local(host)
            || allowed.iter().any(|rule| rule.matches(host))
            || self.dialer.is_public(meta.client.ip())
            || self.published_names.contains(host).await
    }
}

pub(super) fn host_not_allowed() -> Response<Body> {
    const WHY: &str = "the host name is not allowed; add it with `farspan serve --host NAME`, or \
                       to the site's `allowed_hosts`";
    let reply = local_reply::failure(CloseCode::Denied.by(Party::Node).with_detail(WHY));
    let text = format!("{}: {WHY}\n", reply.status());
    reply.map(|_| text.into())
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
