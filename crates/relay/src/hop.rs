//! One relay of a chain: its address, TLS settings and credentials, and the requests sent to it.

use anyhow::{Context, Result};
use base64::prelude::*;
use farspan_http::proto::masque;
use farspan_http::proto::masque::{ExtendedConnect, IP_TEMPLATE, MasqueKind, UDP_TEMPLATE};
use farspan_model::{
    Authority, CloseCode, CloseReason, HttpVersion, Party, RelayUrl, Scheme, TunnelScope,
};
use farspan_net::proto::socks;
use farspan_net::tls::TlsOriginator;
use farspan_quic::ClientTls;
use http::header::{PROXY_AUTHORIZATION, VIA};
use http::{HeaderValue, Request};

use crate::pool::RelayPool;
use crate::{RelayConfig, Via};

pub struct RelayHop {
    pub(super) name: String,
    pub(super) url: RelayUrl,
    /// `None` means the best version that works.
    pub(super) http: Option<HttpVersion>,
    pub(super) tls: Option<RelayTls>,
    pub(super) pool: RelayPool,
    authorization: Option<HeaderValue>,
    pub(super) socks_login: Option<Vec<u8>>,
}

pub(super) struct RelayTls {
    pub tcp: TlsOriginator,
    pub quic: ClientTls,
}

#[derive(Clone, Copy)]
pub(super) enum TunnelTarget<'a> {
    Tcp(&'a Authority),
    Udp(&'a Authority),
    Ip { scope: &'a TunnelScope, device: &'a str },
}

impl RelayHop {
    /// `secret` is a password if the URL names a user, and otherwise a bearer token.
    pub(super) fn new(config: &RelayConfig, secret: Option<&str>) -> Result<Self> {
        let RelayConfig { name, url, http, ca, .. } = config;
        let alpn: &[&str] = match http {
            Some(HttpVersion::One) => &["http/1.1"],
            Some(HttpVersion::Two) => &["h2"],
            _ => &["h2", "http/1.1"],
        };
        let mut hop = Self {
            name: name.into(),
            url: url.clone(),
            http: *http,
            tls: None,
            pool: RelayPool::default(),
            authorization: None,
            socks_login: None,
        };
        if url.scheme == Scheme::Https {
            let tcp = TlsOriginator::new(ca.as_ref(), alpn)?;
            hop.tls = Some(RelayTls { quic: ClientTls::new(tcp.for_http3())?, tcp });
        }
        let Some(secret) = secret else { return Ok(hop) };
        if hop.is_socks() {
            let login = socks::encode_login(url.user.as_deref().unwrap_or_default(), secret);
            hop.socks_login =
                Some(login.context("a SOCKS5 user and secret have at most 255 bytes each")?);
        } else {
            let text = match &url.user {
                Some(user) => {
                    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{secret}")))
                }
                None => format!("Bearer {secret}"),
            };
            let value = text.parse().ok().context("its secret has a control character")?;
            hop.authorization.insert(value).set_sensitive(true);
        }
        Ok(hop)
    }

    pub(super) fn is_socks(&self) -> bool {
        self.url.scheme == Scheme::Socks5
    }

    /// Whether the relay's settings allow HTTP/2 or HTTP/3.
    pub(super) fn may_multiplex(&self) -> bool {
        self.tls.is_some() && self.http != Some(HttpVersion::One)
    }

    pub(super) fn request(
        &self,
        target: TunnelTarget<'_>,
        via: Via<'_>,
    ) -> Result<Request<()>, CloseReason> {
        let extended_connect = |kind: MasqueKind, path: String| {
            let request = Request::connect(format!("https://{}{path}", self.url.authority));
            request.header("capsule-protocol", "?1").extension(ExtendedConnect::from(kind))
        };
        let mut request = match target {
            TunnelTarget::Tcp(target) => Request::connect(target.to_string()),
            TunnelTarget::Udp(target) => extended_connect(
                MasqueKind::Udp,
                masque::udp_path(self.url.udp_template().unwrap_or(UDP_TEMPLATE), target),
            ),
            TunnelTarget::Ip { scope, device } => extended_connect(
                MasqueKind::Ip,
                masque::ip_path(self.url.ip_template().unwrap_or(IP_TEMPLATE), scope),
            )
            .header(masque::DEVICE_HEADER, device),
        };
        for value in via {
            request = request.header(VIA, value);
        }
        if let Some(value) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, value);
        }
        request.body(()).map_err(|error| self.relay_error(error))
    }

    /// A failure of the relay itself, for which the target is not to blame.
    pub(super) fn relay_error(&self, detail: impl std::fmt::Display) -> CloseReason {
        CloseCode::RelayError
            .by(Party::Peer)
            .with_detail(format_args!("relay {}: {detail}", self.name))
    }

    pub(super) fn refusal_error(
        &self,
        target: TunnelTarget<'_>,
        reason: CloseReason,
    ) -> CloseReason {
        let failure = match target {
            TunnelTarget::Tcp(target) | TunnelTarget::Udp(target) => {
                format!("did not connect to {target}")
            }
            TunnelTarget::Ip { .. } => "opened no tunnel".into(),
        };
        let detail = format!("relay {} {failure}: {reason}", self.name);
        reason.with_detail(detail)
    }
}
